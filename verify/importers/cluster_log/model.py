"""The parsed form of a cluster log. A number is stored as text if its printed precision matters."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from samebits._verify.records.round_schedule import RoundSchedule

RATE_FIELD = "lr\N{MULTIPLICATION SIGN}"
OVERRUN_FIELD = "seconds past the deadline"


class Corpus(NamedTuple):
    """The `corpus:` line, with the names of the training suites."""

    suites: list[str]


class Resume(NamedTuple):
    """The `resume:` line: the next round, and the merged and total batch counts."""

    round: int
    merged: int
    batches: int


class WorkerJoined(NamedTuple):
    """A line that assigns a worker index to a name."""

    worker: int
    name: str


class WorkerLeft(NamedTuple):
    """A line that reports a lost worker, and the number of its requeued batches."""

    name: str
    requeued: int | None


class WorkerStats(NamedTuple):
    """One worker's results in one round. `metrics` has `tok/s`, `nll` and any other metric of the line."""

    steps: int
    metrics: dict[str, str]


class Round(NamedTuple):
    """The coordinator's line for a round. `rate` is the learning rate factor, as printed."""

    number: int
    merged: int
    batches: int
    rate: str | None
    workers: list[tuple[str, WorkerStats]]
    seconds: float | None
    past_deadline: float | None
    other_sections: list[str]


class WorkerRound(NamedTuple):
    """The line that a worker logs for a round."""

    worker: int
    round: int
    work: WorkerStats
    waited: float | None


class Validation(NamedTuple):
    """A `val` line, with the scores after `merged` batches."""

    merged: int
    suites: dict[str, tuple[float, float]]
    """The accuracy and loss of each suite."""

    @property
    def mean_accuracy(self) -> float:
        """The unweighted mean over the suites."""
        return sum(accuracy for accuracy, _ in self.suites.values()) / len(self.suites)


class CheckpointSaved(NamedTuple):
    """A `saved` line."""

    merged: int


class InfoLine(NamedTuple):
    """A recognized line that has no value to check."""

    kind: str


class Unknown(NamedTuple):
    """Consecutive unrecognized lines. `text` is the start of the first."""

    text: str
    line_count: int = 1
    hides_batch_count: bool = False
    """Whether any of them is a round or a resume in an unknown format."""


_HeaderEvent = RoundSchedule | Corpus | Resume
_WorkerEvent = WorkerJoined | WorkerLeft | WorkerRound
Event = _HeaderEvent | _WorkerEvent | Round | Validation | CheckpointSaved | InfoLine | Unknown


_LINE_KINDS: dict[type, str] = {
    RoundSchedule: "plan",
    Corpus: "corpus",
    Resume: "resume",
    WorkerJoined: "joined",
    WorkerLeft: "left",
    Round: "round",
    WorkerRound: "worker",
    Validation: "val",
    CheckpointSaved: "saved",
    Unknown: "unknown",
}


class Line(NamedTuple):
    """A parsed line and its 1-based line number."""

    number: int
    event: Event
    number_count: int
    """The count of numbers in the line."""


@dataclass
class ClusterLog:
    """The parsed lines of one log file."""

    lines: list[Line] = field(default_factory=list)
    """Starts at the first recognized line."""
    truncated_line: int | None = None
    """The line number of the last line, if it was truncated and therefore dropped."""

    def get_validations(self) -> list[Validation]:
        """Return the validation events that have scores."""
        return [validation for validation in iter_events(self.lines, Validation) if validation.suites]

    @cached_property
    def sessions(self) -> list[list[Line]]:
        """The lines of each coordinator session. A restarted coordinator may append with different settings."""
        starts = [0]
        header_types: set[type] = set()
        last_round: Round | None = None
        first_worker_index = None
        for index, (_, event, _) in enumerate(self.lines):
            if isinstance(event, _HeaderEvent):
                if last_round or type(event) in header_types:
                    starts.append(index)
                    header_types, last_round, first_worker_index = set(), None, None
                header_types.add(type(event))
            elif isinstance(event, WorkerRound) and event.round == 0 and last_round and last_round.number:
                first_worker_index = first_worker_index or index
            elif isinstance(event, Round):
                if last_round and event.number == 0 and event.merged != last_round.merged + sum_steps(event.workers):
                    starts.append(first_worker_index or index)
                last_round, first_worker_index = event, None
        return [self.lines[start:end] for start, end in pairwise([*starts, len(self.lines)])]

    def split_runs(self) -> list[ClusterLog]:
        """Return one log for each training run. A session that resumes belongs to the previous run."""
        runs: list[ClusterLog] = []
        for lines in self.sessions:
            if not runs or not any(iter_events(lines, Resume)):
                runs.append(ClusterLog())
            runs[-1].lines += lines
        return runs


def iter_events[T](lines: Iterable[Line], *event_types: type[T]) -> Iterator[T]:
    """Yield the events of `lines` that have one of `event_types`."""
    return (line.event for line in lines if isinstance(line.event, event_types))


def iter_departures(session: list[Line]) -> Iterator[tuple[WorkerLeft, int, int]]:
    """Yield each departure with the index of the round in progress and its line number."""
    first = next(iter_events(session, Round), None)
    round_index = first.number if first else 0
    for line_number, event, _ in session:
        match event:
            case Resume():
                round_index = event.round
            case Round():
                round_index = event.number + 1
            case WorkerLeft():
                yield event, round_index, line_number


def sum_steps(workers: list[tuple[str, WorkerStats]]) -> int:
    """Return the total step count of `workers`."""
    return sum(work.steps for _, work in workers)


def get_line_kind(event: Event) -> str:
    """Return the name of the line's kind in a report."""
    return event.kind if isinstance(event, InfoLine) else _LINE_KINDS[type(event)]


def list_field_names(event: Event) -> list[str]:
    """Return the name of each number that the parser extracts from the line."""
    match event:
        case Round():
            names = ["number", "batches merged", "batches planned", *[RATE_FIELD] * (event.rate is not None)]
            names += [f"{worker} {name}" for worker, work in event.workers for name in ("steps", *work.metrics)]
            return names + ["seconds", OVERRUN_FIELD] * (event.seconds is not None)
        case WorkerRound():
            return ["steps", *event.work.metrics, *["waited"] * (event.waited is not None)]
        case RoundSchedule():
            return ["batches", "warmup", "cooldown"]
        case Resume():
            return ["round", "batches merged", "batches planned"]
        case Validation():
            return ["batches merged", *["accuracy", "loss"] * len(event.suites)]
        case CheckpointSaved():
            return ["batches merged"]
    return []
