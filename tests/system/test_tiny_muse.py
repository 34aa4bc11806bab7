"""Train a Muse model from seeds through the CLI and the sandbox, and compare it with committed digests."""

import json
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from samebits._pinned.common.digests import compute_json_sha256
from samebits._verify.core.codes.evaluation import GateCode
from samebits._verify.core.codes.rebuild import RebuildCode, RecipeCode
from samebits._verify.core.codes.training import LedgerCode, ReplayCode
from tests.conftest import make_cache
from tests.support.builds import find_store_entry
from tests.support.cli import ROOT, run_samebits, start_samebits, wait_for_result
from tests.support.forging import save_manifest
from tests.support.manifest_mutations import find_undetected_mutations
from tests.support.models import compute_sha256, flip_bit
from tests.support.recipes import replace_in_file

RELEASE_DIRECTORY = ROOT / "tests/fixtures/tiny-muse"
INPUTS = [word for name in ("tokenizer", "text") for word in ("--input", f"{name}={RELEASE_DIRECTORY / name}")]


@dataclass
class BuiltRelease:
    output_directory: Path
    cache: Path
    outcome: object


@pytest.fixture(scope="module")
def release(tmp_path_factory, session_scratch):
    """The built release. The first attempt is killed during training, and the second resumes."""
    output_directory, cache = tmp_path_factory.mktemp("tiny-muse"), make_cache(session_scratch / "tiny-muse")
    arguments, env = (("reproduce", RELEASE_DIRECTORY, "--out", output_directory, "--json"), {"SAMEBITS_CACHE": cache})
    with start_samebits(*arguments, env=env) as process:
        while not any(cache.glob("unfinished/*/unfinished/checkpoint-00008.safetensors")) and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    return BuiltRelease(output_directory, cache, wait_for_result(start_samebits(*arguments, env=env)))


@pytest.fixture
def output_directory(release, tmp_path, cache):
    shutil.copytree(release.cache / "store", cache.root / "store")
    return shutil.copytree(release.output_directory, tmp_path / "out")


def run_replay(directory, *arguments):
    return run_samebits("replay", directory, *INPUTS, "--json", *arguments)


def list_replayed_steps(outcome):
    """Return the subjects of the steps whose loss was recomputed and matched."""
    return [check["subject"] for check in outcome.get_checks("ok") if check["target"] == "loss"]


def forge_ledger(output_directory, step, change, *, chain=True):
    """Change one ledger line, and update the hash chain and the manifest to match."""
    path, manifest = output_directory / "distil/ledger.jsonl", output_directory / "manifest.json"
    old_digest, lines = compute_sha256(path), [json.loads(line) for line in path.read_text().splitlines()]
    lines[step] |= change
    link = compute_json_sha256(lines[0])
    for line in lines[1:] if chain else ():
        link = line["chain"] = compute_json_sha256([link, {key: line[key] for key in line if key != "chain"}])
    path.chmod(0o644)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    record = json.loads(manifest.read_text().replace(old_digest, compute_sha256(path)))
    record["files"]["distil/ledger.jsonl"] = {"sha256": compute_sha256(path), "size": path.stat().st_size}
    save_manifest(output_directory, record)


def test_resumed_build_matches_committed_digests(release):
    assert release.outcome.exit_code == 0, release.outcome.stdout + release.outcome.stderr
    assert re.search(r"Resuming .* step \d+", release.outcome.stderr) and not any(release.cache.glob("unfinished/*"))
    files = json.loads((RELEASE_DIRECTORY / "manifest.json").read_text())["files"]
    assert {name: compute_sha256(release.output_directory / name) for name in files} == {
        name: record["sha256"] for name, record in files.items()
    }
    assert run_samebits("verify", release.output_directory / "manifest.json").exit_code == 0


def test_replay_starts_from_nearest_checkpoint(release):
    outcome = run_replay(release.output_directory, "--step", "distil", "--steps", "15:")
    passed = outcome.get_targets("ok")
    assert outcome.exit_code == 0 and "step targets" not in outcome.stderr and "step pretrain" not in outcome.stderr
    assert {
        ("distil: step 9", ReplayCode.FIELD, "loss"),
        ("distil: step 16", ReplayCode.WEIGHTS, None),
        ("distil/checkpoint-00016.safetensors", ReplayCode.OUTPUT, None),
    } <= passed
    assert list_replayed_steps(outcome) == [f"distil: step {step}" for step in range(9, 17)]
    assert ("distil", ReplayCode.SCOPE) in outcome.get_codes("note")


def test_replay_detects_forged_step_that_verify_accepts(output_directory):
    forge_ledger(output_directory, 3, {"loss": 0.25})
    assert run_samebits("verify", output_directory / "manifest.json").exit_code == 0
    outcome = run_replay(output_directory, "--step", "distil")
    assert (outcome.exit_code, outcome.get_targets()) == (1, {("distil: step 3", ReplayCode.FIELD, "loss")})
    assert list_replayed_steps(outcome) == ["distil: step 1", "distil: step 2"]


