"""External prerequisites. A test is skipped if one is missing, but fails in CI, which installs them all."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.cli import ROOT


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    return shutil.which(name) or skip_or_fail(f"{name} is not installed")


def require_peer_program(name):
    """Return a program of conda-forge's llama.cpp, which is built independently of the pinned one."""
    path = Path(os.environ.get("SAMEBITS_PEER_LLAMA_CPP", "")) / "bin" / name
    return path if path.exists() else skip_or_fail("SAMEBITS_PEER_LLAMA_CPP does not name conda-forge's llama.cpp")


def require_published_record(name):
    """Return a third party's published record, which is not part of this repository."""
    path = ROOT.parent / "shared" / "records" / name
    return path if path.exists() else pytest.skip(f"the published record {name} is not at hand")
