"""Converts the runnable part of an imported recipe to an ordinary recipe with every input pinned."""

from pathlib import Path
from typing import Any

import tomlkit

from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.common.errors import Mismatch
from samebits._pinned.common.paths import join_safe_path
from samebits._pinned.common.validation import convert_validation_errors, parse_toml
from samebits._reproduce.gguf.model_files import select_converter_inputs
from samebits._reproduce.recipe.imported_table import UNRECORDED
from samebits._reproduce.recipe.model import Recipe, RecipeFile
from samebits._reproduce.release.check_factories import create_reuse_note
from samebits._reproduce.release.imported.headers import (
    get_imatrix_paths,
    get_requested_type,
    has_model_card_keys,
    infer_directory_name,
    read_published_headers,
)
from samebits._reproduce.release.imported.selection import StepSelection, match_files
from samebits._reproduce.steps.convert import ConvertStep
from samebits._reproduce.steps.quantize import QuantizeStep
from samebits._verify.core.checks import Check, create_check, create_note
from samebits._verify.core.codes.rebuild import ImportedCode
from samebits._verify.storage.base import Directory
from samebits._verify.storage.local import LocalDirectory
from samebits._verify.storage.locations import get_local_path


class ResolvedRecipe:
    """The ordinary recipe for the steps that `selection` runs, with notes on each value that was inferred."""

    def __init__(self, selection: StepSelection) -> None:
        self.selection, self.input_directories, self.notes = selection, dict[str, Path](), list[Check]()
        self._headers = dict(read_published_headers(selection.manifest, selection.directory))
        document = parse_toml(selection.source.content)
        del document["imported"]
        origins = {origin for name in selection.running for origin in selection.recipe.steps[name].get_dependencies()}
        inputs = {name: self._pin_input(name, table) for name, table in document["inputs"].items() if name in origins}
        inputs |= {name: self._build_published_input(name) for name in selection.reused if name in origins}
        steps = {name: self._apply_header_values(name, document["steps"][name]) for name in selection.running}
        gates = {name: document["gates"][name] for name in self._select_gates()}
        document |= {"inputs": inputs, "steps": steps, "gates": gates}
        with convert_validation_errors(selection.source.path):
            recipe = Recipe.model_validate(document)
        self.source = RecipeFile(selection.source.path, tomlkit.dumps(document).encode(), recipe)

    def _pin_input(self, name: str, table: dict[str, Any]) -> dict[str, Any]:
        files = self.selection.recipe.inputs[name].files
        if name in self.selection.input_directories:
            self.input_directories[name] = self.selection.input_directories[name]
        pinned = {file_name: sha256 for file_name, sha256 in files.items() if sha256 != UNRECORDED}
        if directory := self.selection.get_input_directory(name):
            names = {match for glob in files.keys() - pinned for match in match_files(glob, UNRECORDED, directory)}
            if files.get("config.json") == UNRECORDED:
                names.update(_list_metadata_files(LocalDirectory(directory)))
            paths = {file_name: join_safe_path(directory, file_name) for file_name in sorted(names - pinned.keys())}
            pinned |= self._hash_unrecorded_files(f"input {name}", paths)
        return table | {"files": pinned}

    def _build_published_input(self, name: str) -> dict[str, Any]:
        files, directory = self.selection.reused[name], self.selection.directory
        metadata_files = []
        if any(file_name.endswith(".safetensors") for file_name in files):
            metadata_files = _list_metadata_files(directory)
            # A model card is usually written after the conversion; otherwise it would have changed the GGUF header.
            if not any(map(has_model_card_keys, self._headers.values())):
                metadata_files = [file_name for file_name in metadata_files if file_name != "README.md"]
        paths = {}
        for file_name in (*files, *metadata_files):
            if (source := directory.open(file_name)) is None:
                raise Mismatch(f"{file_name} is no longer in {directory}")
            with source:
                paths[file_name] = get_local_path(source.name)
            self.input_directories[name] = paths[file_name].parents[file_name.count("/")]
        digests = self._hash_unrecorded_files(f"step {name}", {key: paths[key] for key in metadata_files})
        self.notes.append(create_reuse_note(f"step {name}", ", ".join(files)))
        return {"path": ".", "files": files | digests}

    def _apply_header_values(self, name: str, table: dict[str, Any]) -> dict[str, Any]:
        step, header_values = self.selection.recipe.steps[name], {}
        if isinstance(step, ConvertStep) and name in self.selection.manifest.steps:
            # Quantization preserves these keys, so any published file will do.
            header = self._headers.get(name) or next(iter(self._headers.values()), None)
            header_values = {"name": model_name} if header and (model_name := infer_directory_name(header)) else {}
        elif isinstance(step, QuantizeStep) and name in self._headers:
            header_values = get_imatrix_paths(self._headers[name])
            # If every matrix has a type override, the requested type appears only in the header.
            if any("*" in override["names"] for override in table.get("tensor_types", ())):
                header_values |= get_requested_type(self._headers[name])
        for key, value in header_values.items():
            if value != table.get(key):
                claim, code = f"{key}, as a published header shows it", ImportedCode.HEADER_VALUE
                self.notes.append(create_check("note", code, f"step {name}", claim, table.get(key), value, target=key))
        return table | header_values

    def _select_gates(self) -> list[str]:
        """Return the gates whose evidence step runs, and whose rules refer only to such gates."""
        recipe = self.selection.recipe
        names = [name for name, gate in recipe.gates.items() if gate.evidence in self.selection.running]
        while orphans := [name for name in names if recipe.parse_rule(name).get_referenced_gates() - set(names)]:
            names = [name for name in names if name not in orphans]
        return names

    def _hash_unrecorded_files(self, subject: str, paths: dict[str, Path]) -> dict[str, str]:
        if paths:
            message = f"{', '.join(paths)} used unverified, since the record has no digest of them"
            self.notes.append(create_note(ImportedCode.UNRECORDED_FILES, subject, "unrecorded files", message))
        return {name: compute_file_sha256(path) for name, path in paths.items()}


def _list_metadata_files(directory: Directory) -> list[str]:
    """Return the config and tokenizer files, which a record of safetensors files omits."""
    file_names = select_converter_inputs(directory.list_visible_names())
    return [name for name in file_names if not name.endswith(".safetensors")]
