"""Trains tiny seeded models and prints the digests of their weights. Usage: `THREADS [unfused]`."""

import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.training.arithmetic import use_arithmetic
from samebits._reproduce.training.checkpoints import hash_tensors
from samebits._reproduce.training.config import OptimizerConfig
from samebits._reproduce.training.loss import Batch, Target, compute_top_k_targets
from samebits._reproduce.training.model_directory import ModelDirectory
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.optimizer import compute_learning_rate
from samebits._reproduce.training.trainer import Trainer
from tests.support.unfused import disable_fusion

# Large enough for multithreading in torch and the fused kernels, and for a product of two segments.
TEXT_CONFIG = {"vocab_size": 2100, "hidden_size": 72, "intermediate_size": 280, "num_hidden_layers": 2}
TEXT_CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT_CONFIG |= {"bos_token_id": None, "eos_token_id": None}
VISION_CONFIG = {"num_hidden_layers": 0, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
TOKENS = torch.from_numpy((Blake3Rng(0, "tokens").generate_words(2 * 2 * 71) % 2100).astype("int64")).view(2, 2, 71)


def build_config(architecture):
    if architecture == "llama":
        return transformers.LlamaForCausalLM, transformers.LlamaConfig(**TEXT_CONFIG, attn_implementation="eager")
    vision_options = {"vision_config": VISION_CONFIG, "out_hidden_size": 16, "projector_hidden_size": 4}
    config = transformers.MuseGlimmerConfig(
        text_config={**TEXT_CONFIG, "sliding_window": 30}, **vision_options, attn_implementation="eager"
    )
    return transformers.MuseGlimmerForConditionalGeneration, config


def create_seeded_model(architecture, arithmetic):
    """Create a model with seeded weights. Its rotary table is computed in `arithmetic`."""
    model_class, config = build_config(architecture)
    model = model_class(config)
    body = getattr(model.model, "language_model", model.model)
    with arithmetic, torch.no_grad():
        body.rotary_emb = type(body.rotary_emb)(config.get_text_config())
        for name, parameter in model.named_parameters():
            noise = torch.from_numpy(Blake3Rng(1, name).sample_normal(parameter.numel())).view(parameter.shape) * 0.1
            parameter.copy_(noise if parameter.dim() > 1 else parameter + noise)
    return model


def train_with_transformers(architecture, arithmetic, device):
    """Train with the forward pass, attention and loss of transformers, and torch's AdamW."""
    model = create_seeded_model(architecture, arithmetic()).to(device)
    with arithmetic():
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
        for tokens in TOKENS.to(device):
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return hash_tensors(model.parameters())


def train_with_trainer(architecture, backend):
    model = create_seeded_model(architecture, nullcontext())
    with tempfile.TemporaryDirectory() as directory, use_arithmetic(backend=backend) as arithmetic:
        Path(directory, "config.json").write_text(model.config.to_json_string())
        save_file(model.state_dict(), Path(directory, "model.safetensors"))
        teacher, student = (Network(ModelDirectory(Path(directory)), arithmetic) for _ in range(2))
        settings = OptimizerConfig(learning_rate=0.01, weight_decay=0.1)
        trainer, (first_tokens, second_tokens) = Trainer(student, settings), TOKENS
        trainer.train_step(
            Batch.with_full_loss(first_tokens[:, :-1], Target.from_labels(first_tokens[:, 1:])),
            compute_learning_rate(1, 3, settings),
        )
        target = compute_top_k_targets(teacher, teacher.compute_hidden_states(second_tokens).flatten(0, 1), 64)
        trainer.train_step(Batch.with_full_loss(second_tokens, target), compute_learning_rate(2, 3, settings))
        return hash_tensors(trainer.optimizer.weights.values())


def compute_digests(backend="cpu"):
    exact_digests = {}
    for architecture in ("llama", "muse"):
        exact_digests[f"{architecture} in transformers"] = train_with_transformers(
            architecture, lambda: use_arithmetic(backend=backend), backend
        )
        exact_digests[f"{architecture} in the trainer"] = train_with_trainer(architecture, backend)
    return {"exact": exact_digests, "stock": train_with_transformers("llama", nullcontext, "cpu")}


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    with disable_fusion() if "unfused" in sys.argv else nullcontext():
        print(json.dumps(compute_digests()))
