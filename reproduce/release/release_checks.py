"""Builds a new release together with the checks that a rebuild of a published one skips."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from samebits._reproduce.engine.plan import BuildPlan, BuildResult
from samebits._reproduce.engine.step import Step
from samebits._reproduce.release.check_factories import compare_values
from samebits._reproduce.release.check_steps import LoadCheck, MessageWeightCheck, TowerCheck
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._reproduce.steps._text_only_base import TextOnlyStep
from samebits._reproduce.steps.convert import ConvertStep
from samebits._reproduce.steps.corpus import CorpusStep
from samebits._reproduce.steps.quantize import QuantizeStep
from samebits._verify.core.checks import Check
from samebits._verify.core.codes.rebuild import ReleaseCode
from samebits._verify.records.manifest import StepRecord, get_reference_origin


def build_with_checks(builder: RecipeBuilder, plan: BuildPlan) -> BuildResult:
    """Execute `plan` with the check steps added. Each check runs as soon as its inputs exist."""
    result = builder.execute(replace(plan, steps={**dict(_plan_checks(plan.steps)), **plan.steps}))
    return replace(result, steps={name: result.steps[name] for name in plan.steps})


def list_load_checks(steps: Mapping[str, Step], records: Mapping[str, StepRecord]) -> Iterator[Check]:
    """Report the load checks of a `build_with_checks` call that has returned."""
    for name in _list_published_models(steps):
        for file_name in records[name].published.values():
            yield compare_values(ReleaseCode.MODEL_LOADS, file_name, "loads in llama.cpp", True, True)


def _plan_checks(steps: Mapping[str, Step]) -> Iterator[tuple[str, Step]]:
    """Yield the check steps. Their names have a colon, which the name of a recipe step cannot."""
    for name in _list_published_models(steps):
        yield f"{name}:load", LoadCheck(kind="load-check", model=name)
    for name in _list_published_model_ancestors(steps):
        if isinstance(step := steps[name], TextOnlyStep) and not step.text_only:
            yield f"{name}:towers", TowerCheck(kind="tower-check", model=step.model)
    for name, step in steps.items():
        if isinstance(step, CorpusStep) and step.format not in ("plain", "mediawiki"):
            yield f"{name}:message-weights", MessageWeightCheck(**step.model_dump(exclude={"publish"}))


def _list_published_model_ancestors(steps: Mapping[str, Step]) -> list[str]:
    """Return each published step that writes a model, and the steps that its `model` descends from."""
    names: dict[str, None] = {}
    for name, step in steps.items():
        if step.publish and isinstance(step, TextOnlyStep | QuantizeStep):
            while name in steps:
                names[name] = None
                name = get_reference_origin(steps[name].get_references().get("model", ""))
    return list(names)


def _list_published_models(steps: Mapping[str, Step]) -> list[str]:
    return [name for name, step in steps.items() if step.publish and isinstance(step, ConvertStep | QuantizeStep)]
