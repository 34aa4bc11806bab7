"""Runs subprocesses. A failure is reported with its command and the end of its output."""

import errno
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from signal import Signals
from typing import IO, Any

from samebits._pinned.common.errors import SamebitsError, Unavailable, from_os_error

Command = Sequence[str | Path | int]

SCRUBBED_ENVIRONMENT = {
    "LC_ALL": "C.UTF-8",
    "PATH": "/usr/bin:/bin",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "TZ": "UTC",
}
LANDLOCK_LAUNCHER = Path(__file__).with_name("landlock.py")
_MAX_ERROR_OUTPUT_LINES = 15
active_stop_callbacks = ContextVar[set[Callable[[], None]]]("active_stop_callbacks")
"""Shared by the threads of one operation: a callback that stops each subprocess that they have started."""


class CommandError(SamebitsError):
    """A subprocess failed. A negative `return_code` is the signal that killed it."""

    def __init__(self, command: Command, return_code: int, output: str) -> None:
        self.return_code, self.output = return_code, output
        command = _strip_sandbox_prefix(command)
        outcome = f"was killed by {Signals(-return_code).name}" if return_code < 0 else f"exited with {return_code}"
        last_lines = "".join(f"\n  | {line}" for line in output.strip().splitlines()[-_MAX_ERROR_OUTPUT_LINES:])
        super().__init__(f"{Path(str(command[0])).name} {outcome}\n  $ {shlex.join(map(str, command))}{last_lines}")


def _strip_sandbox_prefix(command: Command) -> Command:
    """Return `command` without the sandbox's options, which would obscure an error message."""
    is_confined = "--unshare-all" in command or LANDLOCK_LAUNCHER in command
    return command[command.index("--") + 1 :] if is_confined else command


def find_programs(name: str, fallback: str | None = None) -> list[str]:
    """Return each distinct executable `name` in an absolute directory of PATH, then `fallback`."""
    candidates = [str(Path(entry, name)) for entry in os.get_exec_path() if Path(entry).is_absolute()]
    programs: dict[str, str] = {}
    for candidate in filter(shutil.which, [*candidates, *filter(None, [fallback])]):
        programs.setdefault(os.path.realpath(candidate), candidate)
    return list(programs.values())


def require_host_program(name: str, hint: str = "") -> str:
    """Return the path of `name` on PATH, or raise Unavailable with `hint` appended to the message."""
    if path := shutil.which(name):
        return path
    raise Unavailable(f"{name} is not installed{hint}")


def write_wrapper_script(path: Path, command: Command) -> Path:
    """Write an executable at `path` that runs `command` followed by its own arguments, and return `path`."""
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n', encoding="utf-8")
    path.chmod(0o755)
    return path


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_cpuinfo() -> str:
    """Return /proc/cpuinfo, or "" on a system without it."""
    path = Path("/proc/cpuinfo")
    return path.read_text(encoding="utf-8") if path.exists() else ""


def get_processor_name() -> str:
    """Return the architecture and, on Linux, the CPU model."""
    text = read_cpuinfo().partition("\n\n")[0]
    parts = re.findall(r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", text, re.MULTILINE)
    return " ".join([platform.machine(), *parts])


def run_command(
    command: Command,
    *,
    environment: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] = lambda line: None,
    pass_fds: Sequence[int] = (),
    umask: int = -1,
) -> str:
    """Run `command` and return its last 10,000 lines of output, or raise CommandError.

    The process inherits the descriptors in `pass_fds`, and so holds their locks.
    """
    lines: deque[str] = deque(maxlen=10_000)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with _start_process(command, env=environment, cwd=cwd, pass_fds=pass_fds, umask=umask, **streams) as process:
        assert process.stdout
        for line in process.stdout:
            lines.append(line.decode(errors="replace"))
            on_line(lines[-1])
        _require_success(command, process.wait(), "".join(lines))
    return "".join(lines)


@contextmanager
def stream_output(
    command: Command,
    input_bytes: bytes,
    environment: Mapping[str, str],
    check_log: Callable[[str], None] = lambda log: None,
) -> Iterator[IO[bytes]]:
    """Run `command` with `input_bytes` on stdin, and yield its stdout. Its failure overrides the reader's error."""
    with tempfile.TemporaryFile() as input_file, tempfile.TemporaryFile() as log_file:
        input_file.write(input_bytes)
        input_file.seek(0)
        streams = {"stdin": input_file, "stdout": subprocess.PIPE, "stderr": log_file}
        with _start_process(command, env=environment, start_new_session=True, **streams) as process:
            assert process.stdout
            try:
                yield process.stdout
            except KeyboardInterrupt:
                process.stop()
                raise
            finally:
                if not process.is_stopped and not process.stdout.read(1):
                    return_code = process.wait()
                    log_file.seek(0)
                    _require_success(command, return_code, log_text := log_file.read().decode(errors="replace"))
                    check_log(log_text)


class _StoppableProcess(subprocess.Popen[bytes]):
    is_stopped = False

    def stop(self) -> None:
        """Stop the process. A session leader may be the sandbox, which forwards no signal, so its group is killed."""
        if self.poll() is None:
            self.is_stopped = True
            with suppress(ProcessLookupError):
                os.killpg(self.pid, Signals.SIGKILL) if os.getsid(self.pid) == self.pid else self.terminate()


@contextmanager
def _start_process(command: Command, **options: Any) -> Iterator[_StoppableProcess]:
    stop_callbacks = active_stop_callbacks.get(set())
    with _StoppableProcess([str(argument) for argument in command], **options) as process:
        stop_callbacks.add(process.stop)
        try:
            yield process
        finally:
            process.stop()
            stop_callbacks.discard(process.stop)


def _require_success(command: Command, return_code: int, output: str) -> None:
    if return_code and (disk_full_message := os.strerror(errno.ENOSPC)) in output:
        raise from_os_error(OSError(errno.ENOSPC, disk_full_message, Path(str(_strip_sandbox_prefix(command)[0])).name))
    if return_code:
        raise CommandError(command, return_code, output)
