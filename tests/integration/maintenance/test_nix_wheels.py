"""Selecting the locked wheel for each system."""

import hashlib

import pytest

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.maintenance.nix_wheels import select_wheels


@pytest.fixture
def wheel_writer(tmp_path, monkeypatch):
    """Make a directory the only package index. Returns a function that adds a wheel and returns its sha256."""
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("PIP_INDEX_URL", tmp_path.as_uri())
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)

    def write_wheel(name):
        (tmp_path / name).write_text(name)
        return hashlib.sha256(name.encode()).hexdigest()

    return write_wheel


def format_lock_entry(requirement, *digests):
    return " ".join([requirement, *(f"--hash=sha256:{digest}" for digest in digests)])


def test_selects_best_locked_wheel_per_system(wheel_writer):
    pure = wheel_writer("quick-1.0-py3-none-any.whl")
    linux = wheel_writer("quick-1.0-cp314-cp314-manylinux_2_28_x86_64.whl")
    mac = wheel_writer("quick-1.0-cp39-abi3-macosx_11_0_arm64.whl")
    musl = wheel_writer("quick-1.0-cp314-cp314-musllinux_1_2_aarch64.whl")
    wheel_writer("quick-1.0-cp314-cp314-manylinux_2_28_aarch64.whl")
    selection = select_wheels([format_lock_entry("quick==1.0 ; python_full_version >= '3.14'", pure, linux, mac, musl)])
    assert selection["common"]["quick"] == {
        "x86_64-linux": linux[:12],
        "aarch64-linux": pure[:12],
        "aarch64-darwin": mac[:12],
    }


def test_rejects_package_without_wheel_for_system(wheel_writer):
    digest = wheel_writer("narrow-1.0-cp39-abi3-manylinux2014_x86_64.whl")
    with pytest.raises(Unavailable, match=r"narrow==1\.0 for aarch64-linux"):
        select_wheels([format_lock_entry("narrow==1.0", digest)])
