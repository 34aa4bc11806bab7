"""Builds each llama.cpp program on first use."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_file_blake3, compute_file_sha256, compute_json_sha256
from samebits._pinned.runtime import process
from samebits._pinned.runtime.cache import Cache, mark_used
from samebits._pinned.runtime.integrity import install_program, is_program_intact, read_recorded_digest
from samebits._pinned.toolchain.environments import compute_lock_sha256, get_locked_version, provide_environment
from samebits._pinned.toolchain.llama_source import provide_source
from samebits._pinned.toolchain.pins import LlamaPin, get_host_system, load_pins

WRAPPER_DIRECTORY = Path(__file__).parents[1] / "llama"
_SDK_VARIABLES = ("CUDA_PATH", "DEVELOPER_DIR", "HIP_PATH", "HIPCXX", "ROCM_PATH", "VULKAN_SDK")
_CMAKE, _NINJA = "cmake/data/bin/cmake", "bin/ninja"
_COMPILERS = {"CMAKE_C_COMPILER": "cc", "CMAKE_CXX_COMPILER": "c++"}
_OBJECT_DIGESTS_NAME = "object-digests.json"
_NINJA_PROGRESS = re.compile(r"\[(\d+)/(\d+)\]")


@dataclass(frozen=True)
class LlamaBuild:
    """A cached llama.cpp build for one pin, system, backend and compiler."""

    cache: Cache
    pin_name: str
    pin: LlamaPin
    system: str
    backend: str = "cpu"
    host_compiler: bool = False

    @cached_property
    def compiler(self) -> str:
        if not self.host_compiler:
            return f"zig {get_locked_version('compiler', 'ziglang')}"
        return _read_version("c++").partition("\n")[0]

    @cached_property
    def sdk_identity(self) -> list[str]:
        """The versions and locations of the host's SDK for this backend."""
        versions = [_read_version(name) for name in load_pins().backends[self.backend].sdk]
        return [*versions, str(_get_sdk_variables())] if versions else []

    @cached_property
    def flags(self) -> list[str]:
        pins = load_pins()
        system = pins.systems[self.system]
        instruction_set = system.flags if self.host_compiler else system.zig
        return [*instruction_set, *pins.build.flags, *pins.backends[self.backend].flags]

    @cached_property
    def options(self) -> dict[str, str]:
        pins = load_pins()
        return pins.build.cmake | pins.systems[self.system].cmake | pins.backends[self.backend].cmake

    @cached_property
    def digest(self) -> str:
        wrapper = [compute_file_sha256(WRAPPER_DIRECTORY / name) for name in ("CMakeLists.txt", "logits.c")]
        tools = [self.compiler, compute_lock_sha256("compiler"), *self.sdk_identity]
        return compute_json_sha256([self.pin.tree, self.system, tools, self.flags, self.options, wrapper])

    @property
    def directory(self) -> Path:
        return (self.cache.root / "llama.cpp").resolve() / f"{self.system}-{self.backend}-{self.digest[:16]}"

    def provide_programs(self, names: Collection[str]) -> dict[str, Path]:
        """Return the path of each program, after building those that are absent or damaged."""
        if self.find_unusable_programs(names):
            with self.cache.lock(self.directory.name) as lock:
                if unusable_names := self.find_unusable_programs(names):
                    self._build_programs(unusable_names, lock)
        mark_used(self.directory)
        return {name: self.directory / "bin" / name for name in names}

    def find_unusable_programs(self, names: Collection[str]) -> list[str]:
        """Return the `names` that are absent or damaged."""
        return sorted(name for name in names if not is_program_intact(self.directory / "bin" / name))

    def _build_programs(self, names: list[str], lock: int) -> None:
        """Link `names` anew from verified objects. An installed program stays until it is replaced."""
        build_directory, bin_directory = self.directory / "build", self.directory / "bin"
        recorded = {name: digest for name in names if (digest := read_recorded_digest(bin_directory / name))}
        if recorded:
            progress.log_info(f"Rebuilding damaged programs in {bin_directory}: {', '.join(recorded)}.")
        _remove_damaged_objects(build_directory)
        self._run_ninja(names, lock)
        if any(compute_file_blake3(build_directory / "bin" / name) != recorded[name] for name in recorded):
            # The damage is in a file without a recorded digest, such as one in the compiler's cache.
            shutil.rmtree(build_directory)
            self._run_ninja(names, lock, use_compiler_cache=False)
        _record_objects(build_directory)
        for name in names:
            install_program(build_directory / "bin" / name, bin_directory / name)

    def _run_ninja(self, names: list[str], lock: int, *, use_compiler_cache: bool = True) -> None:
        source = provide_source(self.cache, self.pin_name, self.pin)
        tools_directory = provide_environment(self.cache, "compiler")
        build_directory = self.directory / "build"
        with (
            self.cache.create_scratch_directory() as scratch,
            progress.track_task(f"build llama.cpp {self.pin_name} for {self.backend} (first use only)") as advance,
        ):

            def run_build_tool(name: str, *arguments: str | Path | int) -> None:
                # If this process is killed, the surviving compiler still holds the lock.
                variables = self._get_build_variables(scratch, use_compiler_cache)
                command: process.Command = [tools_directory / name, *arguments]
                process.run_command(command, environment=variables, on_line=report_progress, pass_fds=[lock])

            def report_progress(line: str) -> None:
                if match := _NINJA_PROGRESS.match(line):
                    advance(int(match[1]), int(match[2]))

            if not (build_directory / "build.ninja").exists():
                for stale_directory in (build_directory, wrapper := self.directory / "wrapper"):
                    shutil.rmtree(stale_directory, ignore_errors=True)
                # A copy, so that a build can resume from any checkout or installation.
                shutil.copytree(WRAPPER_DIRECTORY, wrapper, copy_function=shutil.copyfile)
                defines = self._prepare_cmake_defines(source, tools_directory)
                run_build_tool(_CMAKE, "-G", "Ninja", "-S", wrapper, "-B", build_directory, *defines)
            # ninja would consider a damaged output up to date.
            for name in names:
                (build_directory / "bin" / name).unlink(missing_ok=True)
            run_build_tool(_NINJA, "-C", build_directory, "-j", process.count_usable_cores(), *names)

    def _prepare_cmake_defines(self, source: Path, tools_directory: Path) -> list[str]:
        settings = self.options | {"LLAMA_SOURCE": source, "CMAKE_MAKE_PROGRAM": tools_directory / _NINJA}
        settings |= dict.fromkeys(("CMAKE_C_FLAGS", "CMAKE_CXX_FLAGS", "CMAKE_ASM_FLAGS"), shlex.join(self.flags))
        if self.host_compiler:
            settings |= {key: _require_build_program(name) for key, name in _COMPILERS.items()}
        else:
            # CMake requires each tool to be one executable.
            for key, name in (_COMPILERS | {"CMAKE_AR": "ar", "CMAKE_RANLIB": "ranlib"}).items():
                zig_command: process.Command = [tools_directory / "ziglang/zig", name]
                settings[key] = process.write_wrapper_script(self.directory / f"zig-{name}", zig_command)
        if self.system != get_host_system():
            settings |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": self.system.partition("-")[0]}
        return [f"-D{key}={value}" for key, value in settings.items()]

    def _get_build_variables(self, scratch: Path, use_compiler_cache: bool) -> dict[str, str]:
        zig_cache = str(self.directory.with_name("zig-cache") if use_compiler_cache else scratch)
        variables = {"ZIG_GLOBAL_CACHE_DIR": zig_cache, "ZIG_LOCAL_CACHE_DIR": zig_cache, "TMPDIR": str(scratch)}
        if self.host_compiler:
            variables |= {"PATH": os.environ.get("PATH", os.defpath), **_get_sdk_variables()}
        return process.SCRUBBED_ENVIRONMENT | variables


def _record_objects(build_directory: Path) -> None:
    objects = (path for path in build_directory.rglob("*.[oa]") if path.is_file())
    digests = {str(path.relative_to(build_directory)): compute_file_blake3(path) for path in objects}
    write_atomically(build_directory / _OBJECT_DIGESTS_NAME, json.dumps(digests).encode())


def _remove_damaged_objects(build_directory: Path) -> None:
    """Delete each object file and archive that changed since the last build, so that ninja remakes it."""
    try:
        digests = json.loads((build_directory / _OBJECT_DIGESTS_NAME).read_bytes())
    except FileNotFoundError:
        return
    except ValueError:
        shutil.rmtree(build_directory)
        return
    for name, digest in digests.items():
        with suppress(FileNotFoundError):
            if compute_file_blake3(build_directory / name) != digest:
                (build_directory / name).unlink()


def _get_sdk_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _SDK_VARIABLES if name in os.environ}


def _read_version(program: str) -> str:
    return process.run_command([_require_build_program(program), "--version"])


def _require_build_program(name: str) -> str:
    return process.require_host_program(name, "; this build of llama.cpp needs it on PATH, or use `nix develop`")
