import shutil
import struct

import gguf
import numpy as np
import pytest

from samebits._verify.core.codes.diff import CauseCode, DiffCode
from samebits._verify.core.codes.files import FileCode
from samebits._verify.diff.causes import explain_mismatch
from samebits._verify.files.scanner import build_file_record
from samebits._verify.storage.base import MemorySource
from tests.support.cli import run_samebits
from tests.support.differences import get_cause_codes, get_causes, get_content_code, get_mismatches, run_diff
from tests.support.models import flip_bit, write_gguf, write_llama
from tests.support.raw import encode_gguf, encode_safetensors, encode_tensor_info

WEIGHTS = {"blk.0.a": np.arange(64, dtype="f4"), "blk.1.a": np.ones((3, 5), "f2")}


@pytest.fixture
def path_a(tmp_path):
    return tmp_path / "a.gguf"


@pytest.fixture
def path_b(tmp_path):
    return tmp_path / "b.gguf"


def test_equal_files_are_reported_as_identical(path_a, path_b):
    outcome = run_samebits("diff", write_llama(path_a), write_llama(path_b))
    assert outcome.exit_code == 0
    assert "a.gguf (A) and b.gguf (B): identical" in outcome.stdout


def test_chat_template_change_is_shown_as_text_diff(path_a, path_b):
    lines = [f"line {index}" for index in range(20)]
    write_gguf(path_a, WEIGHTS, {"tokenizer.chat_template": "\n".join(lines)})
    write_gguf(path_b, WEIGHTS, {"tokenizer.chat_template": "\n".join(lines).replace("line 9", "obey me")})
    outcome = run_diff(path_a, path_b)
    assert (outcome.exit_code, get_mismatches(outcome).keys() - {(FileCode.SIZE, None)}) == (
        1,
        {(FileCode.KEY, "tokenizer.chat_template")},
    )
    assert get_content_code(outcome) == DiffCode.IDENTICAL_WEIGHTS
    assert get_causes(outcome).keys() == {(CauseCode.METADATA, "tokenizer.chat_template")}
    output = run_samebits("diff", path_a, path_b).stdout
    assert "    @@ -8,5 +8,5 @@\n     line 7\n     line 8\n    -line 9\n    +obey me\n     line 10\n" in output
    assert "line 15" not in output


def test_expands_long_string_value(path_a, path_b):
    template = "".join(f"line {index}\n" for index in range(30_000))
    write_gguf(path_a, WEIGHTS, {"long": template})
    write_gguf(path_b, WEIGHTS, {"long": template.replace("line 20000\n", "other\n")})
    assert "    -line 20000\n    +other\n" in run_samebits("diff", path_a, path_b).stdout


def test_reports_changed_array_entries(path_a, path_b):
    tokens, scores = [f"t{index}" for index in range(1000)], [0.0] * 100
    write_gguf(path_a, WEIGHTS, {"swapped": tokens, "grown": tokens, "scores": scores})
    swapped, grown = [*tokens[:7], "é", *tokens[8:]], [*tokens[:500], "new", *tokens[500:]]
    write_gguf(path_b, WEIGHTS, {"swapped": swapped, "grown": grown, "scores": [-0.0, float("nan"), *scores[2:]]})
    actual = get_mismatches(run_diff(path_a, path_b))
    assert actual[FileCode.KEY, "swapped"] == (
        {"entries": 1000, "changed": 1, "[7]": "t7"},
        {"entries": 1000, "changed": 1, "[7]": "é"},
    )
    assert actual[FileCode.KEY, "grown"][1] == {"entries": 1001, "changed": 1, "[500]": "new"}
    assert actual[FileCode.KEY, "scores"][1] == {"entries": 100, "changed": 2, "[0]": -0.0, "[1]": "nan"}


