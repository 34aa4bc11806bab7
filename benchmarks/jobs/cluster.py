"""Training rounds on a local Ray cluster: worker idle time and scaling to two workers. Needs two idle cores."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.commands import time_cli
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import Baseline, Row
from benchmarks.timing import Timing
from samebits._pinned.runtime.process import Command
from tests.drill.recipe import write_recipe

_BATCHES_PER_WORKER, _ROUND_SECONDS = 600, 4


def _run_rounds(directory: Path, worker_count: int) -> list[dict[str, Any]]:
    sizes: dict[str, Any] = {"sequence_length": 64, "hidden_size": 64, "num_hidden_layers": 2}
    recipe = write_recipe(
        directory, num_batches=worker_count * _BATCHES_PER_WORKER, round_seconds=_ROUND_SECONDS, **sizes
    )
    options: Command = ["--out", directory / "out", "--fresh", "--workers", worker_count, "--jobs", worker_count]
    # With no manifest to compare with, it builds once and exits with 3.
    time_cli("reproduce", recipe, *options, exit_code=3, max_runs=1)
    events = map(json.loads, (directory / "out" / "rounds" / "ledger.jsonl").read_text().splitlines())
    return [event for event in events if "shares" in event]


def _compute_time_per_million_tokens(rounds: list[dict[str, Any]]) -> Timing:
    token_count = sum(assignment["tokens"] for event in rounds for assignment in event["shares"])
    return Timing(1e6 * sum(event["seconds"] for event in rounds) / token_count)


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    with inputs.create_scratch_directory() as directory:
        one_worker_rounds, two_worker_rounds = (
            _run_rounds(directory / str(worker_count), worker_count) for worker_count in (1, 2)
        )
    yield Row(
        "a million tokens in rounds, on two one-core workers",
        _compute_time_per_million_tokens(two_worker_rounds),
        Baseline("on one", _compute_time_per_million_tokens(one_worker_rounds)),
        1 / 1.8,
    )
    total_seconds = 2 * sum(event["seconds"] for event in two_worker_rounds)
    idle_seconds = total_seconds - sum(
        assignment["seconds"] for event in two_worker_rounds for assignment in event["shares"]
    )
    yield Row(
        f"those workers wait, in rounds of {_ROUND_SECONDS} s",
        Timing(idle_seconds),
        Baseline("all of their time", Timing(total_seconds)),
        0.02,
    )
