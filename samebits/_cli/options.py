"""Parameter types with shell completion, and the options that several commands share."""

import glob
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

if TYPE_CHECKING:
    from samebits._pinned.toolchain.pins import Pins


class _CompletedString(click.types.StringParamType):
    """A string that is passed on unchanged. click.Path would drop a slash of hf://."""

    def __init__(self, list_names: Callable[[], Iterable[str]] = tuple, *, completes_files: bool = False) -> None:
        self._list_names, self._completes_files = list_names, completes_files

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        names = [name for name in self._list_names() if name.startswith(incomplete)]
        if self._completes_files:
            if not names:
                return [CompletionItem(incomplete, type="file")]
            # bash drops all other suggestions if it is asked to complete files.
            names += glob.glob(f"{glob.escape(incomplete)}*")  # noqa: PTH207
        return [CompletionItem(name) for name in sorted(set(names))]


def _list_bundled_releases() -> Iterable[str]:
    from samebits._reproduce.recipe.model import list_bundled_releases

    return list_bundled_releases()


def _load_pins() -> Pins:
    from samebits._pinned.toolchain.pins import load_pins

    return load_pins()


def _parse_input_directory(value: str) -> tuple[str, Path]:
    name, separator, directory = value.partition("=")
    if not separator:
        raise ValueError(f"expected NAME=DIR, got {value!r}")
    return name, Path(directory).expanduser()


def parse_ray_address(value: str) -> str:
    """Return `value` without surrounding whitespace. Raise ValueError unless it is HOST:PORT."""
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", value.strip())
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(f"expected the HOST:PORT of a Ray head node, got {value!r}")
    return match[0]


PATH = click.Path(path_type=Path, readable=False)
LOCATION = _CompletedString(completes_files=True)
RECIPE = _CompletedString(_list_bundled_releases, completes_files=True)
_PIN = _CompletedString(lambda: _load_pins().llama_cpp)
_BACKEND = _CompletedString(lambda: _load_pins().backends)

location_option = partial(click.option, type=LOCATION, metavar="LOCATION")
_count_option = partial(click.option, type=click.IntRange(1, 4096), metavar="N")

llama_cpp_option = click.option(
    "--llama-cpp", type=_PIN, metavar="PIN", help="The llama.cpp pin to use. Also read from SAMEBITS_LLAMA_CPP."
)
backend_option = click.option(
    "--backend", type=_BACKEND, metavar="NAME", help="The compute backend: cpu (default), cuda, rocm, vulkan or metal."
)
jobs_option = _count_option("--jobs", "-j", help="The number of CPU cores to use. Default: all.")


def add_toolchain_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Add the options of the commands that run llama.cpp."""
    return jobs_option(llama_cpp_option(backend_option(function)))


_BUILD_OPTIONS = [
    add_toolchain_options,
    click.option(
        "--input",
        "inputs",
        multiple=True,
        type=_parse_input_directory,
        callback=lambda _context, _option, pairs: dict(pairs),
        metavar="NAME=DIR",
        help="Read the files of input NAME from DIR. Their digests are still checked. Repeatable.",
    ),
    click.option("--offline", is_flag=True, help="Download nothing; use only the cache."),
    click.option("--no-sandbox", is_flag=True, help="Run steps without a sandbox. They are recorded as not hermetic."),
    click.option("--cluster", type=parse_ray_address, metavar="ADDRESS", help="Run cluster steps on this Ray cluster."),
    _count_option("--workers", help="Workers for cluster steps: to start locally or, with --cluster, to wait for."),
]


def add_build_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Add the options of the commands that run a recipe's steps."""
    for add_option in reversed(_BUILD_OPTIONS):
        function = add_option(function)
    return function
