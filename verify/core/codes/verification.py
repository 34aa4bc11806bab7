"""Codes of the checks that `verify` makes on a release as a whole."""

from samebits._verify.core.checks import CheckCode


class VerifyCode(CheckCode):
    """Checks of a release as a whole, and notes on the scope of a run."""

    SCOPE = "verify.scope"
    """A note on which files were checked, and how much of them was read."""
    UNCHECKED_FIELDS = "verify.unchecked_fields"
    """A note on the manifest fields that were not checked at this depth."""
    SANDBOX = "verify.sandbox"
    """A note on the sandbox in which untrusted files were opened."""
    NO_FILES = "verify.no_files"
    """The manifest lists no file to check."""
    RECIPE = "verify.recipe"
    """The recipe that confirms the gate rules, inputs and steps is absent or unreadable."""
    DEEP_SKIPPED = "verify.deep_skipped"
    """The deep checks did not run, because the file `target` mismatches."""
    UNLISTED_FILE = "verify.unlisted_file"
    """A file that a runtime may load is not in the manifest."""
    OTHER_FILES = "verify.other_files"
    """A note on the other files that are not in the manifest."""
    STEP_OUTPUT = "verify.step_output"
    """The file is an output of a step: `target`, if a step publishes it."""
    STEP_EVIDENCE = "verify.step_evidence"
    """The gate's evidence is published by its step `target`."""
    STEP_ORDER = "verify.step_order"
    """The steps' inputs form no cycle."""
    IMPORTED_FROM = "verify.imported_from"
    """A manifest of a samebits build does not claim to be imported."""
    CHECKSUM_LIST = "verify.checksum_list"
    """SHA256SUMS is valid, and agrees with the manifest."""
    CHECKSUM_ENTRY = "verify.checksum_entry"
    """The SHA256SUMS entry for the file `target`."""


class PlatformCode(CheckCode):
    """Checks of a result that was published from another platform."""

    TOLERANCE = "platform.tolerance"
    """Whether the recorded platform justifies a tolerance for a result that differs on this machine."""
    METRIC = "platform.metric"
    """The metric `target` is within its tolerance of the published value."""
    VERDICT = "platform.verdict"
    """The gate's verdict on this platform differs from the recorded one."""
