"""Each command's `--json`, and the manifest of the tiny release, equal the golden files.

The golden files were written by 0.4.0. After an intended change, rewrite them with SAMEBITS_UPDATE_GOLDEN=1.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support import chat, records
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import ROOT, run_samebits
from tests.support.kvist import write_kvist_release
from tests.support.models import flip_bit, write_llama

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
FROZEN_DIRECTORY = Path(__file__).with_name("0.3.0")
# Added after 0.4.0. docs/reference/check-codes.md lists the codes.
ADDED_KEYS = {"code", "target"}
WORDING_DEPENDENT_FILES = {"README.md", "recipe.toml"}
PROSE_KEYS = {"expected", "actual", "error", "rows", "reason", "why", "why_it_is_lacking", "script"}

COMMANDS = {
    "verify": "verify out",
    "verify-blake3": "verify out --digest blake3",
    "verify-sample": "verify out --sample 20 --seed 1",
    "verify-deep": "verify out --deep",
    "verify-corrupt": "verify corrupt",
    "verify-missing-path": "verify absent",
    "verify-imported": f"verify {FROZEN_DIRECTORY}/kvist-14b",
    "verify-trained": f"verify {FROZEN_DIRECTORY}/kvist-mini",
    "audit-manifest": f"audit {FROZEN_DIRECTORY}/kvist-mini/manifest.json",
    "audit-bakeoff": "audit bakeoff.json",
    "audit-log": "audit train.log",
    "diff-models": "diff home/source.gguf noisy.gguf",
    "diff-directories": "diff out corrupt",
    "derives": "derives out/tiny-Q8_0.gguf --from out/tiny-BF16.gguf",
    "derives-corrupt": "derives corrupt/tiny-Q8_0.gguf --from out/tiny-BF16.gguf",
    "manifest": "manifest out -o recorded.json",
    "reorder": "reorder home/source.gguf reordered.gguf",
    "score": "score out/tiny-Q8_0.gguf --reference out/tiny-BF16.gguf --text home/corpus.txt --positions 64",
    "reproduce": "reproduce home --out rebuilt",
    "reproduce-from": "reproduce home --out rebuilt --from mix --files out",
    "reproduce-plan": "reproduce home --plan",
    "reproduce-plan-imported": f"reproduce {FROZEN_DIRECTORY}/kvist-14b --plan",
    "release": "release home/recipe.toml --out dist --replace",
    "vary": "vary home --only umask --step q8_0",
    "pin": "pin home/recipe.toml notes train.log",
    "completion": "completion bash",
}


def mask_values(value, key="", *, keep_values=True):
    """Replace prose, paths, floats and timings, which vary by wording or platform, with their type."""
    if isinstance(value, dict):
        keys = value.keys() - (ADDED_KEYS if "claim" in value else set())
        return {name: mask_values(value[name], name, keep_values=keep_values) for name in value if name in keys}
    if isinstance(value, list):
        return [mask_values(element, key, keep_values=keep_values) for element in value]
    if isinstance(value, float):
        return "<float>"
    if key in ("status", "depth", "verdict", "claim") or value is None:
        return value
    if not keep_values or (isinstance(value, str) and key in PROSE_KEYS and re.search(r"\s|\d\.\d", value)):
        return f"<{type(value).__name__}>"
    if isinstance(value, str):
        value = value.replace(str(Path.cwd()), ".").replace(str(ROOT), "<checkout>")
        return re.sub(r"\b[0-9a-f]{64}\b", "<digest>", value)
    return value


def assert_matches_golden(name, actual):
    path = GOLDEN_DIRECTORY / f"{name}.json"
    if os.environ.get("SAMEBITS_UPDATE_GOLDEN"):
        path.write_text(json.dumps(actual, indent=0) + "\n")
    assert actual == json.loads(path.read_text())


def assert_output_matches_golden(name, result, **options):
    output = result.json
    # The sizes of the generated model card and of the test's own recipe depend on their wording.
    output["checks"] = [
        check
        for check in output["checks"]
        if check["claim"] != "size" or check["subject"] not in WORDING_DEPENDENT_FILES
    ]
    # Checks from different threads arrive in any order.
    checks = sorted(json.dumps(check) for check in mask_values(output.pop("checks"), **options))
    assert_matches_golden(name, {"exit_code": result.exit_code, "checks": checks, **mask_values(output, **options)})


@pytest.mark.parametrize("name", COMMANDS)
def test_command_output(name, released, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_path = shutil.copytree(released.output_directory, tmp_path / "corrupt") / "tiny-Q8_0.gguf"
    model_path.chmod(0o644)
    flip_bit(model_path, model_path.stat().st_size - 4000)
    write_llama(Path("noisy.gguf"), noise=0.01)
    Path("bakeoff.json").write_text(json.dumps(records.make_bakeoff()))
    Path("train.log").write_text(records.make_cluster_log())
    assert_output_matches_golden(name, run_samebits(*COMMANDS[name].split(), "--json"))


def test_audit_output_for_kvist_manifest(toolchain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest_path = write_kvist_release(tmp_path, toolchain)
    assert_output_matches_golden("audit-kvist", run_samebits("audit", manifest_path, "--json"))


def test_init_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_samebits("init", write_checkpoint(tmp_path / "model"), "-o", "recipe.toml", "--json")
    assert_output_matches_golden("init", result)


def test_bakeoff_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with chat.serve_chat(chat.answer_correctly) as server:
        result = run_samebits("bakeoff", server.url, "--suites", "chat,tool", "-o", "run.json", "--json")
    assert_output_matches_golden("bakeoff", result, keep_values=False)


def test_replay_output():
    result = run_samebits("replay", FROZEN_DIRECTORY / "tiny-muse", "--step", "pretrain", "--steps", "1:2", "--json")
    assert_output_matches_golden("replay", result)


@pytest.mark.parametrize("command", ["cache", "doctor"])
def test_machine_command_keys(command):
    """The values describe the machine, so only the keys are frozen."""

    def list_keys(value):
        if isinstance(value, dict):
            return {f"{key}/{path}" for key in value for path in list_keys(value[key]) or {""}}
        return set().union(*map(list_keys, value)) if isinstance(value, list) else set()

    output = mask_values(run_samebits(command, "--json").json)
    assert_matches_golden(command, sorted(list_keys(output)))


def test_tiny_manifest(released_once):
    """Digests are compared for the exact steps. Those of the others depend on the platform."""
    manifest = json.loads(released_once.manifest.read_text())
    steps = {
        name: mask_values(step, keep_values=False) if "platform" in step or name == "mix" else step | {"key": None}
        for name, step in manifest["steps"].items()
    }
    for name, step in steps.items():
        step |= {"parameters": manifest["steps"][name].get("parameters"), "timings": None, "hermetic": None}
    files = {name: mask_values(manifest["files"][name], keep_values=False) for name in ["evidence/q8_0.json"]}
    files |= {name: manifest["files"][name] for name in ["tiny-BF16.gguf", "tiny-Q8_0.gguf"]}
    assert_matches_golden("tiny-manifest", {"steps": steps, "files": files, "gates": mask_values(manifest["gates"])})
