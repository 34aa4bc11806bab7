"""The `reproduce` and `release` operations: from a recipe to an output directory, a manifest and a report."""

from dataclasses import dataclass, replace
from pathlib import Path

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.release.check_factories import compare_values, create_unchecked
from samebits._reproduce.release.comparison import RebuildComparison
from samebits._reproduce.release.directories import RecipeDirectory, ReleaseDirectory
from samebits._reproduce.release.manifest_builder import build_step_records
from samebits._reproduce.release.published import PublishedRelease, open_published_release, read_published_manifest
from samebits._reproduce.release.release_checks import build_with_checks, list_load_checks
from samebits._reproduce.release.second_build import verify_second_build
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._reproduce.release.signing import AttestationWriter
from samebits._reproduce.release.upload_notes import generate_upload_notes
from samebits._verify.attestation.statement import BuildRun
from samebits._verify.core.checks import Report
from samebits._verify.core.codes.rebuild import RebuildCode, ReleaseCode
from samebits._verify.gates.checks import build_gate_results

PlanTables = dict[str, list[dict[str, object]]]
"""The rows of each table that `--plan` prints, under the keys of its `--json`."""


@dataclass(frozen=True)
class Rebuild:
    """A planned run of `reproduce`, and the release to compare its result with."""

    builder: RecipeBuilder
    plan: BuildPlan
    published: PublishedRelease | None = None

    def preview(self) -> PlanTables:
        """Return what `run` would do for each step, and why."""
        actions = self.builder.preview(self.plan)
        return {"plan": [{"step": name, "action": action, "why": reason} for name, (action, reason) in actions.items()]}

    def run(self, output_directory: Path | None, sign: Path | None) -> Report:
        """Execute the plan, write the release to `output_directory`, and compare it with the published one."""
        builder, source = self.builder, self.builder.source
        output_directory = select_output_directory(output_directory, source, source.path.parent)
        if is_new_release := not source.manifest_path.exists():
            source.validate_new_release()
        directory = ReleaseDirectory(builder, output_directory)
        attestation = AttestationWriter(source, output_directory, "reproduce", sign) if sign else None
        result = build_with_checks(builder, self.plan) if is_new_release else builder.execute(self.plan)
        manifest = directory.write(build_step_records(builder, result))
        if self.published:
            report = RebuildComparison(self.published, self.plan, result, manifest).build_report()
        else:
            reason = f"nothing was compared: there is no {source.manifest_path}, which `release` writes"
            check = create_unchecked(RebuildCode.NO_MANIFEST, manifest.name, "published manifest", "present", reason)
            report = Report(manifest.name, [check], build_gate_results(manifest), manifest)
        if attestation:
            attestation.sign_rebuild(manifest, self.plan, result, report.verdict if self.published else None)
        return report


def select_output_directory(requested: Path | None, source: RecipeFile, published_directory: Path) -> Path:
    """Return `--out` or its default. Raise SamebitsError if that is `published_directory`."""
    path = requested or Path("out", source.recipe.name)
    if path.exists() and published_directory.exists() and path.samefile(published_directory):
        raise SamebitsError(f"--out {path} would overwrite the published manifest or files; choose another")
    return path


def plan_rebuild(builder: RecipeBuilder, start: str | None, files: str | None, *, fresh: bool) -> Rebuild:
    """Plan `reproduce` for the options `--from`, `--files` and `--fresh`."""
    published = open_published_release(builder, files)
    if not published and (start or files):
        raise SamebitsError(f"--from and --files need a published manifest; there is no {builder.source.manifest_path}")
    plan = published.plan_rebuild(start) if published else BuildPlan(builder.steps)
    return Rebuild(builder, replace(plan, fresh_reason="--fresh" if fresh else None), published)


def create_release(
    builder: RecipeBuilder, output_directory: Path, *, replace: bool, fresh: bool, sign: Path | None
) -> Report:
    """Build the recipe twice, and publish its manifest only if both builds agree."""
    source, recipe = builder.source, builder.recipe
    if source.manifest_path.exists() and not replace:
        raise SamebitsError(
            f"{source.manifest_path} is already published; check it with `reproduce`, or pass --replace"
        )
    if not any(step.publish for step in recipe.steps.values()):
        raise SamebitsError(f"{source.path}: no step has `publish`, so there is nothing to release")
    source.validate_new_release()
    previous, directory = read_published_manifest(source), ReleaseDirectory(builder, output_directory)
    attestation = AttestationWriter(source, output_directory, "release", sign) if sign else None

    first = build_with_checks(builder, BuildPlan(builder.steps))
    steps = build_step_records(builder, first)
    recipe_directory = RecipeDirectory(builder, steps)
    # An attestation states that every step ran.
    checks = verify_second_build(builder, first.steps, fresh=fresh or bool(attestation))
    if any(check.status == "mismatch" for check in checks):
        progress.log_info("The two builds differ, so no manifest was written.")
        return Report(recipe.name, checks)

    manifest = directory.write(steps, recipe_directory)
    if attestation:
        attestation.sign(manifest, BuildRun("release", fresh=True))
    progress.log_info(f"Wrote {source.manifest_path}. The release is in {output_directory}.")
    checks += list_load_checks(recipe.steps, steps)
    checks += [
        compare_values(ReleaseCode.REQUIRED_GATE, f"gate {name}", "required verdict", "PASS", gate.verdict)
        for name, gate in manifest.gates.items()
        if gate.required
    ]
    checks += generate_upload_notes(recipe, manifest, previous, output_directory)
    return Report(manifest.name, checks, build_gate_results(manifest), manifest)
