"""A cluster release that 0.4.0 trained on Ray still reproduces. Its checkpoints are not stored."""

from pathlib import Path

from samebits._pinned.common.tree_hash import compute_tree_hash
from tests.support.cli import run_samebits

FROZEN_DIRECTORY = Path(__file__).with_name("0.4.0")


def test_frozen_files_are_unchanged():
    """The expected hash is from `nix hash path`."""
    assert compute_tree_hash(FROZEN_DIRECTORY) == "sha256-jZyj+bRDaM+kGuSshM/jPDCUqyC3XvWESSFnwFQZsCQ="


def test_cluster_release_reproduces(tmp_path):
    result = run_samebits("reproduce", FROZEN_DIRECTORY / "cluster", "--out", tmp_path)
    assert result.exit_code == 0, result.stdout + result.stderr
    for name in ("rounds/ledger.jsonl", "rounds/train.log"):
        assert (tmp_path / name).read_bytes() == (FROZEN_DIRECTORY / "cluster" / name).read_bytes()
