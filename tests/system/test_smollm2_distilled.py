"""The manifest of smollm2-distilled, and exact arithmetic on its real parent model."""

import json

import tests.support.pinned_torch  # noqa: F401 - isort: skip

import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile
from tests.support.training import (
    compute_reference_gradients,
    compute_relative_error,
    compute_trainer_gradients,
    load_model,
)

TEXT = (
    "A lighthouse keeper wrote the height of each tide into a ledger, and twice a year a clerk came out by "
    "boat to add the columns again. The two sums never differed, which pleased them and surprised neither."
)


def test_manifest_has_exact_training_and_kvist_rules():
    manifest = json.loads((BUNDLED_RELEASES / "smollm2-distilled/manifest.json").read_text())
    assert {step["kind"] for step in manifest["steps"].values() if "platform" in step} == {"logits", "fidelity"}
    assert [(gate["rule"], gate["verdict"]) for gate in list(manifest["gates"].values())[:3]] == [
        ("top1 >= 0.20", "PASS"),
        ("mean_kld <= half of K1", "PASS"),
        ("margin_q >= 0.80", "FAIL"),
    ]


def convert_to_float64(model):
    """Convert `model` to float64, including the norms and rotary angles that transformers always computes in
    float32.
    """
    for norm in (module for module in model.modules() if isinstance(module, LlamaRMSNorm)):
        norm.forward = lambda x, norm=norm: torch.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
    frequencies = model.config.rope_parameters["rope_theta"] ** (-torch.arange(32).double() / 32)

    def compute_rotary(_hidden, position_ids):
        angles = position_ids[..., None] * frequencies.repeat(2)
        return angles.cos(), angles.sin()

    model.model.rotary_emb.forward = compute_rotary
    return model.double()


def test_gradient_error_is_within_twice_that_of_float32(tmp_path, cache):
    parent = RecipeFile.load("smollm2-distilled").recipe.inputs["parent"]
    for name in parent.files:
        (tmp_path / name).symlink_to(parent.fetch(name, cache))
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT, return_tensors="pt").input_ids
    reference = compute_reference_gradients(convert_to_float64(load_model(tmp_path)), tokens)[1]
    float32_error = compute_relative_error(compute_reference_gradients(load_model(tmp_path), tokens)[1], reference)
    exact_error = compute_relative_error(compute_trainer_gradients(tmp_path, tokens)[1], reference)
    print(f"error against float64: stock {float32_error:.2e}, exact {exact_error:.2e}")
    assert float32_error < 1e-3 and exact_error <= 2 * float32_error
