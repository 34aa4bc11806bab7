"""Simulates machines on which bubblewrap, or every sandbox, is unavailable."""

import os
from contextlib import contextmanager
from unittest import mock

from samebits._pinned.runtime import landlock, sandbox
from tests.support.prerequisites import require_program, skip_or_fail


def write_broken_bwrap(directory):
    """Write a bwrap that fails as it does under Ubuntu's AppArmor policy, and return its directory."""
    directory.mkdir(exist_ok=True)
    (directory / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied'; exit 1\n")
    (directory / "bwrap").chmod(0o755)
    return directory


def clear_sandbox_caches():
    sandbox.find_sandbox.cache_clear()
    sandbox._find_landlock.cache_clear()


@contextmanager
def simulate_machine(mechanism, directory):
    """Make `mechanism` (bubblewrap, landlock or none) the strongest one that works."""
    if mechanism == "bubblewrap":
        require_program("bwrap")
        yield
        return
    abi = landlock.get_abi_version() if mechanism == "landlock" else 0
    if mechanism == "landlock" and abi < landlock.MIN_ABI:
        skip_or_fail("the kernel has no Landlock")
    clear_sandbox_caches()
    try:
        with (
            mock.patch.dict(os.environ, PATH=str(write_broken_bwrap(directory / "broken"))),
            mock.patch.object(sandbox, "SYSTEM_BWRAP", str(directory / "absent")),
            mock.patch.object(landlock, "get_abi_version", return_value=abi),
        ):
            yield
    finally:
        clear_sandbox_caches()
