"""Each session passes the arguments after `--` to its command. In a Nix shell nothing is installed.

nox itself may run on an older Python than the sessions do, so this file uses no recent syntax.
"""

import shutil
from pathlib import Path

import nox
from nox.virtualenv import VirtualEnv
from packaging.specifiers import SpecifierSet

nox.needs_version = ">=2026.12.24"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = True
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests"]

# nox selects its own interpreter if that matches, and otherwise searches PATH.
SUPPORTED_PYTHON = ">=3.14"
# Ray and atheris have no builds for 3.15.
PYTHON_3_14 = ">=3.14,<3.15"


def ensure_python_version(session: nox.Session) -> None:
    """Recreate a reused environment whose Python does not match the session's specifier.

    Without an environment, as in a Nix shell, a mismatch fails the session.
    """
    specifier = str(session.python)
    if not specifier.startswith(">="):  # --force-python
        return
    program = "import sys; print('%d.%d' % sys.version_info[:2])"
    version = session.run_install("python", "-ISc", program, silent=True, log=False)
    if not isinstance(version, str) or version.strip() in SpecifierSet(specifier):
        return
    if not isinstance(session.virtualenv, VirtualEnv):
        session.error(f"`{session.name}` needs Python {specifier}, but `python` is {version.strip()}")
    shutil.rmtree(session.virtualenv.location)
    session.virtualenv.create()


def install_locks(session: nox.Session, *lock_names: str) -> None:
    """Install the hash locks that have changed. Running pip takes longer than a cached rebuild."""
    ensure_python_version(session)
    if session.venv_backend == "none":
        return
    for name in lock_names:
        lock = Path(f"pinned/locks/{name}.txt")
        installed_lock = Path(session.virtualenv.location, lock.name)
        if not installed_lock.exists() or installed_lock.read_bytes() != lock.read_bytes():
            session.install("--require-hashes", "--no-deps", "--requirement", str(lock))
            installed_lock.write_bytes(lock.read_bytes())


def run_module(session: nox.Session, lock_names: str, *arguments: str) -> None:
    """Run `python -m ARGUMENTS` with the space-separated locks `lock_names` installed."""
    install_locks(session, *lock_names.split())
    session.run("python", "-m", *arguments, stderr=None)


@nox.session(python=SUPPORTED_PYTHON)
def reproduce(session: nox.Session) -> None:
    """Rebuild a release, smollm2 by default, and compare it with its published manifest."""
    run_module(session, "samebits", "samebits", "reproduce", *session.posargs)


@nox.session(python=SUPPORTED_PYTHON)
def verify(session: nox.Session) -> None:
    """Verify files against a manifest. By default, the output of `reproduce` against the published smollm2."""
    default = ["pinned/releases/smollm2/manifest.json", "--files", "out/smollm2"]
    run_module(session, "samebits", "samebits", "verify", *(session.posargs or default))


@nox.session(python=SUPPORTED_PYTHON)
def vary(session: nox.Session) -> None:
    """Rebuild a release under varied conditions, and report the step and cause of any difference."""
    run_module(session, "samebits", "samebits", "vary", *session.posargs)


@nox.session(python=PYTHON_3_14)
def cluster(session: nox.Session) -> None:
    """Train on three heterogeneous workers with a failure, a late join and a coordinator restart, then replay."""
    run_module(session, "samebits", "tests.drill", *session.posargs)


@nox.session(python=SUPPORTED_PYTHON)
def faults(session: nox.Session) -> None:
    """Inject kills and full disks into rebuilds, and check that each retry gives the published bytes."""
    run_module(session, "dev", "tests.faults", *session.posargs)


@nox.session(python=SUPPORTED_PYTHON)
def pin(session: nox.Session) -> None:
    """Add or update a llama.cpp pin, or regenerate the Python locks."""
    run_module(session, "dev", "samebits._pinned.maintenance.cli", *session.posargs)


@nox.session(python=SUPPORTED_PYTHON)
def tests(session: nox.Session) -> None:
    """Run the tests in parallel, with each file's tests in one process so that they share its fixtures."""
    xdist_options = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadfile", "--no-loadscope-reorder"]
    run_module(session, "dev", "pytest", *xdist_options, *session.posargs)


@nox.session(python=SUPPORTED_PYTHON)
def lint(session: nox.Session) -> None:
    """Check style, types and import layers."""
    run_module(session, "dev", "ruff", "check")
    run_module(session, "dev", "ruff", "format", "--check")
    run_module(session, "dev", "mypy", "--strict")
    session.run("lint-imports")


@nox.session(python=PYTHON_3_14)
def fuzz(session: nox.Session) -> None:
    """Fuzz the GGUF and safetensors readers."""
    run_module(session, "dev fuzz", "tests.fuzz", *session.posargs)


@nox.session(python=SUPPORTED_PYTHON)
def bench(session: nox.Session) -> None:
    """Benchmark each job against peer tools and its lower bound."""
    run_module(session, "dev", "benchmarks", *session.posargs)
