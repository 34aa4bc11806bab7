"""Tiny Hugging Face checkpoints that the converter accepts, written without torch."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH = 32
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def build_llama_tensors(vocabulary_size=None):
    """Return the tensors of a one-layer Llama with tied embeddings."""
    shapes = {"embed_tokens": (vocabulary_size or len(_TOKENS), WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.0.{part}_layernorm": (WIDTH,) for part in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"}
    shapes |= {f"layers.0.mlp.{part}_proj": (WIDTH, WIDTH) for part in ("up", "gate", "down")}
    generator = np.random.default_rng(0)
    return {f"model.{name}.weight": generator.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


def write_checkpoint(directory, tensors=None):
    """Write a Llama with a byte vocabulary, which needs no `pre_tokenizer`."""
    bpe = {"type": "BPE", "byte_fallback": True, "merges": []}
    bpe["vocab"] = {token: index for index, token in enumerate(_TOKENS)}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": len(_TOKENS)}
    config |= {"num_attention_heads": 1, "num_hidden_layers": 1}
    config |= {"max_position_embeddings": 512, "rms_norm_eps": 1e-5}
    tokenizer = {"model": bpe, "added_tokens": [], "decoder": {"type": "Sequence", "decoders": []}}
    directory.mkdir()
    for name, content in {"config.json": config, "tokenizer.json": tokenizer}.items():
        (directory / name).write_text(json.dumps(content))
    save_file(tensors or build_llama_tensors(), directory / "model.safetensors")
    return directory
