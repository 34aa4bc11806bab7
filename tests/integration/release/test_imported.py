"""Rebuilds a small release that the stock llama.cpp tools made in other directories, from its record of
digests.
"""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.recipe.model import RecipeFile
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.models import compute_sha256, flip_bit, write_llama, write_text
from tests.support.quants import requantize_model
from tests.support.recipes import replace_in_file

RECIPE = """
name = "theirs"
llama_cpp = "b10355"

[imported.unpublished]
parent = "their own weights"

[inputs.parent]
path = "parent"
files = {{ "model*.safetensors" = "unrecorded", "config.json" = "unrecorded" }}

[inputs.text]
path = "."
files = {{ "text.txt" = "{text}" }}

[steps.weights]
kind = "export"
model = "parent"
publish = "weights"

[steps.bf16]
kind = "convert"
model = "weights"
name = "A-Guess"
publish = "BF16.gguf"

[steps.plain]
kind = "quantize"
model = "bf16"
type = "Q4_K_M"
publish = "plain.gguf"

[steps.calibration]
kind = "join"
corpus = "text"

[steps.imatrix]
kind = "imatrix"
model = "plain"
text = "calibration"
context = 64
chunks = 1
publish = "imatrix.gguf"

[steps.weighed]
kind = "quantize"
model = "bf16"
imatrix = "imatrix"
type = "Q8_0"
tensor_types = [{{ names = ["*"], type = "Q4_0" }}]
publish = "weighed.gguf"
"""
REQUIREMENTS = ToolRequirements(
    programs=("llama-quantize", "llama-imatrix", "quantiser-fast"), environments=("converter",), source=True
)


def run_program(*command, **options):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


@pytest.fixture
def published_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("home", "published"):
        Path(name).mkdir()
    Path("home/recipe.toml").write_text(RECIPE.format(text=compute_sha256(write_text(Path("home/text.txt"), lines=30))))
    return tmp_path / "published"


def quantize_with_stock_tools(directory, tools):
    """Quantize the directory's BF16.gguf, with absolute paths that no step could produce."""
    quantize, text = tools.programs["llama-quantize"], write_text(directory.with_name("their text"), seed=1)
    imatrix = directory / "their.imatrix.gguf"
    run_program(quantize, directory / "BF16.gguf", directory / "plain.gguf", "Q4_K_M", 1)
    run_program(
        tools.programs["llama-imatrix"],
        "-m",
        directory / "plain.gguf",
        "-f",
        text,
        "-o",
        imatrix,
        "-c",
        64,
        "--process-output",
        "--chunks",
        1,
        "-t",
        1,
    )
    run_program(
        quantize, "--pure", "--imatrix", imatrix, directory / "BF16.gguf", directory / "weighed.gguf", "Q4_0", 1
    )
    for name in ("BF16.gguf", "plain.gguf", "weighed.gguf"):
        assert (
            run_samebits(
                "reorder", directory / name, directory / name, "--order-from", directory / "BF16.gguf"
            ).exit_code
            == 0
        )


def write_record(directory):
    def build_step_record(kind, name, output="model.gguf", is_listed=True):
        digests = {output: compute_sha256(directory / name)} if (directory / name).exists() else {output: "f" * 64}
        files.update({name: {"sha256": digests[output]}} if is_listed else {})
        record = {"kind": kind, "inputs": {}, "parameters": {}, "hermetic": False, "outputs": digests}
        return record | {"published": {output: name} if is_listed else {}}

    files = {}
    steps = {
        "weights": build_step_record("envelope", "model.safetensors", "model.safetensors"),
        "bf16": build_step_record("convert", "BF16.gguf"),
        "plain": build_step_record("quantize", "plain.gguf"),
        "imatrix": build_step_record("imatrix", "their.imatrix.gguf", "imatrix.gguf", is_listed=False),
        "weighed": build_step_record("quantize", "weighed.gguf"),
    }
    metadata = {"format": "samebits-manifest/1", "name": "Theirs", "samebits": "", "imported_from": "kvist"}
    Path("home/manifest.json").write_text(json.dumps(metadata | {"steps": steps, "files": files}))


@pytest.fixture
def published_quants(published_directory, toolchain):
    write_llama(published_directory / "BF16.gguf", layers=1)
    quantize_with_stock_tools(published_directory, toolchain.provide(REQUIREMENTS))
    write_record(published_directory)
    return published_directory


def run_rebuild(start, *options):
    return run_samebits("reproduce", "home/recipe.toml", "--from", start, "--files", "published", "--json", *options)


def write_model(directory, cache):
    directory.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(RecipeFile.load("smollm2").recipe.inputs["model"].fetch(name, cache), directory / name)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    config |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    config |= {"max_position_embeddings": 512, "rms_norm_eps": 1e-5, "vocab_size": 49152}
    (directory / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (49152, 32), "norm": (32,)}
    shapes |= {f"layers.0.{part}_layernorm": (32,) for part in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{part}_proj": (32, 32) for part in "qkvo"}
    shapes |= {f"layers.0.mlp.{part}_proj": (32, 32) for part in ("up", "gate", "down")}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, directory / "model.safetensors")


