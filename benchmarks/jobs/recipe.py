"""The engine's overhead: a recipe of 200 trivial steps, each of which reads an earlier one."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import build_cli_command
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import Baseline, Row
from benchmarks.timing import time_command
from samebits._pinned.runtime.process import Command, count_usable_cores

_STEP_COUNT = 200


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    startup_script = (
        f'seq {_STEP_COUNT} | xargs -P {count_usable_cores()} -n 1 "$0" -c "from pydantic import BaseModel"'
    )
    lower_bound = Baseline(
        f"Python, importing pydantic, {_STEP_COUNT} times on all cores",
        time_command(["sh", "-c", startup_script, sys.executable]),
    )
    with inputs.create_scratch_directory() as directory:
        short_command, long_command = (
            _prepare_reproduce_command(directory, step_count, inputs) for step_count in (_STEP_COUNT // 10, _STEP_COUNT)
        )
        for mode, options, exit_code, max_seconds in (
            ("`--fresh`", ["--fresh"], 3, None),
            ("unchanged", [], 3, 2),
            ("`--plan`", ["--plan"], 0, 2),
        ):
            # With no manifest to compare with, a build exits with 3.
            short_timing, timing = (
                time_command([*command, *options], exit_code=exit_code) for command in (short_command, long_command)
            )
            job = f"a recipe of {_STEP_COUNT} steps, {mode}"
            yield Row(job, timing, Baseline("a tenth of them", short_timing), 11, max_seconds=max_seconds)
            if max_seconds is None:
                yield Row(job, timing, lower_bound)


def _prepare_reproduce_command(directory: Path, step_count: int, inputs: BenchmarkInputs) -> Command:
    (text := directory / f"text-{step_count}").mkdir()
    (text / "lines.txt").write_text("one\ntwo\n", encoding="utf-8")
    steps = {
        f"step-{number}": {
            "kind": "join",
            "corpus": f"step-{number // 2}" if number > 1 else "text",
            "separator": f"{number} ",
            "publish": f"{number}.txt",
        }
        for number in range(1, step_count + 1)
    }
    recipe = inputs.write_recipe(directory / f"steps-{step_count}", {"text": text}, steps)
    return build_cli_command("reproduce", recipe, "--out", recipe.with_name("out"))
