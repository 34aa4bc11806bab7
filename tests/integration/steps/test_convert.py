"""Conversion of checkpoints with named chat templates, tied embeddings and encoder towers."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import tomlkit
from safetensors.numpy import save_file

from samebits._reproduce.gguf.towers import find_towers
from samebits._reproduce.recipe.model import RecipeFile
from samebits._verify.core.codes.rebuild import ReleaseCode
from tests.support.checkpoints import build_llama_tensors, write_checkpoint
from tests.support.cli import run_samebits

VISION_TENSOR = {"vision_tower.encoder.layers.0.mlp.fc1.weight": np.ones((4, 4), np.float32)}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_convert_recipe(**step_keys):
    step = {"kind": "convert", "model": "model", "name": "m", "type": "F32", "publish": "m.gguf"} | step_keys
    Path("recipe.toml").write_text(tomlkit.dumps({"name": "m", "llama_cpp": "b10355", "steps": {"f32": step}}))
    assert run_samebits("pin", "recipe.toml", "model", "model").exit_code == 0
    return "recipe.toml"


def test_chat_template_order_matches_0_3_0_without_sandbox():
    model = write_checkpoint(Path("model"))
    (model / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    (model / "chat_template.jinja").write_text("default")
    (model / "additional_chat_templates").mkdir()
    for name in ("rag", "code", "tool_use", "brief", "summary", "verse"):
        (model / "additional_chat_templates" / f"{name}.jinja").write_text(name)
    outcome = run_samebits("reproduce", write_convert_recipe(), "--out", "out", "--no-sandbox")
    assert outcome.exit_code == 3, outcome.stderr
    fields, prefix = gguf.GGUFReader("out/m.gguf").fields, "tokenizer.chat_template."
    # Both orders were read from the file that samebits 0.3.0 wrote inside bubblewrap.
    key_order = [key.removeprefix(prefix) for key in fields if key.startswith(prefix)]
    assert key_order == ["verse", "tool_use", "summary", "rag", "code", "brief"]
    assert fields["tokenizer.chat_templates"].contents() == ["brief", "tool_use", "verse", "code", "summary", "rag"]


def test_tied_checkpoint_with_only_lm_head_converts():
    tensors = build_llama_tensors()
    embedding = tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    write_checkpoint(Path("model"), tensors)
    outcome = run_samebits("reproduce", write_convert_recipe(), "--out", "out")
    assert outcome.exit_code == 3, outcome.stderr
    converted = {tensor.name: tensor.data for tensor in gguf.GGUFReader("out/m.gguf").tensors}
    assert np.array_equal(converted["token_embd.weight"], embedding)
    assert "output.weight" not in converted


def test_tower_is_dropped_only_with_text_only():
    write_checkpoint(Path("model"), build_llama_tensors() | VISION_TENSOR)
    outcome = run_samebits("release", write_convert_recipe(), "--out", "out", "--jobs", 1)
    assert (outcome.exit_code, "text_only" in outcome.stderr, Path("manifest.json").exists()) == (2, True, False)

    outcome = run_samebits("release", write_convert_recipe(text_only=True), "--out", "out", "--json")
    assert outcome.exit_code == 0, outcome.stderr
    assert ("step f32", ReleaseCode.OMITTED_TOWERS) in outcome.get_codes("note")
    assert json.loads(Path("manifest.json").read_bytes())["steps"]["f32"]["facts"]["dropped_towers"] == ["vision"]
    assert "vision tower" in Path("out/README.md").read_text()


@pytest.mark.parametrize("published_step", ["exported", "f32"])
def test_rejects_tower_dropped_before_conversion(published_step):
    write_checkpoint(Path("model"), build_llama_tensors() | VISION_TENSOR)
    recipe = tomlkit.parse(Path(write_convert_recipe()).read_text())
    recipe["steps"]["f32"].update(model="exported", text_only=True)
    recipe["steps"]["exported"] = {"kind": "export", "model": "model"}
    del recipe["steps"]["f32"]["publish"]
    recipe["steps"][published_step]["publish"] = "published"
    Path("recipe.toml").write_text(tomlkit.dumps(recipe))
    outcome = run_samebits("release", "recipe.toml", "--out", "out", "--jobs", 1)
    assert (outcome.exit_code, "exported:towers" in outcome.stderr, Path("manifest.json").exists()) == (2, True, False)


def test_init_finds_a_tower_in_any_shard():
    model = write_checkpoint(Path("model"))
    assert run_samebits("init", model, "-o", "text.toml").exit_code == 0
    assert "text_only" not in RecipeFile.load("text.toml").recipe.steps["bf16"].get_parameters()

    save_file(VISION_TENSOR, model / "model_2.safetensors")
    outcome = run_samebits("init", model, "-o", "vision.toml")
    assert (outcome.exit_code, "vision" in outcome.stderr) == (0, True)
    assert RecipeFile.load("vision.toml").recipe.steps["bf16"].text_only is True


# Names from the model classes of transformers and from llama.cpp's tensor mapping.
@pytest.mark.parametrize(
    ("tensor_name", "expected"),
    [
        ("model.visual.blocks.0.attn.qkv.weight", ["vision"]),
        ("model.vision_model.embeddings.patch_embedding.weight", ["vision"]),
        ("vpm.encoder.layers.0.mlp.fc1.weight", ["vision"]),
        ("model.embed_vision.embedding_projection.weight", ["vision"]),
        ("audio_tower.conv1.weight", ["audio"]),
        ("conformer.layers.0.conv.weight", ["audio"]),
        ("talker.codec_head.weight", ["audio"]),
        ("encoder.layers.0.conv.depth_conv.weight", ["audio"]),
        ("encoder.layer.0.attention.self.query.weight", []),
        ("model.language_model.layers.0.mlp.gate_proj.weight", []),
        ("model.layers.0.division.weight", []),
    ],
)
def test_find_towers(tensor_name, expected):
    assert find_towers([tensor_name]) == expected
