"""Notes for the publisher about a release directory, before it is uploaded."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from samebits._pinned.common.digests import has_sha256
from samebits._reproduce.recipe.disclosure import find_disclosures
from samebits._reproduce.recipe.model import Recipe
from samebits._reproduce.release.published_names import RESERVED_NAMES
from samebits._verify.core.checks import Check, create_note
from samebits._verify.core.codes.rebuild import ReleaseCode
from samebits._verify.core.text import format_name_list
from samebits._verify.records.manifest import CARD_NAME, Manifest
from samebits._verify.records.towers import describe_dropped_towers

# The Hub's client does not upload these, or every repository has them.
_HUB_ENTRIES = {".git", ".cache", ".gitattributes"}


def generate_upload_notes(
    recipe: Recipe, manifest: Manifest, previous: Manifest | None, directory: Path
) -> Iterator[Check]:
    """Yield notes on local inputs, disclosed text, omitted towers, and extra or dropped files."""
    known_names = {*manifest.files, *RESERVED_NAMES, CARD_NAME}
    for name, source in recipe.inputs.items():
        if source.path:
            digests = {str(PurePosixPath(source.path, file_name)): sha256 for file_name, sha256 in source.files.items()}
            known_names |= digests.keys()
            if missing := [path for path, sha256 in digests.items() if not has_sha256(directory / path, sha256)]:
                message = f"it is local: to let others rebuild, copy {format_name_list(missing)} into {directory}"
                yield create_note(ReleaseCode.LOCAL_INPUT, f"input {name}", "source", message)
    for name, steps in find_disclosures(recipe.steps, recipe.inputs).items():
        message = f"it is marked public, and its text can be recovered from the output of {format_name_list(steps)}"
        yield create_note(ReleaseCode.DISCLOSED_INPUT, f"input {name}", "published in part", message)
    for name, message in describe_dropped_towers(manifest).items():
        yield create_note(ReleaseCode.OMITTED_TOWERS, f"step {name}", "text only", message)
    if extra_names := [name for name in _list_files(directory) if name not in known_names]:
        message = f"{format_name_list(extra_names)}: not part of the release, but would be uploaded with it"
        yield create_note(ReleaseCode.EXTRA_FILES, manifest.name, "other files", message)
    if dropped := [name for name in (previous.files if previous else ()) if name not in manifest.files]:
        message = f"{format_name_list(dropped)}: no longer in the release, so delete any copy that you have uploaded"
        yield create_note(ReleaseCode.DROPPED_FILES, manifest.name, "dropped files", message)


def _list_files(directory: Path) -> list[str]:
    """Return the relative names of the files in `directory`, including hidden ones, which are uploaded too."""
    entries = [path for path in directory.iterdir() if path.name not in _HUB_ENTRIES]
    paths = [path for entry in entries for path in (entry, *entry.rglob("*")) if path.is_file()]
    return sorted(path.relative_to(directory).as_posix() for path in paths)
