"""The nox sessions. Interpreter selection is tested in a project whose modules only print the Python version."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import nox
import pytest

import noxfile
from tests.support.cli import ROOT
from tests.support.pythons import find_python

# Debian 12's system Python.
OLD_VERSION = "3.11"
PRINT_VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"


@pytest.fixture
def project(tmp_path):
    shutil.copy(ROOT / "noxfile.py", tmp_path)
    (tmp_path / "tests").mkdir()
    for module_path in ("samebits.py", "tests/drill.py", "tests/fuzz.py"):
        (tmp_path / module_path).write_text(PRINT_VERSION)
    (tmp_path / "pinned/locks").mkdir(parents=True)
    for name in ("samebits", "dev", "fuzz"):
        (tmp_path / f"pinned/locks/{name}.txt").touch()
    # The locks are empty, so `python -m pip` has nothing to do.
    (tmp_path / "pip.py").touch()
    return tmp_path


def run_nox(project, nox_version, session, *, versions_on_path=(), backend="virtualenv"):
    """Run nox on Python `nox_version`, with no version manager and only `versions_on_path` on PATH."""
    (bin_directory := project / "bin").mkdir()
    (bin_directory / "python").symlink_to(find_python(nox_version))
    for version in versions_on_path:
        (bin_directory / f"python{version}").symlink_to(find_python(version))
    variables = {
        "HOME": str(project),
        "PATH": str(bin_directory),
        "NOX_DEFAULT_VENV_BACKEND": backend,
        # nox and its dependencies are pure Python, so any interpreter can import this installation.
        "PYTHONPATH": str(Path(nox.__file__).parents[1]),
        "PYTHONPYCACHEPREFIX": str(project.parent / "nox-bytecode"),
        "VIRTUALENV_NO_SEED": "1",
    }
    command = [find_python(nox_version), "-m", "nox", "-s", session]
    return subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("session", ["reproduce", "verify", "vary", "cluster", "faults", "pin", "tests", "bench"])
def test_session_starts_its_command(session):
    """The sessions run in the test environment, as they do in a Nix shell."""
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-m", "nox", "--no-venv", "--force-python", "3", "-s", session, "--", "--help"]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (result.returncode, "usage:" in result.stdout.lower()) == (0, True), result.stderr


def test_sessions_require_package_python():
    metadata = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert metadata["requires-python"] == noxfile.SUPPORTED_PYTHON


@pytest.mark.parametrize(
    ("nox_version", "session", "versions_on_path", "expected_version"),
    [
        ("3.15", "reproduce", [], "3.15"),
        ("3.15", "cluster", ["3.14"], "3.14"),
        (OLD_VERSION, "reproduce", ["3.15"], "3.15"),
    ],
)
def test_session_selects_supported_python(project, nox_version, session, versions_on_path, expected_version):
    result = run_nox(project, nox_version, session, versions_on_path=versions_on_path)
    assert (result.returncode, result.stdout.strip()) == (0, expected_version), result.stderr


@pytest.mark.parametrize(
    ("nox_version", "session", "backend"),
    [
        ("3.15", "cluster", "virtualenv"),
        ("3.15", "fuzz", "virtualenv"),
        (OLD_VERSION, "reproduce", "virtualenv"),
        (OLD_VERSION, "reproduce", "none"),
    ],
)
def test_session_fails_without_supported_python(project, nox_version, session, backend):
    result = run_nox(project, nox_version, session, backend=backend)
    assert (result.returncode, result.stdout) == (1, "")
    assert ">=3.14" in result.stderr
    assert "Traceback" not in result.stderr


def test_outdated_environment_is_recreated(project):
    environment = project / ".nox/reproduce"
    subprocess.run([find_python(OLD_VERSION), "-m", "venv", "--without-pip", environment], check=True)
    shutil.copy(project / "pinned/locks/samebits.txt", environment)
    result = run_nox(project, "3.14", "reproduce")
    assert (result.returncode, result.stdout.strip()) == (0, "3.14"), result.stderr
