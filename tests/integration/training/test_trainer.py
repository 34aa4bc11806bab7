"""Compare the trainer with transformers and torch in float64."""

import math

import pytest

import tests.support.pinned_torch  # noqa: F401 - isort: skip

import torch

from samebits._reproduce.training.arithmetic import use_arithmetic
from samebits._reproduce.training.config import ARCHITECTURES, OptimizerConfig
from samebits._reproduce.training.loss import Batch, Target, compute_kl_loss, compute_top_k_targets
from samebits._reproduce.training.model_directory import ModelDirectory
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.optimizer import AdamW, compute_learning_rate
from samebits._reproduce.training.trainer import Trainer
from tests.support.training import (
    compute_reference_gradients,
    compute_relative_error,
    compute_trainer_gradients,
    load_model,
    write_model,
)

TOKENS = torch.randint(320, (3, 70), generator=torch.Generator().manual_seed(0))
VARIANTS = {"mistral": {"sliding_window": 20}, "qwen2": {"tie_word_embeddings": True}}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradients_match_transformers(tmp_path, architecture, exact):
    directory = write_model(tmp_path, architecture, **VARIANTS.get(architecture, {}))
    expected_loss, expected_gradients = compute_reference_gradients(load_model(directory).double(), TOKENS)
    loss, gradients = compute_trainer_gradients(directory, TOKENS, exact=exact)
    assert (
        loss == pytest.approx(expected_loss, rel=1e-6) and compute_relative_error(gradients, expected_gradients) < 2e-5
    )


def test_activation_checkpointing_is_bit_identical(llama):
    (_, expected), (_, recomputed) = (
        compute_trainer_gradients(llama, TOKENS),
        compute_trainer_gradients(llama, TOKENS, activation_checkpointing=True),
    )
    assert all(torch.equal(expected[name], recomputed[name]) for name in expected)


def test_loss_is_computed_in_chunks(llama, monkeypatch):
    _, unchunked = compute_trainer_gradients(llama, TOKENS)
    rows, logits = [], Network.compute_logits
    monkeypatch.setattr(Network, "logit_chunk_size", 50)
    monkeypatch.setattr(
        Network, "compute_logits", lambda self, states, head: rows.append(len(states)) or logits(self, states, head)
    )
    assert compute_relative_error(compute_trainer_gradients(llama, TOKENS)[1], unchunked) < 1e-6 and rows == [
        50,
        50,
        50,
        50,
        7,
    ]


def test_frozen_weights_are_unchanged(llama):
    with use_arithmetic() as arithmetic:
        network = Network(directory := ModelDirectory(llama), arithmetic)
        trainer = Trainer(network, OptimizerConfig(learning_rate=0.01, frozen=["embedding", "head"]))
        trainer.train_step(Batch.with_full_loss(TOKENS, Target.from_labels(TOKENS)), 0.01)
    unchanged = {
        name
        for name, weight in network.loaded_weights.items()
        if torch.equal(weight, directory.tensors.read_float32(name))
    }
    assert unchanged == {"model.embed_tokens.weight", "lm_head.weight"}


def test_kl_loss_over_top_k_and_tail():
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0.25, 0.25, 0.25, 0.25]]).log().requires_grad_()
    target = Target(torch.tensor([[2, 0], [3, 1]]), torch.tensor([[0.5, 0.25], [1.0, 0.0]]), torch.tensor([0.25, 0.0]))
    with use_arithmetic():
        loss, gradient = compute_kl_loss(logits.detach(), target, torch.tensor([0.75, 0.25]))
    first_row_loss = 0.5 * math.log(0.5 / 0.2) + 0.25 * math.log(0.25 / 0.4) + 0.25 * math.log(0.25 / 0.4)
    assert loss == pytest.approx(0.75 * first_row_loss + 0.25 * math.log(4))
    probs = logits.softmax(-1)
    (
        -0.75 * (0.5 * probs[0, 2].log() + 0.25 * probs[0, 0].log() + 0.25 * (probs[0, 1] + probs[0, 3]).log())
        - 0.25 * probs[1, 3].log()
    ).backward()
    torch.testing.assert_close(gradient, logits.grad)


def test_top_k_targets_and_kv_cache_match_full_forward_pass(tmp_path):
    directory = write_model(tmp_path, "muse_glimmer")
    with torch.no_grad():
        expected = load_model(directory)(input_ids=TOKENS).logits.flatten(0, 1).softmax(-1).topk(5)
    with use_arithmetic() as arithmetic:
        network, kv_cache = Network(ModelDirectory(directory), arithmetic), {}
        states = network.compute_hidden_states(TOKENS)
        target = compute_top_k_targets(network, states.flatten(0, 1), 5)
        decoded = torch.cat(
            [network.compute_hidden_states(chunk, kv_cache) for chunk in TOKENS.split([40, 1, 29], 1)], 1
        )
        unbatched = network.compute_hidden_states(TOKENS[1:2])
    assert torch.equal(target.ids, expected.indices) and torch.equal(unbatched[0], states[1])
    torch.testing.assert_close((target.probabilities, target.tail), (expected.values, 1 - expected.values.sum(-1)))
    torch.testing.assert_close(decoded, states, rtol=0, atol=1e-4)


def test_optimizer_matches_torch_adamw():
    generator = torch.Generator().manual_seed(0)
    weights = {"matrix": torch.randn(30, 50, generator=generator), "norm": torch.ones(50)}
    torch_weights = [weight.clone().requires_grad_() for weight in weights.values()]
    optimizer = AdamW(weights, OptimizerConfig(learning_rate=1, weight_decay=0.1))
    groups = [{"params": torch_weights[:1], "weight_decay": 0.1}, {"params": torch_weights[1:], "weight_decay": 0}]
    torch_optimizer = torch.optim.AdamW(groups, 0.01, (0.9, 0.95))
    for size in (1, 0.001, 0.01):
        gradients = {name: torch.randn(weight.shape, generator=generator) * size for name, weight in weights.items()}
        optimizer.apply_gradients(gradients, 0.01)
        optimizer.step_count += 1
        for weight, gradient in zip(torch_weights, gradients.values(), strict=True):
            weight.grad = gradient
        torch.nn.utils.clip_grad_norm_(torch_weights, 1.0)
        torch_optimizer.step()
        for state in torch_optimizer.state.values():
            state |= {key: state[key].bfloat16().float() for key in ("exp_avg", "exp_avg_sq")}
    torch.testing.assert_close(list(weights.values()), [weight.detach() for weight in torch_weights], rtol=0, atol=5e-5)


def test_learning_rate_has_warmup_and_cosine_decay():
    rates = [
        compute_learning_rate(step, 24, OptimizerConfig(learning_rate=2, warmup_steps=4)) for step in (1, 4, 14, 24, 30)
    ]
    assert rates == pytest.approx([0.5, 2, 1.1, 0.2, 0.2])
