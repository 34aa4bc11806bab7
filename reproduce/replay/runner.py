"""`samebits replay`: reruns all or part of a release's training, and checks each step against the ledger."""

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import suggest_choice
from samebits._reproduce.release.published import PublishedRelease
from samebits._reproduce.release.recipe_checks import check_against_recipe
from samebits._reproduce.replay.replays import RoundsReplay, Span, StepsReplay
from samebits._reproduce.steps._training_base import TrainingStep
from samebits._reproduce.steps.cluster import ClusterStep
from samebits._verify.core.checks import Chart, Check, Report, create_mismatch
from samebits._verify.core.codes.training import LedgerCode, ReplayCode
from samebits._verify.core.sandbox_note import build_sandbox_note
from samebits._verify.records.manifest import LEDGER_NAME
from samebits._verify.records.round_ledger import RoundLedger
from samebits._verify.records.step_ledger import StepLedger


def replay_training(
    published: PublishedRelease, span: Span | None, step_name: str | None, worker: str | None, *, in_rounds: bool
) -> Report:
    """Replay the training steps of `published`, or only `step_name`. For a cluster step, `span` counts rounds."""
    recipe, steps = published.builder.recipe, published.builder.steps
    training_steps = {name: step for name, step in steps.items() if isinstance(step, TrainingStep | ClusterStep)}
    if not training_steps:
        raise SamebitsError(f"{published.builder.source.path}: the recipe has no training step to replay")
    if step_name is not None and step_name not in training_steps:
        raise SamebitsError(f"--step {step_name}: not a training step; {suggest_choice(step_name, training_steps)}")
    if (span or worker) and not step_name and len(training_steps) > 1:
        option = "--rounds" if in_rounds else "--steps"
        raise SamebitsError(f"{option} requires --step, with one of {', '.join(training_steps)}")
    if (in_rounds or worker) and not isinstance(training_steps[name := step_name or min(training_steps)], ClusterStep):
        raise SamebitsError(f"--rounds and --worker require a cluster step, and {name} is not one")
    checks, charts, manifest = list[Check](), list[Chart](), published.manifest
    selected_steps = {step_name: training_steps[step_name]} if step_name else training_steps
    for name, step in selected_steps.items():
        if not published.matches_recipe(name):
            claim, expected, actual = "the step and its dependencies", "as in the manifest", "different in the recipe"
            checks.append(create_mismatch(ReplayCode.RECIPE, name, claim, expected, actual, "audit"))
        elif LEDGER_NAME not in manifest.steps[name].outputs:
            checks.append(create_mismatch(LedgerCode.PRESENCE, name, "ledger", "among its outputs", "none", "audit"))
        else:
            ledger_path = published.fetch_outputs(name, [LEDGER_NAME])[LEDGER_NAME]
            replay = (
                RoundsReplay(published, name, step, RoundLedger.load(ledger_path), worker)
                if isinstance(step, ClusterStep)
                else StepsReplay(published, name, step, StepLedger.load(ledger_path))
            )
            checks += replay.iter_checks(span or (None, None))
            charts.append(replay.build_chart())
    file_names = [record.published.values() for name, record in manifest.steps.items() if name in selected_steps]
    checks += published.check_copies(published.used_files.union(*file_names))
    checks += check_against_recipe(manifest, recipe)
    checks.append(build_sandbox_note("reproduce", published.builder.sandbox))
    is_complete = span is None and not worker and len(selected_steps) == len(training_steps)
    return Report(recipe.name, checks, charts=charts, success_label="replayed" if is_complete else "replayed in part")
