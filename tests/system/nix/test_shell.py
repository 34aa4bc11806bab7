"""Runs the flake with real Nix, a stub of nixpkgs and the llama.cpp tree from PyPI."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import pytest

from samebits._pinned.toolchain.environments import get_locked_version
from samebits._pinned.toolchain.pins import get_host_system, load_pins
from tests.support.prerequisites import require_program
from tests.system.nix.support import Flake, copy_checkout, run_nix, write_stand_in

PINS = load_pins()
# From nixpkgs' glibc, and from the environments' buildInputs: gcc's runtime and zlib.
NIXPKGS_LIBRARIES = [
    "ld-linux-*",
    *(f"lib{name}.so.*" for name in ("c", "dl", "m", "pthread", "rt", "util")),
    *(f"lib{name}.so.*" for name in ("atomic", "gcc_s", "gomp", "quadmath", "stdc++", "z")),
]


def rebuild_in_shell(flake, output_directory, *arguments):
    """Run `nix develop -c nox -s reproduce`, and return the report and the manifest."""
    outcome = flake("develop", "-c", "nox", "-s", "reproduce", "--", *arguments, "--out", output_directory, "--json")
    assert outcome.exit_code == 0, outcome.stdout + outcome.stderr
    assert not (flake.directory / ".nox" / "reproduce").exists()
    manifest = json.loads((output_directory / "manifest.json").read_text())
    assert manifest["toolchain"]["llama_cpp"] == "b10355"
    assert manifest["toolchain"]["llama_cpp_tree"] == PINS.llama_cpp["b10355"].tree
    assert manifest["toolchain"]["compiler"].endswith("from Nix")
    assert all(step["hermetic"] for step in manifest["steps"].values())
    return json.loads(outcome.stdout.splitlines()[-1]), manifest


def get_model_digests(manifest):
    """Return the sha256 of each model. Evidence has a tolerance, since the Nix build is another platform."""
    files = manifest["files"]
    return {name: file["sha256"] for name, file in files.items() if not name.startswith("evidence/")}


def test_rebuild_uses_only_nix_toolchain(flake, released_once, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path / "empty"))
    report, manifest = rebuild_in_shell(flake, tmp_path / "out", released_once.recipe)
    assert report["verdict"] == "ok"
    assert get_model_digests(manifest) == get_model_digests(json.loads(released_once.manifest.read_text()))
    assert not {"environments", "llama.cpp"} & {path.name for path in (tmp_path / "empty").iterdir()}


@pytest.mark.slow
def test_rebuilds_smollm2_with_nix_compiled_llama_cpp(stored_tree, tmp_path):
    overrides = {"nixpkgs": write_stand_in(tmp_path / "nixpkgs"), "llama-cpp": stored_tree}
    flake = Flake(copy_checkout(tmp_path / "flake"), overrides)
    report, manifest = rebuild_in_shell(flake, tmp_path / "out")
    published = json.loads((flake.directory / "pinned/releases/smollm2/manifest.json").read_text())
    assert report["verdict"] == "ok"
    assert get_model_digests(manifest) == get_model_digests(published)


def test_shell_has_locked_packages_and_pinned_flags(flake):
    script = 'cat "$SAMEBITS_TOOLCHAIN"; echo; python -c "import pydantic; print(pydantic.__version__)"'
    toolchain_json, pydantic = flake.check_output("develop", "-c", "bash", "-c", script).splitlines()
    toolchain = json.loads(toolchain_json)
    assert pydantic == get_locked_version("dev", "pydantic")
    assert toolchain["builds"]["cpu"]["flags"] == [*PINS.systems[get_host_system()].flags, *PINS.build.flags]
    converter = Path(toolchain["environments"]["converter"])
    assert list(converter.glob(f"torch-{get_locked_version('converter', 'torch')}*.dist-info"))
    assert list(converter.glob("torch/__pycache__/*.pyc"))


def test_auto_patchelf_covers_all_needed_libraries(flake):
    """The stand-in patches nothing, but with the real nixpkgs one unresolved library fails the shell."""
    toolchain = json.loads(flake.check_output("develop", "-c", "bash", "-c", 'cat "$SAMEBITS_TOOLCHAIN"'))
    for site_packages in map(Path, toolchain["environments"].values()):
        (derivation,) = json.loads(run_nix("derivation", "show", site_packages.parents[2]).stdout).values()
        patterns = NIXPKGS_LIBRARIES + json.loads(derivation["env"]["__json"])["autoPatchelfIgnoreMissingDeps"]
        libraries = [*site_packages.rglob("*.so"), *site_packages.rglob("*.so.[0-9]*")]
        dynamic_sections = subprocess.check_output([require_program("readelf"), "--dynamic", *libraries], text=True)
        needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic_sections))
        assert "libc.so.6" in needed
        external = needed - {library.name for library in libraries}
        assert [name for name in external if not any(fnmatch(name, pattern) for pattern in patterns)] == []


def test_cmake_receives_pinned_options(flake):
    (derivation,) = json.loads(flake.check_output("derivation show", ".#llama-cpp-cpu")).values()
    cmake_flags = json.loads(derivation["env"]["__json"])["cmakeFlags"]
    options = PINS.build.cmake | PINS.systems[get_host_system()].cmake
    assert {f"-D{key}={value}" for key, value in options.items()} <= set(cmake_flags)
    for language in ("C", "CXX"):
        assert "-ffp-contract=off" in next(flag for flag in cmake_flags if f"CMAKE_{language}_FLAGS" in flag)


def test_app_detects_modified_file(flake, released):
    assert flake("run", ".", "--", "verify", released.output_directory / "manifest.json").exit_code == 0
    with (released.output_directory / "tiny-Q8_0.gguf").open("r+b") as file:
        file.seek(-1, 2)
        last = file.read(1)
        file.seek(-1, 2)
        file.write(bytes([last[0] ^ 1]))
    outcome = flake("run", ".", "--", "verify", released.output_directory / "manifest.json", "--json")
    assert outcome.exit_code == 1
    assert {subject for subject, _ in outcome.get_codes()} == {"tiny-Q8_0.gguf"}


def test_only_deep_app_has_llama_cpp(flake, released):
    arguments = ("--", "verify", released.output_directory / "manifest.json", "--deep", "--json")
    light = flake("run", ".", *arguments)
    assert light.exit_code == 3
    assert ".#deep" in light.stdout
    deep = flake("run", ".#deep", *arguments)
    assert deep.get_codes("mismatch") == set()
    assert ("tiny-Q8_0.gguf", "deep") in {(check["subject"], check["depth"]) for check in deep.get_checks("ok")}
    assert ".#deep" not in deep.stdout


def test_app_excludes_torch(flake):
    flake.check_output("build", "--no-link", ".")
    closure = [Path(path) for path in flake.check_output("path-info", "--recursive", ".").split()]
    installed = {package.name for path in closure for package in path.glob("lib/*/site-packages/*")}
    assert "pydantic" in installed
    assert "torch" not in installed
    assert not [path for path in closure if "llama-cpp" in path.name or "gcc-wrapper" in path.name]


def test_flake_checks_pass(flake):
    checks = json.loads(
        flake.check_output("eval", "--json", f".#checks.{get_host_system()}", "--apply", "builtins.attrNames")
    )
    assert checks
    flake.check_output("build", "--no-link", *(f".#checks.{get_host_system()}.{name}" for name in checks))


def test_rejects_unpinned_tree(flake, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(other)")
    outcome = replace(flake, overrides=flake.overrides | {"llama-cpp": tmp_path})("develop", "-c", "true")
    assert outcome.exit_code != 0
    assert "pinned/pins.toml" in outcome.stderr


def test_rejects_stale_wheel_table(flake, tmp_path):
    changed = replace(flake, directory=shutil.copytree(flake.directory, tmp_path / "flake"))
    with (changed.directory / "pinned/locks/text.txt").open("a") as lock:
        lock.write(f"six==1.16.0 --hash=sha256:{'0' * 64}\n")
    outcome = changed("develop", "-c", "true")
    assert outcome.exit_code != 0
    assert "pinned/locks/text.txt has changed" in outcome.stderr
