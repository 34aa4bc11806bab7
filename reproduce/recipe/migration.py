"""Migrate the keys of version 1 recipes to version 2.

A field's name is its version 2 key. Its `serialization_alias`, if it has one, is its version 1 key, which
manifests and ledgers store.
"""

from typing import Any, Final, get_args

from pydantic import BaseModel

VERSION_1: Final = "samebits-recipe/1"
VERSION_2: Final = "samebits-recipe/2"


def get_renamed_keys(model: type[BaseModel]) -> dict[str, str]:
    """Return the migration table of `model`: the version 2 key for each version 1 key that differs."""
    return {field.serialization_alias: name for name, field in model.model_fields.items() if field.serialization_alias}


def migrate_keys(value: Any, annotation: Any, recipe_format: str | None, prefix: str = "") -> Any:
    """Return `value`, a table or a list of tables of type `annotation`, with version 2 keys.

    Raise ValueError for a key of the other version than `recipe_format`. `prefix` is the path to `value`.
    """
    if isinstance(value, list):
        return [migrate_keys(item, annotation, recipe_format, f"{prefix}{index}.") for index, item in enumerate(value)]
    if not isinstance(value, dict) or (model := _find_model(annotation)) is None:
        return value
    renamed, migrated = get_renamed_keys(model), {}
    for key, item in value.items():
        name = renamed.get(key) or key
        field = model.model_fields.get(name)
        if recipe_format == VERSION_2 and name != key:
            raise ValueError(f"`{prefix}{key}` is a version 1 key; in {VERSION_2} it is `{name}`")
        if recipe_format == VERSION_1 and field and field.serialization_alias not in (None, key):
            raise ValueError(
                f'`{prefix}{key}` is a version 2 key; set format = "{VERSION_2}" at the top of the recipe, '
                f"or use the version 1 key `{field.serialization_alias}`"
            )
        migrated[name] = migrate_keys(item, field and field.annotation, recipe_format, f"{prefix}{key}.")
    return migrated


def _find_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model, get_args(annotation))), None)
