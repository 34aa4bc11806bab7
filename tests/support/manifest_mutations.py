"""Walks a manifest along its schema, and yields a changed copy for each field."""

import json
import re
from copy import deepcopy
from typing import NamedTuple

from pydantic import BaseModel

from samebits._verify.records.manifest import Manifest
from tests.support.cli import ROOT

DIGEST = "ab" * 32
DELETED = object()
# What a field that is unset, or a table that is empty, is changed to.
ADDED_VALUES = {
    "imported_from": "kvist",
    "driver": "NVIDIA 580.1",
    "hub": "acme/model",
    "revision": "ab" * 20,
    "pypi": {"package": "acme", "archive": "acme-1.tar.gz", "sha256": DIGEST},
    "url": "https://example.org/",
    "path": "elsewhere",
    "folder": "elsewhere",
    "public": True,
    "seed": 7,
    "plugin": {"distribution": "acme", "version": "1.0"},
    "platform": "aarch64-darwin macos-26.0 cpu b10355 build-0123456789ab",
    "tolerance": {"mean_kld": {"absolute": 9}},
    "published": {"added.txt": "added.txt"},
    "inputs": {"added": "added"},
    "file": "manifest.json",
    "reference": "manifest.json",
    "measure": "solved",
    "contents": {
        "format": "gguf", "byte_order": "little", "header_blake3": DIGEST, "data_offset": 0,
        "types": [], "fields": [], "tensors": [],
    },
    "outline": {"type_counts": {"Q2_K": 1}},
    "nonzero_padding": {"after the header": DIGEST},
    "version": 3,
    "block_order": True,
    "length": 1,
    "sha256": DIGEST,
    "scope_tags": {"added": "claimed"},
}  # fmt: skip
OTHER_CHOICES = {"PASS": "FAIL", "FAIL": "PASS", "little": "big", "gguf": "safetensors", "safetensors": "gguf"}


class Mutation(NamedTuple):
    field: str
    """The path in the schema, with * for the key of a table."""
    description: str
    manifest: dict


def read_documented_depths():
    """Return the command that docs/reference/manifest.md names for each field, or None for an exempt field."""
    section = (ROOT / "docs/reference/manifest.md").read_text().partition("| field | command |")[2].partition("\n\n")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:3] == "| `"]
    assert all(reason for _, _, reason in rows)
    return {
        field: None if command == "none" else command.strip("`")
        for fields, command, _ in rows
        for field in re.findall(r"`(.+?)`", fields)
    }


def find_documented_field(field, documented_fields):
    """Return the longest documented path that contains `field`."""
    return max((path for path in documented_fields if f"{field}.".startswith(f"{path}.")), key=len)


def generate_mutations(content):
    """Yield one mutation for each field, each entry of a table and each kind of step that has it."""
    manifest, seen = Manifest.model_validate_json(content), set()
    original = manifest.model_dump(mode="json")
    for path, field, new_value in _walk_fields(manifest, (), ()):
        step = manifest.steps.get(path[1]) if path[0] == "steps" and len(path) > 2 else None
        record = manifest.files.get(path[1]) if path[0] == "files" and len(path) > 2 else None
        group = step.kind if step else record and record.contents and record.contents.format
        identity = (field, group, path[3:] if step and path[2] in ("parameters", "facts") else (), new_value is DELETED)
        if identity not in seen:
            seen.add(identity)
            action = "delete" if new_value is DELETED else "change"
            yield Mutation(".".join(field), f"{action} {path}", _apply_mutation(original, path, new_value))


def _walk_fields(value, path, field):
    if isinstance(value, BaseModel):
        for name in type(value).model_fields:
            yield from _walk_fields(getattr(value, name), (*path, name), (*field, name))
    elif isinstance(value, dict | list | tuple) and value:
        is_table = isinstance(value, dict)
        for key, item in value.items() if is_table else enumerate(value):
            child = (*field, key if key == "timings" else "*")
            yield from _walk_fields(item, (*path, key), child)
            yield (*path, key), child, DELETED
        if is_table:
            item = item.model_dump(mode="json") if isinstance(item, BaseModel) else item
            yield (*path, "added"), (*field, "*", "added"), item
    else:
        yield path, field, _change_value(value, path[-1])


def _change_value(value, name):
    match value:
        case None | dict():
            return ADDED_VALUES.get(name, 1 if value is None else {"added": 1})
        case list() | tuple():
            return [1]
        case bool():
            return not value
        case int() | float():
            return value + 1
        case str() if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", value):
            return value[::-1]
    return OTHER_CHOICES.get(value, f"x{value}")


def _apply_mutation(original, path, new_value):
    parent = manifest = deepcopy(original)
    for key in path[:-1]:
        parent = parent[key]
    if new_value is DELETED:
        del parent[path[-1]]
        return manifest
    old_value = parent.get(path[-1]) if isinstance(parent, dict) else None
    parent[path[-1]] = new_value
    if isinstance(old_value, str) and re.fullmatch("[0-9a-f]{64}", old_value):
        # A digest changes wherever it occurs, so that the manifest stays consistent with itself.
        return json.loads(json.dumps(manifest).replace(old_value, new_value))
    return manifest


def find_undetected_mutations(content, run_command):
    """Return the mutations that exit 0 at their documented depth or in `reproduce`, and the fields tried.

    `run_command(command, manifest)` returns the exit code of `verify` or `reproduce` for that manifest.
    """
    depths, undetected, tested_fields = read_documented_depths(), [], set()
    for command in ("verify", "reproduce"):
        assert run_command(command, json.loads(content)) == 0
    for mutation in generate_mutations(content):
        tested_fields.add(documented_field := find_documented_field(mutation.field, depths))
        # An omitted fact is no false claim.
        is_omission = mutation.description.startswith("delete") and documented_field == "steps.*.facts"
        if depths[documented_field] and not is_omission:
            undetected += [
                f"{command}: {mutation.description}"
                for command in {depths[documented_field], "reproduce"}
                if run_command(command, mutation.manifest) == 0
            ]
    return undetected, tested_fields
