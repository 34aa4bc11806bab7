"""Errors in training recipes are reported before any step runs."""

import shutil

import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.recipe.model import RecipeFile
from tests.support.cli import ROOT
from tests.support.recipes import replace_in_file

OTHER_CORPUS = """[steps.other]
kind = "corpus"
documents = "text"
tokenizer = "tokenizer"
seed = 9
sequence_length = 96
held_out_sequences = 3

[steps.score]
corpus = "other"
"""


@pytest.fixture
def recipe(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/tiny-muse", tmp_path / "release") / "recipe.toml"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate = 0.003", "learning_rate = 0.003\nbetas = [0.9, 0.999]", "betas.1: beta = 0.999"),
        ("sequence_length = 96", "sequence_length = 64", "steps.corpus: contamination_ngram_size = 64"),
        ("hidden_size = 64", "hidden_size = 63", "steps.pruned: hidden_size = 63 .* num_attention_heads = 2"),
        ("num_key_value_heads = ", "num_key_value_heads = 3", "steps.blank: num_attention_heads = .* = 3"),
        ("epochs = 2", "epochs = 1", "steps.pretrain: 128 .* train_sequences = 64"),
        ("num_sequences = 32", "num_sequences = 31", "steps.distil: 32 .* num_sequences = 31"),
        ('teacher = "parent"', 'teacher = "blank"', "steps.distil: targets .*`teacher`"),
        ("distil/checkpoint-00016", "distil/checkpoint-00015", "checkpoint-00015.* distil/checkpoint-00016"),
        ("checkpoint_steps = [8]", "checkpoint_steps = [17]", "step 17 .* max_steps = 16"),
        ('publish = "distil"', "", "steps.distil: `publish`"),
        ('model = "pruned"\ncheckpoint', 'model = "blank"\ncheckpoint', "'pruned'.*`model`"),
        ("num_sequences = 8", 'num_sequences = 8\narithmetic = "native"', "steps.pruned: .* activations .*`publish`"),
    ],
)
def test_rejects_invalid_recipe(recipe, old, new, message):
    replace_in_file(recipe, old, new)
    with pytest.raises(SamebitsError, match=message):
        RecipeFile.load(recipe)


def test_scoring_on_another_corpus_requires_exclude(recipe):
    replace_in_file(recipe, 'reference = "parent"\ncorpus = "corpus"\n', 'reference = "parent"\n')
    replace_in_file(recipe, "[steps.score]\n", OTHER_CORPUS)
    with pytest.raises(SamebitsError, match=r'steps\.score: .* corpus, .* activations .*exclude = "other"'):
        RecipeFile.load(recipe)
    replace_in_file(recipe, "train_sequences = 64", 'train_sequences = 64\nexclude = "other"')
    assert RecipeFile.load(recipe).recipe.steps["score"].corpus == "other"
