"""Wall time and peak memory of whole commands."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from samebits._pinned.runtime import process
from samebits._pinned.runtime.process import Command

# A child's peak RSS starts at its parent's, so a small intermediate process launches the command. It adopts
# orphans (PR_SET_CHILD_SUBREAPER), since processes in the sandbox would otherwise not be counted.
_MEASURE_SCRIPT = """
import contextlib, ctypes, os, resource, sys, time
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
start_time = time.perf_counter()
_, status = os.waitpid(os.posix_spawnp(sys.argv[3], sys.argv[3:], os.environ), 0)
seconds = time.perf_counter() - start_time
time.sleep(0.02)
with contextlib.suppress(ChildProcessError):
    while os.waitpid(-1, os.WNOHANG)[0]:
        pass
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
open(sys.argv[1], "w").write(f"{seconds} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status) != int(sys.argv[2]))
"""
_MAX_RUNS, _TIME_BUDGET_SECONDS = 5, 4


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float = 0
    """The peak RSS of the largest process."""

    def __add__(self, other: Timing) -> Timing:
        return Timing(self.seconds + other.seconds, max(self.megabytes, other.megabytes))

    def __mul__(self, factor: int) -> Timing:
        return Timing(self.seconds * factor, self.megabytes)


def time_command(
    command: Command, *, exit_code: int = 0, max_runs: int = _MAX_RUNS, setup: Callable[[], object] = lambda: None
) -> Timing:
    """Return the minimum time and maximum memory over up to `max_runs` runs. A slow command runs fewer times."""
    timings: list[Timing] = []
    while len(timings) < max_runs and sum(timing.seconds for timing in timings) < _TIME_BUDGET_SECONDS:
        setup()
        with tempfile.NamedTemporaryFile() as usage_file:
            try:
                process.run_command(
                    [sys.executable, "-SIc", _MEASURE_SCRIPT, usage_file.name, exit_code, *command],
                    environment={**os.environ, "PYTHONDONTWRITEBYTECODE": ""},
                )
            except process.CommandError as error:
                raise process.CommandError(command, error.return_code, error.output) from None
            seconds, kibibytes = map(float, usage_file.read().split())
        timings.append(Timing(seconds, kibibytes * 1024 / 1e6))
    return Timing(min(timing.seconds for timing in timings), max(timing.megabytes for timing in timings))