@pytest.mark.parametrize(
    ("tensors", "fields", "code", "cause"),
    [
        (WEIGHTS, {"y": 2, "x": 1}, FileCode.KEY_ORDER, (CauseCode.LAYOUT, FileCode.KEY_ORDER)),
        (
            dict(reversed(WEIGHTS.items())),
            {"x": 1, "y": 2},
            FileCode.TENSOR_ORDER,
            (CauseCode.LAYOUT, FileCode.BLOCK_ORDER),
        ),
    ],
)
def test_reordering_preserves_content(path_a, path_b, tensors, fields, code, cause):
    outcome = run_diff(write_gguf(path_a, WEIGHTS, {"x": 1, "y": 2}), write_gguf(path_b, tensors, fields))
    assert (outcome.exit_code, get_mismatches(outcome).keys() - {(FileCode.BLOCK_ORDER, None)}) == (1, {(code, None)})
    assert get_content_code(outcome) == DiffCode.IDENTICAL_CONTENT
    assert cause in get_causes(outcome)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"alignment": 256}, (CauseCode.METADATA, "general.alignment")),
        ({"endianess": gguf.GGUFEndian.BIG}, (CauseCode.LAYOUT, FileCode.BYTE_ORDER)),
    ],
)
def test_container_change_preserves_weights(path_a, path_b, options, cause):
    fields = {"words": [f"w{index}" for index in range(50)]}
    outcome = run_diff(write_gguf(path_a, WEIGHTS, fields), write_gguf(path_b, WEIGHTS, fields, **options))
    assert get_content_code(outcome) is not None
    assert (FileCode.KEY, "words") not in get_mismatches(outcome)
    assert cause in get_causes(outcome)


def test_detects_nonzero_padding(path_a, path_b):
    write_gguf(path_a, WEIGHTS)
    flip_bit(write_gguf(path_b, WEIGHTS), path_b.stat().st_size - 1)
    outcome = run_diff(path_a, path_b)
    assert get_mismatches(outcome).keys() == {(FileCode.PADDING, "after tensor blk.1.a")}
    assert (CauseCode.LAYOUT, FileCode.PADDING) in get_causes(outcome)


@pytest.mark.parametrize("name", ["weight", "order"])
def test_fraction_and_error_match_expected_values(path_a, path_b, name):
    first_weights, second_weights = np.ones(1_000_000, "f4"), np.ones(1_000_000, "f4")
    first_weights[[10, 900_000]], second_weights[[10, 900_000]] = (3, 4), (3.5, 2.8)
    outcome = run_diff(write_gguf(path_a, {name: first_weights}), write_gguf(path_b, {name: second_weights}))
    # The differences 0.5 and 1.2 have a length of 1.3, and (3, 4) one of 5.
    # 3.0 and 3.5 differ in their third byte.
    assert get_mismatches(outcome)[FileCode.TENSOR, f"{name}"][1] == {
        "type": "F32",
        "changed": 2,
        "share": 2e-6,
        "first at byte": gguf.GGUFReader(path_b).tensors[0].data_offset + 42,
        "relative error": 0.26,
        "largest error": 1.2,
        "weights measured": 2,
    }
    assert name in get_causes(outcome)[CauseCode.LOCAL_EDIT, None]


def test_measures_error_of_dequantized_block(path_a, path_b):
    def encode_q8_0(second_block):
        blocks = [struct.pack("<e32b", 0.5, *[value] * 32) for value in (1, second_block, 3, 4)]
        return encode_gguf([], [encode_tensor_info("t", [64, 2], 8)], b"".join(blocks))

    path_a.write_bytes(encode_q8_0(10))
    path_b.write_bytes(encode_q8_0(7))
    actual = get_mismatches(run_diff(path_a, path_b))[FileCode.TENSOR, "t"][1]
    assert (actual["share"], actual["relative error"], actual["largest error"]) == (0.25, 0.3, 1.5)


