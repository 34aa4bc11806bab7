"""Compares a rebuild with the published manifest. A different toolchain, key or version is only a note."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from samebits._pinned.common.errors import Mismatch, SamebitsError, Unavailable
from samebits._reproduce.engine.plan import BuildPlan, BuildResult, ran_on_other_platform
from samebits._reproduce.engine.step import find_upstream_steps
from samebits._reproduce.recipe.model import Recipe
from samebits._reproduce.release.check_factories import (
    compare_values,
    create_check,
    create_note,
    create_reuse_note,
    create_unchecked,
)
from samebits._reproduce.release.published import PublishedRelease
from samebits._reproduce.release.recipe_checks import check_against_recipe
from samebits._reproduce.steps.score import ScoreStep
from samebits._verify.core.checks import Check, Depth, Report, Status, check_equal
from samebits._verify.core.codes.rebuild import RebuildCode
from samebits._verify.core.codes.verification import PlatformCode, VerifyCode
from samebits._verify.core.sandbox_note import build_sandbox_note
from samebits._verify.files.comparison import ABSENT, compare_file
from samebits._verify.files.scanner import FileScan, scan_file
from samebits._verify.formats.reader import get_file_format
from samebits._verify.gates.checks import build_gate_results, check_gate
from samebits._verify.gates.platform_tolerance import WITHIN_TOLERANCE, check_flipped_verdict, check_other_platform
from samebits._verify.records.manifest import GateRecord, Manifest
from samebits._verify.release.checksum_checks import check_checksum_list
from samebits._verify.release.ledger_checks import check_ledgers
from samebits._verify.release.release_files import ReleaseFiles
from samebits._verify.release.step_checks import check_steps
from samebits._verify.release.unchecked_fields import build_unchecked_fields_note
from samebits._verify.storage.local import LocalFile

REBUILT_IN_PART = "rebuilt in part, from published files"


class RebuildComparison:
    """Compares the manifest `actual`, which executing `plan` produced, with the published one."""

    def __init__(self, published: PublishedRelease, plan: BuildPlan, result: BuildResult, actual: Manifest) -> None:
        self._published, self._plan, self._result = published, plan, result
        self._builder, self._expected, self._actual = published.builder, published.manifest, actual
        self._shared = [name for name in actual.steps if name in self._expected.steps]
        # An unpublished step has no copy to measure a tolerance against.
        self._tolerated = {name: local for name, local in result.divergent.items() if plan.steps[name].publish}
        self._compared = [name for name in plan.running if name in self._shared and name not in self._tolerated]

    def build_report(self) -> Report:
        """Return the checks of all files, gates and steps, with notes on what else differs."""
        expected, actual, directories = self._expected, self._actual, self._published.directories
        checks = [*self._check_files(), *self._published.check_copies(expected.files), *check_steps(expected)]
        checks += check_against_recipe(expected, self._builder.recipe)
        for directory in directories:
            checks += check_checksum_list(expected, directory)
        for name in self._tolerated:
            checks += self._check_tolerance(name)
        if self._tolerated:
            checks += check_ledgers(expected, ReleaseFiles(expected, directories[0], directories[-1]))
        for name, gate in expected.gates.items():
            if name in actual.gates:
                checks += self._check_gate(name, gate, actual.gates[name])
        if not expected.files:
            reason = "the published manifest lists none"
            checks.append(create_unchecked(VerifyCode.NO_FILES, actual.name, "files", "some", reason, depth="verify"))
        has_mismatch = any(check.status == "mismatch" for check in checks)
        if has_mismatch and (divergent := next(filter(self._has_diverged, self._compared), None)):
            from samebits._reproduce.release.diagnosis import diagnose_published_difference

            checks += self._list_notes()
            checks.append(create_note(RebuildCode.FIRST_DIVERGENCE, "steps", "first with different outputs", divergent))
            checks += diagnose_published_difference(divergent, actual, self._published)
        else:
            checks += [*self._check_step_records(), *self._list_notes()]
        checks.append(build_sandbox_note("reproduce", self._builder.sandbox))
        checks.append(build_unchecked_fields_note(expected, "reproduce"))
        caveats = [REBUILT_IN_PART] if self._plan.reused or self._plan.skipped else []
        if any(check.code is PlatformCode.TOLERANCE and check.status == "note" for check in checks):
            caveats.append(WITHIN_TOLERANCE)
        label = ", and ".join(caveats) or None
        return Report(actual.name, checks, build_gate_results(actual), actual, success_label=label)

    def _check_files(self) -> Iterator[Check]:
        producers = {file: name for name, step in self._actual.steps.items() for file in step.published.values()}
        for name in self._expected.files | self._actual.files:
            expected, actual = self._expected.files.get(name), self._actual.files.get(name)
            if not (expected and actual):
                states = ["made by the recipe" if record else ABSENT for record in (expected, actual)]
                yield compare_values(RebuildCode.FILE, name, "file", *states)
            elif producers[name] in self._plan.reused:
                yield from compare_file(name, expected, FileScan(actual))
                yield create_reuse_note(name, name)
            elif producers[name] not in self._tolerated:
                yield from compare_file(name, expected, FileScan(actual), "reproduce")

    def _check_tolerance(self, name: str) -> Iterator[Check]:
        """Check a published step whose outputs differ on this platform."""
        step, record, outputs = self._plan.steps[name], self._expected.steps[name], self._tolerated[name].outputs
        subject = next(iter(record.published.values()), f"step {name}")
        yield self._check_platform(subject, name)
        try:
            if record.published != self._actual.steps[name].published or record.outputs.keys() != outputs.keys():
                raise Mismatch(f"the manifest lists other files for step {name} than the recipe publishes")
            copies = self._published.fetch_outputs(name)
            drift = step.measure_drift(copies, self._builder.store.get_paths(outputs))
        except SamebitsError as error:
            status: Status = "unchecked" if isinstance(error, Unavailable) else "mismatch"
            claim, expected_state = "published copy", "as in the manifest"
            yield create_check(status, RebuildCode.PUBLISHED_COPY, subject, claim, expected_state, str(error))
            return
        for output, file_name in record.published.items():
            if expected := self._expected.files.get(file_name):
                with LocalFile(copies[output]) as copy:
                    yield from compare_file(file_name, expected, scan_file(copy, get_file_format(file_name)))
        if step.ledger:
            yield check_trained_weights(name, subject, self._builder.recipe)
        for metric, values in drift.items():
            tolerance = (step.tolerance or {})[metric].narrow_to(record.tolerance.get(metric))
            yield tolerance.check_metric(subject, metric, *values, "reproduce")

    def _check_platform(self, subject: str, name: str) -> Check:
        """Check the recorded platform of step `name`, whose outputs differ on this one."""
        records, rebuilt, toolchain = self._expected.steps, self._actual.steps, self._builder.toolchain
        peers = [other for other in self._compared if records[other].platform == records[name].platform]
        is_reproduced = any(records[peer].outputs == rebuilt[peer].outputs for peer in peers)
        platform = str((self._tolerated.get(name) or rebuilt[name]).platform)
        return check_other_platform(
            subject, records[name], self._expected, platform, toolchain, lambda: is_reproduced, "reproduce"
        )

    def _check_gate(self, name: str, expected: GateRecord, actual: GateRecord) -> Iterator[Check]:
        subject, store = f"gate {name}", self._builder.store
        depth: Depth = "verify" if actual.step in self._plan.reused else "reproduce"

        def check_field(field: str) -> Check:
            values = getattr(expected, field), getattr(actual, field)
            return check_equal(RebuildCode.GATE_FIELD, subject, field, *values, depth, target=field)

        yield from map(check_field, ("file", "reference", "evidence"))
        if actual.step in self._tolerated:
            # The tolerance applies to the published evidence, so the published gate must match that evidence.
            record = self._expected.files.get(expected.evidence)
            path = store.get_path(record.sha256) if record and store.has_file(record.sha256) else None
            with LocalFile(path) if path else nullcontext() as evidence:
                yield from check_gate(name, self._expected, evidence)
        else:
            for metric in expected.metrics | actual.metrics:
                values = expected.metrics.get(metric, ABSENT), actual.metrics.get(metric, ABSENT)
                yield check_equal(RebuildCode.GATE_METRIC, subject, f"metric {metric}", *values, depth, target=metric)
            if expected.samples or actual.samples:
                yield check_field("samples")
        gate_names = (name, *self._builder.recipe.parse_rule(name).get_referenced_gates())
        if not any(self._actual.gates[gate].step in self._tolerated for gate in gate_names):
            yield check_field("verdict")
        elif expected.verdict != actual.verdict:
            yield check_flipped_verdict(name, expected.verdict, actual.verdict, depth)

    def _check_step_records(self) -> Iterator[Check]:
        """Check the outputs, facts and platform of each step that ran with no tolerance."""
        code, step_count = RebuildCode.STEP_RECORDS, len(self._compared)
        failures = [check for name in self._compared for check in self._check_step(name) if check.status != "ok"]
        yield from failures or [compare_values(code, "steps", "outputs and facts", step_count, step_count)]
        if self._tolerated:
            message = f"{', '.join(self._tolerated)}: not compared, since their outputs differ on this platform"
            yield create_note(code, "steps", "facts", message)

    def _check_step(self, name: str) -> Iterator[Check]:
        subject, code = f"step {name}", RebuildCode.STEP_FIELD
        expected, actual = self._expected.steps[name].strip_timings(), self._actual.steps[name].strip_timings()
        if self._has_other_platform(name):
            if expected.outputs != actual.outputs:
                # The outputs are compared only through the published steps that read them.
                yield self._check_platform(subject, name)
                return
        elif expected.platform and actual.platform:
            yield compare_values(code, subject, "platform", expected.platform, actual.platform, target="platform")
        checks = [compare_values(code, subject, "outputs", expected.outputs, actual.outputs, target="outputs")]
        checks += [
            compare_values(
                RebuildCode.STEP_FACT, subject, f"fact {key}", value, actual.facts.get(key, ABSENT), target=key
            )
            for key, value in expected.facts.items()
        ]
        # Other code or another toolchain may write different intermediate files for the same published ones.
        # The key covers no code, so a difference is a mismatch only if the versions are equal too.
        has_same_code = self._expected.samebits == self._actual.samebits and expected.plugin == actual.plugin
        is_conclusive = has_same_code and expected.key == actual.key
        for check in checks:
            yield check if is_conclusive or check.status == "ok" else replace(check, status="unchecked")

    def _has_other_platform(self, name: str) -> bool:
        return ran_on_other_platform(self._plan.steps[name], self._expected.steps[name], self._actual.steps[name])

    def _has_diverged(self, name: str) -> bool:
        differs = self._expected.steps[name].outputs != self._actual.steps[name].outputs
        return differs and not self._has_other_platform(name)

    def _list_notes(self) -> Iterator[Check]:
        """Yield notes on what else differs from the published build: the likely causes of a mismatch."""
        expected, actual = self._expected, self._actual
        fields: list[tuple[Any, ...]] = [("samebits", "version", expected.samebits, actual.samebits)]
        if expected.toolchain and actual.toolchain:
            local = actual.toolchain.model_dump()
            fields += [("toolchain", key, value, local[key]) for key, value in expected.toolchain.model_dump().items()]
        for name in self._shared:
            plugins = [(plugin := side.steps[name].plugin) and plugin.model_dump() for side in (expected, actual)]
            fields.append((f"step {name}", "plugin", *plugins))
        for subject, key, old, new in fields:
            if old != new:
                yield create_check("note", RebuildCode.ENVIRONMENT, subject, key, old, new, target=key)

        changed_keys = [name for name in self._shared if expected.steps[name].key != actual.steps[name].key]
        not_hermetic = [name for name, step in actual.steps.items() if not step.hermetic]
        cached_claim = "from this machine's store, and not run now (--fresh runs them)"
        keys_claim = "keys differ (step version, parameters, inputs, toolchain or key format)"
        for code, claim, names in (
            (RebuildCode.SKIPPED_STEPS, "skipped, since no step that ran reads them", self._plan.skipped),
            (RebuildCode.CACHED_STEPS, cached_claim, self._result.cached),
            (RebuildCode.CHANGED_KEYS, keys_claim, changed_keys),
            (RebuildCode.NOT_HERMETIC, "not hermetic, having run without bubblewrap", not_hermetic),
        ):
            if names:
                yield create_note(code, "steps", claim, ", ".join(names))


def check_trained_weights(name: str, subject: str, recipe: Recipe) -> Check:
    """Check that a gate scores the weights of training step `name`: a tolerance on its loss does not cover them."""
    evidence = [gate.evidence for gate in recipe.gates.values() if isinstance(recipe.steps[gate.evidence], ScoreStep)]
    if score_steps := [step for step in evidence if name in find_upstream_steps(step, recipe.steps)]:
        message = f"not compared, since they differ by platform; {', '.join(score_steps)} scored the resulting model"
        return create_note(RebuildCode.WEIGHTS, subject, "weights", message)
    reason = "only the ledger's loss was compared, and no `score` gate measures them"
    return create_unchecked(RebuildCode.WEIGHTS, subject, "weights", "measured", reason)
