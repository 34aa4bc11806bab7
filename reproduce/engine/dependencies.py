"""Records the code that a step's process loads, so that a cached result is reused only with the same code.

This file is also the script that starts that process. It imports only the standard library, so that its
audit hook is installed before any other module loads. A dependency is a name with a fingerprint:

    samebits/x/y.py   a file (or a directory listing) under the search path; None if it is absent
    samebits/**       every file of a package, if a child process might have imported any of them
    package numpy     an installed third-party package
"""

import hashlib
import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO

REQUEST_NAME, LOG_NAME = "request.json", "dependencies.jsonl"
_PACKAGE_PREFIX, _TREE_SUFFIX = "package ", "/**"
_IGNORED_PATH = re.compile(r"\.(dist|egg)-info(/|$)|__pycache__")
_BYTECODE_PATH = re.compile(r"__pycache__/([^/.]+)\.[^/]+\.pyc$")
_SPAWN_EVENTS = {"_posixsubprocess.fork_exec", "os.exec", "os.posix_spawn", "os.system"}
_IMPORT_MODULES = {"importlib", "importlib._bootstrap", "importlib._bootstrap_external", "importlib.util"}
# These start programs such as ldconfig and uname, which run no code of the step.
_HOST_QUERY_MODULES = {"ctypes.util", "platform"}
# `release` writes into the shipped releases, which no step reads.
_UNTRACKED_DIRECTORIES = ("/__pycache__", "/samebits/_pinned/releases")

Dependencies = dict[str, str | None]


class SearchPath:
    """Computes fingerprints for a list of import directories. Each one is computed once."""

    def __init__(self, directories: Sequence[str]) -> None:
        self.directories = directories
        self.get_fingerprint = cache(self._compute_fingerprint)

    def find_change(self, dependencies: Dependencies) -> str | None:
        """Return the name of the first dependency whose fingerprint has changed."""
        return next((name for name, old in dependencies.items() if self.get_fingerprint(name) != old), None)

    def _compute_fingerprint(self, name: str) -> str | None:
        if name.startswith(_PACKAGE_PREFIX):
            return self._identify_package(name.removeprefix(_PACKAGE_PREFIX))
        for directory in self.directories:
            with suppress(OSError):
                path = f"{directory}/{name.removesuffix(_TREE_SUFFIX)}"
                return _hash_tree(path) if name.endswith(_TREE_SUFFIX) else _hash_path(path)
        return None

    def _identify_package(self, package: str) -> str | None:
        """Return the version of the distribution that installed `package`, and a digest of its file hashes."""
        for directory in self.directories:
            records = sorted(Path(directory).glob("*.dist-info/RECORD"))
            # Reading every RECORD is slow. The distribution PACKAGE_extra may also install into `package`.
            if any(path.parent.name.lower().startswith(f"{package.lower()}-") for path in records):
                records = [path for path in records if path.parent.name.lower().startswith(package.lower())]
            rows = [
                f"{path.parent.stem} {row}"
                for path in records
                for row in path.read_text(encoding="utf-8").splitlines()
                if row.startswith((f"{package}/", f"{package}.")) and "=" in row
            ]
            if rows:
                return f"{rows[0].partition(' ')[0]} {_hash_strings(sorted(rows))}"
        return None


def _hash_strings(strings: list[str]) -> str:
    return hashlib.sha256(json.dumps(strings).encode()).hexdigest()


