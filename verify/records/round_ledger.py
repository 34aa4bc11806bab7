"""The round ledger (`samebits-rounds/1`): every timing-dependent decision of a distributed run, and derived state."""

import math
import re
from collections.abc import Iterable
from itertools import filterfalse, islice
from typing import Annotated, Any, Literal, override

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from samebits._pinned.common.validation import Digest, StrictModel
from samebits._verify.records.ledger import Ledger
from samebits._verify.records.round_schedule import RoundSchedule

CLUSTER_STEP_KIND = "cluster"
LOG_NAME, BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME = "train.log", "best.safetensors", "last.safetensors"


def normalize_name(text: str) -> str:
    """Validate and lowercase a worker or suite name. It appears in file names, and logs reserve "total"."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name := text.strip().lower()) or name == "total":
        raise ValueError(f"invalid name {text!r}: use up to 63 letters, digits and . _ -; 'total' is reserved")
    return name


PlainName = Annotated[str, AfterValidator(normalize_name)]
_LogText = Annotated[str, Field(pattern=r"^[^\x00-\x1f|]{0,300}$")]


class RoundLedgerHeader(StrictModel):
    """The configuration and initial weights of a run. `fresh` lists the tensors that `start` did not provide."""

    format: Literal["samebits-rounds/1"] = "samebits-rounds/1"
    arithmetic: str
    rules: dict[str, Digest] = Field(default_factory=dict)
    objective: Literal["nll", "kld"]
    epochs: PositiveInt
    batches: PositiveInt
    warmup: NonNegativeInt
    cooldown: NonNegativeInt
    round_seconds: PositiveFloat
    train_rows: PositiveInt
    suites: dict[PlainName, PositiveInt]
    """The sequence count of each validation suite."""
    names: list[str]
    """The names of the trainable tensors."""
    fresh: list[str]
    weights: Digest

    @property
    def schedule(self) -> RoundSchedule:
        return RoundSchedule(self.batches, self.warmup, self.cooldown, self.epochs)


class JoinEvent(StrictModel):
    """A worker joined, with the state last checkpointed under its name, or with a new state."""

    event: Literal["join"] = "join"
    worker: PlainName
    platform: _LogText


class LeaveEvent(StrictModel):
    """A worker left. Its work in the current round and its state are discarded."""

    event: Literal["leave"] = "leave"
    worker: PlainName
    why: _LogText
    requeued: NonNegativeInt


class RefusalEvent(StrictModel):
    """A worker was rejected, for the reason `why`."""

    event: Literal["refusal"] = "refusal"
    worker: PlainName
    why: _LogText


class ResumeEvent(StrictModel):
    """A new coordinator resumed from the previous round's checkpoint, with no members."""

    event: Literal["resume"] = "resume"


class WorkerContribution(StrictModel):
    """One worker's batches in one round, with their mean loss and the digest of the resulting delta."""

    worker: PlainName
    batches: Annotated[list[NonNegativeInt], Field(min_length=1)]
    pace: Annotated[float, Field(ge=1, le=1e9)]
    """The expected number of batches that all workers finish per batch of this worker."""
    tokens: PositiveInt
    loss: float
    delta: Digest
    seconds: PositiveFloat


class RoundEvent(StrictModel):
    """The contributions (`shares`) that a round merged, the resulting weights, and whether they were saved."""

    event: Literal["round"] = "round"
    number: NonNegativeInt
    shares: Annotated[list[WorkerContribution], Field(min_length=1)]
    weights: Digest
    saved: bool
    seconds: NonNegativeFloat
    outer_seconds: NonNegativeFloat


class SuiteScore(StrictModel):
    """The top-1 accuracy and mean loss on one validation suite."""

    accuracy: float
    loss: float


class ValidationEvent(StrictModel):
    """The scores of a checkpoint. Later rounds may precede this event in the ledger."""

    event: Literal["validation"] = "validation"
    rounds: PositiveInt
    suites: Annotated[dict[PlainName, SuiteScore], Field(min_length=1)]

    @property
    def loss(self) -> float:
        return math.fsum(score.loss for score in self.suites.values()) / len(self.suites)


RoundLedgerEvent = JoinEvent | LeaveEvent | RefusalEvent | ResumeEvent | RoundEvent | ValidationEvent


class _Line(StrictModel):
    line: Annotated[RoundLedgerEvent, Field(discriminator="event")]


def format_round_checkpoint_name(round_count: int, worker: str | None = None) -> str:
    """Return the file name of the merged checkpoint after `round_count` rounds, or of `worker`'s state."""
    return f"round-{round_count:05}{f'-{worker}' if worker else ''}.safetensors"


