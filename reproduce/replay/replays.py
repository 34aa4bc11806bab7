"""Replays one training step, by optimizer steps or by rounds: checks the ledger and inputs, then runs the step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import suggest_choice
from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, Facts, Step, find_required_steps
from samebits._reproduce.engine.step_process import StepProcess
from samebits._reproduce.engine.store import StepResult
from samebits._reproduce.release.check_factories import compare_values, create_note, create_unchecked
from samebits._reproduce.release.published import PublishedRelease
from samebits._reproduce.steps._training_base import TrainingStep
from samebits._reproduce.steps.cluster import ClusterStep
from samebits._verify.core.checks import Chart, Check
from samebits._verify.core.codes.training import ReplayCode
from samebits._verify.gates.platform_tolerance import is_other_platform
from samebits._verify.records.ledger import list_failures
from samebits._verify.records.manifest import LEDGER_NAME, StepRecord
from samebits._verify.records.round_ledger import RoundLedger, format_round_checkpoint_name
from samebits._verify.records.step_ledger import StepLedger, parse_checkpoint_step
from samebits._verify.release.ledger_checks import LedgerChecker

Span = tuple[int | None, int | None]
"""The first and last step or round to run. None selects the run's own first or last."""


ReplayResult = tuple[list[Check], dict[str, str], str]
"""The checks of a replay's process, the sha256 of each file that it wrote, and a description of what it ran."""


@dataclass
class Replay[L: StepLedger | RoundLedger](ABC):
    """Replays the training step `name` of `published`."""

    published: PublishedRelease
    name: str
    step: TrainingStep | ClusterStep
    ledger: L

    @abstractmethod
    def build_chart(self) -> Chart:
        """Return the loss curves of the ledger."""

    @abstractmethod
    def _resolve_span(self, span: Span) -> tuple[int, int]:
        """Return the first and last step or round. Raise SamebitsError if the ledger lacks them."""

    @abstractmethod
    def _check_platform(self) -> Check | None:
        """Return an `unchecked` check if this machine cannot replay the step, else None."""

    @abstractmethod
    def _replay_span(self, process: StepProcess, first: int, last: int) -> ReplayResult:
        """Run `process` from the nearest available checkpoint through step or round `last`."""

    def iter_checks(self, span: Span) -> Iterator[Check]:
        """Check the ledger and the inputs, then replay `span`. Stops after a phase that has a failure."""
        builder, (first, last) = self.published.builder, self._resolve_span(span)
        checker = LedgerChecker(self.record.published.get(LEDGER_NAME, self.name), self.record, self.published.manifest)
        yield from (ledger_checks := list(checker.check_ledger(self.ledger)))
        if list_failures(ledger_checks):
            return
        if platform_check := self._check_platform():
            yield platform_check
            return
        step = self.step.prepare_for_replay(builder.recipe.steps)
        results, input_checks = self._prepare_inputs(step)
        yield from input_checks
        if any(check.status == "mismatch" for check in input_checks):
            return
        ledger = builder.store.get_path(self.record.outputs[LEDGER_NAME])
        process = builder.create_process(step, results, ledger)
        checks, output_digests, scope = self._replay_span(process, first, last)
        yield from (replace(check, subject=f"{self.name}: {check.subject}") for check in checks)
        for output, sha256 in output_digests.items():
            file_name, expected = self.record.published.get(output, output), self.record.outputs.get(output)
            yield compare_values(ReplayCode.OUTPUT, file_name, "sha256", expected, sha256)
        yield create_note(ReplayCode.SCOPE, self.name, "scope", scope)

    @property
    def record(self) -> StepRecord:
        return self.published.manifest.steps[self.name]

    def _run_process(
        self, process: StepProcess, checkpoint_files: dict[str, Path], arguments: list[object], title: str
    ) -> tuple[list[Check], dict[str, str], Facts]:
        """Run `process` with the replay `arguments`. Return its checks, the digests of its outputs, and its facts."""
        inputs, options = process.inputs | {"checkpoint": checkpoint_files}, process.options | {"replay": arguments}
        scratch = self.published.builder.cache.create_scratch_directory()
        with scratch as directory, progress.track_task(f"replay {self.name}, {title}") as advance:
            facts = replace(process, inputs=inputs, options=options).run(directory, advance)
            paths = sorted((directory / OUTPUT_DIRECTORY).iterdir())
            digests = {path.name: compute_file_sha256(path) for path in paths}
        return [Check(**fields | {"code": ReplayCode(fields["code"])}) for fields in facts["checks"]], digests, facts

    def _prepare_inputs(self, step: Step) -> tuple[dict[str, StepResult], list[Check]]:
        """Return the results of the upstream steps, and their checks. Available published files are reused."""
        published, steps, reused_names = self.published, self.published.builder.steps, list[str]()

        def try_reuse(name: str) -> bool:
            if steps[name].publish and self._find_published_outputs(name):
                reused_names.append(name)
            return name in reused_names

        upstream_steps = find_required_steps(step.get_dependencies(), steps, try_reuse)
        plan = published.attach_references(BuildPlan(upstream_steps, reused=reused_names))
        results, records, code = published.builder.execute(plan).steps, published.manifest.steps, ReplayCode.INPUT
        checks = [
            compare_values(code, f"step {name}", "outputs", records[name].outputs, result.outputs, target=name)
            for name, result in results.items()
            if name not in reused_names
        ]
        if reused_names:
            message = f"{', '.join(sorted(reused_names))}: not rebuilt, because their published files are available"
            checks.append(create_note(ReplayCode.REUSED_INPUTS, self.name, "inputs", message, depth="verify"))
        return results, checks

    def _find_published_outputs(self, name: str, output_names: list[str] | None = None) -> dict[str, Path]:
        """Return the published outputs of step `name`, or an empty dict if any is unavailable."""
        with suppress(Unavailable):
            return self.published.fetch_outputs(name, output_names)
        return {}


