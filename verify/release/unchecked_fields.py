"""Lists the manifest fields that a run did not check. docs/reference/manifest.md has the depth of each field."""

from samebits._verify.core.checks import Check, Depth, create_note
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.records.manifest import Manifest

_NEEDS_DEEP = (
    "that each quant's rows and types follow from its source, and the evidence from the models (`--deep` checks them)"
)
_NEEDS_REPRODUCE = (
    "that the inputs, parameters and seeds give these files and the evidence's tokens, and each step's "
    "unpublished outputs, facts and platform (`reproduce` checks them)"
)
_NEVER_OBSERVABLE = (
    "the samebits version, the toolchain, each step's key, sandbox and timings, and what the scope tags mean "
    "(no command can check them)"
)


def build_unchecked_fields_note(manifest: Manifest, depth: Depth) -> Check:
    """Return a note that lists what a run at `depth` leaves unchecked."""
    parts = [_NEEDS_DEEP] * (depth == "verify") + [_NEEDS_REPRODUCE] * (depth != "reproduce")
    parts += ["that the tensor types of an imported record follow from its steps"] * (not manifest.is_built)
    message = "; ".join([*parts, _NEVER_OBSERVABLE])
    return create_note(VerifyCode.UNCHECKED_FIELDS, manifest.name, "not checked", message, depth)
