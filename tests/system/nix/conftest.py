import pytest

from samebits._pinned.toolchain.provider import ToolRequirements
from tests.system.nix.support import PROGRAMS, Flake, copy_checkout, run_nix, write_stand_in


@pytest.fixture(scope="session")
def llama_cpp_tree(toolchain):
    return toolchain.provide(ToolRequirements(source=True)).source


@pytest.fixture(scope="session")
def stored_tree(llama_cpp_tree):
    """The tree in the Nix store. Outside it, Nix would reread the whole tree for each command."""
    result = run_nix("store", "add", "--name", "source", llama_cpp_tree)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture(scope="session")
def flake(tmp_path_factory, toolchain, stored_tree):
    """A flake in which Nix builds everything except llama.cpp's programs, which come from the samebits cache."""
    directory = tmp_path_factory.mktemp("nix")
    compiled_programs = toolchain.provide(ToolRequirements(programs=PROGRAMS)).programs.values()
    overrides = {"nixpkgs": write_stand_in(directory / "nixpkgs", compiled_programs), "llama-cpp": stored_tree}
    return Flake(copy_checkout(directory / "flake"), overrides)
