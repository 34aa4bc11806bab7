import json
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest

from samebits._pinned.toolchain.provider import ToolRequirements
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256, save_gguf, write_llama
from tests.support.prerequisites import require_peer_program

MIX = [{"names": ["ffn_down", "attn_output"], "type": "IQ3_S"}, {"names": ["*"], "type": "IQ4_NL"}]


@pytest.fixture
def quantize(recipe_of, tmp_path):
    """Return a function that runs quantize steps. Rows have 96 values, which K-quant blocks do not divide;
    ffn_down rows have 256.
    """
    inputs = {"source": {"source.gguf": write_llama(tmp_path / "source.gguf", hidden=96, ffn=256)}}

    def run_steps(imatrix=None, **steps):
        common = {"kind": "quantize", "model": "source", "publish": "m-{type}.gguf"}
        common |= {"imatrix": "weights"} if imatrix else {}
        all_inputs = inputs | ({"weights": {"any name.gguf": imatrix}} if imatrix else {})
        return run_samebits("reproduce", recipe_of(all_inputs, **{name: common | step for name, step in steps.items()}))

    return run_steps


def read_tensors(name):
    return gguf.GGUFReader(Path("out/test") / name).tensors


def test_names_file_by_majority_type_and_records_types(quantize):
    quantize(eight={"type": "Q8_0"}, medium={"type": "Q4_K_M"}, small={"type": "Q4_K_S"})
    manifest = json.loads(Path("out/test/manifest.json").read_text())
    assert list(manifest["files"]) == ["m-Q8_0.gguf", "m-Q5_0-mix.gguf", "m-Q5_0-mix-small.gguf"]
    counts, sizes = Counter(), Counter()
    for tensor in read_tensors("m-Q5_0-mix.gguf"):
        counts[tensor.tensor_type.name] += 1
        sizes[tensor.tensor_type.name] += tensor.n_bytes
    recorded = manifest["files"]["m-Q5_0-mix.gguf"]["contents"]["types"]
    assert {entry["type"]: entry["tensors"] for entry in recorded} == counts
    assert {entry["type"]: entry["share"] for entry in recorded} == pytest.approx(
        {kind: size / sizes.total() for kind, size in sizes.items()}, abs=1e-6
    )


def test_type_label_can_exclude_embeddings(step, toolchain, tmp_path):
    vocabulary, square = np.ones((8192, 256), np.float32), np.ones((256, 256), np.float32)
    matrices = {"token_embd.weight": vocabulary, "blk.0.ffn_up.weight": square}
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    writer = gguf.GGUFWriter(tmp_path / "source.gguf", "llama")
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_head_count(8)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, matrix in matrices.items():
        writer.add_tensor(name, matrix)
    save_gguf(writer)
    tools = toolchain.provide(ToolRequirements(programs=("llama-quantize",)))
    quantize = partial(step, "quantize", model=tmp_path / "source.gguf", type="Q4_K_M", tools=tools)
    assert (quantize().facts["type"], quantize(type_label_scope="blocks").facts["type"]) == ("Q6_K-mix", "Q4_K_M")


def test_output_before_reordering_matches_independent_llama_cpp(quantize, tmp_path):
    quantize(medium={"type": "Q4_K_M"})
    command = [
        require_peer_program("llama-quantize"),
        tmp_path / "source.gguf",
        tmp_path / "independent.gguf",
        "Q4_K_M",
    ]
    subprocess.run(command, check=True, capture_output=True)
    facts = json.loads(Path("out/test/manifest.json").read_text())["steps"]["medium"]["facts"]
    assert facts["sha256_before_reordering"] == compute_sha256(tmp_path / "independent.gguf")
    source_order = [tensor.name for tensor in gguf.GGUFReader(tmp_path / "source.gguf").tensors]
    assert [tensor.name for tensor in read_tensors("m-Q5_0-mix.gguf")] == source_order


def test_explicit_type_requires_divisible_rows(quantize):
    quantize(mix={"type": "IQ4_NL", "tensor_types": MIX})
    for tensor in read_tensors("m-IQ4_NL-mix.gguf"):
        expected = "F32" if "norm" in tensor.name else "IQ3_S" if "ffn_down" in tensor.name else "IQ4_NL"
        assert tensor.tensor_type.name == expected, tensor.name


def test_rejects_name_that_matches_no_matrix(quantize):
    outcome = quantize(mix={"type": "Q8_0", "tensor_types": [{"names": ["attn_out"], "type": "Q4_0"}]})
    assert (outcome.exit_code, "did you mean 'attn_output'" in outcome.stderr) == (2, True)
    quantize(mix={"type": "Q8_0", "tensor_types": [{"names": ["ssm_in"], "type": "Q4_0", "optional": True}]})
    assert {tensor.tensor_type.name for tensor in read_tensors("m-Q8_0-mix.gguf")} == {"Q8_0", "F32"}


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        (None, None),
        ("absent", "has no values for blk.1.ffn_up.weight"),
        (np.full((1, 96), np.nan, np.float32), "blk.1.ffn_up.weight contain NaN"),
        (np.ones((1, 64), np.float32), "64 values for blk.1.ffn_up.weight"),
    ],
    ids=["sound", "a matrix is missing", "NaN", "another width"],
)
def test_rejects_invalid_imatrix_and_names_tensor(quantize, tmp_path, defect, message):
    entries = {}
    for tensor in gguf.GGUFReader(tmp_path / "source.gguf").tensors:
        sums = np.ones((1, tensor.shape[0]), np.float32)
        sums = defect if defect is not None and tensor.name == "blk.1.ffn_up.weight" else sums
        if tensor.name.startswith("blk.") and "norm" not in tensor.name and not isinstance(sums, str):
            entries |= {f"{tensor.name}.in_sum2": sums, f"{tensor.name}.counts": np.ones((1, 1), np.float32)}
    writer = gguf.GGUFWriter(tmp_path / "imatrix.gguf", "imatrix")
    writer.add_array("imatrix.datasets", ["text"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, values in entries.items():
        writer.add_tensor(name, values)
    save_gguf(writer)
    outcome = quantize(tmp_path / "imatrix.gguf", mix={"type": "IQ4_NL"})
    if message:
        assert (outcome.exit_code, message in outcome.stderr) == (2, True)
    else:
        assert gguf.GGUFReader("out/test/m-IQ4_NL.gguf").fields["quantize.imatrix.file"].contents() == "imatrix.gguf"
