"""The stored schema of fidelity evidence: the values at each scored position, and their metrics."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.errors import Mismatch
from samebits._pinned.common.validation import Digest, StrictModel, convert_validation_errors
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.strict_json import format_json, parse_json
from samebits._verify.records.manifest import Tolerance
from samebits._verify.storage.base import ByteSource
from samebits._verify.storage.local import read_local_file

_TIE_BAND_NATS = 0.5
TOP_K = 8
RATES = ("top1", "margin_q", "top8")
METRICS = ("positions", "mean_kld", *RATES)
MAX_TOLERANCE = {
    "positions": Tolerance(),
    "mean_kld": Tolerance(absolute=0.005, relative=0.15),
    "top1": Tolerance(absolute=0.05),
    "margin_q": Tolerance(absolute=0.03),
    "top8": Tolerance(absolute=0.03),
}


class PositionScore(NamedTuple):
    """The comparison of two models at one position, stored as an array in this field order."""

    token: Annotated[int, Field(ge=0, lt=1 << 31)]
    """The last input token at this position."""
    kld: Annotated[float, Field(ge=0, le=1e31)]
    reference_top1: NonNegativeInt
    variant_top1: NonNegativeInt
    margin: NonNegativeFloat
    """The reference's log-probability of its own top token minus that of the variant's top token, in nats."""
    top8_shared: Annotated[int, Field(ge=0, le=TOP_K)]


def compute_fidelity_metrics(positions: Sequence[PositionScore]) -> dict[str, float]:
    """Aggregate `positions` into the values of METRICS."""
    count = len(positions)
    return {
        "positions": count,
        "mean_kld": math.fsum(position.kld for position in positions) / count,
        "top1": sum(position.reference_top1 == position.variant_top1 for position in positions) / count,
        "margin_q": sum(position.margin <= _TIE_BAND_NATS for position in positions) / count,
        "top8": sum(position.top8_shared for position in positions) / (TOP_K * count),
    }


class FidelityRecord(StrictModel):
    """The evidence of a `fidelity` or `score` step."""

    format: Literal["samebits-fidelity/1"] = "samebits-fidelity/1"
    instrument: str
    model_sha256: Digest
    reference_sha256: Digest
    context: PositiveInt
    batch: PositiveInt
    columns: tuple[str, ...] = ("token", "kld", "reference_pick", "variant_pick", "margin", "top8_shared")
    """The stored names of the fields of `PositionScore`, in order."""
    positions: Annotated[list[PositionScore], Field(min_length=1)]

    @property
    def tokens(self) -> list[int]:
        return [position.token for position in self.positions]

    def compute_metrics(self) -> dict[str, float]:
        """Return the value of each of METRICS."""
        return compute_fidelity_metrics(self.positions)

    def to_bytes(self) -> bytes:
        """Return the contents of the evidence file."""
        return format_json(self.model_dump(mode="json"))


def read_fidelity_record(source: ByteSource) -> FidelityRecord:
    """Parse `source`. Raises SamebitsError if it is not valid fidelity evidence."""
    with convert_validation_errors(source.name):
        return FidelityRecord.model_validate(parse_json(source.read_all(LIMITS.evidence_bytes)))


def compute_fidelity_drift(published: Path, rebuilt: Path) -> dict[str, tuple[float, float]]:
    """Return the published and rebuilt value of each metric.

    Raises Mismatch if the tokens, the context length or the batch size differ.
    """
    expected, actual = (read_local_file(read_fidelity_record, path) for path in (published, rebuilt))
    if (expected.context, expected.batch, expected.tokens) != (actual.context, actual.batch, actual.tokens):
        raise Mismatch("its tokens, context length or batch size differ from the recipe's")
    actual_metrics = actual.compute_metrics()
    return {name: (value, actual_metrics[name]) for name, value in expected.compute_metrics().items()}


def hash_weights(files: Mapping[str, str]) -> str:
    """Return one digest for the safetensors among `files`, which maps each file name to its sha256."""
    return compute_json_sha256({name: sha256 for name, sha256 in files.items() if name.endswith(".safetensors")})