class RoundLedger(Ledger[RoundLedgerHeader, RoundLedgerEvent]):
    """One entry per event. A ledger with a broken hash chain or an impossible event cannot be parsed."""

    header_type = RoundLedgerHeader

    def __init__(self, header: RoundLedgerHeader, entries: Iterable[RoundLedgerEvent] = ()) -> None:
        self.rounds: list[RoundEvent] = []
        self.validations: dict[int, ValidationEvent] = {}
        self.platforms: dict[str, str] = {}
        self.members: set[str] = set()
        self.unsaved_workers: set[str] = set()
        """The members whose state has changed since it was last saved."""
        self.worker_state_files: dict[str, str] = {}
        """The name of each worker's latest state file."""
        self.checkpoints: dict[int, str] = {}
        """The names of the merged checkpoints, by round count."""
        self.unvalidated: dict[int, str] = {}
        """The items of `checkpoints` that have no validation yet."""
        self.checkpoint_files: set[str] = set()
        """The names of all checkpoint files so far, including worker states."""
        self._merged_batches: set[int] = set()
        self._first_pending_batch = 0
        super().__init__(header, entries)

    @property
    def merged_batch_count(self) -> int:
        return len(self._merged_batches)

    @property
    def is_finished(self) -> bool:
        return self.merged_batch_count == self.header.batches

    def list_pending_batches(self, max_count: int) -> list[int]:
        """Return the next `max_count` batches that are not merged."""
        while self._first_pending_batch in self._merged_batches:
            self._first_pending_batch += 1
        planned = range(self._first_pending_batch, self.header.batches)
        return list(islice(filterfalse(self._merged_batches.__contains__, planned), max_count))

    def compute_lr_factors(self, step_count: int, pace: float) -> list[float]:
        """Return the learning rate factors of a worker's next steps, from the expected global batch counts."""
        schedule = self.header.schedule
        merged_counts = (self.merged_batch_count + math.floor(index * pace) for index in range(step_count))
        return [schedule.compute_lr_factor(min(schedule.batches, count)) for count in merged_counts]

    @override
    def append(self, entry: RoundLedgerEvent) -> None:
        """Apply and add the event `entry`. Raises ValueError if it is invalid in the current state."""
        match entry:
            case JoinEvent(worker=worker):
                _require_true(worker not in self.members, f"worker {worker} joins, but is already a member")
                self.members.add(worker)
                self.platforms[worker] = entry.platform
            case LeaveEvent(worker=worker):
                _require_true(worker in self.members, f"worker {worker} leaves, but is not a member")
                self.members.remove(worker)
                self.unsaved_workers.discard(worker)
            case ResumeEvent():
                _require_true(
                    len(self.rounds) in self.checkpoints, "a resume event must follow a round with a checkpoint"
                )
                self.members.clear()
            case RoundEvent():
                self._apply_round(entry)
            case ValidationEvent(rounds=round_count):
                _require_true(
                    round_count in self.unvalidated, f"checkpoint {round_count} is missing or already validated"
                )
                _require_true(entry.suites.keys() == self.header.suites.keys(), "`suites` differs from the header's")
                self.validations[round_count] = entry
                del self.unvalidated[round_count]
        super().append(entry)

    def _apply_round(self, event: RoundEvent) -> None:
        _require_true(event.number == len(self.rounds), f"expected round {len(self.rounds)}, got {event.number}")
        remaining_members = set(self.members)
        for contribution in event.shares:
            location = f"round {event.number}, worker {contribution.worker}"
            _require_true(contribution.worker in remaining_members, f"{location}: listed twice, or not a member")
            remaining_members.remove(contribution.worker)
            self.unsaved_workers.add(contribution.worker)
            for batch in contribution.batches:
                _require_true(batch < self.header.batches, f"{location}: batch {batch} is out of range")
                _require_true(batch not in self._merged_batches, f"{location}: batch {batch} is already merged")
                self._merged_batches.add(batch)
        self.rounds.append(event)
        _require_true(event.saved or not self.is_finished, "the last round has no checkpoint")
        if event.saved:
            round_count = len(self.rounds)
            file_name = LAST_CHECKPOINT_NAME if self.is_finished else format_round_checkpoint_name(round_count)
            workers = [] if self.is_finished else sorted(self.unsaved_workers)
            state_files = {worker: format_round_checkpoint_name(round_count, worker) for worker in workers}
            self.checkpoints[round_count] = self.unvalidated[round_count] = file_name
            self.worker_state_files |= state_files
            self.checkpoint_files |= {file_name, *state_files.values()}
            self.unsaved_workers.clear()

    @property
    def best_validation(self) -> ValidationEvent:
        return min(self.validations.values(), key=lambda validation: (validation.loss, -validation.rounds))

    @property
    def last_validation(self) -> ValidationEvent:
        return self.validations[len(self.rounds)]

    @property
    def contributions(self) -> list[WorkerContribution]:
        return [contribution for event in self.rounds for contribution in event.shares]

    def copy_prefix(self, round_count: int) -> RoundLedger:
        """Return the ledger as it was directly after `round_count` rounds."""
        end = self.entries.index(self.rounds[round_count - 1]) + 1 if round_count else 0
        return RoundLedger(self.header, self.entries[:end])

    def get_facts(self) -> dict[str, Any]:
        return {
            "arithmetic": self.header.arithmetic,
            "rounds": len(self.rounds),
            "batches": self.merged_batch_count,
            "tokens": sum(contribution.tokens for contribution in self.contributions),
            "workers": self.platforms,
            "best": self.best_validation.model_dump(exclude={"event"}),
            "last": self.last_validation.model_dump(exclude={"event"}),
        }

    @staticmethod
    def parse_entry(row: dict[str, Any]) -> RoundLedgerEvent:
        return _Line.model_validate({"line": row}).line

    def _verify_link(self, recorded_chain: str) -> None:
        _require_true(recorded_chain == self.chain, "the hash chain is broken")

    def _validate_end(self, *, unfinished: bool) -> None:
        if not unfinished:
            _require_true(
                self.is_finished, f"only {self.merged_batch_count} of {self.header.batches} batches are merged"
            )
            _require_true(not self.unvalidated, "a checkpoint has no validation")


def _require_true(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