def _hash_path(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
            return hashlib.sha256(stream.read()).hexdigest()
    except IsADirectoryError:
        return _hash_strings([entry.name for entry in _list_entries(path)])


def _hash_tree(path: str) -> str:
    return _hash_strings(
        [f"{entry.name} {(_hash_tree if entry.is_dir() else _hash_path)(entry.path)}" for entry in _list_entries(path)]
    )


def _list_entries(path: str) -> list[os.DirEntry[str]]:
    with os.scandir(path) as entries:
        visible = [entry for entry in entries if entry.name[0] != "." and (entry.is_file() or entry.is_dir())]
    tracked = [entry for entry in visible if not entry.path.endswith(_UNTRACKED_DIRECTORIES)]
    return sorted(tracked, key=lambda entry: entry.name)


def read_dependencies(working_directory: Path) -> Dependencies:
    """Return what every attempt in `working_directory` has loaded. A line cut off by a kill is skipped."""
    dependencies: Dependencies = {}
    with suppress(FileNotFoundError):
        for line in (working_directory / LOG_NAME).read_bytes().splitlines():
            with suppress(ValueError):
                dependencies.setdefault(*json.loads(line))
    return dependencies


class _Recorder:
    """Logs each dependency when it is opened, since the step may be killed, or a file edited, before it ends."""

    def __init__(self, log: BinaryIO, config: dict[str, list[str]]) -> None:
        self._log, self._search_path = log, SearchPath(config["search_path"])
        self._source_packages, self._programs = config["source_packages"], config["programs"]
        directories = {*config["search_path"], *config["pinned_paths"], sys.base_prefix, str(Path.cwd())}
        self._prefixes = sorted((f"{directory}/" for directory in directories), key=len, reverse=True)
        self._logged: set[str] = set()
        self._thread_state = threading.local()

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The audit hook. Every import style, and every read of a data file, raises an `open` event."""
        if event in ("open", "ctypes.dlopen"):
            self.record(self.resolve_path(arguments[0]))
        elif event == "import":
            # A filename is given only for an extension module, which is loaded without `open`.
            self.record(self.resolve_path(arguments[1]))
        elif event in ("os.listdir", "os.scandir") and next(_iter_callers(), "") not in _IMPORT_MODULES:
            self.record(self.resolve_path(arguments[0]))
        elif event in _SPAWN_EVENTS and _HOST_QUERY_MODULES.isdisjoint(_iter_callers()):
            executable = arguments[0][0] if isinstance(arguments[0], tuple | list) else arguments[0]
            if isinstance(executable, int) or os.fsdecode(executable) not in self._programs:
                self.record(package + _TREE_SUFFIX for package in self._source_packages)
            else:
                # A pinned program raises no event for the files that its arguments name.
                self.record(name for argument in arguments[1] for name in self.resolve_path(argument))

    def find_spec(self, module: str, *_: object) -> None:
        """The last finder on `sys.meta_path`: record that an optional import in tracked source found nothing."""
        importer = next((caller for caller in _iter_callers() if caller not in _IMPORT_MODULES), "")
        if importer.partition(".")[0] in self._source_packages:
            self.record(module.replace(".", "/") + suffix for suffix in (".py", "/__init__.py"))

    def resolve_path(self, path: object) -> Iterator[str]:
        """Yield the name of the dependency that `path` belongs to, if it is under the search path."""
        if not isinstance(path, str | bytes | os.PathLike):
            return
        text = _BYTECODE_PATH.sub(r"\1.py", os.path.normpath(os.fsdecode(path)))
        prefix = next((prefix for prefix in self._prefixes if f"{text}/".startswith(prefix)), "")
        name = text[len(prefix) :]
        if name and prefix[:-1] in self._search_path.directories and not _IGNORED_PATH.search(name):
            package = re.split(r"[/.]", name)[0]
            is_installed = package not in self._source_packages and self._search_path.get_fingerprint(
                _PACKAGE_PREFIX + package
            )
            yield _PACKAGE_PREFIX + package if is_installed else name
            if not is_installed and name.endswith(".py"):
                # A package takes precedence over a module with the same name.
                yield name.removesuffix(".py") + "/__init__.py"

    def record(self, names: Iterator[str]) -> None:
        """Log `names`. They are consumed here, since computing a fingerprint raises audit events itself."""
        if self._log.closed or getattr(self._thread_state, "is_recording", False):
            return
        self._thread_state.is_recording = True
        try:
            for name in set(names) - self._logged:
                self._log.write(b"\n" + json.dumps([name, self._search_path.get_fingerprint(name)]).encode())
                self._logged.add(name)
                # On a full disk the entry stays in the buffer, and closing the log fails the step.
                with suppress(OSError):
                    self._log.flush()
        finally:
            self._thread_state.is_recording = False


def _iter_callers() -> Iterator[str]:
    """Yield the module of each stack frame outside this file, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is not globals():
            yield frame.f_globals.get("__name__", "")
        frame = frame.f_back


def main() -> None:
    request = json.loads(Path(REQUEST_NAME).read_bytes())
    try:
        with Path(LOG_NAME).open("ab", buffering=1 << 20) as log:
            recorder = _Recorder(log, request["tracking"])
            sys.addaudithook(recorder.handle_event)
            sys.meta_path.append(recorder)
            recorder.record(recorder.resolve_path(__file__))
            importlib.import_module(request["worker"]).run_request(request)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
