"""Commands whose time is dominated by start-up."""

from collections.abc import Iterator

from benchmarks.commands import time_cli, time_python_startup
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import Baseline, Row
from benchmarks.timing import time_command


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    lower_bound = time_python_startup()
    yield Row("`--help`", time_cli("--help"), lower_bound, max_seconds=0.15)
    yield Row("`completion bash`", time_cli("completion", "bash"), lower_bound, max_seconds=0.15)
    yield Row("`doctor`", time_cli("doctor"), lower_bound)
    du_baseline = Baseline("`du` of the cache", time_command(["du", "-s", inputs.toolchain.cache.root]))
    yield Row("`cache`", time_cli("cache"), du_baseline)
