"""Checks that a manifest's steps, gates and files refer to each other consistently."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from samebits._verify.core.checks import Check, check_equal, create_mismatch
from samebits._verify.core.codes.verification import VerifyCode
from samebits._verify.files.comparison import ABSENT
from samebits._verify.quantization.type_checks import check_recorded_types
from samebits._verify.records.manifest import Manifest, get_reference_origin


def check_steps(manifest: Manifest) -> Iterator[Check]:
    """Check that each file is an output of its step, and that each gate uses its own step's evidence."""
    for step_name, step in manifest.steps.items():
        for output, name in step.published.items():
            claim, expected = f"output of step {step_name}", step.outputs.get(output)
            actual = manifest.files[name].sha256 if name in manifest.files else ABSENT
            yield check_equal(VerifyCode.STEP_OUTPUT, name, claim, expected, actual, "audit", target=step_name)
    if manifest.is_built:
        yield from _check_built_manifest(manifest)
    for name, gate in manifest.gates.items():
        if gate.step and gate.evidence:
            scoring_step = manifest.steps.get(gate.step)
            published = list(scoring_step.published.values()) if scoring_step else []
            actual = gate.evidence if gate.evidence in published else ", ".join(published) or ABSENT
            code, claim = VerifyCode.STEP_EVIDENCE, f"evidence of step {gate.step}"
            yield check_equal(code, f"gate {name}", claim, gate.evidence, actual, "audit", target=gate.step)


def _check_built_manifest(manifest: Manifest) -> Iterator[Check]:
    published_names = {name for step in manifest.steps.values() for name in step.published.values()}
    for name in manifest.files:
        if name not in published_names:
            expected = "published by a step"
            yield create_mismatch(VerifyCode.STEP_OUTPUT, name, "output of a step", expected, ABSENT, "audit")
    graph = {name: map(get_reference_origin, step.inputs.values()) for name, step in manifest.steps.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield create_mismatch(VerifyCode.STEP_ORDER, "steps", "order", "no cycle", " -> ".join(error.args[1]), "audit")
    if origin := manifest.imported_from:
        yield create_mismatch(VerifyCode.IMPORTED_FROM, manifest.name, "imported_from", origin, ABSENT, "audit")
    yield from check_recorded_types(manifest)
