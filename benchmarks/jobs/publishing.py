"""`init` of a real model, and `release`, `replay` and `vary` of a small training run."""

import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import build_cli_command, build_nox_command, time_cli, time_sha256_pass
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import LOWER_BOUND_RATIO, Baseline, Row
from benchmarks.timing import time_command

_TINY_MUSE_DIRECTORY = Path(__file__).parents[2] / "tests" / "fixtures" / "tiny-muse"


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    with inputs.create_scratch_directory() as directory:
        model, recipe = inputs.copy_smollm2_weights(directory / "model"), directory / "recipe.toml"
        init_timing = time_cli("init", model, "-o", recipe, setup=lambda: recipe.unlink(missing_ok=True))
        yield Row("`init` of SmolLM2's directory", init_timing, time_sha256_pass(*sorted(model.iterdir())))

        steps = tomllib.loads((_TINY_MUSE_DIRECTORY / "recipe.toml").read_text("utf-8"))["steps"]
        sources = {
            name: shutil.copytree(_TINY_MUSE_DIRECTORY / name, directory / name) for name in ("tokenizer", "text")
        }
        selected_steps = {name: steps[name] for name in ("corpus", "blank", "pretrain")}
        recipe, output_directory = inputs.write_recipe(directory / "tiny", sources, selected_steps), directory / "out"
        build_timing = time_cli("reproduce", recipe, "--out", directory / "first", "--fresh", exit_code=3)
        build = Baseline("one `--fresh` build", build_timing)
        # The first of its two builds is now in the store.
        release_timing = time_cli("release", recipe, "--out", output_directory, "--replace")
        yield Row("`release` of a tiny training run that is built", release_timing, build, LOWER_BOUND_RATIO)
        yield Row("`replay` of it", time_cli("replay", recipe.parent), build, LOWER_BOUND_RATIO)
        for job, command in {"`vary`": build_cli_command("vary"), "`nox -s vary`": build_nox_command("vary")}.items():
            vary_timing = time_command([*command, recipe, "--only", "time-zone"])
            yield Row(f"{job} of it, with one variation", vary_timing, build, LOWER_BOUND_RATIO)
