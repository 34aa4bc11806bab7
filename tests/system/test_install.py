"""The installed package, in a clean environment outside the checkout."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from samebits._pinned.runtime import landlock
from tests.support.cli import ROOT
from tests.support.models import flip_bit
from tests.support.prerequisites import require_program, skip_or_fail
from tests.support.pythons import find_python

UV = [sys.executable, "-m", "uv", "--quiet"]
CURRENT_VERSION = "{}.{}".format(*sys.version_info)
PACKAGED_DIRECTORIES = ["pinned", "verify", "reproduce", "samebits"]
USER_SCRIPT = """
import sys
import verify
import samebits
import pinned, reproduce
assert samebits.reproduce(sys.argv[1], out="out", fresh=True).exit_code == 0
assert samebits.verify("out").exit_code == 0
assert pinned.OWNER == verify.OWNER == reproduce.OWNER == "user"
"""
WINDOWS_SIMULATION_SCRIPT = """
import mmap, os, signal, sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pty", "grp"]))
removed = "pread preadv pwrite posix_fadvise sched_getaffinity copy_file_range sendfile splice fork getuid"
removed += " fchmod O_TMPFILE O_NONBLOCK O_DIRECTORY O_NOFOLLOW O_CLOEXEC sync fdatasync SEEK_DATA SEEK_HOLE"
removed += " SIGHUP SIGKILL SIGPIPE SIGBUS MAP_SHARED MAP_PRIVATE PROT_READ MADV_DONTNEED MADV_SEQUENTIAL"
for module in (os, signal, mmap):
    for name in removed.split():
        vars(module).pop(name, None)
