"""Executes a build plan: runs each step whose result is not in the store."""

import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from graphlib import TopologicalSorter
from itertools import count
from pathlib import Path
from typing import Literal

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.errors import Mismatch, SamebitsError, Unavailable
from samebits._pinned.fetch import downloads
from samebits._pinned.fetch.inputs import CheckedFile, Input
from samebits._pinned.runtime.parallel import open_thread_pool, run_until_first_error
from samebits._pinned.runtime.sandbox import NO_SANDBOX, Sandbox
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._reproduce.engine.cpu_semaphore import CpuSemaphore
from samebits._reproduce.engine.dependencies import LOG_NAME, SearchPath, read_dependencies
from samebits._reproduce.engine.job import Job, JobHistory
from samebits._reproduce.engine.live import LiveStep, Placement
from samebits._reproduce.engine.plan import BuildPlan, BuildResult
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, RESUME_DIRECTORY, Step, select_files
from samebits._reproduce.engine.step_process import StepProcess, list_import_directories
from samebits._reproduce.engine.store import CorruptEntryError, StepResult, Store
from samebits._verify.gates.platform_tolerance import is_other_platform
from samebits._verify.records.manifest import get_reference_origin

MAX_CONCURRENT_PREPARATIONS = 4

Action = Literal["stored", "published", "skipped", "run", "may run"]


