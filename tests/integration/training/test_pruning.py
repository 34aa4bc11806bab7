import json
import subprocess
import sys

import numpy as np
import pytest

import tests.support.pinned_torch  # noqa: F401 - isort: skip

import safetensors.torch
import torch

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.training.config import ARCHITECTURES
from tests.support.cli import ROOT
from tests.support.training import load_model, write_model

TOKENS = torch.randint(320, (2, 40), generator=torch.Generator().manual_seed(0))
FULL_WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


def prune_model(step, parent, corpus, **keys):
    activations = step("capture", model=parent, corpus=corpus, num_sequences=3)
    return step("prune", model=parent, activations=activations, **FULL_WIDTHS | keys)


def compute_logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def get_layers(model):
    return getattr(model.model, "language_model", model.model).layers


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_pruning_equals_masking(step, corpus, tmp_path, architecture):
    parent = load_model(directory := write_model(tmp_path / "parent", architecture))
    assert torch.equal(
        compute_logits(load_model(prune_model(step, directory, corpus).directory)), compute_logits(parent)
    )

    result = prune_model(step, directory, corpus, intermediate_size=40, num_attention_heads=2)
    retained, unmasked = json.loads((result / "PRUNE.json").read_text()), compute_logits(parent)
    for layer, neurons, heads in zip(get_layers(parent), retained["ffn"], retained["heads"], strict=True):
        assert [head // 2 for head in heads] == [0, 1]
        layer.mlp.down_proj.weight.data[:, sorted(set(range(96)) - set(neurons))] = 0
        layer.self_attn.o_proj.weight.data.view(64, 4, 16)[:, sorted(set(range(4)) - set(heads))] = 0
    torch.testing.assert_close(compute_logits(load_model(result.directory)), compute_logits(parent), rtol=0, atol=2e-5)
    assert not torch.allclose(unmasked, compute_logits(parent), atol=0.01)
    assert not any("vision" in name for name in safetensors.torch.load_file(result / "model.safetensors"))


@pytest.mark.parametrize("ranking", ["activation", "weighted"])
def test_rankings_match_hooks_on_transformers_model(step, llama, corpus, ranking):
    model, layer_inputs = load_model(llama), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: layer_inputs.update({name: inputs[0].flatten(0, 1)})
            )
    with torch.no_grad():
        model(torch.from_numpy(np.fromfile(corpus / "train.u32", "<u4", 3 * 72).astype(int)).view(3, 72))
    hidden = sum(
        inputs.abs().mean(0) for name, inputs in layer_inputs.items() if name.endswith(("q_proj", "up_proj", "lm_head"))
    )
    neurons = layer_inputs["model.layers.1.mlp.down_proj"].abs().mean(0)
    heads = layer_inputs["model.layers.1.self_attn.o_proj"].view(-1, 4, 16).norm(dim=2).mean(0)
    if ranking == "weighted":
        neurons *= get_layers(model)[1].mlp.down_proj.weight.detach().norm(dim=0)
        heads *= get_layers(model)[1].self_attn.o_proj.weight.detach().view(64, 4, 16).norm(dim=(0, 2))

    result = prune_model(
        step, llama, corpus, hidden_size=48, intermediate_size=40, num_attention_heads=2, ranking=ranking
    )
    retained = json.loads((result / "PRUNE.json").read_text())
    assert retained["hidden"] == sorted(hidden.topk(48).indices.tolist())
    assert retained["ffn"][1] == sorted(neurons.topk(40).indices.tolist())
    assert retained["heads"][1] == [heads[:2].argmax(), 2 + heads[2:].argmax()]
    student = load_model(result.directory)
    assert result.facts["parameters"]["total"] == [model.num_parameters(), student.num_parameters()]
    assert torch.equal(
        get_layers(student)[1].mlp.up_proj.weight,
        get_layers(model)[1].mlp.up_proj.weight[retained["ffn"][1]][:, retained["hidden"]],
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_attention_heads": 1}, "num_attention_heads = 1 .* num_key_value_heads = 2"),
        ({"intermediate_size": 97}, "intermediate_size = 97 .* 96"),
        ({"hidden_size": 62}, "hidden_size = 62 .* num_attention_heads = 4"),
    ],
)
def test_rejects_invalid_widths(step, llama, corpus, keys, message):
    with pytest.raises((SamebitsError, ValueError), match=message):
        prune_model(step, llama, corpus, **keys)


def test_rejects_activations_of_another_model(step, llama, corpus, tmp_path):
    other = step("capture", model=write_model(tmp_path / "other", intermediate_size=64), corpus=corpus, num_sequences=1)
    with pytest.raises(SamebitsError, match=r"`activations`.* ffn\.0 .* 96"):
        step("prune", model=llama, activations=other, **FULL_WIDTHS)


@pytest.mark.slow
def test_peak_memory_is_independent_of_depth(tmp_path):
    def measure_peak_memory(depth):
        command = [sys.executable, "-m", "tests.support.prune_wide", tmp_path / str(depth), str(depth)]
        return int(subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout)

    block_bytes = 4 * 6656 * (3 * 4096 + 2 * 256 + 3 * 19968)
    shallow, deep = measure_peak_memory(2), measure_peak_memory(5)
    print(f"a block in float32 {block_bytes:,}; peak with 2 layers {shallow:,}, with 5 {deep:,}")
    assert deep < shallow + block_bytes / 4 and deep < 2.5 * block_bytes
