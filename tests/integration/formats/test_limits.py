import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from benchmarks.timing import time_command
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.header import PrefixBuffer
from samebits._verify.formats.reader import read_header
from samebits._verify.storage.base import MemorySource
from tests.support.cli import ROOT, run_samebits
from tests.support.raw import (
    ARRAY,
    STRING,
    UINT8,
    UINT32,
    encode_array,
    encode_field,
    encode_gguf,
    encode_safetensors,
    encode_string,
    encode_tensor_info,
)

MIB = 1 << 20
HUGE = 1 << 62


def build_nested_array(depth):
    return encode_array(ARRAY, 1) * depth + encode_array(UINT8, 0)


def build_many_tensors(count, last):
    return encode_gguf(entries=[*(encode_tensor_info(f"t{n}", [1] * 8, 0, 4 * n) for n in range(count)), last])


# Each key has the name of a case, and a pattern for the entry and the limit that its error must name.
GGUFS = {
    ("tensor count", "tensor count .* 50,000"): lambda: encode_gguf(counts=(HUGE, 0)),
    ("key count", "key count .* 10,000"): lambda: encode_gguf(counts=(0, HUGE)),
    ("name length", "65,535"): lambda: encode_gguf([struct.pack("<Q", HUGE)]),
    ("array past the end", "key k: .* byte 64"): lambda: encode_gguf(
        [encode_field("k", ARRAY, encode_array(UINT32, HUGE))]
    ),
    ("array length", "key k: .* 3,000,000"): lambda: encode_gguf(
        [encode_field("k", ARRAY, encode_array(STRING, HUGE))]
    ),
    ("array nesting", "nesting .* 8"): lambda: encode_gguf([encode_field("k", ARRAY, build_nested_array(100_000))]),
    ("dimension count", "dimension count .* 8"): lambda: encode_gguf(
        entries=[encode_string("t") + struct.pack("<I", 1 << 31)]
    ),
    ("header size", "64 MiB"): lambda: encode_gguf([encode_field("k", STRING, encode_string(bytes(65 * MIB)))]),
    ("total strings", "key last: .* 3,000,000"): lambda: encode_gguf(
        [
            encode_field("k", ARRAY, encode_array(STRING, 2_900_000, encode_string("x" * 14) * 2_900_000)),
            encode_field("last", ARRAY, encode_array(STRING, 200_000)),
        ]
    ),
    ("total nested arrays", "key inner: .* 3,000,000"): lambda: encode_gguf(
        [
            encode_field("k", ARRAY, encode_array(ARRAY, 99_000, encode_array(UINT8, 0) * 99_000)),
            encode_field("inner", ARRAY, encode_array(ARRAY, 9_000)),
        ]
    ),
    ("duplicate tensor", "tensor t0"): lambda: build_many_tensors(49_999, encode_tensor_info("t0", [1])),
    ("total name bytes", " 4 MiB"): lambda: encode_gguf(
        [encode_field(b"%d" % n + "😀".encode() + b"\xff" * 65_000, UINT8, b"\0") for n in range(1000)],
        counts=(0, 1001),
    ),
    ("total value bytes", " 4 MiB"): lambda: encode_gguf(
        [encode_field(f"k{n}", STRING, encode_string("😀" + "x" * 130_000)) for n in range(500)], counts=(0, 501)
    ),
}
SAFETENSORS = {
    ("header past the end", "byte 10"): lambda: struct.pack("<Q", HUGE) + b"{}",
    ("header size", "96 MiB"): lambda: struct.pack("<Q", 96 * MIB) + bytes(96 * MIB),
    ("nesting", "nested"): lambda: encode_safetensors(b"[" * 100_000),
    ("array count", "1,000,000"): lambda: encode_safetensors(b"[" + b"[]," * 4_100_000 + b"0]"),
    ("number count", "1,000,000"): lambda: encode_safetensors(b"[" + b"0," * 14_100_000 + b"0]"),
    ("string count", "1,000,000"): lambda: encode_safetensors('["😀",'.encode() + b'"ab",' * 7_100_000 + b"0]"),
}
CASES = [
    pytest.param(name, pattern, build_content, id=f"{name} {case}")
    for name, cases in {"m.gguf": GGUFS, "m.safetensors": SAFETENSORS}.items()
    for (case, pattern), build_content in cases.items()
]
_READ_HEADER_SCRIPT = """
import re, sys
from pathlib import Path
from samebits._verify.formats.header import CorruptHeaderError, PrefixBuffer
from samebits._verify.formats.reader import get_file_format, read_header
from samebits._verify.storage.local import LocalFile
try:
    read_header(PrefixBuffer(LocalFile(Path(sys.argv[1]))), get_file_format(sys.argv[1]))
except CorruptHeaderError as error:
    sys.exit(0 if re.search(sys.argv[2], error.reason) else error.reason)
sys.exit("accepted")
"""


@pytest.mark.parametrize(("name", "pattern", "build_content"), CASES)
def test_rejects_oversized_header_with_bounded_memory(tmp_path, monkeypatch, name, pattern, build_content):
    monkeypatch.chdir(ROOT)
    (path := tmp_path / name).write_bytes(build_content())
    usage = time_command([sys.executable, "-c", _READ_HEADER_SCRIPT, path, pattern], max_runs=1)
    path.unlink()
    # The CLI's own imports add under 50 MB.
    assert usage.megabytes < 150


def test_limit_error_is_one_line_with_the_file_name(tmp_path):
    (tmp_path / "bomb.gguf").write_bytes(encode_gguf(counts=(HUGE, 0)))
    outcome = run_samebits("manifest", tmp_path, "-o", tmp_path / "manifest.json")
    assert outcome.exit_code == 2
    assert outcome.stderr.count("\n") == 1
    assert "bomb.gguf" in outcome.stderr
    assert "50,000" in outcome.stderr


def test_safetensors_header_of_a_large_moe_shard_is_read():
    """The tensor count is that of a published NVFP4 shard. Some writers add a metadata key per tensor."""
    names = [f"model.layers.{index // 4096}.mlp.experts.{index}.weight_scale" for index in range(124_468)]
    tensors, metadata = dict.fromkeys(names, np.ones((1, 1), np.uint8)), dict.fromkeys(names, "nvfp4")
    header = read_header(PrefixBuffer(MemorySource("shard", safetensors.numpy.save(tensors, metadata))), "safetensors")
    assert header.size > 8 * MIB
    assert {tensor.name for tensor in header.tensors} == {field.key for field in header.fields} == set(names)


def test_oversized_manifest_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("samebits._verify.release.recorder.LIMITS", replace(LIMITS, manifest_bytes=100))
    (tmp_path / "weights.bin").write_text("weights")
    assert run_samebits("manifest", tmp_path, "-o", tmp_path / "manifest.json").exit_code == 2
    assert not (tmp_path / "manifest.json").exists()