from samebits._cli import main
main()
"""


def run_command(*command, exit_code=0, **options):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True, **options)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result.stdout + result.stderr * bool(exit_code)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A Git repository of the working tree's current files, including uncommitted changes."""
    directory = tmp_path_factory.mktemp("clone")
    for name in PACKAGED_DIRECTORIES:
        shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    git = [require_program("git"), "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "all"]):
        run_command(*git, *arguments)
    return directory


def build_wheel(source, output_directory, *options):
    """Without `--wheel`, uv builds the sdist and then the wheel from it."""
    run_command(*UV, "build", *options, "--out-dir", output_directory, source)
    return next(output_directory.glob("*.whl"))


def list_wheel_files(path):
    with zipfile.ZipFile(path) as wheel:
        return sorted(name for name in wheel.namelist() if ".dist-info/" not in name)


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    return build_wheel(clone, tmp_path_factory.mktemp("wheel"), "--wheel")


@pytest.fixture(scope="module")
def install(clone, wheel, tmp_path_factory):
    """A function that installs from "wheel", "git" or "editable", once for each Python, and returns `bin`."""
    requirements = {"wheel": wheel, "git": f"git+{clone.as_uri()}", "editable": f"--editable={clone}"}

    @functools.cache
    def install_package(source, version):
        python, environment = find_python(version), tmp_path_factory.mktemp(source)
        run_command(*UV, "venv", "--python", python, environment)
        run_command(*UV, "pip", "install", "--python", environment, requirements[source])
        return environment / "bin"

    return lambda source, version=CURRENT_VERSION: install_package(source, version)


@pytest.fixture(params=["wheel", "git"])
def installed(request, install):
    return install(request.param)


@pytest.fixture(scope="module")
def expected_files(clone):
    """The installed path of each tracked file. The symlinks themselves are not installed."""
    tracked = run_command("git", "-C", clone, "ls-files", *PACKAGED_DIRECTORIES).splitlines()
    files = [name for name in tracked if not (clone / name).is_symlink()]
    return sorted(name if name.startswith("samebits/") else f"samebits/_{name}" for name in files)


def test_wheel_contains_only_samebits(wheel, expected_files):
    assert "samebits/_pinned/releases/smollm2/evidence/imatrix.gguf" in expected_files
    assert list_wheel_files(wheel) == expected_files


def test_sdist_builds_same_wheel(clone, expected_files, tmp_path):
    assert list_wheel_files(build_wheel(clone, tmp_path)) == expected_files


def test_checkout_without_symlinks_builds_same_wheel(clone, expected_files, tmp_path):
    """Git for Windows checks out a symlink as a text file."""
    run_command("git", "clone", "--config", "core.symlinks=false", clone, tmp_path / "checkout")
    assert list_wheel_files(build_wheel(tmp_path / "checkout", tmp_path / "dist", "--wheel")) == expected_files


def test_installs_data_files_but_not_torch(installed, expected_files):
    (packages,) = installed.parent.glob("lib/*/site-packages")
    assert [name for name in expected_files if not (packages / name).is_file()] == []
    assert [name for name in ("pinned", "verify", "reproduce", "torch") if (packages / name).exists()] == []


@pytest.mark.parametrize(("source", "sandbox"), [("wheel", "landlock"), ("editable", "landlock"), ("editable", "auto")])
def test_user_modules_do_not_shadow_subpackages(install, source, sandbox, released_once, tmp_path, monkeypatch):
    if sandbox == "landlock" and landlock.get_abi_version() < landlock.MIN_ABI:
        skip_or_fail("the kernel has no Landlock")
    monkeypatch.setenv("SAMEBITS_SANDBOX", sandbox)
    for name in ("pinned", "verify", "reproduce"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'\n")
    (tmp_path / "main.py").write_text(USER_SCRIPT)
    run_command(install(source) / "python", tmp_path / "main.py", released_once.recipe, cwd=tmp_path)


def test_editable_install_imports_checkout(install, clone, tmp_path):
    script = "import samebits._verify.core.checks as module; print(module.__file__)"
    path = run_command(install("editable") / "python", "-c", script, cwd=tmp_path).strip()
    assert os.path.realpath(path) == str(clone / "verify/core/checks.py")


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.14", "3.15"])
def test_rebuilds_release_and_plans_default_recipe(install, source, version, released_once, tmp_path):
    installed = install(source, version)
    run_command(installed / "samebits", "reproduce", released_once.recipe, "--fresh", cwd=tmp_path)
    mix = "tiny-IQ4_NL-mix.gguf"
    assert (tmp_path / "out/tiny" / mix).read_bytes() == (released_once.output_directory / mix).read_bytes()
    plan = json.loads(run_command(installed / "samebits", "reproduce", "--plan", "--json", cwd=tmp_path))["plan"]
    assert "imatrix" in [entry["step"] for entry in plan]


def test_missing_extra_prints_install_command(installed, released_once, tmp_path):
    (tmp_path / "key.pem").touch()
    output = run_command(
        installed / "samebits", "verify", released_once.output_directory, "--key", "key.pem", cwd=tmp_path, exit_code=3
    )
    (requirement,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["sign"]
    assert f'{installed}/python -m pip install "{requirement}"' in output
    assert "Traceback" not in output


def test_sign_extra_installs_dependencies(clone, tmp_path):
    run_command(*UV, "venv", "--python", sys.executable, tmp_path / "env")
    run_command(*UV, "pip", "install", "--python", tmp_path / "env", ".[sign]", cwd=clone)
    run_command(tmp_path / "env/bin/python", "-c", "import samebits._verify.attestation.envelope", cwd=tmp_path)


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_api_is_typed(installed, tmp_path):
    (tmp_path / "use.py").write_text("import samebits\ncode: str = samebits.verify('dist').exit_code\n")
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", installed / "python", "use.py"]
    output = run_command(*mypy, cwd=tmp_path, exit_code=1)
    assert 'use.py:2: error: Incompatible types in assignment (expression has type "int"' in output


def test_verification_needs_no_posix_only_api(released, tmp_path):
    def run_samebits(*arguments, exit_code=0):
        return run_command(sys.executable, "-c", WINDOWS_SIMULATION_SCRIPT, *arguments, cwd=ROOT, exit_code=exit_code)

    q8_0 = released.output_directory / "tiny-Q8_0.gguf"
    run_samebits("verify", released.output_directory, "--html", tmp_path / "report.html")
    run_samebits("verify", released.output_directory, "--digest", "blake3")
    run_samebits("audit", released.manifest)
    run_samebits("manifest", released.output_directory, "-o", tmp_path / "recorded.json")
    run_samebits("reorder", q8_0, tmp_path / "copy.gguf")
    flip_bit(q8_0, 500_000)
    assert "blk." in run_samebits("verify", released.output_directory, exit_code=1)
    assert "blk." in run_samebits("diff", q8_0, tmp_path / "copy.gguf", exit_code=1)
