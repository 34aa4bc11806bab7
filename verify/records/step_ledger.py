"""The step ledger of single-machine training (`samebits-ledger/1`), and the names of its checkpoints."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.validation import Digest, StrictModel
from samebits._verify.core.checks import Check, check_equal, create_mismatch
from samebits._verify.core.codes.training import LedgerCode, ReplayCode
from samebits._verify.core.text import format_name_list
from samebits._verify.records.ledger import Ledger, compare_fields

# Hex digits kept of each tensor's digest. They only locate a difference; `weights` is the full digest.
_TENSOR_DIGEST_LENGTH = 4
_MAX_NAMES_SHOWN = 3


class _Line(StrictModel):
    step: NonNegativeInt
    dev: dict[str, float] = Field(default_factory=dict)
    weights: Digest
    tensors: Annotated[str, Field(pattern="^[0-9a-f]*$")]


class LedgerHeader(_Line):
    """The state before the first step."""

    format: Literal["samebits-ledger/1"] = "samebits-ledger/1"
    arithmetic: str
    rules: dict[str, Digest] = Field(default_factory=dict)
    """The rule digest of each gate that was preregistered before the run."""
    names: list[str]
    """The names of the trainable tensors."""


class LedgerEntry(_Line):
    """One optimizer step: its batch, learning rate and loss, and the resulting weights."""

    batch: Digest
    positions: NonNegativeInt
    rate: float
    loss: float


class StepLedger(Ledger[LedgerHeader, LedgerEntry]):
    """One entry per optimizer step. A finished ledger with a broken chain is parsed, and fails `check_chain`."""

    header_type = LedgerHeader
    parse_entry = LedgerEntry.model_validate
    leading_keys = ("format", "step", "loss")
    _broken_link: tuple[tuple[int, str], tuple[int, str]] | None = None
    """The recorded and the computed (step, chain) of the first entry at which they differ."""

    @staticmethod
    def combine_digests(tensor_digests: list[str]) -> dict[str, Any]:
        """Return a line's `weights` and `tensors` values, from the BLAKE3 digest of each tensor."""
        return {
            "weights": compute_json_sha256(tensor_digests),
            "tensors": "".join(digest[:_TENSOR_DIGEST_LENGTH] for digest in tensor_digests),
        }

    @property
    def lines(self) -> list[LedgerHeader | LedgerEntry]:
        return [self.header, *self.entries]

    @property
    def last_step(self) -> int:
        return self.header.step + len(self.entries)

    def get_line(self, step: int) -> LedgerHeader | LedgerEntry | None:
        """Return the line with the state after `step`, or None if the ledger has none."""
        index = step - self.header.step
        return (self.entries[index - 1] if index else self.header) if 0 <= index <= len(self.entries) else None

    def copy_prefix(self, step: int) -> StepLedger:
        """Return the ledger as it was directly after `step`."""
        return StepLedger(self.header, self.entries[: max(0, step - self.header.step)])

    def get_facts(self) -> dict[str, Any]:
        facts = {"steps": len(self.entries), "positions": sum(entry.positions for entry in self.entries)}
        dev = [line.dev for line in self.lines if line.dev]
        return facts | ({"dev": {"first": dev[0], "last": dev[-1]}} if dev else {})

    def compute_late_loss(self) -> float:
        """Return the mean loss over the last tenth of the steps."""
        late_entries = self.entries[-math.ceil(len(self.entries) / 10) :]
        return math.fsum(entry.loss for entry in late_entries) / max(1, len(late_entries))

    def compare_line(self, line: LedgerHeader | LedgerEntry) -> list[Check]:
        """Check a recomputed `line` against the recorded line of the same step."""
        subject, recorded = f"step {line.step}", self.get_line(line.step)
        if not isinstance(recorded, type(line)):
            return [create_mismatch(ReplayCode.LAST_STEP, subject, "line", "none in the ledger", "a step", "reproduce")]
        is_header = isinstance(line, LedgerHeader)
        keys = ("arithmetic", "rules", "names", "dev") if is_header else ("batch", "positions", "rate", "loss", "dev")
        weights_check = self.compare_weights(line.step, line.weights, line.tensors)
        return [*compare_fields(subject, recorded, line, keys), weights_check]

    def compare_weights(self, step: int, weights: str, tensors: str) -> Check:
        """Check the values from `combine_digests` against those recorded after `step`."""
        expected, mismatched_names = "none in the ledger", []
        if recorded := self.get_line(step):
            expected = recorded.weights
            for index, name in enumerate(self.header.names):
                span = slice(index * _TENSOR_DIGEST_LENGTH, (index + 1) * _TENSOR_DIGEST_LENGTH)
                if recorded.tensors[span] != tensors[span]:
                    mismatched_names.append(name)
        check = check_equal(ReplayCode.WEIGHTS, f"step {step}", "weights", expected, weights, "reproduce")
        if not mismatched_names:
            return check
        claim = f"weights, in {format_name_list(mismatched_names, _MAX_NAMES_SHOWN)}"
        return replace(check, claim=claim, status="mismatch", target=mismatched_names[0])

    def check_chain(self, subject: str) -> Check:
        """Check the stored hash chain and step numbers, and report the first entry that breaks them."""
        length = f"{len(self.entries)} steps"
        expected, actual = self._broken_link or (length, length)
        claim = f"hash chain at step {actual[0]}" if self._broken_link else "hash chain"
        return check_equal(LedgerCode.CHAIN, subject, claim, expected, actual, "audit")

    def _verify_link(self, recorded_chain: str) -> None:
        recorded, computed = (self.entries[-1].step, recorded_chain), (self.last_step, self.chain)
        if recorded != computed and not self._broken_link:
            self._broken_link = recorded, computed

    def _validate_end(self, *, unfinished: bool) -> None:
        if unfinished and self._broken_link:
            raise ValueError("the hash chain is broken")


def format_checkpoint_name(step: int) -> str:
    """Return the file name of the checkpoint after `step`."""
    return f"checkpoint-{step:05}.safetensors"


def parse_checkpoint_step(name: str) -> int | None:
    """Return the step number in the checkpoint file name `name`, or None if it is not such a name."""
    match = re.fullmatch(r"checkpoint-(\d{5,9})\.safetensors", name)
    return int(match[1]) if match and name == format_checkpoint_name(int(match[1])) else None


def is_checkpoint_step(step: int, last_step: int, listed_steps: Collection[int], interval: int | None) -> bool:
    """Return whether a run publishes a checkpoint after `step`."""
    return step == last_step or step in listed_steps or bool(interval and step % interval == 0)
