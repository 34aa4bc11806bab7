"""A new release refuses to publish the text of a local input that is not marked `public`."""

import json
import tomllib
from types import SimpleNamespace

import pytest
import tomlkit

from samebits._reproduce.recipe.disclosure import TEXT_ROLES, find_disclosures
from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile
from samebits._reproduce.steps import get_step_class, list_step_kinds
from tests.support.cli import run_samebits
from tests.support.recipes import replace_in_file, write_tiny_recipe

CORPUS = {"kind": "corpus", "documents": "secret", "tokenizer": "model", "seed": 1}
CORPUS |= {"window": 128, "held_out_windows": 1}
TEXT = {"kind": "text", "corpus": "secret", "seed": 1}
EXAMPLES = {"kind": "examples", "environment": {"seed": 1}, "tasks": 0, "own": "secret"}
TOKENIZER = {"kind": "tokenizer", "examples": "examples", "word_merges": 9}
INITIALIZE = {"kind": "initialise", "architecture": "llama", "tokenizer": "tokenizer", "seed": 1, "context": 8}
INITIALIZE |= dict.fromkeys(("layers", "hidden", "ffn", "heads", "kv_heads", "head_width"), 2)
FIDELITY = {"kind": "fidelity", "model": "model", "reference": "logits"}
LOGITS = {"kind": "logits", "model": "model"}

DISCLOSING_STEPS = {
    "fidelity": {"logits": LOGITS | {"text": "secret/a.txt"}, "last": FIDELITY},
    "fidelity-of-joined-text": {
        "joined": {"kind": "join", "corpus": "secret"},
        "text": TEXT | {"corpus": "joined"},
        "logits": LOGITS | {"text": "text/held-out.txt"},
        "last": FIDELITY,
    },
    "score": {
        "corpus": CORPUS | {"documents": ["remote", "secret"]},
        "last": {"kind": "score", "model": "model", "reference": "model", "corpus": "corpus"},
    },
    "targets": {"corpus": CORPUS, "last": {"kind": "targets", "model": "model", "corpus": "corpus", "windows": 1}},
    "bakeoff": {"last": {"kind": "bakeoff", "model": "model", "suite_files": "secret", "whole_words": True}},
    "policy": {
        "examples": EXAMPLES,
        "last": {"kind": "policy", "examples": "examples", "teacher": "model", "policy_teacher": "model"},
    },
    "phrases-in-vocabulary": {
        "examples": EXAMPLES,
        "tokenizer": TOKENIZER | {"phrase_merges": 9},
        "blank": INITIALIZE,
        "last": {"kind": "convert", "model": "blank", "name": "m"},
    },
}
ALLOWED_STEPS = {
    "explicit-text": {"last": TEXT},
    "explicit-corpus": {"last": CORPUS},
    "explicit-examples": {"last": EXAMPLES},
    "imatrix": {"last": {"kind": "imatrix", "model": "model", "text": "secret"}},
    "words-in-vocabulary": {"examples": EXAMPLES, "last": TOKENIZER},
    "remote-text": {"logits": LOGITS | {"text": "remote"}, "last": FIDELITY},
    "excluded-text": {
        "corpus": CORPUS | {"documents": "remote", "exclude": "secret"},
        "last": {"kind": "score", "model": "model", "reference": "model", "corpus": "corpus"},
    },
}


def run_without_input_files(directory, command, steps, **secret_keys):
    """Return the exit code: 2 if the recipe is refused, or 3 if the build starts and finds no input file."""
    inputs = {
        "model": {"path": ".", "files": dict.fromkeys(("config.json", "model.safetensors"), "0" * 64)},
        "secret": {"path": ".", "files": {"a.txt": "1" * 64}, **secret_keys},
        "remote": {"hub": "datasets/a/b", "revision": "2" * 40, "files": {"b.txt": "2" * 64}},
    }
    steps = steps | {"last": steps["last"] | {"publish": "result"}}
    recipe = directory / "recipe.toml"
    recipe.write_text(tomlkit.dumps({"name": "a", "llama_cpp": "b10355", "inputs": inputs, "steps": steps}))
    RecipeFile.load(recipe)
    return run_samebits(command, recipe, "--out", directory / "out", "--offline").exit_code


@pytest.mark.parametrize("steps", DISCLOSING_STEPS.values(), ids=DISCLOSING_STEPS)
def test_output_with_local_text_requires_public_input(tmp_path, steps):
    assert run_without_input_files(tmp_path, "release", steps) == 2
    assert run_without_input_files(tmp_path, "reproduce", steps, public=False) == 2
    assert run_without_input_files(tmp_path, "release", steps, public=True) == 3


@pytest.mark.parametrize("steps", ALLOWED_STEPS.values(), ids=ALLOWED_STEPS)
def test_other_outputs_do_not_require_public_input(tmp_path, steps):
    assert run_without_input_files(tmp_path, "release", steps) == 3


def test_every_role_of_plugin_step_counts_as_text():
    step = SimpleNamespace(kind="plugin", publish="result", get_references=lambda: {"data": "secret", "model": "model"})
    inputs = dict.fromkeys(("secret", "model"), SimpleNamespace(path="."))
    assert find_disclosures({"last": step}, inputs) == {"secret": ["last"]}


def test_every_step_kind_declares_its_text_roles():
    assert sorted(TEXT_ROLES) == list_step_kinds()
    for kind, roles in TEXT_ROLES.items():
        assert set(roles) <= get_step_class(kind).model_fields.keys()


@pytest.mark.parametrize("name", ["smollm2", "smollm2-distilled", "kvist-mini"])
def test_shipped_recipe_is_releasable(name):
    RecipeFile.load(BUNDLED_RELEASES / name).validate_new_release()


def test_published_recipe_without_the_key_still_rebuilds(released, tmp_path):
    replace_in_file(released.recipe, "public = true\n", "")
    manifest = json.loads(released.manifest.read_bytes())
    del manifest["inputs"]["corpus"]["public"]
    released.manifest.write_text(json.dumps(manifest))
    assert run_samebits("reproduce", released.recipe, "--out", tmp_path / "rebuilt").exit_code == 0
    assert run_samebits("release", released.recipe, "--out", released.output_directory, "--replace").exit_code == 2


def test_pin_keeps_public_only_for_the_same_bytes(tmp_path):
    recipe, text_path = write_tiny_recipe(tmp_path), tmp_path / "corpus.txt"

    def pin_corpus(*options):
        outcome = run_samebits("pin", recipe, "corpus", text_path, *options)
        assert outcome.exit_code == 0, outcome.stderr
        return tomllib.loads(recipe.read_text())["inputs"]["corpus"].get("public"), "--public" in outcome.stderr

    assert pin_corpus() == (True, False)
    text_path.write_text("other text")
    assert pin_corpus() == (None, True)
    assert pin_corpus("--public") == (True, False)
