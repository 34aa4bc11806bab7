"""The kinds of evidence, by the kind of step that produces each."""

from pkgutil import resolve_name
from typing import cast

from samebits._pinned.common.errors import Unavailable
from samebits._verify.gates.evidence import GateEvidence

# Names rather than classes: importing `arms` and `bakeoff` would add 80 ms to every `verify`.
EVIDENCE_KINDS = {
    "arms": "arms:ArmsEvidence",
    "bakeoff": "bakeoff:BakeoffEvidence",
    "fidelity": "fidelity:FidelityEvidence",
    "score": "fidelity:ScoreEvidence",
}


def get_evidence_class(kind: str) -> type[GateEvidence]:
    """Return the evidence class for steps of `kind`. Raises Unavailable if there is none."""
    if kind not in EVIDENCE_KINDS:
        raise Unavailable(f"this samebits cannot read the evidence of a step of kind {kind!r}")
    return cast("type[GateEvidence]", resolve_name(f"{__name__}.{EVIDENCE_KINDS[kind]}"))
