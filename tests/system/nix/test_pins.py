"""Nix and Python agree on the pins and locks."""

import subprocess

from samebits._pinned.common.tree_hash import compute_tree_hash
from samebits._pinned.toolchain.pins import load_pins
from tests.support.cli import ROOT
from tests.system.nix.support import require_linter, run_nix


def compute_nix_hash(path):
    return run_nix("hash", "path", path).stdout.strip()


def test_llama_cpp_tree_hash_matches_nix(llama_cpp_tree):
    assert compute_tree_hash(llama_cpp_tree) == compute_nix_hash(llama_cpp_tree) == load_pins().llama_cpp["b10355"].tree


def test_tree_hash_matches_nix_for_symlinks_modes_and_order(tmp_path):
    for name in ("a", "B", "a.b", "a-b", "é", "eight---"):
        (tmp_path / name).write_text(name)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("./empty//../absent")
    original_hash = compute_tree_hash(tmp_path)
    assert original_hash == compute_nix_hash(tmp_path)
    (tmp_path / "a").chmod(0o755)
    assert original_hash != compute_tree_hash(tmp_path) == compute_nix_hash(tmp_path)


def test_statix_passes():
    for path in ("flake.nix", "pinned/nix", "tests/nix"):
        result = subprocess.run([require_linter("statix"), "check", ROOT / path], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
