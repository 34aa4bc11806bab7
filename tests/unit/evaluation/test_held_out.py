"""A recipe is rejected if an arm may have been trained on its evaluation tasks."""

import pytest

from samebits._reproduce.recipe.model import Recipe


def build_recipe(*, seed=1, examples="examples"):
    weights = dict.fromkeys(["config.json", "model.safetensors", "tokenizer.json"], "1" * 64)
    steps = {
        "arm": {"kind": "transcripts", "model": "bf16", "environment": {"seed": seed}},
        "examples": {"kind": "examples", "environment": {"seed": 1}, "tasks": 5, "own": "chats"},
        "finetuned": {
            "kind": "finetune",
            "model": "start",
            "examples": examples,
            "seed": 1,
            "steps": 1,
            "rate": 1e-3,
            "publish": "training",
        },
        "model": {"kind": "export", "model": "start", "checkpoint": "finetuned/checkpoint-00001.safetensors"},
        "bf16": {"kind": "convert", "model": "model", "name": "Model"},
    }
    inputs = {"chats": {"path": ".", "files": {"chats.jsonl": "1" * 64}}, "start": {"path": ".", "files": weights}}
    return Recipe.model_validate({"name": "r", "llama_cpp": "b10355", "inputs": inputs, "steps": steps})


def test_accepts_decontaminated_examples():
    assert build_recipe().sort_steps()[-1] == "arm"


def test_rejects_different_environment_seed():
    with pytest.raises(ValueError, match=r"(?s)(?=.*step examples)(?=.*seed)"):
        build_recipe(seed=2)


def test_rejects_examples_without_decontamination():
    with pytest.raises(ValueError, match=r"(?s)(?=.*chats)(?=.*step finetuned)"):
        build_recipe(examples="chats")