def test_rebuild_stops_at_first_ledger_mismatch(output_directory, cache):
    forge_ledger(output_directory, 2, {"weights": "0" * 64})
    record = json.loads((output_directory / "manifest.json").read_text())["steps"]["distil"]
    find_store_entry(cache.root, record).unlink()
    outcome = run_samebits("reproduce", output_directory, *INPUTS, "--out", output_directory.with_name("again"))
    assert outcome.exit_code == 1 and re.search(r"(?s)step distil: .*step 2\b.*weights", outcome.stderr)


@pytest.mark.parametrize(
    ("step", "change", "chain", "expected"),
    [
        (5, {"loss": 0.25}, False, ("distil/ledger.jsonl", LedgerCode.CHAIN, None)),
        (0, {"arithmetic": "native float32"}, True, ("distil/ledger.jsonl", LedgerCode.FACT, "arithmetic")),
        (16, {"dev": {"loss": 0.0, "top1": 1.0}}, True, ("distil/ledger.jsonl", LedgerCode.FACT, "dev")),
        (8, {"weights": "0" * 64}, True, ("distil/checkpoint-00008.safetensors", LedgerCode.CHECKPOINT, None)),
        (4, {"loss": "much"}, True, ("distil/ledger.jsonl", LedgerCode.FORMAT, None)),
    ],
)
def test_verify_rejects_inconsistent_ledger(output_directory, step, change, chain, expected):
    forge_ledger(output_directory, step, change, chain=chain)
    outcome = run_samebits("verify", output_directory / "manifest.json", "--json")
    assert (outcome.exit_code, outcome.get_targets()) == (1, {expected})


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda step: step["parameters"].update(first_step=9), LedgerCode.PARAMETER),
        (lambda step: step["parameters"].update(steps=32, checkpoint_every=16), LedgerCode.PARAMETER),
        (lambda step: step["outputs"].update({"checkpoint-00007.safetensors": "1" * 64}), LedgerCode.OUTPUTS),
        (lambda step: step["published"].pop("checkpoint-00008.safetensors"), LedgerCode.PUBLISHED_OUTPUTS),
    ],
)
def test_ledger_must_cover_planned_steps(output_directory, change, code):
    manifest = json.loads((output_directory / "manifest.json").read_text())
    change(manifest["steps"]["distil"])
    (output_directory / "manifest.json").write_text(json.dumps(manifest))
    outcome = run_samebits("verify", output_directory / "manifest.json", "--json")
    assert ("distil/ledger.jsonl", code) in outcome.get_codes()


def test_replay_rejects_corrupt_checkpoint_and_changed_recipe(release, tmp_path):
    output_directory = shutil.copytree(release.output_directory, tmp_path / "out")
    (path := output_directory / "pretrain/checkpoint-00032.safetensors").chmod(0o644)
    flip_bit(path, 50_000)
    outcome = run_replay(output_directory, "--step", "distil")
    assert outcome.exit_code == 1 and "checkpoint-00032.safetensors" in outcome.stderr
    replace_in_file(output_directory / "recipe.toml", "seed = 4", "seed = 5")
    assert run_replay(output_directory, "--step", "distil").get_targets() == {
        ("distil", ReplayCode.RECIPE, None),
        ("step distil", RecipeCode.FIELD, "seed"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "1:2"], "--step, .*pretrain, distil"),
        (["--step", "distill"], "distill:.*'distil'"),
        (["--step", "distil", "--steps", "9:17"], "distil.* 1 to 16"),
        (["--step", "distil", "--steps", "5:4"], "distil.* 1 to 16"),
        (["--steps", "0-4"], "A:B.*0-4"),
    ],
)
def test_replay_reports_usage_errors(arguments, message):
    outcome = run_replay(RELEASE_DIRECTORY, *arguments)
    assert outcome.exit_code == 2 and re.search(message, outcome.stderr)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("distil/checkpoint-00016.safetensors", ("--steps", "9:9")),
        ("distil/checkpoint-00008.safetensors", ("--steps", "9:9")),
    ],
)
def test_replay_reports_any_corrupt_checkpoint(output_directory, name, options):
    flip_bit(output_directory / name, (output_directory / name).stat().st_size - 1)
    assert run_replay(output_directory, "--step", "distil", *options).get_codes() == {
        (name, RebuildCode.PUBLISHED_COPY)
    }


def test_0_3_0_release_reproduces_and_replays(output_directory, tmp_path):
    frozen = ROOT / "tests/compatibility/0.3.0/tiny-muse"
    assert run_samebits("reproduce", frozen, "--out", tmp_path / "rebuilt").exit_code == 0
    assert run_samebits("verify", frozen, "--files", tmp_path / "rebuilt").exit_code == 0
    assert run_replay(frozen, "--step", "distil", "--steps", "16:16", "--files", output_directory).exit_code == 0


def test_deep_does_not_accept_score_evidence(output_directory):
    outcome = run_samebits("verify", output_directory, "--deep", "--json")
    assert (outcome.exit_code, ("gate K1", GateCode.REMEASUREMENT) in outcome.get_codes("unchecked")) == (3, True)


def test_detects_every_manifest_mutation(output_directory, tmp_path):
    def run_command(command, manifest):
        save_manifest(output_directory, manifest)
        options = () if command == "verify" else (*INPUTS, "--out", tmp_path / "rebuilt")
        return run_samebits(command, output_directory, *options).exit_code

    assert find_undetected_mutations((output_directory / "manifest.json").read_bytes(), run_command)[0] == []
