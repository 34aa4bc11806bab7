import shutil

import gguf
import numpy as np
import pytest

from samebits._verify.core.codes.files import FileCode
from samebits._verify.core.codes.quantization import QuantizationCode
from samebits._verify.quantization.stats import MismatchCause
from tests.support.cli import run_samebits
from tests.support.models import write_gguf
from tests.support.quants import (
    generate_weights,
    map_tensor_rows,
    quantize_model,
    run_derives,
    run_reference_tool,
    write_imatrix,
    write_source,
)

TENSORS = generate_weights()
QUERY = "blk.0.attn_q.weight"


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source.gguf", TENSORS)


@pytest.fixture
def quant(source):
    return quantize_model(source, source.with_name("quant.gguf"), "Q4_K_M")


@pytest.fixture
def imatrix(tmp_path):
    return write_imatrix(tmp_path / "imatrix.gguf", TENSORS)


@pytest.fixture
def imatrix_quant(source, imatrix):
    return quantize_model(source, source.with_name("weighed.gguf"), "Q4_K_M", "--imatrix", imatrix)


def is_near_source(stats):
    return stats.cause is MismatchCause.CHANGED and stats.is_mostly_mismatched and not stats.is_mostly_far


def test_changed_chat_template_is_only_mismatch(quant, tmp_path):
    outcome = run_derives(quant, write_source(tmp_path / "honest.gguf", TENSORS, template="{{ honest }}"))
    assert outcome.exit_code == 1
    (check,) = outcome.get_checks("mismatch")
    assert (check["code"], check["target"]) == (FileCode.KEY, "tokenizer.chat_template")
    assert (check["expected"], check["actual"]) == ("{{ honest }}", "{{ messages }}")


def test_reports_added_key(source, tmp_path):
    added = ("--override-kv", "llama.rope.freq_base=float:5")
    outcome = run_derives(quantize_model(source, tmp_path / "quant.gguf", "Q8_0", *added), source)
    assert outcome.get_target_set() == {"llama.rope.freq_base"}


def test_reports_missing_extra_and_reshaped_tensors(quant, tmp_path):
    tensors = TENSORS | {"blk.0.attn_q.bias": np.ones(8, np.float32), QUERY: TENSORS[QUERY].reshape(16, 256)}
    del tensors["output.weight"]
    outcome = run_derives(quant, write_source(tmp_path / "other.gguf", tensors))
    assert {check["target"]: (check["expected"], check["actual"]) for check in outcome.get_checks("mismatch")} == {
        "output.weight": ("(absent)", "shape [512, 8]"),
        "blk.0.attn_q.bias": ("shape [8]", "(absent)"),
        QUERY: ("shape [256, 16]", "shape [512, 8]"),
    }


def test_reports_changed_copied_tensor(source, quant):
    map_tensor_rows(quant, "blk.0.attn_norm.weight")[0, 4] ^= 1
    assert run_derives(quant, source).get_mismatch("blk.0.attn_norm.weight") == (MismatchCause.CHANGED, 1, 512, 0)


def test_slight_fine_tune_is_mismatch(quant, tmp_path):
    tuned = TENSORS[QUERY] * np.random.default_rng(0).normal(1, 0.005, TENSORS[QUERY].shape).astype(np.float32)
    outcome = run_derives(quant, write_source(tmp_path / "tuned.gguf", TENSORS | {QUERY: tuned}))
    assert outcome.get_target_set() == {QUERY}
    assert is_near_source(outcome.stats[QUERY])


def test_distinguishes_missing_imatrix_from_other_weights(imatrix_quant, source, imatrix, tmp_path):
    outcome = run_derives(imatrix_quant, source)
    assert outcome.exit_code == 3
    assert outcome.stats[QUERY].cause is MismatchCause.NEEDS_IMATRIX
    assert str(imatrix)[:127] in outcome.get_actual(QUERY)
    assert "token_embd.weight" in outcome.get_target_set("ok")

    other = write_source(tmp_path / "other.gguf", TENSORS | {QUERY: generate_weights(seed=1)[QUERY]})
    outcome = run_derives(imatrix_quant, other)
    assert outcome.get_target_set() == {QUERY}
    assert outcome.stats[QUERY].cause is MismatchCause.OTHER_WEIGHTS


def test_missing_imatrix_does_not_mask_unweighted_mismatch(imatrix_quant, source):
    map_tensor_rows(imatrix_quant, "token_embd.weight")[5, 100] ^= 1
    assert run_derives(imatrix_quant, source).get_target_set() == {"token_embd.weight"}


def test_suggests_wrong_imatrix(imatrix_quant, source, tmp_path):
    outcome = run_derives(imatrix_quant, source, "--imatrix", write_imatrix(tmp_path / "wrong.gguf", TENSORS, seed=1))
    assert outcome.exit_code == 1
    assert is_near_source(outcome.stats[QUERY])


