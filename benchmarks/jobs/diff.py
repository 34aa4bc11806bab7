"""`diff` of two large files, and the rejection of a crafted header."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.commands import build_api_command, build_cli_command, time_cli, time_gguf_hash, time_python_startup
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES, PEER_RATIO, Baseline, Row
from benchmarks.timing import time_command
from samebits._verify.formats.reader import load_gguf_header

_GGUF_READER_SCRIPT = "import sys, gguf; gguf.GGUFReader(sys.argv[1])"


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    model = inputs.provide_large_model()
    with inputs.create_scratch_directory() as directory:
        shutil.copyfile(model, copy := directory / "changed.gguf")
        lower_bound, command = (
            Baseline("`cmp`", time_command(["cmp", model, copy])),
            build_cli_command("diff", model, copy),
        )
        yield Row("`diff`, equal files", time_command(command), lower_bound, LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES)
        yield Row(
            "`samebits.diff()` of them",
            time_command(build_api_command("diff", model, copy)),
            lower_bound,
            LOWER_BOUND_RATIO,
            MAX_STREAMING_MEGABYTES,
        )

        _modify_every_tensor(copy)
        timing, peer = time_command(command, exit_code=1), time_gguf_hash("--xxh64", model, copy)
        yield Row("`diff`, every tensor changed", timing, peer, PEER_RATIO, MAX_STREAMING_MEGABYTES)

        reader = Baseline(
            "`GGUFReader` on one of the two", time_command([sys.executable, "-c", _GGUF_READER_SCRIPT, model])
        )
        yield Row("`diff --headers`", time_command([*command, "--headers"], exit_code=3), reader, PEER_RATIO)

        copy.write_bytes(_build_worst_case_header())
        rejection_timing = time_cli("reorder", copy, directory / "unwritten.gguf", exit_code=2)
        yield Row(
            "refusing a header at the limits", rejection_timing, time_python_startup(), None, MAX_STREAMING_MEGABYTES, 1
        )


def _modify_every_tensor(path: Path) -> None:
    with path.open("r+b") as stream:
        stream.seek(load_gguf_header(path).data_offset)
        while chunk := stream.read(1 << 24):
            stream.seek(-len(chunk), 1)
            stream.write((np.frombuffer(chunk, "<u2") ^ 1).tobytes())


def _build_worst_case_header() -> bytes:
    """Return a truncated header with nearly the maximum number of strings."""

    def encode_uint(value: int, length: int = 8) -> bytes:
        return value.to_bytes(length, "little")

    start = (
        b"GGUF"
        + encode_uint(3, 4)
        + encode_uint(0)
        + encode_uint(2)
        + encode_uint(1)
        + b"k"
        + encode_uint(9, 4)
        + encode_uint(8, 4)
    )
    return start + encode_uint(2_999_000) + (encode_uint(14) + b"x" * 14) * 2_999_000
