"""Identifies and provides the programs and Python environments for one llama.cpp pin and backend."""

import glob
import os
import platform
import re
import shutil
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pydantic import Field

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import StrictModel, suggest_choice
from samebits._pinned.runtime import process
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.interpreters import CURRENT_INTERPRETER, Interpreter, find_ray_interpreter
from samebits._pinned.runtime.sandbox import Sandbox, restrict_to_listening, select_sandbox
from samebits._pinned.toolchain.drivers import Driver, find_driver, list_device_nodes, list_driver_directories
from samebits._pinned.toolchain.environments import compute_lock_sha256, provide_environment, require_installable
from samebits._pinned.toolchain.llama_build import LlamaBuild
from samebits._pinned.toolchain.llama_source import provide_source
from samebits._pinned.toolchain.pins import LlamaPin, get_host_system, load_pins
from samebits._pinned.toolchain.prebuilt import PrebuiltBuild, load_prebuilt

_ALL_GPU_LAYERS = 9999
RAY_ENVIRONMENT = "cluster"
SAMEBITS_ENVIRONMENT = "samebits"
"""The dependencies of samebits itself, for an interpreter other than the one that it is installed on."""


@dataclass(frozen=True)
class ToolRequirements:
    """The parts of the toolchain that a step or command needs."""

    programs: tuple[str, ...] = ()
    environments: tuple[str, ...] = ()
    source: bool = False
    backend: bool = False
    """Whether it runs on the selected backend. Everything else runs on the CPU."""
    ray: bool = False
    """Whether it imports Ray, which may require another Python interpreter."""

    @classmethod
    def merge(cls, all_requirements: Collection[ToolRequirements]) -> list[ToolRequirements]:
        """Regroup `all_requirements` into one item per build and per environment, to be provided concurrently."""
        programs: dict[bool, set[str]] = {False: set(), True: set()}
        for item in all_requirements:
            programs[item.backend].update(item.programs)
        environments = sorted({(name, item.ray) for item in all_requirements for name in item.environments})
        return [
            *(cls(tuple(names), backend=backend) for backend, names in programs.items()),
            *(cls(environments=(name,), ray=ray) for name, ray in environments),
            cls(source=any(item.source for item in all_requirements)),
        ]


class Tools(StrictModel):
    """The paths and environment variables that satisfy a `ToolRequirements`."""

    llama_cpp: str
    backend: str = "cpu"
    programs: dict[str, Path] = Field(default_factory=dict)
    environments: dict[str, Path] = Field(default_factory=dict)
    source: Path | None = None
    python: Path = Path(sys.executable)
    support_paths: list[Path] = Field(default_factory=list)
    """Other paths that the programs read."""
    variables: dict[str, str] = Field(default_factory=lambda: dict(process.SCRUBBED_ENVIRONMENT))
    in_a_step: bool = False
    """Inside a step, the step's sandbox applies and programs are not confined again."""
    in_landlock: bool = False

    @property
    def gpu_layers(self) -> int:
        return 0 if self.backend == "cpu" else _ALL_GPU_LAYERS

    def build_command(self, program: str, *arguments: str | Path | int, server: bool = False) -> process.Command:
        """Return a command that can read only the paths in `arguments`. Models are untrusted, and llama.cpp is C."""
        executable = self.programs[program]
        if self.in_a_step:
            command: process.Command = [executable, *arguments]
            return restrict_to_listening(command) if server and self.in_landlock else command
        resolved = [item.parent.resolve() / item.name if isinstance(item, Path) else item for item in arguments]
        files = [shard for path in resolved if isinstance(path, Path) for shard in _list_shard_paths(path)]
        readable, devices = [executable, *self.support_paths, *files], list_device_nodes(self.backend)
        return require_reader_sandbox().confine_reader([executable, *resolved], readable, devices, server=server)

    def require_offload(self, log: str) -> None:
        """Raise Unavailable if `log` shows that llama.cpp fell back to the CPU, which would falsify the record."""
        if self.gpu_layers and not re.search(r"offloaded [1-9]\d*/\d+ layers", log):
            raise Unavailable(
                f"llama.cpp found no {self.backend} device; see `samebits doctor --backend {self.backend}`"
            )

    def list_paths(self) -> list[Path]:
        """Return every path that a process needs to read in order to use these tools."""
        paths = [self.python, *self.programs.values(), *self.environments.values(), self.source, *self.support_paths]
        return list(filter(None, paths))


