"""Reruns each step with all variations at once and, if its outputs differ, with each variation alone."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from samebits._pinned.common import progress
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import suggest_choice
from samebits._reproduce.engine.live import LiveStep
from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY
from samebits._reproduce.engine.step_process import StepProcess
from samebits._reproduce.release.check_factories import compare_values, create_note, create_unchecked
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._reproduce.vary.variations import EMULATED_CPU, PARENT_VARIABLES, VARIATIONS, VariationContext
from samebits._verify.core.checks import Check, Report
from samebits._verify.core.codes.rebuild import VaryCode


def vary_steps(builder: RecipeBuilder, variations: Collection[str] = (), steps: Collection[str] = ()) -> Report:
    """Check that `steps` (default: all) are invariant under `variations` (default: all).

    A step that runs a model is run on the emulated CPU only if it is named in `steps`.
    """
    for requested, available in ((variations, VARIATIONS), (steps, builder.recipe.steps)):
        for name in set(requested) - available.keys():
            raise SamebitsError(f"{name!r} is unknown; {suggest_choice(name, available)}")
    results = builder.execute(BuildPlan(builder.steps)).steps
    selected = [name for name in VARIATIONS if name in (variations or VARIATIONS)]
    checks: list[Check] = []
    not_emulated: list[str] = []
    with builder.cache.create_scratch_directory() as scratch:
        for name, step in builder.steps.items():
            if steps and name not in steps:
                continue
            outputs = results[name].outputs
            ledger = builder.store.get_path(outputs[str(step.ledger)]) if isinstance(step, LiveStep) else None
            baseline = builder.create_process(step, results, ledger)
            trial = _Trial(name, baseline, outputs, VariationContext(builder.toolchain, scratch))
            checks += trial.check_variations([variation for variation in selected if variation != EMULATED_CPU])
            # Run alone: the emulator would be too slow in combination with the single-thread variation.
            if EMULATED_CPU in selected and (name in steps or not step.get_requirements().backend):
                checks += trial.check_variations([EMULATED_CPU])
            elif EMULATED_CPU in selected:
                not_emulated.append(name)
    if not_emulated:
        message = f"not tried on {', '.join(not_emulated)}, which run a model and would take hours; see --step"
        checks.append(create_note(VaryCode.SCOPE, builder.recipe.name, EMULATED_CPU, message))
    if mismatches := [check for check in checks if check.status == "mismatch"]:
        subject = mismatches[0].subject
        causes = ", ".join(check.claim for check in mismatches if check.subject == subject)
        checks.append(create_note(VaryCode.FIRST_DIVERGENCE, subject, "first to diverge", f"under: {causes}"))
    if variations or steps:
        scope = f"only {', '.join(variations) or 'every variation'}, on {', '.join(steps) or 'every step'}"
        checks.append(create_note(VaryCode.SCOPE, builder.recipe.name, "scope", scope))
    return Report(builder.recipe.name, checks)


@dataclass
class _Trial:
    step_name: str
    baseline: StepProcess
    expected: dict[str, str]
    context: VariationContext

    def check_variations(self, variations: Sequence[str]) -> Iterator[Check]:
        subject, applicable = f"step {self.step_name}", []
        for name in variations:
            try:
                if VARIATIONS[name](self.baseline, self.context):
                    applicable.append(name)
            except Unavailable as error:
                yield create_unchecked(VaryCode.VARIATION, subject, name, self.expected, str(error), target=name)
        if not applicable:
            return
        expected, combined = self.expected, self._run_step(applicable)
        if combined != expected and (baseline := self._run_step([])) != expected:
            yield compare_values(VaryCode.BASELINE, subject, "no change at all", expected, baseline)
            return
        needs_isolation = combined != expected and len(applicable) > 1
        isolated = {name: self._run_step([name]) if needs_isolation else combined for name in applicable}
        for name, outputs in isolated.items():
            yield compare_values(VaryCode.VARIATION, subject, name, expected, outputs, target=name)
        if needs_isolation and all(outputs == expected for outputs in isolated.values()):
            yield compare_values(VaryCode.COMBINATION, subject, "several changes together", expected, combined)

    def _run_step(self, variations: Sequence[str]) -> dict[str, str] | str:
        """Run the step under `variations`. Return the digests of its outputs, or its error message."""
        with (
            patch.dict(os.environ, PARENT_VARIABLES if "stray-variables" in variations else {}),
            self.context.toolchain.cache.create_scratch_directory() as directory,
            progress.track_task(f"{self.step_name}, varying {', '.join(variations) or 'nothing'}"),
        ):
            step_process = self.baseline
            for name in variations:
                step_process = VARIATIONS[name](step_process, self.context) or step_process
            try:
                step_process.run(directory)
            except Unavailable:
                raise
            except SamebitsError as error:
                return str(error)
            root = directory / OUTPUT_DIRECTORY
            files = filter(Path.is_file, root.rglob("*"))
            return {path.relative_to(root).as_posix(): compute_file_sha256(path) for path in files}
