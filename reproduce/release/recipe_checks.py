"""Compares a manifest with its recipe. `verify` and `reproduce` share these checks."""

from collections.abc import Iterator
from typing import Any

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import convert_validation_errors, parse_toml
from samebits._reproduce.recipe.imported_table import insert_placeholder_digests
from samebits._reproduce.recipe.model import Recipe
from samebits._reproduce.recipe.plugins import find_missing_plugins
from samebits._reproduce.release.published_names import resolve_published_names
from samebits._verify.core.checks import Check, check_equal, create_unchecked
from samebits._verify.core.codes.rebuild import RecipeCode
from samebits._verify.files.comparison import ABSENT, check_saved_value
from samebits._verify.records.manifest import RECIPE_NAME, Manifest


def check_against_recipe_file(manifest: Manifest, content: bytes) -> Iterator[Check]:
    """Check `manifest` against the recipe in `content`. Raise SamebitsError if that is not a valid recipe."""
    try:
        with convert_validation_errors(RECIPE_NAME):
            recipe = Recipe.model_validate(insert_placeholder_digests(parse_toml(content)))
    except SamebitsError:
        if not (missing := find_missing_plugins(manifest)):
            raise
        for name, reason in missing.items():
            claim, code = "inputs, steps and gate rules", RecipeCode.MISSING_PLUGIN
            yield create_unchecked(code, RECIPE_NAME, claim, "as in the manifest", reason, "audit", target=name)
        return
    # A manifest cannot evade its own recipe by posing as an imported record or as a list of files.
    if manifest.is_built or (recipe.name == manifest.name and not recipe.imported):
        yield from check_against_recipe(manifest, recipe)


def check_against_recipe(manifest: Manifest, recipe: Recipe) -> Iterator[Check]:
    """Check each field that the recipe determines. `expected` is the manifest's value."""
    mismatches = [check for check in _compare_build(manifest, recipe) if check.status != "ok"]
    claim = "name, inputs and steps"
    yield from mismatches or [check_equal(RecipeCode.DEFINITION, RECIPE_NAME, claim, None, None, "audit")]
    if manifest.scope_tags or recipe.scope_tags:
        yield _compare_field(manifest.name, "scope tags", manifest.scope_tags, recipe.scope_tags)
    for name in recipe.gates | manifest.gates:
        subject, record, gate = f"gate {name}", manifest.gates.get(name), recipe.gates.get(name)
        yield _compare_field(subject, "rule", record.rule if record else ABSENT, gate.rule if gate else ABSENT)
        if record and gate:
            yield _compare_field(subject, "step", record.step, gate.evidence)
            yield _compare_field(subject, "measure", record.measure, gate.measure)
            yield _compare_field(subject, "required", record.required, gate.required)


def _compare_build(manifest: Manifest, recipe: Recipe) -> Iterator[Check]:
    yield _compare_field(manifest.name, "name", manifest.name, recipe.name)
    for name in recipe.inputs | manifest.inputs:
        recorded, specified = (
            source.model_dump(exclude={"public"}, exclude_none=True) if (source := inputs.get(name)) else None
            for inputs in (manifest.inputs, recipe.inputs)
        )
        yield from _compare_tables(f"input {name}", recorded, specified)
    for name in recipe.steps | manifest.steps:
        subject, record, step = f"step {name}", manifest.steps.get(name), recipe.steps.get(name)
        recorded, specified = (side.get_definition() if side else None for side in (record, step))
        yield from _compare_tables(subject, recorded, specified)
        if record and step:
            yield _compare_field(subject, "plugin", bool(record.plugin), bool(step.plugin))
            if step.exact:
                yield _compare_field(subject, "platform", record.platform, None)
    steps = {name: manifest.steps[name] for name in recipe.sort_steps() if name in manifest.steps}
    try:
        expected_names = resolve_published_names(recipe, steps)
    except SamebitsError as error:
        yield _compare_field("steps", "published names", "valid and distinct", str(error))
        return
    for name, record in steps.items():
        yield _compare_field(f"step {name}", "published names", record.published, expected_names[name])


def _compare_tables(
    subject: str, recorded: dict[str, Any] | None, specified: dict[str, Any] | None, prefix: str = ""
) -> Iterator[Check]:
    if recorded is None or specified is None:
        yield _compare_field(subject, "definition", recorded or ABSENT, specified or ABSENT)
        return
    for key in recorded | specified:
        recorded_value, specified_value = recorded.get(key, ABSENT), specified.get(key, ABSENT)
        if isinstance(recorded_value, dict) and isinstance(specified_value, dict):
            yield from _compare_tables(subject, recorded_value, specified_value, f"{prefix}{key}.")
        else:
            yield _compare_field(subject, prefix + key, recorded_value, specified_value)


def _compare_field(subject: str, field_name: str, recorded: object, specified: object) -> Check:
    claim, target = f"{field_name}, as in {RECIPE_NAME}", field_name.replace(" ", "_")
    return check_saved_value(RecipeCode.FIELD, subject, claim, recorded, specified, "audit", target=target)
