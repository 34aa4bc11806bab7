"""The pages' links, paths, options and example files."""

import re
import tomllib

import click
import pytest
import yaml

from samebits._cli import samebits
from samebits._reproduce.recipe.model import Gate, Recipe
from samebits._reproduce.steps import get_step_class
from samebits._verify.evaluation.tasks.examples import read_examples
from samebits._verify.inference.chat_formats import get_chat_format
from tests.docs.pages import PAGES, list_code_blocks
from tests.docs.reference import GENERATED_PAGES, REFERENCE_DIRECTORY, list_code_classes
from tests.support.cli import ROOT

# The README's recipe is an excerpt, and the other two pages have their own tests.
RECIPE_FRAGMENTS = [
    pytest.param(block, id=page)
    for page in PAGES
    for block in list_code_blocks(page, "toml")
    if page not in ("README.md", "docs/how-to/plugins.md") and not block.startswith("# shop.toml")
]


def read_prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text())


def list_code_spans(page):
    return re.findall(r"`([^`]+)`", read_prose(ROOT / page))


def list_anchors(path):
    titles = re.findall(r"(?m)^#+ (.+)", read_prose(path))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(ROOT / page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), (target, anchor)


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_exist(page):
    paths = filter(
        re.compile(r"(samebits|pinned|verify|reproduce|tests)/[a-z\d_./-]+").fullmatch, list_code_spans(page)
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_options_exist(page):
    for name, *words in filter(None, map(str.split, list_code_spans(page))):
        if command := samebits.commands.get(name):
            options = {option for parameter in command.get_params(click.Context(samebits)) for option in parameter.opts}
            assert {word for word in words if word.startswith("--")} <= options


def test_readme_lists_every_command_and_page():
    readme = (ROOT / "README.md").read_text()
    assert [name for name in samebits.commands if f"`{name}`" not in readme] == []
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in readme] == []


def test_readme_recipe_is_excerpt_of_smollm2():
    (excerpt,) = map(tomllib.loads, list_code_blocks("README.md", "toml"))

    def is_excerpt(part, whole):
        return all(is_excerpt(part[key], whole[key]) for key in part) if isinstance(part, dict) else part == whole

    assert is_excerpt(excerpt, tomllib.loads((ROOT / "pinned/releases/smollm2/recipe.toml").read_text()))


@pytest.mark.parametrize("name", GENERATED_PAGES)
def test_generated_page_is_current(name):
    assert (REFERENCE_DIRECTORY / name).read_text() == GENERATED_PAGES[name](), "run python -m tests.docs.reference"


def test_check_codes_are_unique():
    values = [code.value for code_class in list_code_classes() for code in code_class.__members__.values()]
    assert len(values) == len(set(values))


@pytest.mark.parametrize("block", RECIPE_FRAGMENTS)
def test_recipe_fragment_is_valid(block):
    document = tomllib.loads(block)
    assert document.keys() <= Recipe.model_fields.keys()
    for step in document.get("steps", {}).values():
        get_step_class(step["kind"]).model_validate(step)
    for gate in document.get("gates", {}).values():
        Gate.model_validate(gate)


def test_example_conversation_is_valid(tmp_path):
    (line,) = list_code_blocks("docs/how-to/post-training.md", "json")
    (path := tmp_path / "own.jsonl").write_text(line)
    assert len(list(read_examples(path, get_chat_format("muse")))) == 1


def test_workflow_uses_action_inputs():
    (workflow,) = map(yaml.safe_load, list_code_blocks("docs/how-to/ci.md", "yaml"))
    inputs = yaml.safe_load((ROOT / "action.yml").read_text())["inputs"]
    assert workflow["jobs"]["release"]["steps"][-1]["with"].keys() <= inputs.keys()