def _list_shard_paths(model: Path) -> list[Path]:
    """Return `model` and its other shards, which llama.cpp finds by name."""
    pattern, is_split = re.subn(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-[0-9]*", glob.escape(model.name))
    return [model, *(model.parent.glob(pattern) if is_split else ())]


def require_reader_sandbox() -> Sandbox:
    """Return the sandbox in which llama.cpp opens a model outside a step, or raise Unavailable."""
    (sandbox := select_sandbox()).require_confinement()
    if not sandbox.is_confined:
        _warn_unconfined(sandbox.fallback_reason)
    return sandbox


@cache
def _warn_unconfined(reason: str) -> None:
    progress.log_info(f"llama.cpp opens the model without a sandbox, as {reason}.")


class Toolchain:
    """One llama.cpp pin and backend. Tools are built, downloaded or installed on first use."""

    def __init__(
        self, cache: Cache, llama_cpp: str | None = None, backend: str | None = None, *, host_compiler: bool = False
    ) -> None:
        self._host_compiler = host_compiler
        pins, self.cache, self.prebuilt = load_pins(), cache, load_prebuilt()
        self.backend = backend or (self.prebuilt.backend if self.prebuilt else "cpu")
        self.llama_cpp = llama_cpp or (self.prebuilt.llama_cpp if self.prebuilt else pins.default_llama_cpp)
        if self.backend not in pins.backends:
            raise SamebitsError(f"unknown backend {self.backend!r}; {suggest_choice(self.backend, pins.backends)}")
        if (system := get_host_system()) not in (systems := pins.backends[self.backend].systems):
            raise Unavailable(f"the {self.backend} backend supports {', '.join(systems)}, not {system}")
        if self.prebuilt is None:
            self.pin = pins.get_llama_pin(self.llama_cpp)
        elif self.llama_cpp == self.prebuilt.llama_cpp and self.backend in self.prebuilt.builds:
            self.pin = LlamaPin(tree=self.prebuilt.tree)
        else:
            raise Unavailable(
                f"this Nix toolchain is llama.cpp {self.prebuilt.llama_cpp} for {self.prebuilt.backend}, "
                f"not {self.llama_cpp} for {self.backend}; use another Nix shell, or exit this one"
            )
        self._builds: dict[str, LlamaBuild | PrebuiltBuild] = dict(self.prebuilt.builds if self.prebuilt else {})
        self._environments: dict[tuple[str, Interpreter], Path] = {}
        cache.protect_from_pruning(self)

    @classmethod
    def select(cls, option: str | None, recorded_pin: str | None = None, backend: str | None = None) -> Toolchain:
        """Return the toolchain for the pin that `select_pin` chooses, in the default cache."""
        return cls(Cache.from_environment(), select_pin(option, recorded_pin), backend)

    def get_build(self, requirements: ToolRequirements) -> LlamaBuild | PrebuiltBuild:
        """Return the llama.cpp build for `requirements`, without compiling it."""
        backend, system = self.backend if requirements.backend else "cpu", get_host_system()
        if backend not in self._builds:
            # A GPU SDK works only with the host's compiler.
            use_host_compiler = backend != "cpu" or not load_pins().systems[system].zig or self._host_compiler
            self._builds[backend] = LlamaBuild(self.cache, self.llama_cpp, self.pin, system, backend, use_host_compiler)
        return self._builds[backend]

    @cached_property
    def driver(self) -> Driver | None:
        """The GPU driver, or None for the CPU. Raises Unavailable if it is absent or outside the backend's range."""
        return None if self.backend == "cpu" else find_driver(self.backend, self._backend_variables)

    def compute_identity(self, requirements: ToolRequirements) -> dict[str, str]:
        """Return the digests of the tools that can affect the output. Nothing is downloaded or built."""
        identity = {f"{name} lock": compute_lock_sha256(name) for name in requirements.environments}
        if self.prebuilt:
            identity |= {name: str(self._provide_environment(name)) for name in requirements.environments}
        if requirements.source or requirements.programs:
            identity["llama.cpp"] = self.pin.tree
        if requirements.programs:
            identity["build"] = self.get_build(requirements).digest
        return identity

    def describe_platform(self, requirements: ToolRequirements) -> str:
        """Return the platform identifier. Inference gives the same bytes wherever it is equal."""
        build = self.get_build(requirements)
        libc = "-".join(platform.libc_ver()).strip("-") or f"macos-{platform.mac_ver()[0]}"
        driver = f" ({self.driver.description})" if requirements.backend and self.driver else ""
        return f"{build.system} {libc} {build.backend}{driver} {self.llama_cpp} build-{build.digest[:12]}"

    def require_available(self, all_requirements: Collection[ToolRequirements]) -> None:
        """Raise Unavailable, before anything is built, if `provide` would lack an interpreter or a wheel."""
        environments = [key for requirements in all_requirements for key in _list_environments(requirements)]
        if self.prebuilt:
            for name, _ in environments:
                self._provide_environment(name)
            return
        for requirements in ToolRequirements.merge(all_requirements):
            build = self.get_build(requirements)
            if isinstance(build, LlamaBuild) and build.find_unusable_programs(requirements.programs):
                require_cpu_features(build.system)
                environments.append(("compiler", CURRENT_INTERPRETER))
        require_installable(self.cache, dict.fromkeys(environments))

    def provide(self, requirements: ToolRequirements) -> Tools:
        """Download, build and install the required tools that are not cached yet."""
        build = self.get_build(requirements)
        variables = dict(process.SCRUBBED_ENVIRONMENT)
        if requirements.programs:
            require_cpu_features(build.system)
        if requirements.backend and self.driver:
            variables = self._backend_variables | self.driver.variables
        interpreter = _select_interpreter(requirements)
        support_paths = list_driver_directories(build.backend)
        if interpreter != CURRENT_INTERPRETER:
            support_paths += interpreter.prefix.glob("lib*/")
        # Ray starts its workers through bash, which NixOS has only in the store.
        if requirements.ray and not shutil.which("bash", path=variables["PATH"]):
            bash_directory = Path(process.require_host_program("bash", "; Ray needs it on PATH")).resolve().parent
            variables["PATH"] += f"{os.pathsep}{bash_directory}"
            support_paths.append(bash_directory)
        environments = {
            name: self._provide_environment(name, interpreter) for name, _ in _list_environments(requirements)
        }
        return Tools(
            llama_cpp=self.llama_cpp,
            backend=build.backend,
            programs=build.provide_programs(requirements.programs),
            environments=environments,
            source=self._provide_source() if requirements.source else None,
            python=interpreter.executable,
            support_paths=support_paths,
            variables=variables,
        )

    @property
    def _backend_variables(self) -> dict[str, str]:
        return process.SCRUBBED_ENVIRONMENT | (self.prebuilt.variables if self.prebuilt else {})

    def _provide_environment(self, name: str, interpreter: Interpreter = CURRENT_INTERPRETER) -> Path:
        if self.prebuilt is None:
            if (name, interpreter) not in self._environments:
                self._environments[name, interpreter] = provide_environment(self.cache, name, interpreter)
            return self._environments[name, interpreter]
        if name not in self.prebuilt.environments:
            raise Unavailable(f"this Nix toolchain has no {name} environment; use `nix develop`")
        return self.prebuilt.environments[name]

    def _provide_source(self) -> Path:
        if self.prebuilt is None:
            return provide_source(self.cache, self.llama_cpp, self.pin)
        if self.prebuilt.source is None:
            raise Unavailable("this Nix toolchain has no converter; use `nix develop`")
        return self.prebuilt.source


def _list_environments(requirements: ToolRequirements) -> list[tuple[str, Interpreter]]:
    interpreter = _select_interpreter(requirements)
    names = [*requirements.environments, *[RAY_ENVIRONMENT] * requirements.ray]
    if interpreter != CURRENT_INTERPRETER:
        names.append(SAMEBITS_ENVIRONMENT)
    return [(name, interpreter) for name in names]


def _select_interpreter(requirements: ToolRequirements) -> Interpreter:
    return find_ray_interpreter() if requirements.ray else CURRENT_INTERPRETER


def select_pin(option: str | None, recorded_pin: str | None = None) -> str | None:
    """Return the pin name from `option`, else SAMEBITS_LLAMA_CPP, else the recipe's or manifest's `recorded_pin`."""
    if override := option or os.environ.get("SAMEBITS_LLAMA_CPP"):
        return override
    if recorded_pin and recorded_pin not in load_pins().llama_cpp:
        load_pins().get_llama_pin(recorded_pin)
        # GitHub serves every fork's commits under the upstream URL, and a build runs their code.
        raise SamebitsError(
            f"llama.cpp {recorded_pin} is not a shipped pin. If you trust that commit, pass it with --llama-cpp"
        )
    return recorded_pin


def require_cpu_features(system: str) -> None:
    """Raise Unavailable if the CPU lacks an instruction set of the build, which would otherwise end in SIGILL."""
    features, settings = process.read_cpuinfo().split(), load_pins().systems.get(system)
    if features and settings and (missing := [name for name in settings.cpu_features if name not in features]):
        raise Unavailable(f"the pinned llama.cpp needs a processor with {', '.join(missing)}")
