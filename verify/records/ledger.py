"""The base of both ledger formats: JSON Lines with a header, then entries that form a hash chain."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.errors import Mismatch, SamebitsError
from samebits._pinned.common.validation import Digest, StrictModel, convert_validation_errors
from samebits._verify.core.checks import Check, check_equal
from samebits._verify.core.codes.training import ReplayCode
from samebits._verify.core.encoding import decode_text
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.strict_json import parse_json
from samebits._verify.storage.base import ByteSource
from samebits._verify.storage.local import LocalFile

WEIGHTS_PREFIX = "weights/"
"""The name prefix of a weight tensor in a checkpoint."""


class _ChainLink(StrictModel):
    chain: Digest


class Ledger[Header: StrictModel, Entry: StrictModel](ABC):
    """A header and entries, whose pydantic field names are the stored keys.

    Each entry is stored with the key `chain`: the sha256 of the previous chain value and the entry.
    """

    header_type: type[Header]
    parse_entry: ClassVar[Callable[..., Any]]
    """Validates a stored line, without `chain`, as an `Entry`."""
    leading_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that a stored line starts with, if it has them."""

    def __init__(self, header: Header, entries: Iterable[Entry] = ()) -> None:
        self.header, self.entries = header, list[Entry]()
        self._rows = [header.model_dump()]
        self.chain = compute_json_sha256(self._rows[0])
        for entry in entries:
            self.append(entry)

    def append(self, entry: Entry) -> None:
        """Add `entry` and extend the hash chain."""
        self.entries.append(entry)
        self.chain = compute_json_sha256([self.chain, row := entry.model_dump()])
        self._rows.append(row | {"chain": self.chain})

    def to_bytes(self, start: int = 0) -> bytes:
        """Serialize the lines from index `start`. The header is line 0, and -1 is the last line."""
        rows = ({key: row[key] for key in self.leading_keys if key in row} | row for row in self._rows[start:])
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()

    @classmethod
    def read(cls, source: ByteSource, *, unfinished: bool = False) -> Self:
        """Parse a ledger, or raise SamebitsError. If `unfinished`, a truncated last line is ignored."""
        with convert_validation_errors(source.name):
            lines = decode_text(source.read_all(LIMITS.ledger_bytes)).split("\n")[: -1 if unfinished else None]
        ledger = None
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            with convert_validation_errors(f"{source.name}, line {line_number}"):
                if not isinstance(row := parse_json(line.encode()), dict):
                    raise ValueError("expected a JSON object")
                if ledger is None:
                    ledger = cls(cls.header_type.model_validate(row))
                else:
                    recorded_chain = _ChainLink(chain=row.pop("chain", None)).chain
                    ledger.append(cls.parse_entry(row))
                    ledger._verify_link(recorded_chain)
        if ledger is None:
            raise SamebitsError(f"{source.name}: the ledger is empty")
        with convert_validation_errors(source.name):
            ledger._validate_end(unfinished=unfinished)
        return ledger

    @classmethod
    def load(cls, path: Path, *, unfinished: bool = False) -> Self:
        """Parse the ledger in the local file `path`."""
        with LocalFile(path) as source:
            return cls.read(source, unfinished=unfinished)

    @abstractmethod
    def get_facts(self) -> dict[str, Any]:
        """Return the facts that the manifest records for the finished run."""

    @abstractmethod
    def _verify_link(self, recorded_chain: str) -> None:
        """Compare the stored chain value of the last entry with `self.chain`. May raise ValueError."""

    @abstractmethod
    def _validate_end(self, *, unfinished: bool) -> None:
        """Raise ValueError if the fully parsed ledger is invalid."""


def compare_fields(subject: str, expected: StrictModel, actual: StrictModel, keys: Iterable[str]) -> list[Check]:
    """Check the fields `keys` of the recomputed record `actual` against the recorded one, `expected`."""
    pairs = {key: (getattr(expected, key), getattr(actual, key)) for key in keys}
    return [check_equal(ReplayCode.FIELD, subject, key, *pair, "reproduce", target=key) for key, pair in pairs.items()]


def list_failures(checks: Iterable[Check]) -> list[Check]:
    """Return the checks whose status is not `ok`."""
    return [check for check in checks if check.status != "ok"]


class LedgerMismatch(Mismatch):
    """Recomputed training differs from its reference ledger, in the checks `failures`."""

    def __init__(self, failures: list[Check], hint: str = "") -> None:
        self.failures = failures
        lines = [f"{check.subject}: {check.claim}: expected {check.expected}, got {check.actual}" for check in failures]
        super().__init__("\n  ".join([f"training diverged from the reference ledger{hint}:", *lines]))
