import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._verify.core.codes.files import FileCode
from samebits._verify.formats.ggml_types import BY_NUMBER
from samebits._verify.formats.header import CorruptHeaderError, PrefixBuffer
from samebits._verify.formats.reader import load_gguf_header, read_header
from samebits._verify.storage.base import MemorySource
from tests.support.cli import run_samebits
from tests.support.gguf_reference import assert_matches_gguf_package
from tests.support.models import write_gguf, write_llama
from tests.support.raw import encode_gguf, encode_tensor_info

TENSORS = {"blk.1.größe": np.arange(6, dtype="f4").reshape(2, 3), "blk.0.重み": np.ones(5, "f2")}
FIELDS = {"名前": "größe 😀", "words": [f"mot-é{n}" for n in range(40)], "scale": 0.5, "on": True}


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("endianess", gguf.GGUFEndian)
@pytest.mark.parametrize("version", [2, 3])
def test_versions_byte_orders_alignments_and_multi_byte_strings(tmp_path, version, endianess, alignment):
    path = write_gguf(tmp_path / "m.gguf", TENSORS, FIELDS, alignment=alignment, endianess=endianess)
    content = path.read_bytes()
    path.write_bytes(content[:4] + version.to_bytes(4, endianess.name.lower()) + content[8:])
    assert_matches_gguf_package(path)
    assert load_gguf_header(path).byte_order == endianess.name.lower()


_SCALARS = (
    st.text(min_size=1),
    st.integers(-(2**31), 2**31 - 1),
    st.floats(width=32, allow_nan=False, allow_infinity=False),
    st.booleans(),
)
_VALUES = st.one_of(*_SCALARS, *(st.lists(strategy, min_size=1, max_size=30) for strategy in _SCALARS))


@given(fields=st.dictionaries(st.text(min_size=1).map("x.{}".format), _VALUES, max_size=6))
def test_arbitrary_fields_match_gguf_package(tmp_path_factory, fields):
    assert_matches_gguf_package(write_gguf(tmp_path_factory.getbasetemp() / "any.gguf", TENSORS, fields))


def test_type_sizes_match_gguf_package():
    for ggml_type, sizes in gguf.GGML_QUANT_SIZES.items():
        # The package still gives Q8_1 two float32 fields, which ggml has changed to float16.
        if ggml_type.name != "Q8_1":
            assert BY_NUMBER[ggml_type.value][1:] == (ggml_type.name, *sizes)


@pytest.mark.parametrize(
    ("content", "detail"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5\n", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><html><title>403</title>", "HTML"),
        (b'{"error":"Invalid username or password."}', "Invalid username"),
        (b"Entry not found", "Entry not found"),
        (b"", "empty"),
        (bytes(100), "zeros"),
        (b"PK\3\4" + bytes(40), "zip"),
    ],
)
@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_wrong_file_type_is_identified(tmp_path, name, content, detail):
    (tmp_path / name).write_bytes(content)
    outcome = run_samebits("manifest", tmp_path, "-o", tmp_path / "manifest.json")
    assert outcome.exit_code == 2
    assert name in outcome.stderr
    assert detail in outcome.stderr


def test_truncation_reports_missing_bytes_and_tensor(tmp_path):
    path = write_llama(tmp_path / "m.gguf")
    run_samebits("manifest", tmp_path, "-o", tmp_path / "manifest.json")
    size, tensor = path.stat().st_size, gguf.GGUFReader(path).tensors[5]
    name, end = tensor.name, tensor.data_offset + 100
    path.write_bytes(path.read_bytes()[:end])
    outcome = run_samebits("verify", tmp_path / "manifest.json")
    assert outcome.exit_code == 1
    assert f"{size - end:,}" in outcome.stdout and name in outcome.stdout


def test_unknown_tensor_type_is_hashed_and_reordered(tmp_path):
    (directory := tmp_path / "model").mkdir()
    unknown_data, f32_data = bytes(range(64)), struct.pack("<8f", *range(8))
    (directory / "m.gguf").write_bytes(
        encode_gguf(
            [],
            [encode_tensor_info("blk.1.a", [99], 77), encode_tensor_info("blk.0.a", [8], 0, 64)],
            unknown_data + f32_data,
        )
    )
    assert run_samebits("reorder", directory / "m.gguf", tmp_path / "ordered.gguf").exit_code == 0
    assert (tmp_path / "ordered.gguf").read_bytes().endswith(f32_data + unknown_data)
    assert [tensor.type for tensor in load_gguf_header(tmp_path / "ordered.gguf").tensors] == ["F32", "type 77"]

    run_samebits("manifest", directory, "-o", tmp_path / "manifest.json")
    (directory / "m.gguf").write_bytes((directory / "m.gguf").read_bytes().replace(unknown_data, unknown_data[::-1]))
    outcome = run_samebits("verify", tmp_path / "manifest.json", "--files", directory, "--json")
    assert {target for _, code, target in outcome.get_targets() if code == FileCode.TENSOR} == {"blk.1.a"}


@pytest.mark.parametrize(
    ("content", "detail"),
    [
        (encode_gguf(version=1), "version 1"),
        (encode_gguf([], [encode_tensor_info("a", [8]), encode_tensor_info("b", [8], 0, 16)], bytes(64)), "a and b"),
        (encode_gguf([], [encode_tensor_info("a", [33], 8)], bytes(64)), r"\[33\].*Q8_0"),
    ],
)
def test_rejects_invalid_header(content, detail):
    with pytest.raises(CorruptHeaderError, match=detail):
        read_header(PrefixBuffer(MemorySource("m.gguf", content)), "gguf")