def test_safetensors_and_headers_reproduce_published_bytes(published_directory, toolchain, cache):
    tools, directory = toolchain.provide(REQUIREMENTS), Path("train-w2m-envelope-a12")
    write_model(directory, cache)
    variables = tools.variables | {"PYTHONPATH": str(tools.environments["converter"]), "OMP_NUM_THREADS": "1"}
    converter = [tools.python, "-S", tools.source / "convert_hf_to_gguf.py", directory]
    run_program(*converter, "--outtype", "bf16", "--outfile", published_directory / "BF16.gguf", env=variables)
    quantize_with_stock_tools(published_directory, tools)
    shutil.copytree(directory, published_directory, dirs_exist_ok=True)
    (published_directory / "README.md").write_text("---\nlicense: mit\n---\nA card that was written afterwards.\n")
    write_record(published_directory)

    outcome = run_rebuild("bf16")
    assert outcome.exit_code == 0, outcome.stdout
    for name in ("BF16.gguf", "plain.gguf", "weighed.gguf"):
        assert compute_sha256(f"out/theirs/{name}") == compute_sha256(published_directory / name)
        assert {(name, "file.sha256"), (name, "imported.tensors"), (name, "file.header_bytes")} <= outcome.get_codes(
            "ok"
        )
    assert ("step bf16", "imported.header_value", "name") in outcome.get_targets("note")
    assert ("step weights", "imported.unrecorded_files") in outcome.get_codes("note")
    assert run_samebits("verify", "out/theirs/manifest.json").exit_code == 0


def test_header_mismatch_does_not_affect_tensor_check(published_quants):
    flip_bit(published_quants / "plain.gguf", (published_quants / "plain.gguf").read_bytes().index(b"Tiny"))
    write_record(published_quants)
    outcome = run_rebuild("plain")
    assert outcome.get_targets() == {
        ("plain.gguf", "file.sha256", None),
        ("plain.gguf", "file.header_bytes", None),
        ("plain.gguf", "file.key", "general.name"),
    }
    assert ("plain.gguf", "imported.tensors") in outcome.get_codes("ok")


def test_fp_contract_mismatch_is_diagnosed_and_fixable(published_quants, toolchain):
    requantize_model(
        published_quants / "plain.gguf",
        published_quants / "BF16.gguf",
        toolchain.provide(REQUIREMENTS).programs["quantiser-fast"],
    )
    write_record(published_quants)
    outcome = run_rebuild("plain")
    assert outcome.get_codes() == {("plain.gguf", "file.sha256"), ("plain.gguf", "imported.tensors")}
    assert any("-ffp-contract=fast" in str(check["actual"]) for check in outcome.get_checks("note"))

    replace_in_file(Path("home/recipe.toml"), 'type = "Q4_K_M"', 'type = "Q4_K_M"\nfp_contract = "fast"')
    assert run_rebuild("plain").exit_code == 0


def test_quant_is_unchecked_without_published_imatrix(published_quants):
    (published_quants / "their.imatrix.gguf").unlink()
    outcome = run_rebuild("plain")
    assert outcome.exit_code == 3
    assert outcome.get_codes("unchecked") == {("weighed.gguf", "file.sha256"), ("weighed.gguf", "imported.tensors")}
    assert ("step imatrix/imatrix.gguf", "imported.intermediate") in outcome.get_codes("note")


def test_copy_with_wrong_digest_is_not_compared(published_quants):
    (published_quants / "plain.gguf").write_bytes(b"other bytes")
    write_record(published_quants)
    (published_quants / "plain.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    outcome = run_rebuild("plain")
    assert outcome.get_codes() == {("plain.gguf", "file.sha256")}
    assert outcome.get_codes("unchecked") == {("plain.gguf", "imported.tensors"), ("plain.gguf", "file.header_bytes")}


def test_downloads_only_starting_files_from_hub(published_quants, tmp_path):
    with serve_loopback_hub(tmp_path / "hf") as hub:
        outcome = run_rebuild("plain", "--files", hub.publish("acme/theirs", published_quants))
    assert outcome.exit_code == 0, outcome.stderr
    downloaded = {path.name for path in (tmp_path / "hf").rglob("*.gguf")}
    assert downloaded == {"BF16.gguf", "their.imatrix.gguf"}


def test_reports_corrupt_or_missing_starting_file(published_quants):
    flip_bit(published_quants / "BF16.gguf", 100_000)
    assert compute_sha256(published_quants / "BF16.gguf") in run_rebuild("plain").stderr
    assert "--out published" in run_rebuild("plain", "--out", "published").stderr
    absent = run_rebuild("bf16")
    assert (absent.exit_code, "model.safetensors" in absent.stderr) == (3, True)


def test_unrecorded_input_is_pinned_from_disk(published_quants):
    recipe = Path("home/recipe.toml")
    replace_in_file(recipe, f'"text.txt" = "{compute_sha256("home/text.txt")}"', '"*.text" = "unrecorded"')
    assert "text: *.text" in run_rebuild("imatrix").stderr
    Path("mine").mkdir()
    parts = {
        name: compute_sha256(write_text(Path("mine", name), lines=5, seed=len(name))) for name in ("a.text", "bb.text")
    }
    assert ("input text", "imported.unrecorded_files") in run_rebuild("imatrix", "--input", "text=mine").get_codes(
        "note"
    )
    built = json.loads(Path("out/theirs/manifest.json").read_text())
    assert built["inputs"]["text"]["files"] == parts
    Path("joined").write_text(Path("mine/a.text").read_text() + Path("mine/bb.text").read_text())
    assert built["steps"]["calibration"]["outputs"] == {"text.txt": compute_sha256("joined")}
