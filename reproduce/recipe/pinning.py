"""`pin`: computes the sha256 of an input's files and writes them into a recipe."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomlkit

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.paths import join_safe_path
from samebits._pinned.common.validation import convert_validation_errors, parse_toml
from samebits._pinned.fetch import downloads, hub, web
from samebits._pinned.fetch.hub_address import HubAddress, is_hub_address
from samebits._pinned.fetch.inputs import Input
from samebits._pinned.runtime.cache import Cache
from samebits._reproduce.gguf.model_files import select_converter_inputs
from samebits._reproduce.recipe.model import find_recipe_path, validate_name
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.file_kinds import FileKind, explain_wrong_kind
from samebits._verify.records.manifest import MANIFEST_NAME
from samebits._verify.storage.local import LocalDirectory, LocalFile

_PLACEHOLDER_DIGEST = "0" * 64
_WEIGHT_SUFFIXES = (".gguf", ".safetensors")
_ResolvedInput = tuple[dict[str, str], list[str], Callable[[str], str]]
"""The input's location keys, its file names, and a function from a file name to its sha256."""


def pin_input(recipe: Path, name: str, location: str, *, public: bool = False) -> Input:
    """Add or replace the input `name`. The rest of the recipe keeps its formatting, and may be incomplete."""
    recipe = find_recipe_path(recipe)
    with LocalFile(recipe) as source, explain_wrong_kind(source, FileKind.RECIPE), convert_validation_errors(recipe):
        content = source.read_all(LIMITS.recipe_bytes)
        document = parse_toml(content)
        if not all(isinstance(document.get(section, {}), dict) for section in ("inputs", "steps")):
            raise ValueError("`inputs` and `steps` must be tables, such as [inputs.NAME]")
        if validate_name(name) in document.get("steps", {}):
            raise ValueError(f"{name!r} is the name of a step; choose another name for the input")
    recipe_input = resolve_input(name, location, recipe, Cache.from_environment())
    if public or _is_already_public(document.get("inputs", {}).get(name), recipe_input):
        recipe_input = recipe_input.model_copy(update={"public": True})
    table = recipe_input.model_dump(exclude_none=True)
    with convert_validation_errors(recipe):
        text = _set_input(content.decode("utf-8-sig").replace("\r\n", "\n"), name, table)
        edited = text.replace("\n", "\r\n" if b"\r\n" in content else "\n").encode()
        if parse_toml(edited) != document | {"inputs": document.get("inputs", {}) | {name: table}}:
            raise ValueError(f"inputs.{name} has a layout that cannot be edited in place; delete it, and pin again")
    write_atomically(recipe.resolve(), edited)
    has_weights = any(file_name.endswith(_WEIGHT_SUFFIXES) for file_name in recipe_input.files)
    if recipe_input.path and not recipe_input.public and not has_weights:
        progress.log_info(
            f"Input {name} is local and not marked public, so `release` refuses to publish evidence that "
            "contains its text (held-out text, suite files). To allow that, pin it with --public."
        )
    return recipe_input


def _is_already_public(previous_table: object, recipe_input: Input) -> bool:
    """Return whether the previous table marks the same digests as public. Changed content must be marked again."""
    match previous_table:
        case {"public": True, "files": dict(files)}:
            return all(sha256 in files.values() for sha256 in recipe_input.files.values())
    return False


def resolve_input(name: str, location: str, recipe: Path, cache: Cache) -> Input:
    """Return the pinned input for `location`: a local or Hub file or directory, or the URL of a file."""
    if not location.strip():
        raise SamebitsError(f"input {name}: the location is empty; for the current directory, pass '.'")
    if is_hub_address(location):
        location_keys, names, get_sha256 = _resolve_hub_input(HubAddress.parse(location), cache)
    elif "://" in location:
        with convert_validation_errors(f"input {name}"):
            location_keys, names, get_sha256 = _resolve_url_input(location, cache)
    else:
        location_keys, names, get_sha256 = _resolve_local_input(name, Path(location), recipe, cache)
    if "config.json" in names and any(file_name.endswith(".safetensors") for file_name in names):
        names = select_converter_inputs(names)
    if not names:
        raise SamebitsError(f"{location}: contains no file to pin")
    # Validate before any download. The message omits the address, which may contain a credential.
    with convert_validation_errors(f"input {name}"):
        unpinned = Input.model_validate(location_keys | {"files": dict.fromkeys(names, _PLACEHOLDER_DIGEST)})
    return unpinned.model_copy(update={"files": {file_name: get_sha256(file_name) for file_name in names}})


