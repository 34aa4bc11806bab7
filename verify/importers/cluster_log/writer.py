"""Render a round ledger as a cluster log. The log depends only on the ledger, so a rebuild reproduces it."""

import json
from collections import deque
from collections.abc import Iterable, Iterator

from samebits._verify.records.round_ledger import (
    LAST_CHECKPOINT_NAME,
    JoinEvent,
    LeaveEvent,
    RefusalEvent,
    ResumeEvent,
    RoundEvent,
    RoundLedgerEvent,
    RoundLedgerHeader,
    ValidationEvent,
    WorkerContribution,
    format_round_checkpoint_name,
)

_ETA_WINDOW_ROUNDS = 10


class LogWriter:
    """An incremental log renderer. A validation must follow its round, so later lines are buffered until it ends."""

    def __init__(self, header: RoundLedgerHeader, events: Iterable[RoundLedgerEvent] = ()) -> None:
        self._header = header
        self._lines: deque[str | int] = deque(self._format_header())
        """An integer is a placeholder for the validation of that checkpoint."""
        self._validations: dict[int, ValidationEvent] = {}
        self._merged_counts = [0]
        self._recent_rounds: deque[tuple[int, float]] = deque(maxlen=_ETA_WINDOW_ROUNDS)
        self._worker_indices: dict[str, int] = {}
        self._steps: dict[str, int] = {}
        self._saved_steps: dict[str, int] = {}
        self._best_loss = float("inf")
        for event in events:
            self.add_event(event)

    def add_event(self, event: RoundLedgerEvent) -> str:
        """Buffer the lines for `event`, and return its main line."""
        if isinstance(event, ValidationEvent):
            self._validations[event.rounds] = event
            return self._format_validation(event)
        lines = list(self._format_event(event))
        self._lines += lines
        if isinstance(event, RoundEvent) and event.saved:
            self._lines.append(event.number + 1)
        return lines[-1 if isinstance(event, ResumeEvent) else 0]

    def drain_text(self) -> str:
        """Remove and return the buffered text up to the first pending validation."""
        ready_lines = []
        while self._lines and (isinstance(line := self._lines[0], str) or line in self._validations):
            self._lines.popleft()
            ready_lines += [line] if isinstance(line, str) else self._format_checkpoint(self._validations[line])
        return "".join(f"{text}\n" for text in ready_lines)

    def _format_header(self) -> Iterator[str]:
        header = self._header
        rows = f"{header.train_rows} train rows, {sum(header.suites.values())} val rows"
        yield f"corpus: {rows}, suites {json.dumps(list(header.suites))}"
        carried_count = len(header.names) - len(header.fresh)
        yield f"init: {carried_count} tensors carried, fresh: {json.dumps(header.fresh)}"
        yield (
            f"plan: {header.epochs} epochs, {header.batches} batches, "
            f"{header.warmup} warmup, {header.cooldown} cooldown"
        )

    def _format_event(self, event: RoundLedgerEvent) -> Iterator[str]:
        round_index = len(self._merged_counts) - 1
        match event:
            case JoinEvent(worker=name):
                worker_index = self._worker_indices.setdefault(name, len(self._worker_indices))
                self._steps[name] = self._saved_steps.get(name, 0)
                yield (
                    f"cluster: {name} joins round {round_index} as worker {worker_index} ({event.platform}), "
                    f"optimizer state at step {self._steps[name]}"
                )
            case LeaveEvent():
                del self._steps[event.worker]
                yield f"cluster: {event.worker} left; requeued {event.requeued} batches; {event.why}"
            case RefusalEvent():
                yield f"cluster: {event.worker} is refused: {event.why}"
            case ResumeEvent():
                self._steps.clear()
                yield from self._format_header()
                saved_workers = [name for name, steps in self._saved_steps.items() if steps]
                yield (
                    f"resume: round {round_index}, {self._merged_counts[-1]} of {self._header.batches} batches "
                    f"merged, optimizer states of {json.dumps(saved_workers)}"
                )
            case RoundEvent():
                yield from self._format_round(event)

    def _format_round(self, event: RoundEvent) -> Iterator[str]:
        plan, steps = self._header.schedule, sum(len(contribution.batches) for contribution in event.shares)
        self._merged_counts.append(merged := self._merged_counts[-1] + steps)
        self._recent_rounds.append((steps, event.seconds))
        counts, durations = zip(*self._recent_rounds, strict=True)
        # Sum integer milliseconds, since a sum of floats differs between Python versions.
        eta = (plan.batches - merged) * sum(round(seconds * 1000) for seconds in durations) / sum(counts) / 60_000
        overrun = max(0.0, event.seconds - self._header.round_seconds)
        lr_factor = plan.compute_lr_factor(merged)
        sections = [
            f"round {event.number}: {merged}/{plan.batches} lr\u00d7{lr_factor:.3f} eta {eta:.0f}m",
            *(f"{contribution.worker} {self._format_worker_stats(contribution)}" for contribution in event.shares),
            f"{event.seconds:.3f}s, closed {overrun:.3f}s past the deadline, outer step {event.outer_seconds:.3f}s",
        ]
        yield " | ".join(sections)
        for contribution in event.shares:
            self._steps[contribution.worker] += len(contribution.batches)
            waited = f"waited {max(0.0, event.seconds - contribution.seconds):.3f}s"
            ending = "; done" if merged == plan.batches else ", state kept" * event.saved
            label = f"worker {self._worker_indices[contribution.worker]} round {event.number}"
            yield f"{label}: {self._format_worker_stats(contribution)} | {waited}{ending}"
        if event.saved and merged < plan.batches:
            self._saved_steps |= self._steps

    def _format_worker_stats(self, contribution: WorkerContribution) -> str:
        speed = f"{contribution.tokens / contribution.seconds:.0f} tok/s"
        return f"{len(contribution.batches)} steps {speed} {self._header.objective} {contribution.loss:.4f}"

    def _format_validation(self, event: ValidationEvent) -> str:
        scores = (f"{name} {score.accuracy:.3f}/{score.loss:.3f}" for name, score in event.suites.items())
        return f"val @{self._merged_counts[event.rounds]}: {'  '.join(scores)}"

    def _format_checkpoint(self, event: ValidationEvent) -> list[str]:
        merged, header = self._merged_counts[event.rounds], self._header
        file = LAST_CHECKPOINT_NAME if merged == header.batches else format_round_checkpoint_name(event.rounds)
        is_best, self._best_loss = event.loss <= self._best_loss, min(event.loss, self._best_loss)
        saved = f"saved {file} at {merged} batches, {merged * header.epochs // header.batches} epochs"
        return [self._format_validation(event), saved + ", the best so far" * is_best]
