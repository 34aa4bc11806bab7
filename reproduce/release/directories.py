"""The two directories that a build is written to: the output directory and the recipe's directory."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_bytes_sha256, has_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.release.manifest_builder import build_manifest
from samebits._reproduce.release.model_card import write_model_card
from samebits._reproduce.release.output_directory import OutputDirectory
from samebits._reproduce.release.published import read_published_manifest
from samebits._reproduce.release.settings import RecipeBuilder
from samebits._verify.attestation.statement import ATTESTATION_NAMES
from samebits._verify.formats.strict_json import parse_json
from samebits._verify.records.checksums import SUMS_NAME, format_checksums
from samebits._verify.records.manifest import MANIFEST_NAME, RECIPE_NAME, Manifest, StepRecord


class ReleaseDirectory:
    """The `--out` directory. It is opened before the build, so that a conflicting file is reported early."""

    def __init__(self, builder: RecipeBuilder, path: Path) -> None:
        self._builder, self.path = builder, path
        path.mkdir(parents=True, exist_ok=True)
        self._is_recipe_directory = path.samefile(builder.source.path.parent)
        with _lock_directories(path):
            self._open_if_available()

    def write(self, steps: Mapping[str, StepRecord], recipe_directory: RecipeDirectory | None = None) -> Manifest:
        """Write the release, and remove the files that samebits wrote for an earlier version of it.

        With `recipe_directory`, the manifest is published there too, under the same lock.
        """
        builder = self._builder
        with _lock_directories(self.path, builder.source.path.parent if recipe_directory else self.path):
            # Another release may have been written to either directory during the build.
            if recipe_directory:
                read_published_manifest(builder.source)
            directory = self._open_if_available()
            files = builder.store.get_paths(_collect_published_digests(steps, include_all=True))
            manifest = build_manifest(builder, steps, directory.copy_files(files))
            records = {RECIPE_NAME: builder.source.content, MANIFEST_NAME: manifest.to_bytes()}
            current_names = [*files, *records, SUMS_NAME]
            # A signature cannot be recreated without its key, so it is kept while the signed files are unchanged.
            if all(has_sha256(self.path / name, compute_bytes_sha256(content)) for name, content in records.items()):
                current_names += ATTESTATION_NAMES.values()
            directory.write_file(SUMS_NAME, format_checksums(collect_checksums(manifest)))
            directory.remove_stale_files(current_names)
            if not self._is_recipe_directory:
                for name, content in records.items():
                    directory.write_file(name, content)
                write_model_card(self.path, manifest, builder.recipe.repo)
            if recipe_directory:
                recipe_directory.write(manifest)
        return manifest

    def _open_if_available(self) -> OutputDirectory:
        """Open the directory. Raise SamebitsError if it contains another release or a conflicting file."""
        builder = self._builder
        previous_digests = _read_previous_digests(builder, include_all=True) if self._is_recipe_directory else {}
        directory = OutputDirectory.open(self.path, previous_digests).exclude(_list_input_names(self.path, builder))
        if not self._is_recipe_directory:
            directory.require_writable(MANIFEST_NAME)
            directory.require_writable(RECIPE_NAME, compute_bytes_sha256(builder.source.content))
            with suppress(OSError, ValueError, KeyError, TypeError):
                name = parse_json((self.path / MANIFEST_NAME).read_bytes())["name"]
                if name != builder.recipe.name:
                    raise SamebitsError(f"--out {self.path} would overwrite the release {name!r}; choose another")
        directory.require_writable(SUMS_NAME)
        return directory


class RecipeDirectory:
    """The recipe's directory. It is under version control, so only its manifest lists what samebits wrote."""

    def __init__(self, builder: RecipeBuilder, steps: Mapping[str, StepRecord]) -> None:
        self._path = builder.source.path.parent
        self._files = builder.store.get_paths(_collect_published_digests(steps, include_all=False))
        written = {name: [sha256] for name, sha256 in _read_previous_digests(builder, include_all=False).items()}
        self._directory = OutputDirectory(self._path, written).exclude(_list_input_names(self._path, builder))
        for name, path in self._files.items():
            self._directory.require_writable(name, path.name)

    def write(self, manifest: Manifest) -> None:
        """Write the manifest and the published files that belong beside the recipe."""
        self._directory.copy_files(self._files)
        write_atomically(self._path / MANIFEST_NAME, manifest.to_bytes())
        self._directory.remove_stale_files(manifest.files)
        # An earlier release into this directory left a SHA256SUMS, which would now be stale.
        if (self._path / SUMS_NAME).exists() and SUMS_NAME in (directory := OutputDirectory.open(self._path)).written:
            directory.write_file(SUMS_NAME, format_checksums(collect_checksums(manifest)))


def collect_checksums(manifest: Manifest) -> dict[str, str]:
    """Return the sha256 of each file that SHA256SUMS lists."""
    files = {name: record.sha256 for name, record in manifest.files.items()}
    return files | {MANIFEST_NAME: compute_bytes_sha256(manifest.to_bytes())}


def _list_input_names(directory: Path, builder: RecipeBuilder) -> set[str]:
    """Return the relative names of the recipe's local input files that are under `directory`."""
    root = directory.resolve()
    paths = (file.path for file in builder.local_files.values())
    return {path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)}


def _collect_published_digests(steps: Mapping[str, StepRecord], *, include_all: bool) -> dict[str, str]:
    """Return the digests of all published files, or only of those that belong beside the recipe."""
    return {
        name: step.outputs.get(output, "")
        for step in steps.values()
        for output, name in (step.published if include_all else step.get_recipe_side_outputs()).items()
    }


def _read_previous_digests(builder: RecipeBuilder, *, include_all: bool) -> dict[str, str]:
    """Return the digests of the step outputs in the published manifest. Its other files are the user's."""
    previous = read_published_manifest(builder.source)
    return _collect_published_digests(previous.steps, include_all=include_all) if previous else {}


@contextmanager
def _lock_directories(*directories: Path) -> Iterator[None]:
    """Wait for an exclusive lock on each directory, whichever cache a run uses. Not reentrant."""
    import fcntl  # Not available on Windows.

    by_inode = {((status := path.stat()).st_dev, status.st_ino): path for path in directories}
    with ExitStack() as stack:
        # Inode order prevents deadlocks.
        for _, path in sorted(by_inode.items()):
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
