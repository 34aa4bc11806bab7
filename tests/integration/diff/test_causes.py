"""Produce each cause of a difference with the real tools, and check that `diff` identifies it."""

import ctypes
import shutil
import subprocess

import gguf
import numpy as np
import pytest

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._verify.core.codes.diff import CauseCode, DiffCode
from samebits._verify.core.codes.files import FileCode
from tests.support.cli import run_samebits
from tests.support.differences import get_cause_codes, get_causes, get_content_code, get_mismatches
from tests.support.models import flip_bit, save_gguf, write_llama, write_text


@pytest.fixture(scope="module")
def programs(toolchain):
    return toolchain.provide(
        ToolRequirements(programs=("llama-quantize", "llama-imatrix", "quantiser-off", "quantiser-fast"))
    ).programs


@pytest.fixture
def run_program(programs, tmp_path):
    def run_in_directory(program, *arguments):
        subprocess.run([programs[program], *map(str, arguments)], cwd=tmp_path, check=True, capture_output=True)

    write_llama(tmp_path / "source.gguf")
    return run_in_directory


def run_diff(directory, first="a.gguf", second="b.gguf"):
    return run_samebits("diff", directory / first, directory / second, "--json")


def write_imatrix(run, directory, name, seed):
    write_text(directory / "text.txt", seed=seed)
    run("llama-imatrix", "-m", "source.gguf", "-f", "text.txt", "-o", name, "-c", 128, "--chunks", 1, "-t", 1)


@pytest.mark.parametrize(("name", "tensor_count"), [("Q4_K", 4), ("Q5_0", 4), ("Q6_K", 1)])
def test_detects_fma_contraction(programs, tmp_path, name, tensor_count):
    ggml_type = gguf.GGMLQuantizationType[name]
    weights = np.random.default_rng(0).normal(size=(tensor_count, 128, 1024)).astype("f4")
    weights = gguf.dequantize(gguf.quantize(weights, gguf.GGMLQuantizationType.BF16), gguf.GGMLQuantizationType.BF16)
    for file, library in (("a.gguf", "quantiser-off"), ("b.gguf", "quantiser-fast")):
        writer = gguf.GGUFWriter(tmp_path / file, "llama")
        for layer, matrix in enumerate(weights):
            blocks = np.zeros(gguf.quant_shape_to_byte_shape(matrix.shape, ggml_type), np.uint8)
            pointers = (ctypes.c_void_p(array.ctypes.data) for array in (matrix, blocks))
            sizes = map(ctypes.c_int64, (0, *matrix.shape))
            ctypes.CDLL(programs[library]).ggml_quantize_chunk(ggml_type.value, *pointers, *sizes, None)
            writer.add_tensor(f"blk.{layer}.ffn_up.weight", blocks, raw_dtype=ggml_type)
        save_gguf(writer)
    outcome = run_diff(tmp_path)
    assert get_cause_codes(outcome) == [CauseCode.FMA_CONTRACTION]
    first_data, second_data = (gguf.GGUFReader(tmp_path / file).tensors[0].data for file in ("a.gguf", "b.gguf"))
    changed = (first_data != second_data).reshape(-1, gguf.GGML_QUANT_SIZES[ggml_type][1]).any(axis=1).sum()
    assert get_mismatches(outcome)[FileCode.TENSOR, "blk.0.ffn_up.weight"][1]["changed"] == changed


def test_distinguishes_imatrix_path_content_and_absence(run_program, tmp_path):
    write_imatrix(run_program, tmp_path, "one.gguf", seed=0)
    write_imatrix(run_program, tmp_path, "other.gguf", seed=1)
    shutil.copy(tmp_path / "one.gguf", tmp_path / "renamed.gguf")
    for name in ("one", "renamed", "other"):
        run_program("llama-quantize", "--imatrix", f"{name}.gguf", "source.gguf", f"with-{name}.gguf", "Q4_0", 1)
    run_program("llama-quantize", "source.gguf", "without.gguf", "Q4_0", 1)

    renamed_outcome = run_diff(tmp_path, "with-one.gguf", "with-renamed.gguf")
    assert get_mismatches(renamed_outcome).keys() == {(FileCode.KEY, "quantize.imatrix.file")}
    assert (CauseCode.METADATA, "quantize.imatrix.file") in get_causes(renamed_outcome)
    assert get_content_code(renamed_outcome) == DiffCode.IDENTICAL_WEIGHTS
    assert get_cause_codes(run_diff(tmp_path, "with-one.gguf", "with-other.gguf"))[0] == CauseCode.IMATRIX_CONTENT
    assert get_cause_codes(run_diff(tmp_path, "with-one.gguf", "without.gguf")) == [CauseCode.IMATRIX_PRESENCE]
    assert CauseCode.IMATRIX_COMPUTATION in get_cause_codes(run_diff(tmp_path, "one.gguf", "other.gguf"))


def test_distinguishes_type_change_from_weight_change(run_program, tmp_path):
    write_llama(tmp_path / "tuned.gguf", noise=0.5)
    run_program("llama-quantize", "source.gguf", "a.gguf", "Q4_K_M", 1)
    run_program("llama-quantize", "tuned.gguf", "b.gguf", "Q4_K_M", 1)
    assert CauseCode.REQUANTIZED in get_cause_codes(run_diff(tmp_path, "source.gguf", "a.gguf"))
    assert CauseCode.TYPES_AND_WEIGHTS in get_cause_codes(run_diff(tmp_path, "source.gguf", "b.gguf"))
    assert get_cause_codes(run_diff(tmp_path))[0] == CauseCode.SOURCE_WEIGHTS


def test_local_edits_are_not_attributed_to_fma(run_program, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        run_program("llama-quantize", "source.gguf", f"{name}/m.gguf", "Q4_0", 1)
    for tensor in gguf.GGUFReader(tmp_path / "b/m.gguf").tensors:
        if tensor.name.startswith("blk.1.ffn") and tensor.tensor_type.name == "Q4_0":
            for block in range(5):
                flip_bit(tmp_path / "b/m.gguf", tensor.data_offset + 18 * block + 4)
    assert get_cause_codes(run_diff(tmp_path, "a", "b")) == [CauseCode.LOCAL_EDIT]
    for name in "ab":
        run_samebits("manifest", tmp_path / name, "-o", tmp_path / f"{name}.json")
    assert get_cause_codes(run_diff(tmp_path, "a.json", "b.json")) == [CauseCode.LOCAL_EDIT]
