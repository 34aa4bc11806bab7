"""Version 1 recipes open as their version 2 form, and manifests keep the version 1 keys."""

import json
import tomllib

import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.recipe.migration import VERSION_1, VERSION_2, get_renamed_keys, migrate_keys
from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile
from samebits._reproduce.steps import get_step_class, list_step_kinds
from samebits._reproduce.training.post_training.rollout_processing import StateSelector
from tests.support.cli import ROOT

# The keys of these tables are hashed into published ledgers, so they must never change.
OPTIMIZER_KEYS = {
    "rate": "learning_rate",
    "warmup": "warmup_steps",
    "final_share": "min_lr_ratio",
    "clip": "max_grad_norm",
    "recompute": "activation_checkpointing",
    "on_host": "cpu_offload",
    "checkpoint_every": "checkpoint_interval",
}
TRAINING_KEYS = OPTIMIZER_KEYS | {
    "steps": "max_steps",
    "schedule_steps": "lr_decay_steps",
    "checkpoints": "checkpoint_steps",
    "dev_every": "eval_interval",
}
STATE_KEYS = {"at": "position", "then": "next_turn", "kinds": "task_kinds", "cap": "max_tokens"}
STEP_KEYS = {
    "capture": {"windows": "num_sequences"},
    "choose": {"cap": "max_kld"},
    "cluster": OPTIMIZER_KEYS
    | {
        "windows_per_step": "batch_size",
        "top": "top_k",
        "batches": "num_batches",
        "cooldown": "cooldown_steps",
        "outer_rate": "outer_learning_rate",
    },
    "corpus": {
        "window": "sequence_length",
        "held_out_windows": "held_out_sequences",
        "dev_windows": "dev_sequences",
        "train_windows": "train_sequences",
        "document_tokens": "max_document_tokens",
        "contamination_window": "contamination_ngram_size",
        "boilerplate_share": "boilerplate_fraction",
        "boilerplate_sample": "boilerplate_sample_size",
    },
    "distil": TRAINING_KEYS | {"windows_per_step": "batch_size", "top": "top_k"},
    "exact_imatrix": {"context": "context_length"},
    "examples": {"tasks": "num_tasks", "held_out": "num_held_out_tasks"},
    "export": {"shard_bytes": "max_shard_bytes"},
    "finetune": TRAINING_KEYS | {"windows_per_step": "corpus_batch_size", "examples_per_step": "example_batch_size"},
    "imatrix": {"context": "context_length"},
    "initialise": {
        "hidden": "hidden_size",
        "ffn": "intermediate_size",
        "heads": "num_attention_heads",
        "layers": "num_hidden_layers",
        "kv_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "context": "max_position_embeddings",
        "deviation": "initializer_range",
    },
    "logits": {"context": "context_length", "positions": "num_positions", "batch": "batch_size"},
    "policy": {"top": "top_k", "most_tokens": "max_tokens"},
    "prose": {"documents": "num_documents"},
    "prune": {"hidden": "hidden_size", "ffn": "intermediate_size", "heads": "num_attention_heads"},
    "quantize": {"named_for": "type_label_scope"},
    "questions": {"prompts": "num_prompts"},
    "rollouts": {"top": "top_k", "tasks": "num_tasks", "capped": "on_truncation"},
    "segment": TRAINING_KEYS
    | {
        "windows_per_step": "batch_size",
        "examples_per_step": "example_batch_size",
        "general_per_policy": "general_steps_per_policy_step",
        "early_stop": "early_stopping",
        "top": "top_k",
    },
    "targets": {"top": "top_k", "windows": "num_sequences"},
    "text": {"document_characters": "max_document_characters"},
    "train": TRAINING_KEYS | {"windows_per_step": "batch_size"},
    "transcripts": {"tasks": "num_tasks", "prompts": "num_prompts", "cap": "max_tokens", "calls": "max_tool_calls"},
}
VERSION_1_RELEASES = ROOT / "tests/compatibility/0.3.0"
VERSION_2_RELEASES = {path.name: path for path in [*BUNDLED_RELEASES.glob("[a-z]*"), ROOT / "tests/fixtures/tiny-muse"]}


def load_edited_recipe(tmp_path, release_directory, old, new):
    text = (release_directory / "recipe.toml").read_text()
    assert old in text
    (tmp_path / "recipe.toml").write_text(text.replace(old, new, 1))
    return RecipeFile.load(tmp_path)


@pytest.mark.parametrize("kind", list_step_kinds())
def test_migration_table_of_each_kind(kind):
    step_class = get_step_class(kind)
    renamed = get_renamed_keys(step_class)
    assert renamed == STEP_KEYS.get(kind, {})
    assert not renamed.keys() & step_class.model_fields.keys()
    assert list(migrate_keys(dict.fromkeys(renamed), step_class, VERSION_1)) == list(renamed.values())


def test_migration_table_of_rollout_states():
    assert get_renamed_keys(StateSelector) == STATE_KEYS


@pytest.mark.parametrize("name", ["kvist-14b", "kvist-mini", "smollm2", "smollm2-distilled", "tiny-muse"])
def test_version_1_recipe_equals_version_2_form(name):
    old, new = (RecipeFile.load(path).recipe for path in (VERSION_1_RELEASES / name, VERSION_2_RELEASES[name]))
    assert (old.format, new.format) == (VERSION_1, VERSION_2)
    assert (old.steps, old.gates, old.imported) == (new.steps, new.gates, new.imported)


@pytest.mark.parametrize("name", ["kvist-mini", "smollm2", "smollm2-distilled", "tiny-muse"])
def test_stored_parameters_match_0_3_0_manifest_in_order(name):
    records = json.loads((VERSION_1_RELEASES / name / "manifest.json").read_text())["steps"]
    for step_name, step in RecipeFile.load(VERSION_2_RELEASES[name]).recipe.steps.items():
        expected = records[step_name].get("parameters", {})
        assert list(step.get_definition()["parameters"].items()) == list(expected.items()), step_name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate =", "rate =", "steps.parent-training: `rate` .* `learning_rate`"),
        ("warmup_steps = 20", "warmup_steps = 20\nwarmup = 20", "`warmup` .* `warmup_steps`"),
        ("max_tokens = 48", "cap = 48", r"steps.rollouts: `states\.1\.cap` .* `max_tokens`"),
        (VERSION_2, "samebits-recipe/3", f"format: .*{VERSION_2}"),
    ],
)
def test_version_2_recipe_rejects_other_versions(tmp_path, old, new, message):
    with pytest.raises(SamebitsError, match=message):
        load_edited_recipe(tmp_path, VERSION_2_RELEASES["kvist-mini"], old, new)


@pytest.mark.parametrize("name", ["smollm2-distilled", "tiny-muse"], ids=["explicit format", "no format"])
def test_version_1_recipe_rejects_version_2_key(tmp_path, name):
    with pytest.raises(SamebitsError, match=f'`learning_rate` .* format = "{VERSION_2}".* `rate`'):
        load_edited_recipe(tmp_path, VERSION_1_RELEASES / name, "\nrate =", "\nlearning_rate =")


def test_free_form_tables_are_not_migrated():
    step = tomllib.loads("hidden = 8\nconfig = { hidden = 1 }")
    assert migrate_keys(step, get_step_class("initialise"), VERSION_1) == {"hidden_size": 8, "config": {"hidden": 1}}