def test_derives_tensors_excluded_from_imatrix(source, imatrix, tmp_path):
    options = ("--imatrix", imatrix, "--exclude-weights", "attn_q")
    outcome = run_derives(quantize_model(source, tmp_path / "q.gguf", "Q4_K_M", *options), source, "--imatrix", imatrix)
    assert outcome.exit_code == 0
    assert [name for name, stats in outcome.stats.items() if stats.is_unweighted] == [QUERY]
    assert ("q.gguf", QuantizationCode.IMATRIX_EXCLUSION, QUERY) in outcome.get_targets("note")


def test_rejects_imatrix_of_another_model(imatrix_quant, source, tmp_path):
    narrow = write_imatrix(tmp_path / "narrow.gguf", {QUERY: np.ones((2, 256))})
    outcome = run_derives(imatrix_quant, source, "--imatrix", narrow)
    assert outcome.exit_code == 2
    assert all(value in outcome.stderr for value in ("narrow.gguf", QUERY, "256", "512"))


def test_derives_split_model_from_any_shard(source, tmp_path):
    run_reference_tool("llama-gguf-split", "--split-max-tensors", 4, source, tmp_path / "source")
    quantize_model(tmp_path / "source-00001-of-00003.gguf", tmp_path / "quant", "Q8_0", "--keep-split")
    shard = tmp_path / "quant-00002-of-00003.gguf"
    for source_path in (source, tmp_path / "source-00003-of-00003.gguf"):
        outcome = run_derives(shard, source_path)
        assert outcome.exit_code == 0
        assert outcome.get_target_set("ok") >= TENSORS.keys()
    map_tensor_rows(tmp_path / "quant-00003-of-00003.gguf", "output.weight")[0, 9] ^= 0x40
    assert run_derives(shard, source).get_target_set() == {"output.weight"}


@pytest.mark.parametrize("jobs", [1, 3])
def test_compares_every_row_of_large_tensor(tmp_path, jobs):
    row_count = 17_000
    values = np.random.default_rng(0).standard_normal((row_count, 544), np.float32)
    source = write_source(tmp_path / "source.gguf", {QUERY: values}, "F32")
    quant = write_source(tmp_path / "quant.gguf", {QUERY: values}, "Q8_0")
    assert run_derives(quant, source, "--jobs", jobs).exit_code == 0
    map_tensor_rows(quant, QUERY)[20:, -1] ^= 0x40
    outcome = run_derives(quant, source, "--jobs", jobs)
    assert outcome.get_mismatch(QUERY) == (MismatchCause.CHANGED, row_count - 20, row_count * 17, 20)
    assert all(number in outcome.get_actual(QUERY) for number in ("16,980", "289,000", " 20"))


def test_rejects_non_finite_source(source, tmp_path):
    quant = quantize_model(source, tmp_path / "quant.gguf", "IQ3_S")
    map_tensor_rows(source, QUERY)[3, :2] = 0xFF
    outcome = run_derives(quant, source)
    assert outcome.exit_code == 2
    assert "source.gguf" in outcome.stderr and QUERY in outcome.stderr


def test_unsupported_types_are_unchecked(tmp_path):
    source = write_gguf(tmp_path / "source.gguf", {"counts": np.ones(8, np.float32)})
    quant = write_gguf(tmp_path / "quant.gguf", {"counts": np.ones(8, np.int32)})
    outcome = run_derives(quant, source)
    assert outcome.exit_code == 3
    assert outcome.get_target_set("unchecked") == {"counts", QuantizationCode.DERIVATION}
    assert "I32" in outcome.get_actual("counts")

    content = bytearray(quant.read_bytes())
    content[content.index(b"counts") + len("counts") + 4 + 8] = 99
    quant.write_bytes(content)
    assert "type 99" in run_derives(quant, source).get_actual("counts")


def test_model_without_tensors_is_incomplete(tmp_path):
    empty = write_gguf(tmp_path / "empty.gguf", {})
    assert run_derives(empty, empty).exit_code == 3


def test_copy_names_no_quantizer_build(quant, tmp_path):
    outcome = run_derives(shutil.copy(quant, tmp_path / "copy.gguf"), quant)
    assert outcome.exit_code == 0
    assert "FMA" not in outcome.get_actual(QuantizationCode.QUANTIZER)


def test_error_names_incomparable_file(source, quant, tmp_path):
    big = write_gguf(tmp_path / "big.gguf", {"a": np.ones(8, np.float32)}, endianess=gguf.GGUFEndian.BIG)
    (cut := tmp_path / "cut.gguf").write_bytes(quant.read_bytes()[:-100])
    for arguments, code, expected_text in (
        ((big, "--from", source), 3, "big.gguf"),
        ((cut, "--from", source), 2, "cut.gguf"),
        ((quant, "--from", tmp_path / "absent.gguf"), 2, "absent.gguf"),
        ((quant, "--from", source, "--imatrix", source), 2, "source.gguf"),
        ((quant, "--from", source, "--seed", 1), 2, "--sample"),
    ):
        outcome = run_samebits("derives", *arguments)
        assert (outcome.exit_code, expected_text in outcome.stderr) == (code, True), outcome.stderr


def test_notes_trailing_bytes(quant, source):
    quant.write_bytes(quant.read_bytes() + b"x" * 100_000)
    assert "100,000" in run_derives(quant, source).get_actual(QuantizationCode.STRAY_BYTES)
