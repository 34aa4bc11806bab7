"""`nox -s bench -- [JOB...] [--gigabytes N]` prints a Markdown table, row by row."""

import compileall
import importlib
import platform
import sys
import time
import traceback
from pathlib import Path

import click

from benchmarks.inputs import BenchmarkInputs
from benchmarks.jobs import JOBS
from benchmarks.table import TABLE_HEADER, format_failure, format_row
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.process import count_usable_cores, get_processor_name


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(JOBS))
@click.option("--gigabytes", default=3.0, help="The size of the large models.")
@click.option("--sparse-gigabytes", default=25.0, help="The size of the sparse model.")
def main(names: tuple[str, ...], gigabytes: float, sparse_gigabytes: float) -> None:
    inputs = BenchmarkInputs(Cache.from_environment().root / "benchmarks", gigabytes, sparse_gigabytes)
    inputs.directory.mkdir(parents=True, exist_ok=True)
    # An installed package has precompiled bytecode.
    for name in ("samebits", "pinned", "verify", "reproduce"):
        compileall.compile_dir(Path(__file__).parents[1] / name, quiet=1)
    click.echo(
        f"{count_usable_cores()} cores of {get_processor_name()}, Python {platform.python_version()}\n\n{TABLE_HEADER}"
    )
    succeeded = [_run_job(name, inputs) for name in names or JOBS]
    sys.exit(not all(succeeded))


def _run_job(name: str, inputs: BenchmarkInputs) -> bool:
    start_time = time.monotonic()
    try:
        for row in importlib.import_module(f"benchmarks.jobs.{name}").run_benchmark(inputs):
            click.echo(format_row(row))
    except Exception:
        traceback.print_exc()
        click.echo(format_failure(name))
        return False
    click.echo(f"{name} took {time.monotonic() - start_time:.0f} s", err=True)
    return True


if __name__ == "__main__":
    main()
