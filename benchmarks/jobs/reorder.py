"""`reorder` of one large file, against a copy followed by `sync`."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import time_cli
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES, Baseline, Row
from benchmarks.timing import time_command

_BASELINE_NAME = "`cp` and `sync`"


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    yield benchmark_reorder("`reorder`", inputs.provide_large_model(), inputs)


def benchmark_reorder(job: str, model: Path, inputs: BenchmarkInputs) -> Row:
    with inputs.create_scratch_directory() as directory:
        if shutil.disk_usage(directory).free < 1.1 * model.stat().st_size:
            return Row(f"{job}, for which the disk has no room", None, Baseline(_BASELINE_NAME, None))
        copy = directory / "copy.gguf"

        def remove_copy() -> None:
            copy.unlink(missing_ok=True)
            os.sync()

        copy_timing = time_command(["sh", "-c", 'cp --sparse=never "$0" "$1" && sync', model, copy], setup=remove_copy)
        timing = time_cli("reorder", model, copy, setup=remove_copy)
    return Row(job, timing, Baseline(_BASELINE_NAME, copy_timing), LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES)
