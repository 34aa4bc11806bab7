"""Starts the sandboxed process that runs one step."""

import inspect
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from samebits._pinned.common import progress
from samebits._pinned.common.errors import Mismatch, SamebitsError, Unavailable
from samebits._pinned.runtime import process
from samebits._pinned.runtime.integrity import require_unchanged_programs
from samebits._pinned.runtime.sandbox import Sandbox
from samebits._pinned.toolchain.drivers import list_device_nodes
from samebits._pinned.toolchain.provider import SAMEBITS_ENVIRONMENT, Tools
from samebits._reproduce.engine import dependencies, worker
from samebits._reproduce.engine.step import INPUT_DIRECTORY, OUTPUT_DIRECTORY, RESUME_DIRECTORY, Facts, Step
from samebits._verify.inference import server


@dataclass(frozen=True)
class StepProcess:
    """A step with the files, tools and sandbox of its process."""

    step: Step
    inputs: dict[str, dict[str, Path]]
    tools: Tools
    threads: int
    sandbox: Sandbox
    umask: int = 0o022
    options: dict[str, Any] = field(default_factory=dict)

    def with_tools(self, **changes: object) -> Self:
        """Return a copy with these fields of `tools` replaced."""
        return replace(self, tools=self.tools.model_copy(update=changes))

    def with_variables(self, **variables: str) -> Self:
        """Return a copy with further environment variables."""
        return self.with_tools(variables=self.tools.variables | variables)

    def run(
        self, directory: Path, on_progress: progress.ProgressCallback = lambda *_: None, lock: int | None = None
    ) -> Facts:
        """Run the step in `directory`, and return its facts. The descriptor `lock` stays open while it lives."""
        command: process.Command = [self.tools.python, "-SP", dependencies.__file__]
        with require_unchanged_programs(self.tools.programs.values()), ExitStack() as stack:
            socket_directory = None
            if "placement" in self.options and self.sandbox.landlock_abi:
                # The paths of the workers' Unix sockets would exceed 107 bytes under `directory`.
                temporary = tempfile.TemporaryDirectory(prefix="", dir="/tmp", ignore_cleanup_errors=True)
                socket_directory = Path(stack.enter_context(temporary))
            environment = self._prepare_directory(directory, socket_directory)
            try:
                process.run_command(
                    self._confine_command(command, directory, socket_directory),
                    environment=environment,
                    cwd=directory,
                    umask=self.umask,
                    pass_fds=[] if lock is None or self.sandbox.is_hermetic else [lock],
                    on_line=lambda line: worker.forward_progress(line, on_progress),
                )
            except process.CommandError as error:
                raise process.CommandError(command, error.return_code, worker.strip_progress(error.output)) from None
            response = json.loads((directory / worker.RESPONSE_NAME).read_bytes())
            if "error" in response:
                error_types = {kind.exit_code: kind for kind in (Mismatch, SamebitsError, Unavailable)}
                raise error_types[response["exit_code"]](response["error"])
        return dict(response["facts"])

    @property
    def _libraries(self) -> list[Path]:
        # They are compiled for the current interpreter. Another one has a pinned environment in their place.
        return [] if SAMEBITS_ENVIRONMENT in self.tools.environments else _list_libraries(self.step)

    def _prepare_directory(self, directory: Path, socket_directory: Path | None) -> dict[str, str]:
        """Create the subdirectories and the request file. Return the environment of the process."""
        for name in (OUTPUT_DIRECTORY, RESUME_DIRECTORY, "home", "tmp"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        visible_directory = self.sandbox.get_visible_directory(directory)
        variables = {
            "HOME": str(visible_directory / "home"),
            "TMPDIR": str(socket_directory or visible_directory / "tmp"),
            "OMP_NUM_THREADS": str(self.threads),
            "OPENBLAS_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        } | self.tools.variables
        tools = self.with_tools(variables=variables, in_a_step=True, in_landlock=bool(self.sandbox.landlock_abi)).tools
        packages = _list_source_packages(self.step)
        request = {
            "worker": worker.__name__,
            "module": type(self.step).__module__,
            "class": type(self.step).__name__,
            "step": self.step.model_dump(mode="json"),
            "inputs": {role: sorted(files) for role, files in self.inputs.items()},
            "tools": tools.model_dump(mode="json"),
            "threads": self.threads,
            "options": self.options,
            "parent_pid": None if self.sandbox.is_hermetic else os.getpid(),
            "tracking": {
                "search_path": list_import_directories(self.step),
                "source_packages": [path.stem for path in packages],
                "pinned_paths": list(map(str, tools.list_paths())),
                "programs": list(map(str, tools.programs.values())),
            },
        }
        (directory / dependencies.REQUEST_NAME).write_text(json.dumps(request), encoding="utf-8")
        python_path = [*tools.environments.values(), *(path.parent for path in packages), *self._libraries]
        return variables | {"PYTHONPATH": os.pathsep.join(map(str, python_path))}

    def _confine_command(
        self, command: process.Command, directory: Path, socket_directory: Path | None
    ) -> process.Command:
        packages = _list_source_packages(self.step)
        # In a checkout, the subpackages of samebits are symbolic links.
        link_targets = [path.resolve() for path in packages[0].iterdir() if path.is_symlink()]
        inputs = {
            INPUT_DIRECTORY / role / name: path for role, files in self.inputs.items() for name, path in files.items()
        }
        return self.sandbox.confine(
            command,
            directory,
            inputs,
            [*_list_interpreter_paths(), *self._libraries, *packages, *link_targets, *self.tools.list_paths()],
            list_device_nodes(self.tools.backend),
            loopback=bool(socket_directory) or server.PROGRAM in self.tools.programs,
            shared_directories=[socket_directory, Path("/dev/shm")] if socket_directory else [],
            import_roots=[path.parent for path in packages],
        )


def list_import_directories(step: Step) -> tuple[str, ...]:
    """Return the directories from which the process of `step` imports, apart from pinned environments."""
    directories = [*(path.parent for path in _list_source_packages(step)), *_list_libraries(step)]
    return tuple(dict.fromkeys(map(str, directories)))


def _list_source_packages(step: Step) -> list[Path]:
    """Return the directory of samebits, then the top-level package or module that defines a plug-in's step."""
    paths = []
    for step_class in (Step, type(step)):
        path = Path(inspect.getfile(step_class))
        depth = step_class.__module__.count(".") + (path.stem == "__init__")
        paths.append([path, *path.parents][depth])
    return list(dict.fromkeys(paths))


def _list_libraries(step: Step) -> list[Path]:
    """Return the directories of installed packages, including one where `pip install --target` put a plug-in."""
    targets = [path.parent for path in _list_source_packages(step)[1:] if any(path.parent.glob("*.dist-info/RECORD"))]
    return [*targets, *(Path(entry) for entry in sys.path if entry.endswith("-packages") and Path(entry).is_dir())]


def _list_interpreter_paths() -> list[Path]:
    """Return Python's own directories, and the directory of each symbolic link that leads to its executable."""
    paths = [Path(sys.base_prefix) / name for name in ("bin", "lib", "lib64")]
    executable = Path(sys.executable)
    paths += [executable.parent.with_name("pyvenv.cfg"), executable.parent]
    while executable.is_symlink():
        executable = Path(os.path.normpath(executable.parent / executable.readlink()))
        paths.append(executable.parent)
    return [path for path in paths if path.exists()]
