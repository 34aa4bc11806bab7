"""Quants of every type, made by conda-forge's llama.cpp."""

import shutil
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
import pytest

from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.quantization.stats import MismatchCause
from tests.support.models import save_gguf
from tests.support.quants import (
    convert_to_dat,
    generate_weights,
    map_tensor_rows,
    quantize_model,
    run_derives,
    write_imatrix,
    write_source,
)

# conda-forge's llama.cpp is older than Q2_0.
PLAIN_TYPES = """F32 F16 Q1_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0 MXFP4 NVFP4
IQ4_NL IQ4_XS IQ3_S"""
IMATRIX_TYPES = "IQ3_XXS IQ2_XXS IQ2_XS IQ2_S IQ1_S IQ1_M"
FILE_TYPES = """Q1_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 MXFP4_MOE TQ1_0 TQ2_0 Q2_K Q2_K_S Q3_K_S Q3_K_M Q3_K_L Q4_K_S
Q4_K_M Q5_K_S Q5_K_M Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M IQ4_NL IQ4_XS
F16 BF16 F32 COPY"""
QUERY = "blk.0.attn_q.weight"
TENSORS = generate_weights(layers=9, rows=4)


def quantize_to_all_types(source, type_names, *options):
    """Write one quant with all of `type_names`, since each process takes seconds to initialize IQ1 and IQ2."""
    matrices = [name for name, values in TENSORS.items() if name.startswith("blk") and values.ndim > 1]
    type_file = source.with_name("types.txt")
    type_file.write_text(
        "".join(f"{name}={type_name}\n" for name, type_name in zip(matrices, cycle(type_names), strict=False))
    )
    quant = quantize_model(source, source.with_name("quant.gguf"), "Q4_K_S", "--tensor-type-file", type_file, *options)
    tensors_by_type = {tensor.tensor_type.name: tensor.name for tensor in gguf.GGUFReader(quant).tensors}
    assert tensors_by_type.keys() >= set(type_names)
    return quant, tensors_by_type


@pytest.fixture(scope="module")
def imatrix_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weighed")
    source, imatrix = (write_source(directory / "source.gguf", TENSORS), write_imatrix(directory / "im.gguf", TENSORS))
    return (
        source,
        imatrix,
        *quantize_to_all_types(source, f"{PLAIN_TYPES} {IMATRIX_TYPES}".split(), "--imatrix", imatrix),
    )


def assert_derives(outcome, tensors=TENSORS):
    assert outcome.exit_code == 0, outcome.get_checks("mismatch") + outcome.get_checks("unchecked")
    assert outcome.get_target_set("ok") >= set(tensors)


@pytest.mark.parametrize("type_name", ["BF16", "F16", "F32"])
def test_derives_all_types_without_imatrix(tmp_path, type_name):
    source = write_source(tmp_path / "source.gguf", TENSORS, type_name)
    quant, _ = quantize_to_all_types(source, [*PLAIN_TYPES.split(), "BF16"])
    assert_derives(run_derives(quant, source))


def test_derives_all_types_with_per_expert_imatrix(imatrix_files):
    source, imatrix, quant, _ = imatrix_files
    outcome = run_derives(quant, source, "--imatrix", imatrix)
    assert_derives(outcome)
    assert outcome.get_actual("token_embd.weight") == "BF16 to Q4_K"
    assert outcome.get_actual("output.weight") == "BF16 to Q6_K with the imatrix"
    assert outcome.get_actual("blk.0.attn_norm.weight") == "F32, copied"


def test_reports_one_changed_block_per_type(imatrix_files, tmp_path):
    source, imatrix, quant, tensors_by_type = imatrix_files
    changed = shutil.copy(quant, tmp_path / "changed.gguf")
    for type_name, name in tensors_by_type.items():
        length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1]
        map_tensor_rows(changed, name)[-1, -length:] ^= 0x55
    outcome = run_derives(changed, source, "--imatrix", imatrix)
    assert outcome.exit_code == 1
    assert outcome.get_target_set() == set(tensors_by_type.values())
    assert {outcome.get_mismatch(name)[:2] for name in tensors_by_type.values()} == {(MismatchCause.CHANGED, 1)}


