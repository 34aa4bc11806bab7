"""The second build of a release, which must reproduce every output of the first, published or not."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_json_sha256
from samebits._pinned.common.errors import Mismatch
from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.engine.step import Step
from samebits._reproduce.engine.store import StepResult, Store
from samebits._reproduce.release.check_factories import compare_values, create_note
from samebits._reproduce.release.published_names import resolve_published_names
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._verify.core.checks import Check
from samebits._verify.core.codes.rebuild import ReleaseCode


def verify_second_build(builder: RecipeBuilder, first: Mapping[str, StepResult], *, fresh: bool) -> list[Check]:
    """Build again and compare with `first`. Unless `fresh`, reuse each result that two builds have confirmed."""

    def get_marker(result: StepResult) -> Path:
        identity = [result.key, result.outputs, result.hermetic, result.dependencies]
        return builder.cache.root / "history" / "agreed" / compute_json_sha256(identity)

    confirmed = [] if fresh else [name for name, result in first.items() if get_marker(result).exists()]
    if len(confirmed) < len(first):
        progress.log_info(f"Building {'the changed steps' if confirmed else 'all steps'} a second time.")
    second = builder.execute(BuildPlan(builder.steps, first, confirmed, (), first.keys(), "the second build"))
    for name, result in second.divergent.items():
        require_within_tolerance(name, builder.steps[name], first[name], result, builder.store)
    checks: list[Check] = []
    for name, file_names in resolve_published_names(builder.recipe, first).items():
        expected, actual = first[name], second.steps[name]
        # With a different key the step read different inputs, so the cause is an earlier step.
        if expected.key == actual.key:
            for marker in map(get_marker, (expected, actual)):
                if expected.outputs == actual.outputs:
                    write_atomically(marker, b"")
                else:
                    marker.unlink(missing_ok=True)
        checks += _compare_outputs(name, file_names, expected, actual, builder.store)
    if confirmed:
        claim = "not built again, since two builds have agreed on them before (--fresh builds them)"
        checks.append(create_note(ReleaseCode.CONFIRMED_STEPS, "steps", claim, ", ".join(confirmed)))
    return checks


def require_within_tolerance(name: str, step: Step, first: StepResult, second: StepResult, store: Store) -> None:
    """Raise Mismatch unless `second` is within the step's tolerance of `first`, which ran on other machines."""
    drift = step.measure_drift(store.get_paths(first.outputs), store.get_paths(second.outputs))
    for metric, (expected, actual) in drift.items():
        check = (step.tolerance or {})[metric].check_metric(name, metric, expected, actual, "reproduce")
        if check.status != "ok":
            raise Mismatch(f"step {name}, in the second build: {check.claim}: {actual}, not {expected}")
    progress.log_info(f"Step {name} differs from the result of its workers, within its tolerance.")


def _compare_outputs(
    name: str, file_names: Mapping[str, str], first: StepResult, second: StepResult, store: Store
) -> Iterator[Check]:
    if is_nondeterministic := first.key == second.key and first.outputs != second.outputs:
        message = "it wrote different outputs from the same inputs; `samebits vary` searches for the cause"
        yield create_note(ReleaseCode.NONDETERMINISTIC_STEP, f"step {name}", "cause", message)
    for output in first.outputs | second.outputs:
        subject = file_names.get(output, f"step {name}: {output}")
        expected, actual = first.outputs.get(output), second.outputs.get(output)
        yield compare_values(ReleaseCode.SECOND_BUILD, subject, "sha256 in both builds", expected, actual)
        if is_nondeterministic and expected and actual and expected != actual:
            from samebits._reproduce.release.diagnosis import diagnose_build_difference

            yield from diagnose_build_difference(subject, expected, actual, store)
