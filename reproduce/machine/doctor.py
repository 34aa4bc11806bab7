"""`doctor`: checks this machine's prerequisites for a rebuild."""

import shutil
from collections.abc import Callable
from functools import partial

from samebits._pinned.common.errors import Unavailable, from_os_error
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.sandbox import select_sandbox
from samebits._pinned.toolchain.llama_build import LlamaBuild
from samebits._pinned.toolchain.pins import get_host_system
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements, require_cpu_features
from samebits._verify.core.checks import Check, Report, create_unchecked
from samebits._verify.core.codes.machine import MachineCode

_MIN_FREE_BYTES = 5e9


def diagnose_machine(cache: Cache, llama_cpp: str | None, backend: str | None) -> Report:
    """Return one check per prerequisite. A missing one is `unchecked`, and its message gives the remedy."""
    create_toolchain = partial(Toolchain, cache, llama_cpp, backend)
    checks = [
        _run_probe("system", MachineCode.SYSTEM, _probe_system),
        _run_probe("llama.cpp", MachineCode.LLAMA_CPP, lambda: _probe_build(create_toolchain(), for_backend=False)),
        _run_probe("backend", MachineCode.BACKEND, lambda: _probe_build(create_toolchain(), for_backend=True)),
        _run_probe("driver", MachineCode.DRIVER, lambda: _probe_driver(create_toolchain())),
        _run_probe("sandbox", MachineCode.SANDBOX, _probe_sandbox),
        _run_probe("cache", MachineCode.CACHE, lambda: _probe_cache(cache)),
    ]
    return Report("this machine", checks)


def _run_probe(subject: str, code: MachineCode, probe: Callable[[], str]) -> Check:
    try:
        return Check(code=code, subject=subject, claim="ready", status="ok", actual=probe())
    except (Unavailable, OSError) as error:
        message = str(from_os_error(error) if isinstance(error, OSError) else error)
        return create_unchecked(code, subject, "ready", None, message)


def _probe_system() -> str:
    require_cpu_features(system := get_host_system())
    return system


def _probe_build(toolchain: Toolchain, *, for_backend: bool) -> str:
    build, state = toolchain.get_build(ToolRequirements(backend=for_backend)), "built by Nix"
    if isinstance(build, LlamaBuild):
        state = "built" if (build.directory / "bin").exists() else "to be built on first use"
    return f"{toolchain.backend if for_backend else toolchain.llama_cpp}, {state} with {build.compiler}"


def _probe_driver(toolchain: Toolchain) -> str:
    return toolchain.driver.description if toolchain.driver else "the CPU needs none"


def _probe_sandbox() -> str:
    (sandbox := select_sandbox()).require_confinement()
    if not sandbox.is_confined:
        raise Unavailable(f"{sandbox.description}. Steps are recorded as not hermetic")
    if sandbox.is_hermetic:
        return f"{sandbox.description}, at {sandbox.bwrap}"
    return f"{sandbox.description}, as {sandbox.fallback_reason}. Steps are confined, but recorded as not hermetic"


def _probe_cache(cache: Cache) -> str:
    with cache.create_scratch_directory() as directory:
        free_bytes = shutil.disk_usage(directory).free
    summary = f"{cache.root}, with {free_bytes / 1e9:.0f} GB free"
    if free_bytes < _MIN_FREE_BYTES:
        raise Unavailable(f"{summary}. Run `samebits cache prune`, or set SAMEBITS_CACHE to a larger disk")
    return summary
