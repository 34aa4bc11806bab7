"""The Python interpreters that steps run on."""

import json
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime import process

RAY_PYTHON_VERSION = (3, 14)
"""The newest Python for which the locked Ray has wheels."""
_PROBE_SCRIPT = (
    "import json, os, sys, sysconfig; print(json.dumps([os.path.realpath(sys.executable), "
    "os.path.realpath(sys.base_prefix), sys.version_info[:3], sysconfig.get_config_var('SOABI')]))"
)


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    prefix: Path
    version: tuple[int, ...]
    soabi: str

    @property
    def wheel_abi(self) -> str:
        """`cp314` for the SOABI `cpython-314-x86_64-linux-gnu`."""
        return f"cp{self.soabi.split('-')[1]}"


CURRENT_INTERPRETER = Interpreter(
    Path(sys.executable), Path(sys.base_prefix), sys.version_info[:3], sysconfig.get_config_var("SOABI")
)


def find_ray_interpreter() -> Interpreter:
    """Return the current interpreter if Ray supports it, else the first suitable one on PATH."""
    if CURRENT_INTERPRETER.version[:2] == RAY_PYTHON_VERSION:
        return CURRENT_INTERPRETER
    name = "python" + ".".join(map(str, RAY_PYTHON_VERSION))
    candidates = process.find_programs(name)
    for interpreter in filter(None, map(_probe_interpreter, candidates)):
        # Ray has no free-threaded wheels.
        if interpreter.version[:2] == RAY_PYTHON_VERSION and not interpreter.wheel_abi.endswith("t"):
            return interpreter
    rejected = f" (unusable: {', '.join(candidates)})" if candidates else ""
    raise Unavailable(
        "Ray has no build for this version of Python, so `samebits node` and cluster steps with workers "
        f"need a working {name} on PATH{rejected}"
    )


@cache
def _probe_interpreter(program: str) -> Interpreter | None:
    """Resolve `program`, which may be a version manager's shim. Return None if it does not run."""
    try:
        output = process.run_command([program, "-I", "-c", _PROBE_SCRIPT])
        executable, prefix, version, soabi = json.loads(output.splitlines()[-1])
    except process.CommandError, OSError, ValueError, IndexError:
        return None
    return Interpreter(Path(executable), Path(prefix), tuple(version), soabi)
