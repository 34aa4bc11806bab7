"""The conditions that `vary` changes.

The sandbox fixes most of them, so varying them outside it would test nothing. They are varied inside the
step's process, which shows that the outputs do not depend on them at all.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime import process
from samebits._pinned.toolchain.provider import Toolchain
from samebits._reproduce.engine.step_process import StepProcess

# These would change llama.cpp's results if they reached the step, so they are set in the parent process.
PARENT_VARIABLES = {
    "LLAMA_ARG_CACHE_TYPE_K": "q8_0",
    "LLAMA_ARG_FLASH_ATTN": "on",
    "LLAMA_ARG_ROPE_FREQ_BASE": "123",
    "LLAMA_ARG_UBATCH": "7",
    "CFLAGS": "-ffast-math",
    "CXXFLAGS": "-ffast-math",
    "OMP_NUM_THREADS": "7",
    "PYTHONHASHSEED": "4242",
}
_EMULATED_CPU_MODELS = {"x86_64": "Haswell", "aarch64": "neoverse-n1"}


@dataclass(frozen=True)
class VariationContext:
    """The toolchain and a scratch directory, for variations that build programs or write scripts."""

    toolchain: Toolchain
    scratch: Path


Variation = Callable[[StepProcess, VariationContext], StepProcess | None]
"""Returns None if the variation does not apply to the step. Raises Unavailable if it cannot be applied."""


def _with_sandbox(step_process: StepProcess, **changes: Any) -> StepProcess:
    if not step_process.sandbox.is_hermetic:
        raise Unavailable(f"it requires bubblewrap, and {step_process.sandbox.fallback_reason}")
    return replace(step_process, sandbox=replace(step_process.sandbox, **changes))


def _vary_clock(step_process: StepProcess, _: VariationContext) -> StepProcess:
    faketime = process.require_host_program("faketime")
    library = process.run_command([faketime, "-f", "+0", "printenv", "LD_PRELOAD"]).strip()
    return step_process.with_variables(LD_PRELOAD=library, FAKETIME="+400d", FAKETIME_DONT_FAKE_MONOTONIC="1")


def _vary_file_order(step_process: StepProcess, _: VariationContext) -> StepProcess:
    reversed_inputs = {role: dict(reversed(files.items())) for role, files in reversed(step_process.inputs.items())}
    return replace(_with_sandbox(step_process), inputs=reversed_inputs)


def _vary_compiler(step_process: StepProcess, context: VariationContext) -> StepProcess | None:
    # For a platform step, a different compiler is a different platform.
    if not step_process.step.exact or not step_process.tools.programs:
        return None
    if context.toolchain.prebuilt:
        raise Unavailable("nothing is compiled inside a Nix shell")
    host_toolchain = Toolchain(context.toolchain.cache, context.toolchain.llama_cpp, host_compiler=True)
    return step_process.with_tools(programs=host_toolchain.provide(step_process.step.get_requirements()).programs)


def _emulate_cpu(step_process: StepProcess, context: VariationContext) -> StepProcess | None:
    if (tools := step_process.tools).backend != "cpu":
        return None
    emulator = process.require_host_program(f"qemu-{platform.machine()}")
    cpu_model = _EMULATED_CPU_MODELS[platform.machine()]

    def write_wrapper(program: Path) -> Path:
        """Write a script that runs `program` in QEMU, which does not emulate child processes."""
        return process.write_wrapper_script(context.scratch / program.name, [emulator, "-cpu", cpu_model, program])

    programs = {name: write_wrapper(path) for name, path in tools.programs.items()}
    python = write_wrapper(tools.python)
    return step_process.with_tools(programs=programs, python=python, support_paths=tools.list_paths())


def _vary_user(step_process: StepProcess, _: VariationContext) -> StepProcess:
    return _with_sandbox(step_process, user_id=4242).with_variables(USER="other", LOGNAME="other")


def _vary_variables(**variables: str) -> Variation:
    return lambda step_process, _: step_process.with_variables(**variables)


EMULATED_CPU = "emulated-cpu"
VARIATIONS: dict[str, Variation] = {
    "folder": lambda step_process, _: _with_sandbox(step_process, step_directory=Path("/some other/place")),
    "time-zone": _vary_variables(TZ="XYZ-14"),
    "clock": _vary_clock,
    "locale": _vary_variables(LC_ALL="POSIX", LANG="tr_TR.ISO-8859-9", LANGUAGE="tr"),
    "umask": lambda step_process, _: replace(step_process, umask=0o077),
    "user": _vary_user,
    "host-name": lambda step_process, _: _with_sandbox(step_process, hostname="elsewhere"),
    "stray-variables": _vary_variables(PYTHONHASHSEED="4242", OMP_NUM_THREADS="3"),
    "file-order": _vary_file_order,
    "threads": lambda step_process, _: replace(step_process, threads=1 if step_process.threads > 1 else 2),
    "compiler": _vary_compiler,
    EMULATED_CPU: _emulate_cpu,
}
