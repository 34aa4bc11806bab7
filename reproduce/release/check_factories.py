"""Constructors for the checks of a build, whose depth is `reproduce` by default."""

from functools import partial

from samebits._verify.core import checks
from samebits._verify.core.codes.rebuild import RebuildCode

compare_values = partial(checks.check_equal, depth="reproduce")
create_check = partial(checks.create_check, depth="reproduce")
create_note = partial(checks.create_note, depth="reproduce")
create_unchecked = partial(checks.create_unchecked, depth="reproduce")


def create_reuse_note(subject: str, files: str) -> checks.Check:
    """Return the note that the published `files` were used instead of being rebuilt."""
    message = f"not rebuilt: {files} used as published, with the recorded sha256"
    return checks.create_note(RebuildCode.REUSED, subject, "origin", message)
