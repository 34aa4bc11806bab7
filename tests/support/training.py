"""Tiny safetensors models built by transformers, and gradient comparison helpers."""

import json
import random

import tests.support.pinned_torch  # noqa: F401 - isort: skip

import tokenizers
import torch
import transformers

from samebits._reproduce.training.arithmetic import use_arithmetic
from samebits._reproduce.training.config import OptimizerConfig
from samebits._reproduce.training.loss import Batch, Target
from samebits._reproduce.training.model_directory import ModelDirectory
from samebits._reproduce.training.network import Network
from samebits._reproduce.training.trainer import Trainer

WIDTHS = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 256,
}
TEMPLATE = "{% for each in messages %}<|{{ each.role }}|>{{ each.content }}<|end|>{% endfor %}"
_TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}


def write_tokenizer(directory, *, end="<|end|>"):
    """Write a byte-level tokenizer. Token IDs are indices into the sorted alphabet, followed by 64 added
    tokens.
    """
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | {end: 256, "zz": 257}, [("z", "z")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([end, "<|user|>", "<|assistant|>", *(f"<|{index}|>" for index in range(60))])
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"eos_token": end, "chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


def build_tiny_model(architecture="llama", *, seed=0, **config):
    """Build a model whose weights and norms vary enough for every part to affect the output."""
    config = WIDTHS | config
    if architecture == "muse_glimmer":
        text = {"sliding_window": 24, **config}
        small = {"vision_config": _TOWER, "out_hidden_size": 32, "projector_hidden_size": 8}
        model = transformers.MuseGlimmerForConditionalGeneration(
            transformers.MuseGlimmerConfig(text_config=text, **small)
        )
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.rand(parameter.shape, generator=generator) - 0.5
            parameter.copy_(noise * 0.4 if parameter.dim() > 1 else parameter + noise * 0.5)
    return model.eval()


def write_model(directory, architecture="llama", **options):
    build_tiny_model(architecture, **options).save_pretrained(directory)
    return write_tokenizer(directory)


def load_model(directory):
    """Load the model with unmodified transformers."""
    (name,) = json.loads((directory / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(directory, dtype=torch.float32).eval()


def write_documents(path, *, seed=0, count=120):
    rng = random.Random(seed)
    words = ["same", "bits", "from", "pinned", "seeds", "and", "a", "stranger", "checks", "every", "tensor"]
    path.write_text("".join(" ".join(rng.choices(words, k=20)) + ".\n" for _ in range(count)))
    return path


def compute_trainer_gradients(directory, tokens, *, exact=True, **options):
    """Return the next-token loss and the gradients that the trainer passes to its optimizer."""
    actual = {}
    with use_arithmetic(exact=exact) as arithmetic:
        trainer = Trainer(Network(ModelDirectory(directory), arithmetic), OptimizerConfig(learning_rate=1, **options))
        trainer.optimizer.apply_gradients = lambda gradients, rate: actual.update(gradients)
        loss = trainer.train_step(Batch.with_full_loss(tokens[:, :-1], Target.from_labels(tokens[:, 1:])), 1)
    return loss, actual


def compute_reference_gradients(model, tokens):
    logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    return loss.item(), {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }


def compute_relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    error = sum((actual[name].double() - expected[name]).square().sum() for name in expected)
    return float((error / sum(gradient.double().square().sum() for gradient in expected.values())).sqrt())