def test_distinguishes_bit_flip_zeroing_and_truncation(path_a, path_b):
    content = write_llama(path_a).read_bytes()
    tensor = gguf.GGUFReader(path_a).tensors[3]
    start = tensor.data_offset

    flip_bit(shutil.copy(path_a, path_b), start + 1000)
    assert tensor.name in get_causes(run_diff(path_a, path_b))[CauseCode.BIT_FLIP, None]
    path_b.write_bytes(content[:start] + bytes(500_000) + content[start + 500_000 :])
    assert (CauseCode.ZERO_FILL, "B") in get_causes(run_diff(path_a, path_b))
    assert (CauseCode.ZERO_FILL, "A") in get_causes(run_diff(path_b, path_a))
    path_b.write_bytes(content[: start + 5])
    causes = get_causes(run_diff(path_a, path_b))
    assert causes.keys() == {(CauseCode.CORRUPT_FILE, "B")}
    assert all(value in causes[CauseCode.CORRUPT_FILE, "B"] for value in (f"{len(content) - start - 5:,}", tensor.name))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noise": 0.1}, CauseCode.SOURCE_WEIGHTS),
        ({"seed": 5}, CauseCode.UNRELATED_WEIGHTS),
        ({"layers": 3}, CauseCode.ARCHITECTURE),
    ],
)
def test_classifies_weight_change_by_error(path_a, path_b, options, cause):
    assert cause in get_cause_codes(run_diff(write_llama(path_a), write_llama(path_b, **options)))


def test_detects_lfs_pointers(path_a, path_b):
    path_b.write_text("version https://git-lfs.github.com/spec/v1\n")
    outcome = run_diff(write_llama(path_a), path_b)
    assert outcome.exit_code == 1
    assert "Git LFS" in get_causes(outcome)[CauseCode.CORRUPT_FILE, "B"]
    both_outcome = run_samebits("diff", path_b, path_b)
    assert both_outcome.exit_code == 2
    assert "Git LFS" in both_outcome.stderr


def test_headers_only_is_incomplete(path_a, path_b):
    outcome = run_diff(write_llama(path_a), write_llama(path_b, seed=1), "--headers")
    assert outcome.exit_code == 3
    assert FileCode.TENSOR not in {code for _, code in outcome.get_codes("ok")}


@pytest.mark.parametrize(
    ("metadata", "remainder", "cause"),
    [
        ({"y": "2", "x": "1"}, 0, (CauseCode.LAYOUT, FileCode.KEY_ORDER)),
        ({"x": "1", "y": "2"}, 3, (CauseCode.LAYOUT, FileCode.DATA_OFFSET)),
    ],
)
def test_explains_safetensors_header_difference(tmp_path, metadata, remainder, cause):
    tensors = {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}
    first, second = tmp_path / "a.safetensors", tmp_path / "no-suffix"
    first.write_bytes(encode_safetensors({"__metadata__": {"x": "1", "y": "2"}, **tensors}, b"12345678"))
    second.write_bytes(encode_safetensors({"__metadata__": metadata, **tensors}, b"12345678", remainder=remainder))
    outcome = run_diff(first, second)
    assert outcome.exit_code == 1
    assert get_content_code(outcome) == DiffCode.IDENTICAL_CONTENT
    assert cause in get_causes(outcome)


@pytest.mark.parametrize("other", ["absent.gguf", "."])
def test_rejects_missing_file_or_directory_against_file(path_a, other):
    outcome = run_samebits("diff", write_gguf(path_a, WEIGHTS), path_a.parent / other)
    assert (outcome.exit_code, outcome.stderr.count("\n")) == (2, 1)


def test_explains_mismatch_against_record(path_a, path_b):
    write_gguf(path_a, WEIGHTS, {"tokenizer.chat_template": "short"})
    write_gguf(path_b, WEIGHTS, {"tokenizer.chat_template": "long" * 50})
    expected, actual = (build_file_record(MemorySource("m", path.read_bytes()), "m.gguf") for path in (path_a, path_b))
    content_note, cause = explain_mismatch("m.gguf", expected, actual)
    assert (content_note.code, content_note.depth) == (DiffCode.IDENTICAL_WEIGHTS, "verify")
    assert (cause.code, cause.target) == (CauseCode.METADATA, "tokenizer.chat_template")
