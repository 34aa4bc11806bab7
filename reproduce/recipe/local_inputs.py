"""Locates input files beside a recipe or in `--input` directories. Their digests are checked on every run."""

from collections.abc import Mapping
from pathlib import Path

from samebits._pinned.common.errors import DigestMismatchError, SamebitsError
from samebits._pinned.common.validation import suggest_choice
from samebits._pinned.fetch.inputs import CheckedFile
from samebits._reproduce.recipe.model import PIN_COMMAND, RecipeFile


def find_local_files(recipe_file: RecipeFile, directories: Mapping[str, Path]) -> dict[tuple[str, str], CheckedFile]:
    """Return the recipe's local files, keyed by input name and file name."""
    files_by_input = {name: _find_in_directory(recipe_file, name, directory) for name, directory in directories.items()}
    for name, recipe_input in recipe_file.recipe.inputs.items():
        if recipe_input.path and name not in files_by_input:
            files_by_input[name] = _find_beside_recipe(recipe_file, name, recipe_input.path)
    return {(origin, name): file for origin, files in files_by_input.items() for name, file in files.items()}


def _find_in_directory(recipe_file: RecipeFile, name: str, directory: Path) -> dict[str, CheckedFile]:
    if name not in (inputs := recipe_file.recipe.inputs):
        raise SamebitsError(f"--input {name}: {recipe_file.path} has no such input; {suggest_choice(name, inputs)}")
    files = inputs[name].find_local_files(directory)
    if missing_names := inputs[name].files.keys() - files.keys():
        raise SamebitsError(f"--input {name}: {directory} does not contain {', '.join(sorted(missing_names))}")
    return files


def _find_beside_recipe(recipe_file: RecipeFile, name: str, relative_path: str) -> dict[str, CheckedFile]:
    if (path := recipe_file.path.parent / relative_path).is_file():
        raise SamebitsError(f"{recipe_file.path}: inputs.{name}: `path` must be a directory, but {path} is a file")
    try:
        return recipe_file.recipe.inputs[name].find_local_files(recipe_file.path.parent, relative_path)
    except DigestMismatchError as error:
        error.args = (f"{error}\n  If the change is intended, update the digest with {PIN_COMMAND}.",)
        raise
