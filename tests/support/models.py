"""Small model files, written by the `gguf` package and not by samebits."""

import hashlib
import random
from pathlib import Path

import gguf
import numpy as np


def compute_sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def flip_bit(path, offset, bit=0):
    with Path(path).open("r+b") as stream:
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 1 << bit]))


def save_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, tensors, fields=None, *, alignment=None, **options):
    """Write a GGUF. `tensors` maps names to arrays, and `fields` maps keys to strings, numbers or lists."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in (fields or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    save_gguf(writer)
    return path


def write_llama(path, *, seed=0, hidden=256, ffn=512, layers=2, noise=0.0, **options):
    """Write a tiny random BF16 Llama with a byte-level vocabulary."""
    weight_rng, noise_rng = np.random.default_rng(seed), np.random.default_rng(seed + 1)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name("Tiny")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_context_length(512)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(ffn)
    writer.add_block_count(layers)
    writer.add_head_count(hidden // 32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"<spare{number}>" for number in range(320 - len(tokens))]
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3, *[6] * 256, *[5] * (len(tokens) - 259)])
    writer.add_chat_template("{% for message in messages %}\n{{ message.content }}\n{% endfor %}")

    def add_matrix(name, rows, width, scale=1.0):
        values = weight_rng.normal(size=(rows, width)) + noise * noise_rng.normal(size=(rows, width))
        packed = gguf.quantize((values * scale / width**0.5).astype(np.float32), gguf.GGMLQuantizationType.BF16)
        writer.add_tensor(f"{name}.weight", packed, raw_dtype=gguf.GGMLQuantizationType.BF16)

    def add_norm(name):
        writer.add_tensor(f"{name}.weight", weight_rng.uniform(0.5, 1.5, hidden).astype(np.float32))

    add_matrix("token_embd", len(tokens), hidden, hidden**0.5)
    for block in (f"blk.{layer}" for layer in range(layers)):
        add_norm(f"{block}.attn_norm")
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            add_matrix(f"{block}.{name}", hidden, hidden)
        add_norm(f"{block}.ffn_norm")
        add_matrix(f"{block}.ffn_gate", ffn, hidden)
        add_matrix(f"{block}.ffn_up", ffn, hidden)
        add_matrix(f"{block}.ffn_down", hidden, ffn)
    add_norm("output_norm")
    add_matrix("output", len(tokens), hidden, 2.0)
    save_gguf(writer)
    return path


def write_text(path, *, seed=0, lines=200):
    rng = random.Random(seed)
    words = ["same", "bits", "from", "pinned", "seeds", "and", "a", "stranger", "checks", "every", "tensor"]
    path.write_text("".join(" ".join(rng.choices(words, k=12)) + ".\n" for _ in range(lines)))
    return path
