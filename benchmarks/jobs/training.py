"""A training step of SmolLM2-135M, in exact arithmetic and in stock float32."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import Baseline, Row
from benchmarks.timing import Timing, time_command
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.training.config import ENVIRONMENTS


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    toolchain, parent = inputs.toolchain, RecipeFile.load("smollm2-distilled").recipe.inputs["parent"]
    path = os.pathsep.join(
        map(str, toolchain.provide(ToolRequirements(environments=ENVIRONMENTS)).environments.values())
    )
    with toolchain.cache.create_scratch_directory() as directory:
        for name in parent.files:
            (directory / name).symlink_to(parent.fetch(name, toolchain.cache))

        def time_step(kind: str, token_count: int, result_path: Path = directory / "seconds") -> Timing:
            script = ["env", f"PYTHONPATH={path}", sys.executable, "-m", "benchmarks.training_step"]
            process_timing = time_command([*script, kind, directory, token_count, result_path], max_runs=1)
            return Timing(float(result_path.read_text(encoding="utf-8")), process_timing.megabytes)

        for token_count in (512, 1024):
            job = f"an exact training step of SmolLM2-135M, {token_count:,} tokens"
            yield Row(
                job, time_step("exact", token_count), Baseline("stock float32", time_step("stock", token_count)), 1.3
            )
