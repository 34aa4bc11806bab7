import os
import random
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._reproduce.gguf import reorder
from samebits._verify.core.codes.files import FileCode
from samebits._verify.formats.block_order import sort_in_block_order
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256, flip_bit, write_gguf

ORDERED_NAMES = [
    "token_embd.weight",
    "rope_freqs.weight",
    "token_embd_norm.weight",
    "blk.0.ffn_up.weight",
    "blk.0.attn_q.weight",
    "blk.2.attn_q.weight",
    "blk.10.attn_q.weight",
    "output_norm.weight",
    "output.weight",
]
SHUFFLED_NAMES = [ORDERED_NAMES[index] for index in (8, 6, 3, 1, 7, 5, 0, 4, 2)]
FIELDS = {"general.name": "näme ✓", "numbers": list(range(40)), "ratio": 0.1}


def write_model(path, names, **options):
    """Write a GGUF in which each tensor's values and unaligned size depend only on its name."""
    tensors = {name: np.full(random.Random(name).randint(1, 50), len(name), np.float32) for name in names}
    return write_gguf(path, tensors, FIELDS, **options)


def read_tensor_names(path):
    return [tensor.name for tensor in gguf.GGUFReader(path).tensors]


@pytest.mark.parametrize(
    "options", [{}, {"alignment": 8}, {"alignment": 256}, {"endianess": gguf.GGUFEndian.BIG}], ids=str
)
def test_output_equals_file_written_in_block_order(tmp_path, options):
    source = write_model(tmp_path / "in.gguf", SHUFFLED_NAMES, **options)
    outcome = run_samebits("reorder", source, tmp_path / "out.gguf", "--json")
    assert outcome.exit_code == 0
    assert {target for _, code, target in outcome.get_targets("ok") if code == FileCode.TENSOR} == set(ORDERED_NAMES)
    assert compute_sha256(tmp_path / "out.gguf") == compute_sha256(
        write_model(tmp_path / "expected.gguf", ORDERED_NAMES, **options)
    )


def test_in_place_reorder_is_idempotent(tmp_path):
    path = write_model(tmp_path / "model.gguf", SHUFFLED_NAMES)
    for _ in range(2):
        assert run_samebits("reorder", path, path).exit_code == 0
        assert compute_sha256(path) == compute_sha256(write_model(tmp_path / "expected.gguf", ORDERED_NAMES))


def test_order_from_sets_order_within_blocks(tmp_path):
    source, reference = (
        write_model(tmp_path / "in.gguf", sorted(ORDERED_NAMES)),
        write_model(tmp_path / "pattern.gguf", SHUFFLED_NAMES),
    )
    assert run_samebits("reorder", source, tmp_path / "out.gguf", "--order-from", reference).exit_code == 0
    assert read_tensor_names(tmp_path / "out.gguf") == ORDERED_NAMES
    assert run_samebits("reorder", source, reference, "--order-from", reference).exit_code == 2

    outcome = run_samebits(
        "reorder", source, tmp_path / "no.gguf", "--order-from", write_model(reference, ORDERED_NAMES[1:])
    )
    assert (outcome.exit_code, "token_embd.weight" in outcome.stderr) == (2, True)


def test_copies_tensor_of_unknown_type(tmp_path):
    def write_with_unknown_type(path, names):
        content = bytearray(write_model(path, names).read_bytes())
        struct.pack_into("<I", content, content.index(b"blk.2.attn_q.weight") + 19 + 4 + 8, 99)
        path.write_bytes(content)
        return path

    assert (
        run_samebits(
            "reorder", write_with_unknown_type(tmp_path / "in.gguf", SHUFFLED_NAMES), tmp_path / "out.gguf"
        ).exit_code
        == 0
    )
    assert compute_sha256(tmp_path / "out.gguf") == compute_sha256(
        write_with_unknown_type(tmp_path / "expected.gguf", ORDERED_NAMES)
    )


def test_copies_file_without_tensors(tmp_path):
    assert run_samebits("reorder", write_model(tmp_path / "in.gguf", []), tmp_path / "out.gguf").exit_code == 0
    assert compute_sha256(tmp_path / "out.gguf") == compute_sha256(tmp_path / "in.gguf")


@pytest.mark.parametrize(
    ("corrupt", "expected_text"),
    [
        (lambda content: content[:-200], "truncated"),
        (lambda content: content + b"a signature that someone appended" * 2, "66 bytes"),
        (lambda content: b"<html>" + content, "HTML"),
    ],
)
def test_rejects_corrupt_source_and_preserves_target(tmp_path, corrupt, expected_text):
    source = write_model(tmp_path / "in.gguf", SHUFFLED_NAMES)
    source.write_bytes(corrupt(source.read_bytes()))
    (target := tmp_path / "out.gguf").write_text("earlier")
    outcome = run_samebits("reorder", source, target)
    assert (outcome.exit_code, expected_text in outcome.stderr, target.read_text()) == (2, True, "earlier")


@pytest.mark.parametrize(
    ("search_bytes", "changed_name"), [(np.float32(13).tobytes(), "output.weight"), (b"me \xe2", "general.name")]
)
def test_corrupt_copy_is_not_written(tmp_path, monkeypatch, search_bytes, changed_name):
    original_write = reorder._write_reordered

    def write_corrupted(stream, *arguments):
        original_write(stream, *arguments)
        stream.seek(0)
        stream.seek(stream.read().rindex(search_bytes))
        stream.write(b"X")
        stream.flush()

    monkeypatch.setattr(reorder, "_write_reordered", write_corrupted)
    outcome = run_samebits("reorder", write_model(tmp_path / "in.gguf", SHUFFLED_NAMES), tmp_path / "out.gguf")
    assert (outcome.exit_code, changed_name in outcome.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.gguf"]


@given(st.permutations([f"blk.{block}.{part}" for block in (0, 1, 9, 10, 100) for part in "abc"]))
def test_block_order_is_numeric_and_stable(names):
    assert sort_in_block_order(names) == [
        name for block in (0, 1, 9, 10, 100) for name in names if name[:-1] == f"blk.{block}."
    ]


def test_replaces_only_gguf_and_preserves_permissions(tmp_path):
    (source := write_model(tmp_path / "in.gguf", SHUFFLED_NAMES)).chmod(0o600)
    (notes := tmp_path / "notes.txt").write_text("mine")
    os.mkfifo(pipe := tmp_path / "pipe")
    assert [run_samebits("reorder", source, target).exit_code for target in (notes, pipe, source)] == [2, 2, 0]
    assert (notes.read_text(), pipe.is_fifo(), source.stat().st_mode & 0o777) == ("mine", True, 0o600)


def test_overwrites_previous_output_but_not_other_model(tmp_path):
    source, target = write_model(tmp_path / "in.gguf", SHUFFLED_NAMES), tmp_path / "out.gguf"
    assert [run_samebits("reorder", source, target).exit_code for _ in range(2)] == [0, 0]
    flip_bit(target, gguf.GGUFReader(target).tensors[0].data_offset)
    for other in (target, write_model(tmp_path / "more.gguf", [*SHUFFLED_NAMES, "more.weight"])):
        before, outcome = compute_sha256(other), run_samebits("reorder", source, other)
        assert (outcome.exit_code, other.name in outcome.stderr, compute_sha256(other)) == (2, True, before)
