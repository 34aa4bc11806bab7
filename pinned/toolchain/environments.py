"""Installs the Python packages of a hash lock into a cache directory."""

import base64
import csv
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_file_sha256, has_sha256
from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime import process
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.integrity import provide_intact_directory
from samebits._pinned.runtime.interpreters import CURRENT_INTERPRETER, Interpreter

LOCKS_DIRECTORY = Path(__file__).parents[1] / "locks"
# PyPI's torch for Linux cannot be imported without these packages, which are gigabytes.
CUDA_PACKAGE_PATTERN = re.compile(r"nvidia-|cuda-|triton\b")
_MAX_PIP_ERROR_LINES = 15


def compute_lock_sha256(name: str) -> str:
    """Return the sha256 of the lock file `name`."""
    return compute_file_sha256(LOCKS_DIRECTORY / f"{name}.txt")


def get_locked_version(name: str, package: str) -> str:
    """Return the version of `package` in the lock `name`."""
    entry = next(entry for entry in read_lock_entries(name) if entry.startswith(f"{package}=="))
    return entry.split()[0].removeprefix(f"{package}==")


def provide_environment(cache: Cache, name: str, interpreter: Interpreter = CURRENT_INTERPRETER) -> Path:
    """Return the directory to put on PYTHONPATH, after installing it if it is absent or damaged."""
    installed: list[Path] = []

    def install_packages(directory: Path) -> None:
        cache.require_network(f"the {name} environment")
        entries = read_lock_entries(name)
        cuda_entries = [entry for entry in entries if CUDA_PACKAGE_PATTERN.match(entry)]
        with progress.track_task(f"install the {name} environment"):
            try:
                _run_pip([entry for entry in entries if entry not in cuda_entries], directory, interpreter)
                if any(directory.glob("torch/lib/libtorch_cuda.so")):
                    progress.log_info("torch for Linux needs its CUDA libraries, which are about 3 GB.")
                    _run_pip(cuda_entries, directory, interpreter)
            except process.CommandError as error:
                raise Unavailable(str(error)) from None
            _compile_imported_modules(name, directory, interpreter)
        installed.append(directory)

    return provide_intact_directory(
        cache,
        lambda: cache.get_or_create_directory(_get_cache_name(name, interpreter), install_packages),
        lambda directory: bool(installed) or _matches_wheel_records(directory),
    )


def require_installable(cache: Cache, environments: Iterable[tuple[str, Interpreter]]) -> None:
    """Raise Unavailable if one of `environments` is not cached and could not be installed."""
    for name, interpreter in environments:
        if (cache.root / _get_cache_name(name, interpreter)).exists():
            continue
        # unearth is slow to import, and a cached environment does not need it.
        from samebits._pinned.fetch.wheel_lookup import find_unconfirmed_entries

        cache.require_network(f"the {name} environment")
        if not (entries := find_unconfirmed_entries(read_lock_entries(name), interpreter)):
            continue
        # One entry, since a dry run downloads each wheel that it finds.
        try:
            with tempfile.TemporaryDirectory() as scratch:
                _run_pip(entries[:1], Path(scratch, "target"), interpreter, "--dry-run", "--retries=1")
        except process.CommandError as error:
            cause = re.findall(r".*(?:ERROR|Retrying).*", error.output)[-_MAX_PIP_ERROR_LINES:]
            raise Unavailable(
                f"the {name} environment cannot be installed for {interpreter.soabi}: the package index is "
                f"unreachable or has no locked wheel of {entries[0].split()[0]}\n" + "\n".join(cause or [str(error)])
            ) from None


def _get_cache_name(name: str, interpreter: Interpreter) -> str:
    return f"environments/{name}-{compute_lock_sha256(name)[:16]}-{interpreter.soabi}"


def _matches_wheel_records(directory: Path) -> bool:
    """Return whether each installed file has the sha256 that its wheel's RECORD lists."""
    distributions = list(directory.glob("*.dist-info"))
    digests_by_path: dict[Path, list[str]] = {}
    try:
        for distribution in distributions:
            for name, digest, _ in csv.reader((distribution / "RECORD").read_text("utf-8").splitlines()):
                # pip moves scripts from ../../bin into the target. Several wheels may provide one path.
                path = directory / name.removeprefix("../../")
                if digest.startswith("sha256=") and (path.exists() or not name.startswith("../")):
                    sha256 = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "==").hex()
                    digests_by_path.setdefault(path, []).append(sha256)
    except OSError, ValueError, csv.Error:
        return False
    # Machines behind a TLS proxy add its certificate to every such bundle, which affects no step's output.
    digests_by_path.pop(directory / "certifi/cacert.pem", None)
    return bool(distributions) and all(
        any(has_sha256(path, sha256) for sha256 in digests) for path, digests in digests_by_path.items()
    )


def read_lock_entries(name: str) -> list[str]:
    """Return one line for each requirement in the lock `name`, with its hashes."""
    text = (LOCKS_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8").replace("\\\n", " ")
    return [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]


def _run_pip(entries: list[str], directory: Path, interpreter: Interpreter, *options: str) -> None:
    requirements_path = directory.with_name("lock.txt")
    requirements_path.write_text("\n".join(entries), encoding="utf-8")
    target_python = [] if interpreter == CURRENT_INTERPRETER else [f"--python={interpreter.executable}"]
    lock_options = ["--require-hashes", "--no-deps", "--only-binary=:all:", "--no-compile", "--no-user"]
    pip: process.Command = [sys.executable, "-P", "-m", "pip", *target_python]
    process.run_command(
        [*pip, "install", *lock_options, *options, "--target", directory, "--requirement", requirements_path],
        # pip unpacks into TMPDIR first, and a rename within one file system copies nothing.
        environment={**os.environ, "TMPDIR": str(directory.parent)},
    )


def _compile_imported_modules(name: str, directory: Path, interpreter: Interpreter) -> None:
    """Write bytecode for the modules in NAME.imports. Steps cannot write it, and compileall is 10 times slower."""
    if (imports_path := LOCKS_DIRECTORY / f"{name}.imports").exists():
        variables = {**process.SCRUBBED_ENVIRONMENT, "PYTHONPATH": str(directory), "PYTHONDONTWRITEBYTECODE": ""}
        modules = ", ".join(imports_path.read_text(encoding="utf-8").split())
        process.run_command([interpreter.executable, "-SP", "-c", f"import {modules}"], environment=variables)
