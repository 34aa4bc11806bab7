"""Commands that call samebits through the CLI, nox or the API, and the baselines that several jobs share."""

import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.table import Baseline
from benchmarks.timing import Timing, time_command
from samebits._pinned.runtime import process
from samebits._pinned.runtime.process import Command, count_usable_cores

_HASH_SCRIPT = """
import concurrent.futures, hashlib, sys
def hash_file(path):
    digests = DIGESTS
    with open(path, "rb") as stream:
        while chunk := stream.read(1 << 18):
            for digest in digests:
                digest.update(chunk)
with concurrent.futures.ThreadPoolExecutor(int(sys.argv[1])) as pool:
    list(pool.map(hash_file, sys.argv[2:]))
"""


def build_cli_command(*arguments: str | Path | int) -> Command:
    return [sys.executable, "-m", "samebits", *arguments]


def time_cli(*arguments: str | Path | int, **options: Any) -> Timing:
    """Time `samebits ARGUMENTS`. `options` are those of `time_command`."""
    return time_command(build_cli_command(*arguments), **options)


def build_nox_command(session: str, *arguments: str | Path | int) -> Command:
    """Return the command for a nox session, after creating the session's environment."""
    command = [sys.executable, "-m", "nox", "-s", session, "--"]
    process.run_command([*command, "--help"])
    return [*command, *arguments]


def build_api_command(function: str, *paths: Path, **options: object) -> Command:
    keywords = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    call = f"samebits.{function}(*sys.argv[1:], **{keywords!r})"
    return [sys.executable, "-c", f"import samebits, sys; sys.exit({call}.exit_code)", *paths]


def time_sha256_pass(*paths: Path) -> Baseline:
    """Time the sha256 of `paths`, with one core per file, since one file's sha256 cannot be parallelized."""
    name = "one hashlib sha256 pass" + ", on all cores" * (len(paths) > 1)
    return Baseline(name, _time_hash_script(_HASH_SCRIPT.replace("DIGESTS", "[hashlib.sha256()]"), paths))


def time_all_digests(*paths: Path) -> Baseline:
    """Time the digests of a manifest: the sha256 and BLAKE3 of each file, and the BLAKE3 of each tensor."""
    script = "from blake3 import blake3" + _HASH_SCRIPT.replace("DIGESTS", "[hashlib.sha256(), blake3(), blake3()]")
    return Baseline("the three digests alone, on all cores", _time_hash_script(script, paths))


def _time_hash_script(script: str, paths: tuple[Path, ...]) -> Timing:
    return time_command([sys.executable, "-c", script, count_usable_cores(), *paths])


def time_python_startup() -> Baseline:
    return Baseline("Python, importing click", time_command([sys.executable, "-c", "import click"]))


def time_gguf_hash(option: str, *paths: Path) -> Baseline:
    """Time llama-gguf-hash from conda-forge's llama.cpp, if that is installed."""
    program = Path(os.environ.get("SAMEBITS_PEER_LLAMA_CPP", "")) / "bin" / "llama-gguf-hash"
    name = f"llama-gguf-hash {option}" + " of both" * (len(paths) > 1)
    if not program.exists():
        return Baseline(name, None)
    first, *others = (time_command([program, option, path]) for path in paths)
    return Baseline(name, sum(others, first))
