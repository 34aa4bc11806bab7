"""Builds the manifest of a finished build."""

from collections.abc import Iterator, Mapping

from samebits._pinned import __version__
from samebits._pinned.toolchain.environments import compute_lock_sha256
from samebits._reproduce.engine.plan import BuildResult
from samebits._reproduce.release.published_names import resolve_published_names
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._verify.gates.evidence import EVIDENCE_NAME
from samebits._verify.gates.platform_tolerance import describe_toolchain
from samebits._verify.records.file_record import FileRecord
from samebits._verify.records.manifest import FORMAT, GateRecord, Manifest, StepRecord, find_published_name
from samebits._verify.storage.local import read_local_file


def build_step_records(builder: RecipeBuilder, build: BuildResult) -> dict[str, StepRecord]:
    """Return the manifest record of each step of `build`."""
    names = resolve_published_names(builder.recipe, build.steps)
    return {
        name: StepRecord(
            **builder.steps[name].get_definition(),
            plugin=builder.steps[name].plugin,
            tolerance=dict(builder.steps[name].tolerance or {}),
            published=names[name],
            key=result.key,
            outputs=result.outputs,
            facts=result.facts,
            hermetic=result.hermetic,
            platform=result.platform,
        )
        for name, result in build.steps.items()
    }


def build_manifest(builder: RecipeBuilder, steps: Mapping[str, StepRecord], files: dict[str, FileRecord]) -> Manifest:
    """Return the manifest for `steps` and `files`, with each gate evaluated."""
    recipe = builder.recipe
    locks = {name for step in builder.steps.values() for name in step.get_requirements().environments}
    return Manifest(
        format=FORMAT,
        name=recipe.name,
        samebits=__version__,
        toolchain=describe_toolchain(builder.toolchain, {name: compute_lock_sha256(name) for name in sorted(locks)}),
        inputs=recipe.inputs,
        steps=dict(steps),
        gates=dict(_evaluate_gates(steps, builder)),
        scope_tags=recipe.scope_tags,
        files=files,
    )


def _evaluate_gates(steps: Mapping[str, StepRecord], builder: RecipeBuilder) -> Iterator[tuple[str, GateRecord]]:
    recipe, evidence = builder.recipe, {}
    for name, gate in recipe.gates.items():
        path = builder.store.get_path(steps[gate.evidence].outputs[EVIDENCE_NAME])
        evidence[name] = read_local_file(recipe.get_evidence_class(name), path)
    measured = {name: evidence[name].compute_measurement(gate.measure) for name, gate in recipe.gates.items()}
    metrics = {name: measurement.metrics for name, measurement in measured.items()}
    for name, gate in recipe.gates.items():
        step = steps[gate.evidence]
        model, reference = evidence[name].get_model_references(step, steps)
        record = GateRecord(
            step=gate.evidence,
            file=find_published_name(steps, model, evidence[name].model_sha256),
            reference=find_published_name(steps, reference, evidence[name].reference_sha256),
            evidence=step.published[EVIDENCE_NAME],
            measure=gate.measure,
            rule=gate.rule,
            required=gate.required,
            metrics=metrics[name],
            samples=measured[name].samples,
            verdict=recipe.parse_rule(name).compute_verdict(metrics[name], metrics),
        )
        yield name, record
