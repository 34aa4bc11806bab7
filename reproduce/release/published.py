"""A published release's manifest and files, and the build plans that use them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from samebits._pinned.common.errors import DigestMismatchError, Mismatch, SamebitsError, Unavailable
from samebits._pinned.common.validation import suggest_choice
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._reproduce.engine.plan import BuildPlan
from samebits._reproduce.engine.store import StepResult
from samebits._reproduce.recipe.model import RecipeFile
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._verify.core.checks import Check, check_equal, create_unchecked
from samebits._verify.core.codes.rebuild import RebuildCode
from samebits._verify.files.scanner import get_source_sha256
from samebits._verify.formats.file_kinds import require_directory
from samebits._verify.importers.manifest_loader import read_manifest
from samebits._verify.records.manifest import Manifest
from samebits._verify.storage.base import Directory
from samebits._verify.storage.local import LocalDirectory, read_local_file


def read_published_manifest(source: RecipeFile) -> Manifest | None:
    """Return the manifest beside the recipe, or None. Raise SamebitsError if it is another release's."""
    if not source.manifest_path.exists():
        return None
    manifest = read_local_file(read_manifest, source.manifest_path)
    if manifest.name != source.recipe.name:
        raise SamebitsError(
            f"{source.manifest_path} belongs to the release {manifest.name!r}, but {source.path.name} builds "
            f"{source.recipe.name!r}; give each recipe its own directory"
        )
    return manifest


def list_published_directories(source: RecipeFile, files: str | None, cache: Cache) -> list[Directory]:
    """Return the directory that `--files` names, if any, then the recipe's."""
    if files and not Path(files).exists():
        cache.require_network(files)
    return [*([require_directory(files)] if files else []), LocalDirectory(source.path.parent)]


def list_steps_before(start: str | None, order: list[str]) -> list[str]:
    """Return the steps of `order` that precede the `--from` step `start`."""
    if start is not None and start not in order:
        raise SamebitsError(f"--from {start}: there is no such step; {suggest_choice(start, order)}")
    return order[: order.index(start)] if start else []


def open_published_release(builder: RecipeBuilder, files: str | None = None) -> PublishedRelease | None:
    """Return the release that the builder's recipe has published, or None if it has no manifest."""
    if manifest := read_published_manifest(builder.source):
        return PublishedRelease(manifest, list_published_directories(builder.source, files, builder.cache), builder)
    return None


@dataclass
class PublishedRelease:
    """A manifest, the directories that may have its files, and the builder of its recipe."""

    manifest: Manifest
    directories: list[Directory]
    builder: RecipeBuilder
    used_files: set[str] = field(default_factory=set)
    """The published files that were requested, whether they came from the store or from `directories`."""

    def plan_rebuild(self, start: str | None) -> BuildPlan:
        """Plan a build of all steps, which reuses the published files of those before `start`."""
        steps = self.builder.steps
        earlier = list_steps_before(start, list(steps))
        reused = [name for name in earlier if steps[name].publish]
        for name in reused:
            if not self.matches_recipe(name):
                raise SamebitsError(f"--from {start}: step {name} differs from the published one, so it must run")
        targets = [name for name in steps if name not in earlier or not self.matches_recipe(name)]
        return self.attach_references(BuildPlan.select(steps, [*targets, *reused], reused))

    def attach_references(self, plan: BuildPlan) -> BuildPlan:
        """Return a copy of `plan` that follows the published ledgers.

        On another platform, exact steps read the published outputs of platform steps, and so stay exact.
        """
        exact_inputs = {name for step in self.builder.steps.values() if step.exact for name in step.get_dependencies()}
        fallbacks = [name for name, step in plan.steps.items() if step.publish and name in exact_inputs]
        return replace(plan, references=self._references, fallbacks=fallbacks, fetch_outputs=self.fetch_outputs)

    def matches_recipe(self, name: str) -> bool:
        """Return whether the manifest records step `name`, and all that it reads, as the recipe defines them."""
        return name in self._references

    @cached_property
    def _references(self) -> dict[str, StepResult]:
        results = {}
        matching = {
            name
            for name, source in self.builder.inputs.items()
            if name in self.manifest.inputs and self.manifest.inputs[name].files == source.files
        }
        for name, step in self.builder.steps.items():
            record = self.manifest.steps.get(name)
            if record and step.get_dependencies() <= matching and record.get_definition() == step.get_definition():
                matching.add(name)
                results[name] = StepResult(record.key, record.outputs, record.facts, record.hermetic, record.platform)
        return results

    def fetch_outputs(self, name: str, output_names: Collection[str] | None = None) -> dict[str, Path]:
        """Copy the published outputs of step `name` (default: all) into the store, and return their paths."""
        record, store = self.manifest.steps[name], self.builder.store
        selected = record.outputs if output_names is None else output_names
        digests = {output: sha256 for output, sha256 in record.outputs.items() if output in selected}
        self.used_files.update(record.published[output] for output in digests.keys() & record.published.keys())
        for output, sha256 in digests.items():
            if store.has_file(sha256):
                continue
            file_name = record.published.get(output, output)
            if not (source := next(filter(None, (directory.open(file_name) for directory in self.directories)), None)):
                locations = " or ".join(map(str, self.directories))
                raise Unavailable(
                    f"step {name} needs the published {file_name}, which is not in {locations}; see --files"
                )
            try:
                with source:
                    store.copy_file(source, sha256)
            except DigestMismatchError as error:
                raise Mismatch(f"the published {error}") from None
        return store.get_paths(digests)

    def check_copies(self, names: Iterable[str]) -> Iterator[Check]:
        """Check each copy of these published files in `directories`. The store may hide a corrupt one."""
        locations = list(product(self.directories, sorted(self.manifest.files.keys() & set(names))))
        return filter(None, map_in_threads(lambda location: self._check_copy(*location), locations))

    def _check_copy(self, directory: Directory, name: str) -> Check | None:
        claim, code = "published copy", RebuildCode.PUBLISHED_COPY
        try:
            if (source := directory.open(name)) is None:
                return None
            with source:
                suffix = ", as the Hub states it" if source.remote and source.hub_sha256 else ""
                expected = self.manifest.files[name].sha256
                return check_equal(code, name, claim + suffix, expected, get_source_sha256(source))
        except Unavailable as error:
            return create_unchecked(code, name, claim, "readable", str(error))
