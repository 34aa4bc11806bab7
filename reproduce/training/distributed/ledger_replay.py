"""Recomputes the events of a round ledger without timing, and checks each result against the ledger."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from samebits._pinned.common import progress
from samebits._pinned.common.errors import Mismatch
from samebits._reproduce.training.distributed.deltas import Arrays, RoundResult, WorkerState, hash_weights
from samebits._reproduce.training.distributed.run import DistributedRun
from samebits._reproduce.training.distributed.scheduler import BatchAssignment
from samebits._verify.core.checks import Check, check_equal
from samebits._verify.core.codes.training import ReplayCode
from samebits._verify.records.ledger import LedgerMismatch, compare_fields, list_failures
from samebits._verify.records.round_ledger import (
    JoinEvent,
    RoundEvent,
    RoundLedger,
    RoundLedgerHeader,
    ValidationEvent,
    WorkerContribution,
)

ReplayTask = tuple[BatchAssignment, WorkerState | None]
"""One worker's batches in one round, and its state before them. Any machine can recompute the result."""
TaskExecutor = Callable[[Arrays, Sequence[ReplayTask]], list[RoundResult]]


class LedgerReplayer:
    """Repeats the reference ledger of `run`. The tasks run on `executor`, or by default in this process."""

    def __init__(self, run: DistributedRun, executor: TaskExecutor | None = None) -> None:
        assert run.store.reference_ledger
        self._run, self._reference = run, RoundLedger.load(run.store.reference_ledger)
        self._executor = executor or (
            lambda weights, tasks: [run.trainer.replay_round(weights, *task) for task in tasks]
        )
        self._states: dict[str, WorkerState | None] = {}

    def rebuild(self) -> dict[str, Any]:
        """Run or resume all rounds, publish the outputs, and return the manifest facts.

        Raises LedgerMismatch at the first difference. Results of native arithmetic are not compared.
        """

        def require_passed(checks: list[Check]) -> None:
            if failures := [check for check in list_failures(checks) if self._run.config.exact or _is_portable(check)]:
                raise LedgerMismatch(failures, " (to train a new run instead, change `seed`)")

        require_passed(self._check_header())
        self._run.start_or_resume()
        for checks in self._replay_events(len(self._reference.rounds)):
            require_passed(checks)
        return self._run.finish()

    def replay(self, first_round: int, last_round: int, only_worker: str | None) -> list[Check]:
        """Recompute rounds from the checkpoint before `first_round`, and stop at the first difference.

        `only_worker` limits `last_round` to one contribution. The checkpoints that are passed become outputs.
        """
        run, checks = self._run, self._check_header()
        run.start_from(self._reference.copy_prefix(first_round))
        if first_round:
            subject, claim = f"round {first_round - 1}", "weights, in its checkpoint"
            expected, actual = run.ledger.rounds[-1].weights, hash_weights(run.weights)
            checks.append(check_equal(ReplayCode.WEIGHTS, subject, claim, expected, actual, "reproduce"))
        if not list_failures(checks):
            for event_checks in self._replay_events(last_round, only_worker):
                checks += event_checks
                if list_failures(event_checks):
                    break
        run.recorder.flush()
        if not first_round and run.ledger.is_finished and not list_failures(checks):
            run.finish()
        else:
            for path in run.store.list_checkpoints():
                path.rename(run.store.output_directory / path.name)
        return checks

    def _check_header(self) -> list[Check]:
        return compare_fields("the start", self._reference.header, self._run.header, RoundLedgerHeader.model_fields)

    def _replay_events(self, last_round: int, only_worker: str | None = None) -> Iterator[list[Check]]:
        """Replay through `last_round`. Yields checks before it acts on a result, so that the caller can stop."""
        run, ledger = self._run, self._run.ledger
        with progress.track_task("rounds") as advance:
            for event in self._reference.entries[len(ledger.entries) :]:
                if isinstance(event, RoundEvent):
                    if event.number > last_round:
                        break
                    if only_worker and event.number == last_round:
                        yield from self._replay_round(event, only_worker)
                        return
                    yield from self._replay_round(event)
                    advance(ledger.merged_batch_count, ledger.header.batches)
                elif isinstance(event, ValidationEvent):
                    yield self._replay_validation(event)
                else:
                    if isinstance(event, JoinEvent):
                        self._states.pop(event.worker, None)
                    run.recorder.add_event(event)
        # The ledger records these validations after the requested rounds.
        for round_count in list(ledger.unvalidated):
            yield self._replay_validation(self._reference.validations[round_count])

    def _replay_round(self, recorded: RoundEvent, only_worker: str | None = None) -> Iterator[list[Check]]:
        """Yield the checks of the contributions. Then, unless `only_worker` is set, merge them and check the result."""
        run = self._run
        selected = [contribution for contribution in recorded.shares if only_worker in (None, contribution.worker)]
        tasks = list(map(self._create_task, selected))
        results, contributions, checks = self._executor(run.weights, tasks), [], []
        for expected, (assignment, _), result in zip(selected, tasks, results, strict=True):
            subject = f"round {recorded.number}, worker {expected.worker}"
            if not result.is_finite:
                raise Mismatch(f"{subject}: the recomputed delta is not finite, but the ledger records it as merged")
            self._states[expected.worker] = result.state
            contributions.append(result.build_contribution(assignment).model_copy(update={"seconds": expected.seconds}))
            checks += compare_fields(subject, expected, contributions[-1], ("tokens", "loss", "delta"))
        yield checks
        if not only_worker:
            timings = recorded.model_dump(include={"seconds", "outer_seconds"})
            recomputed = run.merge_round(contributions, results, 0).model_copy(update=timings)
            yield compare_fields(f"round {recorded.number}", recorded, recomputed, ("weights", "saved"))
            run.commit_round(recomputed, self._states)

    def _create_task(self, contribution: WorkerContribution) -> ReplayTask:
        worker = contribution.worker
        assignment = BatchAssignment.create(self._run.ledger, worker, contribution.batches, contribution.pace)
        return assignment, self._states.get(worker) or self._run.load_worker_state(worker)

    def _replay_validation(self, recorded: ValidationEvent) -> list[Check]:
        """Recompute a validation, unless its checkpoint is missing because the replay started after it."""
        run = self._run
        if not run.find_checkpoint(run.ledger.checkpoints[recorded.rounds]).exists():
            run.recorder.add_event(recorded)
            return []
        run.recorder.add_event(recomputed := run.validate_checkpoint(recorded.rounds))
        expected, actual = (event.model_dump()["suites"] for event in (recorded, recomputed))
        subject = f"round {recorded.rounds - 1}"
        return [check_equal(ReplayCode.VALIDATION, subject, "validation", expected, actual, "reproduce")]


def _is_portable(check: Check) -> bool:
    """Return whether `check` must pass on another machine even with native arithmetic."""
    return check.code != ReplayCode.VALIDATION and check.target not in ("arithmetic", "loss", "delta", "weights")
