"""Generates the reference pages from the source. Run `python -m tests.docs.reference` after a change."""

import ast
import importlib
import inspect
import json
import pkgutil
import textwrap
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from samebits._reproduce.engine.step import Step
from samebits._reproduce.recipe.model import Recipe
from samebits._reproduce.steps import get_step_class, list_builtin_kinds
from samebits._verify.core import codes
from samebits._verify.core.checks import CheckCode

REFERENCE_DIRECTORY = Path(__file__).parents[2] / "docs/reference"
_HEADER = "<!-- Generated from the source by `python -m tests.docs.reference`. -->\n\n"
# samebits computes `rules`, and rejects a recipe that sets it.
_COMMON_KEYS = {*Step.model_fields, "rules"}
_TOML_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


@cache
def read_attribute_docstrings(cls):
    """Return the docstring under each attribute that `cls` or one of its bases declares."""
    docstrings = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("samebits"):
            for statement, following in pairwise(ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body):
                match statement, following:
                    case (ast.AnnAssign(target=target) | ast.Assign(targets=[target]), ast.Expr(ast.Constant(text))):
                        docstrings[target.id] = " ".join(text.split()).replace("|", r"\|")
    return docstrings


def describe_type(annotation, tables):
    """Return the TOML type of `annotation`, and add the nested models in it to `tables`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return describe_type(annotation.__value__, tables)
    if origin is Annotated:
        return describe_type(arguments[0], tables)
    if origin is Literal:
        return ", ".join(f"`{json.dumps(value)}`" for value in arguments)
    if origin in (Union, UnionType):
        return " or ".join(describe_type(member, tables) for member in arguments if member is not NoneType)
    if origin in (list, tuple):
        return f"array of {describe_type(arguments[0], tables)}"
    if origin is dict:
        return f"table of {describe_type(arguments[1], tables)}"
    if annotation is Step:
        return "[step](#steps)"
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        tables[annotation] = None
        return f"[{annotation.__name__}](#{annotation.__name__.lower()})"
    return _TOML_TYPES.get(annotation, "any")


def render_rows(model, tables):
    """Return the table row of each key of `model`."""
    rows = {}
    for key, field in model.model_fields.items():
        default = "required"
        if not field.is_required():
            value = to_jsonable_python(field.get_default(call_default_factory=True))
            default = f"`{json.dumps(value)}`" if value is not None and not isinstance(value, dict) else ""
        description = read_attribute_docstrings(model)[key]
        if field.serialization_alias:
            description += f" Version 1: `{field.serialization_alias}`."
        rows[key] = f"| `{key}` | {describe_type(field.annotation, tables)} | {default} | {description} |\n"
    return rows


def render_section(title, summary, rows):
    header = "| key | type | default | meaning |\n| --- | --- | --- | --- |\n"
    return f"{title}\n\n{' '.join(summary.split())}\n\n{header}{''.join(rows.values())}"


def render_step(kind, tables):
    step_class = get_step_class(kind)
    rows = {key: row for key, row in render_rows(step_class, tables).items() if key not in _COMMON_KEYS}
    summary = step_class.__doc__
    if kind != "train" and "learning_rate" in rows:
        shared_keys = [key for key, row in render_rows(get_step_class("train"), tables).items() if rows.get(key) == row]
        summary += f" It shares these keys with [train](#train): {', '.join(f'`{key}`' for key in shared_keys)}."
        rows = {key: row for key, row in rows.items() if key not in shared_keys}
    return render_section(f"### {kind}", summary, rows)


def render_recipe_keys():
    tables = {}
    sections = [
        f"{_HEADER}# Recipe keys\n\nThe keys of `samebits-recipe/2`. See [Recipe](recipe.md) for the format.\n",
        render_section("## Top level", Recipe.__doc__, render_rows(Recipe, tables)),
        render_section("## Steps", "Every step has these keys.", render_rows(Step, tables)),
        *(render_step(kind, tables) for kind in sorted(list_builtin_kinds())),
        "## Nested tables\n",
    ]
    rendered = set()
    while model := next((model for model in tables if model not in rendered), None):
        rendered.add(model)
        sections.append(render_section(f"### {model.__name__}", model.__doc__, render_rows(model, tables)))
    return "\n".join(sections)


def list_code_classes():
    for module in pkgutil.iter_modules(codes.__path__):
        importlib.import_module(f"{codes.__name__}.{module.name}")
    return CheckCode.__subclasses__()


def render_check_codes():
    descriptions = {
        code.value: read_attribute_docstrings(code_class)[code.name]
        for code_class in list_code_classes()
        for code in code_class
    }
    rows = "".join(f"| `{code}` | {descriptions[code]} |\n" for code in sorted(descriptions))
    introduction = "Each [check](reports.md#checks) has one of these codes. A code never changes its meaning."
    return f"{_HEADER}# Check codes\n\n{introduction}\n\n| code | subject of the check |\n| --- | --- |\n{rows}"


GENERATED_PAGES = {"recipe-keys.md": render_recipe_keys, "check-codes.md": render_check_codes}

if __name__ == "__main__":
    for name, render_page in GENERATED_PAGES.items():
        (REFERENCE_DIRECTORY / name).write_text(render_page(), encoding="utf-8")
