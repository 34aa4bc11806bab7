"""The command line. Each command imports its implementation when it runs, which keeps `--help` fast."""

import atexit
import gc

import click

from samebits._cli import bakeoff, building, machine, verification
from samebits._pinned import __version__

_COMMANDS = [
    member
    for module in (bakeoff, building, machine, verification)
    for member in vars(module).values()
    if isinstance(member, click.Command)
]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="samebits")
def samebits() -> None:
    """Rebuild a model release bit for bit, and verify its files.

    \b
    Examples:
      samebits reproduce smollm2
      samebits verify out/smollm2

    \b
    Exit codes: 0 every check passed   2 bad usage or unreadable input
                1 a mismatch           3 something could not be checked
    """


def main() -> None:
    """Run the command line. This is the entry point of the `samebits` script."""
    # Most objects live until exit, and scanning them, also at exit, takes a quarter of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    samebits(prog_name="samebits")
