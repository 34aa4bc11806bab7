"""Extra builds of the pinned quantizer's sources that round as other compilers do.

gcc contracts different multiplications than either clang mode, and fewer when it tunes for AMD Zen. On Arm,
clang splits fused multiply-adds where it vectorizes an ordered reduction.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.runtime import process
from samebits._pinned.runtime.cache import mark_used
from samebits._pinned.runtime.integrity import install_program, is_program_intact
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._pinned.toolchain.environments import provide_environment
from samebits._pinned.toolchain.llama_build import LlamaBuild
from samebits._pinned.toolchain.pins import get_host_system
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._verify.quantization.quantizer import Quantizer

# Tuning changes the rounding and requires no additional CPU feature.
_GCC_TARGETS = {
    "x86_64-linux": ["-march=haswell", "-march=haswell -mtune=znver2"],
    "aarch64-linux": ["-march=armv8.2-a"],
}
_ARM_EMULATION_FLAGS = ["-ffp-contract=on", "-mllvm", "-force-ordered-reductions=true"]
_COMMON_FLAGS = ["-std=gnu11", "-DNDEBUG", "-D_GNU_SOURCE", '-DGGML_VERSION=""', '-DGGML_COMMIT=""', "-fPIC", "-w"]


class _Compiler(NamedTuple):
    name: str
    compile_command: process.Command
    link_command: process.Command


def build_extra_quantizers(toolchain: Toolchain, pinned_library: Path) -> list[Quantizer]:
    """Return the extra builds that this machine can compile."""

    def build_quantizer(compiler: _Compiler) -> Quantizer | None:
        key = compute_json_sha256([compiler.name, _COMMON_FLAGS, str(pinned_library)])
        library = toolchain.cache.root.joinpath("llama.cpp", f"quantiser-{key[:16]}", "quantiser").resolve()
        try:
            if not is_program_intact(library):
                with toolchain.cache.lock(library.parent.name), toolchain.cache.create_scratch_directory() as scratch:
                    if not is_program_intact(library):
                        _compile_library(compiler, toolchain, pinned_library, scratch / "output")
                        install_program(scratch / "output/quantiser", library)
            mark_used(library.parent)
            return Quantizer(f"with FMA contraction ({compiler.name})", library)
        except SamebitsError as error:
            progress.log_info(f"Skipping the quantizer build with {compiler.name}: {error}")
            return None

    compilers = [*_find_gcc_compilers(), *_find_arm_emulation_compilers(toolchain)]
    return list(filter(None, map_in_threads(build_quantizer, compilers)))


def _find_gcc_compilers() -> Iterator[_Compiler]:
    if (targets := _GCC_TARGETS.get(get_host_system())) and (gcc := shutil.which("gcc")):
        try:
            version = process.run_command([gcc, "-dumpfullversion"]).strip()
        except SamebitsError as error:
            progress.log_info(f"Skipping the quantizer builds with gcc: {error}")
            return
        for target in targets:
            name = f"this machine's gcc {version} {target}"
            yield _Compiler(name, [gcc, *target.split()], [gcc, "-shared", "-Wl,-Bsymbolic"])


def _find_arm_emulation_compilers(toolchain: Toolchain) -> Iterator[_Compiler]:
    build = toolchain.get_build(ToolRequirements())
    if isinstance(build, LlamaBuild) and not build.host_compiler and build.system == "x86_64-linux":
        zig = provide_environment(toolchain.cache, "compiler") / "ziglang/zig"
        command: process.Command = [zig, "cc", *build.flags, *_ARM_EMULATION_FLAGS]
        yield _Compiler("clang, with Arm's ordered reductions", command, [zig, "ld.lld", "-shared", "-Bsymbolic"])


def _compile_library(compiler: _Compiler, toolchain: Toolchain, pinned_library: Path, output_directory: Path) -> None:
    output_directory.mkdir()
    ggml = Path(toolchain.provide(ToolRequirements(source=True)).source or "") / "ggml"
    variables = process.SCRUBBED_ENVIRONMENT | {"PATH": os.environ.get("PATH", os.defpath)}
    variables |= dict.fromkeys(("TMPDIR", "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(output_directory.parent))
    flags = [*_COMMON_FLAGS, f"-I{ggml / 'include'}", f"-I{ggml / 'src'}"]
    objects = []
    with progress.track_task(f"build the quantizer with {compiler.name}"):
        # ggml.c only dispatches on the type. Every other symbol resolves to the pinned build.
        for name, level in (("ggml-quants", "-O3"), ("ggml", "-O0")):
            objects.append(output_directory.with_name(f"{name}.o"))
            files = ["-c", f"{ggml}/src/{name}.c", "-o", str(objects[-1])]
            process.run_command([*compiler.compile_command, *flags, level, *files], environment=variables)
        process.run_command(
            [*compiler.link_command, *objects, pinned_library, "-o", output_directory / "quantiser"],
            environment=variables,
        )