@dataclass
class Builder:
    """Runs steps with one set of inputs, one toolchain and one sandbox."""

    steps: Mapping[str, Step]
    """All steps, in execution order. A plan may have fewer, or further ones."""
    inputs: Mapping[str, Input]
    local_files: Mapping[tuple[str, str], CheckedFile]
    """The input files that are not downloaded, by input and file name."""
    toolchain: Toolchain
    sandbox: Sandbox
    jobs: int
    placement: Placement
    history_name: str
    """Identifies the builds to compare with when a rerun is explained."""
    is_trusted: bool
    """Whether the steps may run unconfined without the user's consent, where no sandbox works."""

    def __post_init__(self) -> None:
        self.cache = self.toolchain.cache
        self.store = Store(self.cache)
        self._history = JobHistory(self.cache.root / "history" / compute_json_sha256(self.history_name)[:32])
        self._input_paths = {key: file.path for key, file in self.local_files.items()}
        self._get_search_path = cache(SearchPath)

    def preview(self, plan: BuildPlan) -> dict[str, tuple[Action, str]]:
        """Return what `execute` would do for each step, and why. Nothing is run or fetched."""
        results: dict[str, StepResult] = {}
        actions: dict[str, tuple[Action, str]] = {}
        for name in TopologicalSorter(plan.build_graph()).static_order():
            step = plan.steps[name]
            if name in plan.reused or name in plan.skipped:
                actions[name] = "published" if name in plan.reused else "skipped", "it comes before --from"
                results[name] = plan.references[name]
            elif plan.fresh_reason:
                actions[name] = "run", plan.fresh_reason
            elif pending := sorted(step.get_dependencies() - results.keys() - self.inputs.keys()):
                actions[name] = "may run", f"it reads {' and '.join(pending)}, which may change"
            elif isinstance(result := self._lookup(self._plan_job(plan, name, results)), str):
                actions[name] = "run", result
            else:
                actions[name] = "stored", ""
                uses_fallback = name in plan.fallbacks and plan.is_divergent(name, result)
                results[name] = plan.references[name] if uses_fallback else result
        return {name: actions[name] for name in plan.steps}

    def execute(self, plan: BuildPlan) -> BuildResult:
        """Produce the result of each step of `plan`, running independent steps concurrently."""
        self._prepare(plan)
        results: dict[str, StepResult] = {}
        divergent: dict[str, StepResult] = {}
        cached: set[str] = set()
        cores, numbers = CpuSemaphore(self.jobs), count(len(plan.steps) - len(plan.running) + 1)

        def get_or_run(job: Job) -> StepResult:
            result = plan.fresh_reason or self._lookup(job)
            if not isinstance(result, str):
                cached.add(job.name)
                next(numbers)
                return result
            with cores.acquire(self._count_threads(job.step)), self.cache.lock(job.cache_key) as lock:
                title = f"[{next(numbers)}/{len(plan.steps)}] {job.name}"
                # Another run that shares the cache may have produced the result while this one waited.
                if isinstance(result := plan.fresh_reason or self._lookup(job), str):
                    process = self.create_process(job.step, results, self._find_ledger(plan, job))
                    result = self._run_job(job, process, lock, title, result)
            return result

        def resolve_step(name: str) -> StepResult:
            if name in plan.skipped:
                return plan.references[name]
            if name not in plan.reused:
                result = get_or_run(job := self._plan_job(plan, name, results))
                self._history.save(job)
                if plan.is_divergent(name, result):
                    divergent[name] = result
                if name not in divergent or name not in plan.fallbacks:
                    return result
            plan.fetch_outputs(name, None)
            return plan.references[name]

        graph = TopologicalSorter(plan.build_graph())
        graph.prepare()
        running: dict[Future[StepResult], str] = {}
        with open_thread_pool(self.jobs) as pool:
            while graph.is_active():
                running |= {pool.submit(resolve_step, name): name for name in graph.get_ready()}
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    results[name := running.pop(future)] = future.result()
                    graph.done(name)
        return BuildResult(
            {name: results[name] for name in plan.steps},
            {name: divergent[name] for name in plan.steps if name in divergent},
            [name for name in plan.steps if name in cached],
        )

    def _select_inputs(self, step: Step, results: Mapping[str, StepResult]) -> dict[str, dict[str, str]]:
        inputs = {}
        for role, reference in step.get_references().items():
            origin = get_reference_origin(reference)
            files = self.inputs[origin].files if origin in self.inputs else results[origin].outputs
            inputs[role] = select_files(reference, files)
        return inputs

    def _plan_job(self, plan: BuildPlan, name: str, results: Mapping[str, StepResult]) -> Job:
        step = plan.steps[name]
        toolchain = self.toolchain.compute_identity(step.get_requirements())
        platform = None if step.exact else step.get_platform(self.toolchain, self.jobs)
        inputs = self._select_inputs(step, results)
        return Job(name, step, inputs, toolchain, platform, _get_replayed_ledger(plan, name))

    def _find_ledger(self, plan: BuildPlan, job: Job) -> Path | None:
        """Return the reference ledger for `job`, or None. Training stops at the first entry that differs."""
        if job.ledger_sha256:
            return self.store.get_path(job.ledger_sha256)
        reference, ledger_name = plan.references.get(job.name), job.step.ledger
        if reference and ledger_name in reference.outputs:
            # Without the ledger, a difference is detected only in the outputs.
            with suppress(Unavailable):
                if not is_other_platform(reference.platform, job.platform):
                    plan.fetch_outputs(job.name, [ledger_name])
                    return self.store.get_path(reference.outputs[ledger_name])
        return None

    def _lookup(self, job: Job) -> StepResult | str:
        """Return the cached result of `job`, or the reason why there is no usable one."""
        try:
            result = self.store.lookup(job.cache_key)
        except CorruptEntryError:
            return "its stored result is damaged"
        if result is None:
            return self._history.explain_miss(job)
        if changed := self._get_search_path(list_import_directories(job.step)).find_change(result.dependencies):
            return f"the step's code changed: {changed}"
        if not result.hermetic and not job.is_live:
            if self.sandbox.is_confined and not result.confined:
                return "its stored result was made without the sandbox"
            if self.sandbox.is_hermetic:
                return "its stored result is not hermetic"
        return result

    def _prepare(self, plan: BuildPlan) -> None:
        """Download and compile concurrently, so that a missing input or tool fails before any step runs."""
        actions = self.preview(plan)
        for name in plan.running:
            if _get_replayed_ledger(plan, name):
                plan.fetch_outputs(name, [str(plan.steps[name].ledger)])
        steps = {name: plan.steps[name] for name, (action, _) in actions.items() if action in ("run", "may run")}
        if steps and not self.sandbox.is_hermetic:
            self._require_confinement()
            mode = "under Landlock" if self.sandbox.is_confined else "without a sandbox"
            reason = self.sandbox.fallback_reason
            progress.log_info(f"Steps run {mode}, as {reason}. They are recorded as not hermetic.")
        requirements = [self._get_requirements(step, name in plan.references) for name, step in steps.items()]
        if steps:
            # A second build follows the ledgers of this one, and `replay` may start workers for a later step.
            later_steps = [*steps.values(), *([] if self.placement.is_single_process else self.steps.values())]
            later = [self._get_requirements(step, True) for step in later_steps if isinstance(step, LiveStep)]
            self.toolchain.require_available([*requirements, *later])
        builds = [partial(self.toolchain.provide, merged) for merged in ToolRequirements.merge(requirements)]
        references = {reference for step in steps.values() for reference in step.get_references().values()}
        fetches = []
        for origin, source in self.inputs.items():
            for file_name, sha256 in source.files.items():
                downloads.mark_download_used(self.cache, sha256)
                if origin in references or f"{origin}/{file_name}" in references:
                    fetches.append(partial(self._fetch_input, origin, file_name))
        run_until_first_error([*builds, *fetches], MAX_CONCURRENT_PREPARATIONS)

    def _require_confinement(self) -> None:
        if not self.is_trusted:
            self.sandbox.require_confinement()

    def _fetch_input(self, origin: str, file_name: str) -> Path:
        if (origin, file_name) not in self._input_paths:
            self._input_paths[origin, file_name] = self.inputs[origin].fetch(file_name, self.cache)
        return self._input_paths[origin, file_name]

    def _get_requirements(self, step: Step, has_ledger: bool) -> ToolRequirements:
        needs_workers = isinstance(step, LiveStep) and not (has_ledger and self.placement.is_single_process)
        return replace(step.get_requirements(), ray=needs_workers)

    def _count_threads(self, step: Step) -> int:
        return self.jobs if step.uses_all_cores else 1

    def create_process(self, step: Step, results: Mapping[str, StepResult], ledger: Path | None) -> StepProcess:
        """Return the process that would run `step` on `results`, following `ledger`. Nothing is stored."""
        self._require_confinement()
        inputs, paths = self._select_inputs(step, results), {}
        for role, reference in step.get_references().items():
            origin = get_reference_origin(reference)
            paths[role] = {
                name: self._fetch_input(origin, name) if origin in self.inputs else self.store.get_path(sha256)
                for name, sha256 in sorted(inputs[role].items())
            }
        if ledger:
            paths["ledger"] = {"ledger": ledger}
        requirements = self._get_requirements(step, has_ledger=ledger is not None)
        tools = self.toolchain.provide(requirements)
        process = StepProcess(step, paths, tools, self._count_threads(step), self.sandbox)
        if requirements.ray and isinstance(step, LiveStep):
            process.options["placement"] = {"address": self.placement.address, "workers": self.placement.workers}
            if self.placement.address:
                process = replace(process.with_variables(**step.get_cluster_variables()), sandbox=NO_SANDBOX)
        return process

    def _run_job(self, job: Job, process: StepProcess, lock: int, title: str, reason: str) -> StepResult:
        sandbox = process.sandbox
        with (
            self._open_resumable_directory(job, self.sandbox if job.is_live else sandbox)
            if job.step.ledger
            else self.cache.create_scratch_directory() as directory,
            progress.track_task(title, detail=reason) as on_progress,
        ):
            try:
                facts = process.run(directory, on_progress, lock)
                for (origin, _), file in self.local_files.items():
                    if origin in job.step.get_dependencies():
                        file.require_unchanged()
                outputs = self.store.move_outputs(directory / OUTPUT_DIRECTORY)
            except SamebitsError as error:
                has_checkpoints = any(directory.glob(f"{RESUME_DIRECTORY}/*"))
                hint = f"\n  Its checkpoints are kept in {directory / RESUME_DIRECTORY}" * has_checkpoints
                error.args = (f"step {job.name}: {error}{hint}",)
                raise
            platform = job.platform
            if platform and job.is_live and isinstance(job.step, LiveStep):
                platform = job.step.get_worker_platform(facts)
            is_hermetic, loaded = sandbox.is_hermetic and not job.is_live, read_dependencies(directory)
            result = StepResult(job.published_key, outputs, facts, is_hermetic, platform, sandbox.is_confined, loaded)
            self.store.save(job.cache_key, result)
        return result

    @contextmanager
    def _open_resumable_directory(self, job: Job, sandbox: Sandbox) -> Iterator[Path]:
        """Yield the working directory of the last attempt at `job` with this code. Success deletes it.

        The checkpoints of an attempt with other code are kept, for a user who goes back to that code.
        """
        suffix = "" if sandbox.is_hermetic else "-landlock" if sandbox.is_confined else "-unconfined"
        search_path = SearchPath(list_import_directories(job.step))
        for index in count():
            directory = self.cache.root / "unfinished" / (compute_json_sha256([job.cache_key, index]) + suffix)
            if not search_path.find_change(read_dependencies(directory)):
                break
        for path in directory.glob("*"):
            if path.name not in (RESUME_DIRECTORY.name, LOG_NAME):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        yield directory
        shutil.rmtree(directory)


def _get_replayed_ledger(plan: BuildPlan, name: str) -> str | None:
    """Return the digest of the ledger that live step `name` replays. It is an input of the step."""
    step, reference = plan.steps[name], plan.references.get(name)
    if not (reference and isinstance(step, LiveStep)):
        return None
    if step.ledger not in reference.outputs:
        raise Mismatch(f"the manifest lists no {step.ledger} for step {name}")
    return reference.outputs[step.ledger]
