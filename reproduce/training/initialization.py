"""Create a model with seeded random weights."""

import math
from pathlib import Path

import torch

from samebits._pinned.common.errors import SamebitsError
from samebits._pinned.common.validation import convert_validation_errors, suggest_choice
from samebits._reproduce.data.tokenizer import Tokenizer
from samebits._reproduce.exact.rng import Blake3Rng
from samebits._reproduce.training.config import ARCHITECTURES, ModelConfig
from samebits._reproduce.training.model_directory import HEAD, parse_text_config, update_text_config, write_model
from samebits._reproduce.training.network import build_meta_model, get_weight_shapes
from samebits._reproduce.training.tensor_files import TensorSpec


def initialize_model(config: ModelConfig, tokenizer_directory: Path, output_directory: Path) -> int:
    """Write a new BF16 model, and return its parameter count."""
    tokenizer, is_muse = Tokenizer(tokenizer_directory), config.architecture == "muse_glimmer"
    identity = {"model_type": config.architecture, "architectures": [ARCHITECTURES[config.architecture]]}
    base_config = {**identity, "text_config": {}} if is_muse else identity
    defaults = parse_text_config(base_config).to_dict()
    if (unknown := min(config.config.keys() - defaults.keys(), default=None)) is not None:
        raise SamebitsError(f"config: unknown key {unknown!r}; {suggest_choice(unknown, defaults)}")
    # The remaining fields have the names of their config.json keys.
    dimensions = ModelConfig.model_fields.keys() - {"architecture", "seed", "initializer_range", "config"}
    overrides = {
        "vocab_size": tokenizer.vocab_size,
        **config.model_dump(include=dimensions),
        **{f"{role}_id": tokenizer.get_special_token_id(role) for role in ("bos_token", "eos_token", "pad_token")},
        **config.config,
    }
    with convert_validation_errors("the new model"):
        text_config = parse_text_config(update_text_config(base_config, overrides))
    shapes = get_weight_shapes(build_meta_model(text_config), "model.language_model." if is_muse else "model.")
    if not text_config.tie_word_embeddings:
        shapes[HEAD] = text_config.vocab_size, config.hidden_size

    def initialize_tensor(name: str) -> torch.Tensor:
        if len(shape := shapes[name]) > 1:
            values = Blake3Rng(config.seed, name).sample_normal(math.prod(shape))
            return torch.from_numpy(values).view(shape) * config.initializer_range
        # The norms in Muse's blocks scale by 1 + weight.
        return torch.full(shape, 0.0 if (is_muse and "layernorm" in name) or name.endswith("bias") else 1.0)

    saved = {key: value for key, value in text_config.to_dict().items() if not key.startswith(("_", "transformers_"))}
    specs = {name: TensorSpec("BF16", shape) for name, shape in sorted(shapes.items())}
    raw_config = update_text_config(base_config, saved) | identity
    write_model(output_directory, raw_config, specs, initialize_tensor, tokenizer_from=tokenizer_directory)
    return sum(map(math.prod, shapes.values()))
