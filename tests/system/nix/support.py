"""Runs real Nix on a copy of this checkout, with no binary cache."""

import json
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from samebits._pinned.runtime import process
from tests.support.cli import ROOT, CommandResult
from tests.support.prerequisites import require_program
from tests.support.pythons import find_python

PROGRAMS = (
    *(f"llama-{tool}" for tool in ("imatrix", "perplexity", "quantize")),
    *(f"quantiser-{contraction}" for contraction in ("fast", "off", "on")),
    "llama-server",
    "samebits-logits",
)
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
_FLAKE_PATHS = ("flake.nix", "flake.lock", "noxfile.py", "samebits", "pinned", "verify", "reproduce")
# Not /etc/ssl: Nix copies the CA bundle into its sandbox, which would be onto itself.
_HOST_PATHS = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"]


def require_linter(name):
    if platform.machine() != "x86_64" and not shutil.which(name):
        pytest.skip(f"{name} is installed for CI on x86-64 only")
    return require_program(name)


def run_nix(*arguments, cwd=None, env=None):
    python_prefix = find_python(PYTHON_VERSION).parents[1]
    visible_paths = [*_HOST_PATHS, python_prefix, *filter(os.path.isabs, os.environ.get("PIP_FIND_LINKS", "").split())]
    settings = {
        "build-users-group": "",
        "experimental-features": "nix-command flakes",
        "flake-registry": "",
        "max-jobs": 2 * process.count_usable_cores(),
        "sandbox": "true",
        "sandbox-paths": " ".join(f"{path}?" for path in visible_paths),
        "substituters": "",
    }
    variables = {name: value for name, value in os.environ.items() if name != "SAMEBITS_TOOLCHAIN"}
    variables["NIX_CONFIG"] = "\n".join(f"{name} = {value}" for name, value in settings.items())
    variables |= {name: str(value) for name, value in (env or {}).items()}
    # Nix mounts its sandbox paths writable, so it sees them, and all of /etc, through read-only mounts.
    read_only_mounts = [
        argument for path in ["/etc", *visible_paths] for argument in ("--ro-bind-try", *[os.path.realpath(path)] * 2)
    ]
    command = [
        require_program("bwrap"),
        "--dev-bind",
        "/",
        "/",
        *read_only_mounts,
        require_program("nix"),
        *map(str, arguments),
    ]
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    return CommandResult(result.returncode, result.stdout, result.stderr)


@dataclass
class Flake:
    directory: Path
    overrides: dict

    def __call__(self, command, *arguments, env=None):
        options = [
            argument for name, path in self.overrides.items() for argument in ("--override-input", name, f"path:{path}")
        ]
        return run_nix(*command.split(), *options, *arguments, cwd=self.directory, env=env)

    def check_output(self, command, *arguments):
        outcome = self(command, *arguments)
        assert outcome.exit_code == 0, outcome.stderr
        return outcome.stdout


def copy_checkout(directory):
    directory.mkdir()
    for name in _FLAKE_PATHS:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, directory)
    return directory


def write_stand_in(directory, compiled_programs=()):
    """Write a stub of nixpkgs. With `compiled_programs`, CMake configures, but those replace its build outputs."""
    shutil.copytree(Path(__file__).with_name("stand-in"), directory)
    host = {
        "python": str(find_python(PYTHON_VERSION)),
        "python_version": PYTHON_VERSION,
        "gcc": process.run_command([require_program("g++"), "-dumpfullversion"]).strip(),
    }
    (directory / "host.json").write_text(json.dumps(host))
    for path in compiled_programs:
        (directory / "compiled").mkdir(exist_ok=True)
        shutil.copy(path, directory / "compiled")
    return directory
