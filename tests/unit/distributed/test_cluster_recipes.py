import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.recipe.model import RecipeFile
from tests.drill.recipe import write_recipe

EXPORT = {"kind": "export", "model": "blank", "checkpoint": "rounds/last.safetensors"}


@pytest.mark.parametrize(
    ("keys", "parameter_pattern"),
    [
        ({"targets": "corpus"}, "`teacher`.*`targets`"),
        ({"min_lr_ratio": 0}, "min_lr_ratio"),
        ({"suites": {"dev": "corpus"}}, "suites.*'dev'"),
        ({"suites": {"a b": "corpus"}}, "suites.*'a b'"),
        ({"suites": {"other": "blank"}}, "corpus.*'blank'"),
        ({"round_second": 1}, "'round_second'.*'round_seconds'"),
        ({"steps": {"out": EXPORT | {"checkpoint": "rounds/final.safetensors"}}}, "`checkpoint`.*rounds/best"),
        ({"steps": {"out": EXPORT | {"model": "corpus"}}}, "`model`.*'blank'"),
    ],
)
def test_rejects_invalid_cluster_step(tmp_path, keys, parameter_pattern):
    with pytest.raises(SamebitsError, match=parameter_pattern):
        RecipeFile.load(write_recipe(tmp_path, num_batches=4, **keys))


@pytest.mark.parametrize(
    ("line", "edited", "parameter_pattern"),
    [("dev_sequences = 8", "", "`dev_sequences`"), ("batches = 4", "batches = 40", r"(?=.*\b80\b).*train_sequences")],
)
def test_rejects_insufficient_corpus(tmp_path, line, edited, parameter_pattern):
    recipe = write_recipe(tmp_path, num_batches=4)
    recipe.write_text(recipe.read_text().replace(line, edited))
    with pytest.raises(SamebitsError, match=parameter_pattern):
        RecipeFile.load(recipe)
