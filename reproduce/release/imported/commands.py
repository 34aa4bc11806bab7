"""`reproduce` for an imported recipe."""

from dataclasses import replace
from pathlib import Path

from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.release.commands import PlanTables, Rebuild, select_output_directory
from samebits._reproduce.release.comparison import REBUILT_IN_PART
from samebits._reproduce.release.imported.comparison import RecordComparison
from samebits._reproduce.release.imported.plan_tables import build_plan_tables
from samebits._reproduce.release.imported.resolution import ResolvedRecipe
from samebits._reproduce.release.imported.selection import StepSelection
from samebits._reproduce.release.settings import BuildSettings
from samebits._verify.core.checks import Report


class ImportedRebuild:
    """A planned run of `reproduce` for an imported recipe. It has the methods of `Rebuild`."""

    def __init__(
        self, source: RecipeFile, settings: BuildSettings, start: str | None, files: str | None, *, fresh: bool
    ) -> None:
        self._selection = StepSelection(source, settings, start, files)
        self._settings, self._fresh_reason = settings, "--fresh" if fresh else None

    def preview(self) -> PlanTables:
        """Return the steps with their estimated resources, the missing inputs, and the predicted counts."""
        return build_plan_tables(self._selection)

    def run(self, output_directory: Path | None, sign: Path | None) -> Report:
        """Build the steps that can run, and compare their files with the record."""
        selection = self._selection
        selection.require_runnable()
        output_directory = select_output_directory(output_directory, selection.source, Path(str(selection.directory)))
        resolved = ResolvedRecipe(selection)
        builder = replace(self._settings, inputs=resolved.input_directories).create_builder(resolved.source)
        report = Rebuild(builder, BuildPlan(builder.steps, fresh_reason=self._fresh_reason)).run(output_directory, sign)
        assert report.manifest
        checks = RecordComparison(selection, builder, report.manifest, output_directory).iter_checks()
        label = REBUILT_IN_PART if selection.reused else None
        return replace(report, checks=[*checks, *resolved.notes], success_label=label)