def _resolve_hub_input(address: HubAddress, cache: Cache) -> _ResolvedInput:
    snapshot = hub.fetch_snapshot(address)
    commit, files = snapshot.commit, snapshot.files

    def get_sha256(name: str) -> str:
        file = replace(address, revision=commit, path=name)
        return files[name].sha256 or downloads.download_to_cache(cache, name, partial(hub.download_file, file))

    prefix = f"{address.path}/".lstrip("/")
    names = [name for name in files if name == address.path or (name.startswith(prefix) and name[0] != ".")]
    repository = "datasets/" * (address.repo_type == "dataset") + address.repo
    return {"hub": repository, "revision": commit}, sorted(names), get_sha256


def _resolve_url_input(url: str, cache: Cache) -> _ResolvedInput:
    def get_sha256(name: str) -> str:
        return downloads.download_to_cache(cache, name, lambda directory: web.download_url(url, directory / "download"))

    name = unquote(urlsplit(url).path.rpartition("/")[2])
    return {"url": url}, [name] if name else [], get_sha256


def _resolve_local_input(input_name: str, path: Path, recipe: Path, cache: Cache) -> _ResolvedInput:
    if not path.exists():
        raise SamebitsError(f"{path}: no such file or directory; a Hub location has the form hf://OWNER/REPO")
    directory, recipe_directory = (path if path.is_dir() else path.parent).resolve(), recipe.parent.resolve()
    names = LocalDirectory(directory).list_visible_names() if path.is_dir() else [path.name]
    excluded_paths = recipe_directory / recipe.name, recipe_directory / MANIFEST_NAME
    names = [name for name in names if directory / name not in excluded_paths]
    for name in names:
        if name.endswith("/"):
            # Raises the reason why this directory cannot be traversed.
            LocalDirectory(directory).open(name)
    if directory.is_relative_to(recipe_directory):
        relative_path = directory.relative_to(recipe_directory).as_posix()
        return {"path": relative_path}, names, lambda name: compute_file_sha256(join_safe_path(directory, name))

    def copy_to_cache(name: str) -> str:
        source = join_safe_path(directory, name)
        return downloads.download_to_cache(cache, name, lambda scratch: Path(shutil.copyfile(source, scratch / "copy")))

    # A recipe is published, so it must not contain a path outside its own directory.
    progress.log_info(
        f"{path} is outside the recipe's directory, so its files are copied into the cache.\n"
        f"With another cache, pass --input {input_name}=DIR."
    )
    return {"path": input_name}, names, copy_to_cache


def _set_input(text: str, name: str, table: dict[str, Any]) -> str:
    document: Any = tomlkit.parse(text)
    if name not in document.get("inputs", {}):
        # Append, since inserting among the inputs would separate the next table from its comment.
        return f"{text.rstrip()}\n\n{tomlkit.dumps({'inputs': {name: table}})}"
    _update_table(document["inputs"], name, table)
    return tomlkit.dumps(document)


def _update_table(parent: Any, key: str, value: Any) -> None:
    """Set `parent[key]` to `value` one key at a time, which preserves comments."""
    if not (isinstance(value, dict) and isinstance(parent.get(key), dict)):
        parent[key] = value
        return
    for child_key, child_value in value.items():
        _update_table(parent[key], child_key, child_value)
    for stale_key in parent[key].keys() - value.keys():
        del parent[key][stale_key]
