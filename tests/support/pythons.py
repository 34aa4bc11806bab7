"""Locates Python interpreters other than the one that runs the tests."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from samebits._pinned.runtime.process import find_programs
from tests.support.prerequisites import skip_or_fail

_PRINT_BASE_PREFIX = "import sys; print('%d.%d' % sys.version_info[:2], sys.base_prefix)"


@cache
def find_python(version):
    """Return the resolved path of the base interpreter of `version`, such as "3.14", or skip the test."""
    programs_on_path = find_programs(f"python{version}")
    for candidate in filter(None, [sys.executable, os.environ.get("SAMEBITS_OTHER_PYTHON"), *programs_on_path]):
        # A version manager's shim exists for each installed version, but fails unless that one is selected.
        output = subprocess.run([candidate, "-Ic", _PRINT_BASE_PREFIX], capture_output=True, text=True).stdout
        actual_version, _, base_prefix = output.strip().partition(" ")
        if actual_version == version:
            return Path(base_prefix).resolve() / f"bin/python{version}"
    return skip_or_fail(f"python{version} is not on PATH")
