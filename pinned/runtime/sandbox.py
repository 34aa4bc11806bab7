"""Confines a program with bubblewrap or Landlock: no network, read-only inputs, one writable directory."""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.runtime import process

SANDBOX_VARIABLE = "SAMEBITS_SANDBOX"
# Ubuntu's AppArmor profile grants user namespaces to this path only, and not to the bwrap of a Nix shell.
SYSTEM_BWRAP = "/usr/bin/bwrap"
# bubblewrap accepts at most 9,000 arguments, and each file needs three.
_MAX_INPUT_FILES = 2_500
# Programs and libraries. On aarch64, torch cannot convert float16 without the CPU topology.
_SYSTEM_PATHS = (
    *("/usr", "/bin", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache", "/etc/alternatives"),
    "/sys/devices/system/cpu",
)
# Landlock cannot hide a file, and libraries fail on one of these if it exists but cannot be read.
_LANDLOCK_READABLE = ("/proc", "/sys", "/etc/mime.types", "/etc/os-release", "/dev/random", "/dev/urandom")
_LANDLOCK_DEVICES = ("/dev/null", "/dev/zero")


@dataclass(frozen=True)
class Sandbox:
    """bubblewrap if `bwrap` is set, else Landlock if `landlock_abi` is set, else no confinement."""

    bwrap: str | None
    fallback_reason: str = ""
    """The reason that bubblewrap is not used."""
    step_directory: Path = Path("/step")
    user_id: int = 1000
    hostname: str = "samebits"
    landlock_abi: int = 0
    needs_opt_out: bool = False
    """The platform has sandboxes, none works, and the user has not turned them off."""

    @property
    def is_hermetic(self) -> bool:
        """Whether the directory, user, host name and visible files are the same on every machine."""
        return self.bwrap is not None

    @property
    def is_confined(self) -> bool:
        return self.is_hermetic or bool(self.landlock_abi)

    @property
    def description(self) -> str:
        if self.bwrap:
            return "bubblewrap"
        return f"Landlock ABI {self.landlock_abi}" if self.landlock_abi else f"none, as {self.fallback_reason}"

    def require_confinement(self) -> None:
        """Raise Unavailable if untrusted files would be opened unconfined without the user's consent."""
        if self.needs_opt_out:
            raise Unavailable(
                f"no sandbox is available for untrusted files, as {self.fallback_reason}. Install bubblewrap and "
                f"allow unprivileged user namespaces or, if you trust the files, set {SANDBOX_VARIABLE}=none"
            )

    def get_visible_directory(self, work_directory: Path) -> Path:
        """Return the path at which a confined process sees `work_directory`."""
        return self.step_directory if self.bwrap else work_directory

    def confine(
        self,
        command: process.Command,
        work_directory: Path,
        inputs: Mapping[Path, Path],
        readable: Iterable[Path] = (),
        devices: Iterable[Path] = (),
        *,
        loopback: bool = False,
        shared_directories: Iterable[Path] = (),
        import_roots: Iterable[Path] = (),
    ) -> process.Command:
        """Return `command` confined to `work_directory`. `inputs` maps each relative path to the file to
        mount there.

        The keyword arguments matter only under Landlock. `loopback` lifts the network restrictions, since
        Landlock cannot filter by address. `shared_directories` are writable too. `import_roots` can be
        listed, which Python needs in order to import the readable modules in them.
        """
        if not self.bwrap:
            for relative_path, file in inputs.items():
                (work_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                (work_directory / relative_path).symlink_to(file)
            writable = [work_directory, *shared_directories]
            paths = {"read": [*readable, *inputs.values()], "list": import_roots, "write": writable}
            return self._wrap_in_landlock(command, "any" if loopback else "none", paths, devices)
        if len(inputs) > _MAX_INPUT_FILES:
            raise SamebitsError(f"{len(inputs):,} input files exceed the limit of {_MAX_INPUT_FILES:,}; merge some")
        arguments = self._build_bwrap_arguments(readable, devices)
        arguments += ["--die-with-parent", "--new-session", "--bind", work_directory, self.step_directory]
        (shared_memory := work_directory / "shm").mkdir()
        arguments += ["--chdir", self.step_directory, "--bind", shared_memory, "/dev/shm"]
        # A tmpfs lists files in an order determined by the mount order, whereas a disk's order is arbitrary.
        input_directories = [self.step_directory / name for name in sorted({path.parts[0] for path in inputs})]
        for directory in input_directories:
            arguments += ["--tmpfs", directory]
        for relative_path, file in inputs.items():
            arguments += ["--ro-bind", file, self.step_directory / relative_path]
        for directory in (*input_directories, Path("/dev"), Path("/")):
            arguments += ["--remount-ro", directory]
        return [*arguments, "--", *command]

    def confine_reader(
        self, command: process.Command, readable: Iterable[Path], devices: Iterable[Path], *, server: bool
    ) -> process.Command:
        """Return `command` confined to read-only access. Start it in a new session. A `server` shares the network."""
        if not self.bwrap:
            return self._wrap_in_landlock(command, "listen" if server else "none", {"read": readable}, devices)
        # --die-with-parent tracks the starting thread, which is sure to outlive the process only for a server.
        server_options = ["--share-net", "--die-with-parent"] * server
        return [*self._build_bwrap_arguments(readable, devices), *server_options, "--chdir", "/", "--", *command]

    def _wrap_in_landlock(
        self, command: process.Command, network: str, paths: Mapping[str, Iterable[Path]], devices: Iterable[Path]
    ) -> process.Command:
        if not self.landlock_abi:
            return command
        # GPU drivers name their threads by writing to /proc/PID/task.
        gpu_paths = [*nodes, "/proc"] if (nodes := list(devices)) else []
        rules = [
            *(f"read={path}" for path in (*_SYSTEM_PATHS, *_LANDLOCK_READABLE)),
            *(f"{mode}={path}" for mode in paths for path in paths[mode]),
            *(f"device={path}" for path in (*_LANDLOCK_DEVICES, *gpu_paths)),
        ]
        return [sys.executable, "-IS", process.LANDLOCK_LAUNCHER, network, *rules, "--", *command]

    def _build_bwrap_arguments(self, readable: Iterable[Path], devices: Iterable[Path]) -> list[str | Path | int]:
        arguments: list[str | Path | int] = [str(self.bwrap), "--unshare-all", "--unshare-user"]
        arguments += ["--cap-drop", "ALL", "--hostname", self.hostname]
        arguments += ["--uid", self.user_id, "--gid", self.user_id, "--proc", "/proc", "--dev", "/dev"]
        for name in _SYSTEM_PATHS:
            arguments += ["--ro-bind-try", name, name]
        mounted_paths = {*map(Path, _SYSTEM_PATHS), *(readable := set(readable))}
        for path in sorted(path for path in readable if mounted_paths.isdisjoint(path.parents)):
            arguments += ["--ro-bind", path, path]
        for path in devices:
            arguments += ["--dev-bind", path, path]
        return arguments


def restrict_to_listening(command: process.Command) -> process.Command:
    """Deny outgoing connections to a server inside a Landlock step that has `loopback`."""
    return [sys.executable, "-IS", process.LANDLOCK_LAUNCHER, "listen", "write=/", "device=/", "--", *command]


NO_SANDBOX = Sandbox(None, "it was turned off")


def select_sandbox() -> Sandbox:
    """Return the sandbox that SAMEBITS_SANDBOX names, by default the strongest one that works."""
    match os.environ.get(SANDBOX_VARIABLE) or "auto":
        case "auto":
            return find_sandbox()
        case "landlock":
            return _find_landlock(f"{SANDBOX_VARIABLE} is landlock")
        case "none":
            return NO_SANDBOX
        case value:
            raise SamebitsError(f"{SANDBOX_VARIABLE} must be auto, landlock or none, not {value!r}")


@cache
def find_sandbox() -> Sandbox:
    """Try each bwrap, then Landlock. Containers and some distributions forbid user namespaces."""
    if sys.platform != "linux":
        return Sandbox(None, f"samebits has no sandbox for {sys.platform}")
    reason = "bubblewrap is not installed"
    for bwrap in process.find_programs("bwrap", fallback=SYSTEM_BWRAP):
        if (error := _probe_sandbox(sandbox := Sandbox(bwrap))) is None:
            return sandbox
        reason = f"{bwrap} does not work ({error})"
    return _find_landlock(reason)


@cache
def _find_landlock(reason: str) -> Sandbox:
    """Return a Landlock sandbox, or none if Landlock does not work. `reason` is why bubblewrap is not used."""
    from samebits._pinned.runtime.landlock import MIN_ABI, get_abi_version

    sandbox = Sandbox(None, reason, landlock_abi=get_abi_version())
    error = _probe_sandbox(sandbox) if sandbox.landlock_abi >= MIN_ABI else f"no ABI {MIN_ABI} or later"
    if error is None:
        return sandbox
    return Sandbox(None, f"{reason} and Landlock is unavailable ({error})", needs_opt_out=True)


def _probe_sandbox(sandbox: Sandbox) -> str | None:
    """Run an empty command in `sandbox`, and return the error if that fails."""
    with tempfile.TemporaryDirectory() as work_directory:
        try:
            process.run_command(sandbox.confine(["/bin/sh", "-c", ":"], Path(work_directory), {}))
        except process.CommandError as error:
            return error.output.strip() or f"exit status {error.return_code}"
        except OSError as error:
            return str(error)
    return None