def write_b11434_files(directory, variant):
    """Write an IQ1_M by llama.cpp b11434 and its source. Return the arguments of `derives`.

    The fixture has eight BF16 rows of seeded weights, importances with outliers, and the output of b11434's
    ggml_quantize_chunk (-ffp-contract=off) for those rows, `weighted` by the importances and `unweighted`.
    """
    fixture = np.load(Path(__file__).with_name("fixtures") / "iq1_m_b11434.npz")
    for name, ggml_type in (("source", "BF16"), (variant, "IQ1_M")):
        writer = gguf.GGUFWriter(directory / f"{name}.gguf", "llama")
        writer.add_tensor(QUERY, fixture[name], raw_dtype=gguf.GGMLQuantizationType[ggml_type])
        save_gguf(writer)
    imatrix_path = write_imatrix(directory / "imatrix.gguf", {QUERY: np.empty((8, 512))})
    map_tensor_rows(imatrix_path, f"{QUERY}.in_sum2").view("f4")[:] = fixture["importance"]
    map_tensor_rows(imatrix_path, f"{QUERY}.counts").view("f4")[:] = 1
    options = ["--imatrix", imatrix_path] if variant == "weighted" else []
    return directory / f"{variant}.gguf", directory / "source.gguf", *options


@pytest.mark.parametrize("variant", ["weighted", "unweighted"])
def test_iq1_m_of_a_newer_llama_cpp_is_attributed_to_the_version(tmp_path, variant):
    outcome = run_derives(*write_b11434_files(tmp_path, variant), env={"PATH": ""})
    assert (outcome.exit_code, outcome.get_target_set("unchecked")) == (3, {QUERY})
    assert (f"{variant}.gguf", QuantizationCode.VERSION_CHANGE, "IQ1_M") in outcome.get_targets("note")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["weighted", "unweighted"])
def test_iq1_m_of_a_newer_llama_cpp_derives_with_its_pin(tmp_path, variant):
    arguments = (*write_b11434_files(tmp_path, variant), "--llama-cpp", "b11434")
    assert_derives(run_derives(*arguments), [QUERY])
    map_tensor_rows(arguments[0], QUERY)[0, 8] ^= 1
    assert run_derives(*arguments).exit_code == 1


def test_missing_imatrix_is_no_mismatch_in_any_type(imatrix_files):
    source, _, quant, tensors_by_type = imatrix_files
    outcome = run_derives(quant, source)
    assert outcome.exit_code == 3
    for type_name in ("Q4_0", "Q2_K", "IQ4_NL", *IMATRIX_TYPES.split()):
        assert outcome.stats[tensors_by_type[type_name]].cause is MismatchCause.NEEDS_IMATRIX
    assert outcome.get_target_set("ok") >= {
        tensors_by_type[type_name] for type_name in ("Q8_0", "TQ1_0", "MXFP4", "F16")
    }


def test_detects_other_weights_without_imatrix(imatrix_files, tmp_path):
    _, _, quant, _ = imatrix_files
    outcome = run_derives(quant, write_source(tmp_path / "other.gguf", generate_weights(seed=1, layers=9, rows=4)))
    assert outcome.get_target_set() == TENSORS.keys()


def test_accepts_legacy_imatrix_format(tmp_path):
    tensors = generate_weights()
    source = write_source(tmp_path / "source.gguf", tensors)
    dat = convert_to_dat(write_imatrix(tmp_path / "imatrix.gguf", tensors), source)
    quant = quantize_model(source, tmp_path / "quant.gguf", "Q4_K_M", "--imatrix", dat)
    assert_derives(run_derives(quant, source, "--imatrix", dat), tensors)


def test_derives_requantized_model(tmp_path):
    tensors = generate_weights()
    q8_0 = write_source(tmp_path / "q8_0.gguf", tensors, "Q8_0")
    assert_derives(run_derives(q8_0, write_source(tmp_path / "f32.gguf", tensors, "F32")), tensors)
    assert_derives(run_derives(quantize_model(q8_0, tmp_path / "q4.gguf", "Q4_0", "--allow-requantize"), q8_0), tensors)


@pytest.mark.slow
@pytest.mark.parametrize("file_type", FILE_TYPES.split())
def test_file_type_derives_and_bit_flip_fails(tmp_path, file_type):
    tensors = generate_weights(layers=2)
    source, imatrix = write_source(tmp_path / "s.gguf", tensors), write_imatrix(tmp_path / "i.gguf", tensors)
    quant = quantize_model(source, tmp_path / "quant.gguf", file_type, "--imatrix", imatrix)
    assert_derives(run_derives(quant, source, "--imatrix", imatrix), tensors)
    map_tensor_rows(quant, "blk.1.ffn_up_exps.weight")[-1, 8] ^= 1
    assert run_derives(quant, source, "--imatrix", imatrix).get_target_set() == {"blk.1.ffn_up_exps.weight"}
