"""Evaluates the flake against the nixpkgs checkout that SAMEBITS_NIXPKGS names. Nothing is built."""

import base64
import json
import os
import re
from pathlib import Path

import pytest

from samebits._pinned.toolchain.pins import load_pins
from tests.system.nix.support import Flake, copy_checkout, run_nix

PINS = load_pins()
SHELLS = [(system, name) for name, backend in PINS.backends.items() for system in backend.systems]
DRIVER_STACKS = {
    "cpu": [],
    "cuda": ["cuda_cudart", "libcublas", r"nvidia-cublas-.*\.whl"],
    "rocm": ["clr", "hipblas", "rocblas", r"python3[.\d]*-torch"],
    "vulkan": ["vulkan-loader", "mesa", "vulkan-tools"],
    "metal": ["apple-sdk"],
}


@pytest.fixture(scope="module")
def output_derivations(tmp_path_factory):
    """The derivation of every output, by kind, system and name."""
    if not (nixpkgs := os.environ.get("SAMEBITS_NIXPKGS")):
        pytest.skip("SAMEBITS_NIXPKGS does not name a checkout of nixpkgs")
    flake = Flake(copy_checkout(tmp_path_factory.mktemp("nix") / "flake"), {"nixpkgs": nixpkgs})
    paths = "builtins.mapAttrs (_: builtins.mapAttrs (_: output: output.drvPath))"
    return {
        kind: json.loads(flake.check_output("eval", "--json", f".#{kind}", "--apply", paths))
        for kind in ("devShells", "packages", "checks")
    }


def list_closure(derivation):
    """Return the name of each derivation in the build closure, by path."""
    paths = run_nix("path-info", "--recursive", derivation).stdout.split()
    return {Path(path): Path(path).name.partition("-")[2] for path in paths if path.endswith(".drv")}


def contains_derivation(derivations, name):
    return any(
        re.fullmatch(rf"(cuda[\d.]+-)?{name}(-[\d.]+.*)?\.drv", derivation_name)
        for derivation_name in derivations.values()
    )


def test_outputs_match_backends(output_derivations):
    for system in PINS.systems:
        backends = {name for shell_system, name in SHELLS if shell_system == system}
        assert set(output_derivations["devShells"][system]) == backends - {"cpu"} | {"default"}
        assert set(output_derivations["packages"][system]) == {
            "default",
            "deep",
            *(f"llama-cpp-{name}" for name in backends),
        }
        assert output_derivations["checks"][system]


@pytest.mark.parametrize(("system", "backend"), SHELLS)
def test_shell_contains_pin_and_driver_stack(output_derivations, system, backend):
    derivations = list_closure(output_derivations["devShells"][system]["default" if backend == "cpu" else backend])
    pin = PINS.llama_cpp["b10353"]
    tree = base64.b64decode(pin.tree.removeprefix("sha256-")).hex()
    sources = [path.read_text() for path, name in derivations.items() if name == "source.drv"]
    assert [text for text in sources if f'"r:sha256","{tree}"' in text and pin.commit in text]
    assert f"samebits-llama-cpp-{backend}-b10353.drv" in derivations.values()
    assert [name for name in DRIVER_STACKS[backend] if not contains_derivation(derivations, name)] == []
    assert contains_derivation(derivations, "libcublas") == (backend == "cuda")
    assert contains_derivation(derivations, r"torch-.*\.whl") == (backend != "rocm")
    assert contains_derivation(derivations, "bubblewrap") or system.endswith("darwin")


@pytest.mark.parametrize("system", PINS.systems)
def test_app_closure_excludes_torch_and_llama_cpp(output_derivations, system):
    names = list_closure(output_derivations["packages"][system]["default"]).values()
    assert [name for name in names if name.startswith("pydantic-")]
    assert not [name for name in names if "torch" in name or "llama" in name]
