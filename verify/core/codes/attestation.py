"""Codes of the checks that `verify --key` makes."""

from samebits._verify.core.checks import CheckCode


class AttestationCode(CheckCode):
    """Checks of a signed attestation, with `verify --key`."""

    SIGNATURE = "attestation.signature"
    """An attestation has a valid signature by the key."""
    STATEMENT_TYPE = "attestation.statement_type"
    """The signed payload is an in-toto statement with SLSA provenance."""
    MANIFEST = "attestation.manifest"
    """The statement has the sha256 of the manifest."""
    FILE = "attestation.file"
    """The statement has the sha256 of `target`: a listed file, the recipe or SHA256SUMS."""
    PROVENANCE = "attestation.provenance"
    """A note with the provenance that the signer recorded."""