class StepsReplay(Replay[StepLedger]):
    """Replays optimizer steps."""

    def build_chart(self) -> Chart:
        losses = {"loss": [(float(entry.step), entry.loss) for entry in self.ledger.entries]}
        return Chart(f"The ledger of {self.name}", "step", "loss", losses)

    def _resolve_span(self, span: Span) -> tuple[int, int]:
        start, end = self.ledger.header.step + 1, self.ledger.last_step
        first, last = span[0] or start, span[1] or end
        if not start <= first <= last <= end:
            raise SamebitsError(f"--steps is out of range: step {self.name} has steps {start} to {end}")
        return first, last

    def _check_platform(self) -> Check | None:
        builder, recorded_platform = self.published.builder, self.record.platform
        current_platform = None if self.step.exact else self.step.get_platform(builder.toolchain, builder.jobs)
        if not is_other_platform(recorded_platform, current_platform):
            return None
        reason = f"native arithmetic is reproducible only on {recorded_platform}; this platform is {current_platform}"
        return create_unchecked(ReplayCode.PLATFORM, self.name, "steps", "replayed", reason)

    def _replay_span(self, process: StepProcess, first: int, last: int) -> ReplayResult:
        start, files = self._find_nearest_checkpoint(first)
        checks, output_digests, facts = self._run_process(process, files, [start, last], f"steps {start + 1} to {last}")
        last_run = facts["last_step"]
        if not list_failures(checks):
            checks.append(compare_values(ReplayCode.LAST_STEP, "steps", "last one run", last, last_run))
        scope = f"steps {start + 1} to {last_run} of {self.ledger.last_step} were run"
        return checks, output_digests, scope + ", from a checkpoint" * bool(files)

    def _find_nearest_checkpoint(self, first: int) -> tuple[int, dict[str, Path]]:
        """Return the step and file of the latest available checkpoint before step `first`, or the run's start."""
        outputs_by_step = {parse_checkpoint_step(output) or 0: output for output in self.record.outputs}
        for step, output in sorted(outputs_by_step.items(), reverse=True):
            if 0 < step < first and (paths := self._find_published_outputs(self.name, [output])):
                return step, paths
        return self.ledger.header.step, {}


@dataclass
class RoundsReplay(Replay[RoundLedger]):
    """Replays rounds. `worker` limits the last one to that worker's contribution."""

    worker: str | None = None

    def build_chart(self) -> Chart:
        losses: dict[str, list[tuple[float, float]]] = {}
        for round_event in self.ledger.rounds:
            for contribution in round_event.shares:
                losses.setdefault(contribution.worker, []).append((float(round_event.number), contribution.loss))
        return Chart(f"The ledger of {self.name}", "round", "loss", losses)

    def _check_platform(self) -> Check | None:
        if self.step.exact:
            return None
        reason = f"native arithmetic on {self.record.platform}; use `reproduce` to compare within a tolerance"
        return create_unchecked(ReplayCode.PLATFORM, self.name, "rounds", "replayed", reason)

    def _replay_span(self, process: StepProcess, first: int, last: int) -> ReplayResult:
        start, files = self._find_nearest_checkpoint(first, last)
        title = f"rounds {start} to {last}"
        checks, output_digests, _ = self._run_process(process, files, [start, last, self.worker], title)
        scope = f"{title} of 0 to {len(self.ledger.rounds) - 1}" + ", from a checkpoint" * bool(start)
        scope += f"; in round {last}, only worker {self.worker}" * bool(self.worker)
        scope += "; stopped at the first difference" * bool(list_failures(checks))
        return checks, output_digests, scope

    def _resolve_span(self, span: Span) -> tuple[int, int]:
        rounds = self.ledger.rounds
        first, last = span[0] or 0, len(rounds) - 1 if span[1] is None else span[1]
        if not first <= last < len(rounds):
            raise SamebitsError(f"--rounds is out of range: step {self.name} has rounds 0 to {len(rounds) - 1}")
        if self.worker and first != last:
            raise SamebitsError("--worker requires --rounds with a single round")
        if self.worker and self.worker not in (names := [contribution.worker for contribution in rounds[last].shares]):
            hint = suggest_choice(self.worker, names)
            raise SamebitsError(f"--worker {self.worker}: not a contributor to round {last}; {hint}")
        return first, last

    def _find_nearest_checkpoint(self, first: int, last: int) -> tuple[int, dict[str, Path]]:
        """Return the latest available checkpoint up to round `first`. Unused worker states may be missing."""
        for start in reversed(self.ledger.checkpoints):
            if start > first:
                continue
            workers = {
                contribution.worker
                for round_event in self.ledger.rounds[start : last + 1]
                for contribution in round_event.shares
                if round_event.number < last or self.worker in (None, contribution.worker)
            }
            saved_states = self.ledger.copy_prefix(start).worker_state_files
            state_files = [file_name for worker, file_name in saved_states.items() if worker in workers]
            if paths := self._find_published_outputs(self.name, [format_round_checkpoint_name(start), *state_files]):
                return start, paths
        return 0, {}
