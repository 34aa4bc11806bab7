"""The comparison of a worker's package versions with the coordinator's."""

import pytest

from samebits._pinned.toolchain.environments import get_locked_version
from samebits._reproduce.training.distributed.environment import find_version_mismatch, get_installed_versions

LOCKED_TORCH = get_locked_version("converter", "torch")
NIXPKGS_TORCH = "2.12.0"


@pytest.mark.parametrize(
    ("coordinator_torch", "worker_torch", "accepted"),
    [
        (LOCKED_TORCH, LOCKED_TORCH, True),
        (LOCKED_TORCH, f"{LOCKED_TORCH}+rocm7.2", True),
        (LOCKED_TORCH, NIXPKGS_TORCH, False),
        (NIXPKGS_TORCH, NIXPKGS_TORCH, True),
        (NIXPKGS_TORCH, LOCKED_TORCH, False),
        (NIXPKGS_TORCH, "2.11.0", False),
    ],
)
def test_worker_requires_coordinator_torch_version(coordinator_torch, worker_torch, accepted, tmp_path, monkeypatch):
    def install_torch(node_name, version):
        metadata_path = tmp_path / node_name / f"torch-{version}.dist-info/METADATA"
        metadata_path.parent.mkdir(parents=True)
        metadata_path.write_text(f"Name: torch\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / node_name)

    install_torch("worker", worker_torch)
    worker_versions = get_installed_versions()
    install_torch("coordinator", coordinator_torch)
    assert (find_version_mismatch(worker_versions) is None) == accepted
