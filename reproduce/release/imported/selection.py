"""Selects the steps of an imported recipe that can run with the available files, without fetching any."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import suggest_choice
from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.engine.step import select_files
from samebits._reproduce.recipe.imported_table import UNRECORDED
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.release.published import list_published_directories, list_steps_before
from samebits._reproduce.release.settings import BuildSettings
from samebits._verify.files.input_resolver import InputResolver
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.records.manifest import get_reference_origin
from samebits._verify.storage.local import LocalDirectory, read_local_file


class StepSelection:
    """Divides the steps of `source` into those that run, those that are reused, and those that cannot run."""

    def __init__(self, source: RecipeFile, settings: BuildSettings, start: str | None, files: str | None) -> None:
        if not source.manifest_path.exists():
            raise SamebitsError(
                f"{source.path} has an [imported] table, so it needs the record as {source.manifest_path}"
            )
        assert source.recipe.imported
        self.source, self.recipe, self.imported = source, source.recipe, source.recipe.imported
        self.input_directories, self._start = settings.inputs, start
        self.manifest = read_local_file(read_manifest, source.manifest_path)
        self.directory = list_published_directories(source, files, settings.cache)[0]
        self.order = order = self.recipe.sort_steps()
        self.earlier = list_steps_before(start, order)
        for name in settings.inputs.keys() - self.recipe.inputs.keys():
            hint = suggest_choice(name, self.recipe.inputs)
            raise SamebitsError(f"--input {name}: {source.path} has no such input; {hint}")
        self.reused: dict[str, dict[str, str]] = {}
        """The digests of the published files that replace each reused step, by file name."""
        self.missing: dict[str, list[str]] = {}
        """For each step that cannot run, the inputs and earlier steps whose files are missing."""
        for name in order:
            self._classify_step(name)
        steps = {name: self.recipe.steps[name] for name in order}
        targets = {start or order[-1], *(name for name in order[len(self.earlier) :] if steps[name].publish)}
        plan = BuildPlan.select(steps, targets - self.missing.keys(), self.reused)
        self.running, self.reused = plan.running, {name: self.reused[name] for name in plan.reused}

    def _classify_step(self, name: str) -> None:
        step = self.recipe.steps[name]
        # Another platform's bytes cannot be reproduced here, so a published copy is preferred.
        prefers_copy = name in self.earlier or (self._start not in (None, name) and not step.exact)
        if prefers_copy and (digests := self._find_published_files(name)):
            self.reused[name] = digests
        elif name in self.earlier and step.publish:
            self.missing[name] = [name]
        elif missing := set().union(*map(self._list_missing_origins, step.get_references().values())):
            self.missing[name] = sorted(missing)

    def _list_missing_origins(self, reference: str) -> list[str]:
        """Return the inputs and steps whose missing files make `reference` unavailable."""
        if (origin := get_reference_origin(reference)) in self.recipe.inputs and self.list_missing_files(reference):
            return [origin]
        return self.missing.get(origin, [])

    def list_missing_files(self, reference: str) -> list[str]:
        """Return the files of an input that are neither on disk nor downloadable."""
        directory = self.get_input_directory(origin := get_reference_origin(reference))
        return [
            name
            for name, sha256 in select_files(reference, self.recipe.inputs[origin].files).items()
            if (not match_files(name, sha256, directory) if directory else sha256 == UNRECORDED)
        ]

    def get_input_directory(self, input_name: str) -> Path | None:
        """Return the directory of a local input, or None for one that is downloaded."""
        path = self.recipe.inputs[input_name].path
        return self.input_directories.get(input_name) or (self.source.path.parent / path if path else None)

    def _find_published_files(self, name: str) -> dict[str, str] | None:
        if (record := self.manifest.steps.get(name)) is None or not record.outputs:
            return None
        file_names = self.directory.list_visible_names()
        if record.kind == "imatrix":
            # A record need not name its imatrix, so it is located by digest.
            resolver = InputResolver(self.manifest, self.directory, self.directory)
            with suppress(Unavailable), resolver.open_imatrix(name) as source:
                return dict.fromkeys([max(filter(source.name.endswith, file_names), key=len)], *record.outputs.values())
            return None
        digests = {record.published.get(output, output): sha256 for output, sha256 in record.outputs.items()}
        return digests if digests.keys() <= set(file_names) else None

    def require_runnable(self) -> None:
        """Raise Unavailable unless the `--from` step, or without one every step, has all that it reads."""
        steps = [self._start] if self._start else self.missing
        if missing := sorted({name for step in steps for name in self.missing.get(step, [])}):
            lines = "".join(f"\n  {name}: {self.explain_missing(name)}" for name in missing)
            advice = "Provide an input with --input NAME=DIR, or start later with --from STEP --files WHERE."
            raise Unavailable(f"{self.recipe.name} cannot be built, and nothing was fetched:{lines}\n{advice}")
        if not self.running:
            raise SamebitsError(f"--from {self._start}: the published files leave nothing to rebuild")

    def explain_missing(self, name: str) -> str:
        """Return why the files of the input or step `name` are unavailable."""
        if name in self.recipe.steps:
            record = self.manifest.steps.get(name)
            if record is None or not record.published:
                return "the outputs of this step were never published"
            return f"{', '.join(record.published.values())} must be in {self.directory}"
        files = ", ".join(self.list_missing_files(name))
        if name in self.input_directories:
            return f"{self.input_directories[name]} lacks {files}"
        if name in self.imported.unpublished:
            return f"not published ({self.imported.unpublished[name]}); expected files: {files}"
        return f"{files} must be on disk" if self.recipe.inputs[name].path else f"the record has no digest of {files}"


def match_files(name: str, sha256: str, directory: Path) -> list[str]:
    """Return the files in `directory` that `name` matches. Without a recorded digest, it may be a glob pattern."""
    if sha256 == UNRECORDED:
        return [path for path in LocalDirectory(directory).list_visible_names() if fnmatchcase(path, name)]
    return [name] if (directory / name).is_file() else []
