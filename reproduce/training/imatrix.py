"""Compute an importance matrix from a safetensors model, in the format of llama-imatrix."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from samebits._reproduce.data.tokenizer import Tokenizer, Tokens
from samebits._reproduce.training.activation_sums import sum_activations
from samebits._reproduce.training.arithmetic import Arithmetic
from samebits._reproduce.training.network import load_network

_GGUF_NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.gate_proj": "attn_gate",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def tokenize_chunks(model: Path, text_path: Path, chunk_count: int, context_length: int) -> Tokens:
    """Split a text as llama-imatrix does: the BOS token, if `model` has one, replaces each chunk's first token.

    Raise ValueError if the text is too short.
    """
    tokenizer, token_count = Tokenizer(model), chunk_count * context_length
    (tokens, bos_tokens), text = tokenizer.encode(["", ""]), ""
    with text_path.open(encoding="utf-8-sig") as stream:
        # Read well past `token_count`, so that truncating the text cannot change the last token used.
        while len(tokens) < token_count + context_length and (next_text := stream.read(len(text) or 5 * token_count)):
            (tokens,) = tokenizer.encode([text := text + next_text])
    if (available_count := len(tokens) // context_length) < chunk_count:
        raise ValueError(f"the text has {available_count} chunks of {context_length} tokens; chunks = {chunk_count}")
    chunks = tokens[:token_count].reshape(chunk_count, context_length)
    chunks[:, : len(bos_tokens[:1])] = bos_tokens[:1]
    return chunks


def sum_squared_inputs(
    model: Path, arithmetic: Arithmetic, chunks: Tokens, *, process_output: bool
) -> dict[str, Tensor]:
    """Return the sum of each matrix's squared inputs over all positions, by GGUF tensor name."""
    network = load_network(model, arithmetic)

    def measure_inputs(layer_name: str, inputs: Tensor) -> Iterator[tuple[str, Tensor]]:
        layer, _, role = layer_name.partition(".")
        if role:
            yield f"blk.{layer}.{_GGUF_NAMES[role]}.weight", inputs * inputs
        # llama-imatrix writes no entry for a tied head.
        elif process_output and not network.config.tie_word_embeddings:
            yield "output.weight", inputs * inputs

    return sum_activations(network, chunks, measure_inputs)


def write_imatrix(path: Path, sums: Mapping[str, Tensor], chunk_count: int, context_length: int) -> None:
    """Write `sums` as a GGUF imatrix. The caller puts llama.cpp's gguf-py on `sys.path`."""
    import gguf

    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration.txt"])
    writer.add_uint32("imatrix.chunk_count", chunk_count)
    writer.add_uint32("imatrix.chunk_size", context_length)
    for name in sorted(sums):
        writer.add_tensor(f"{name}.in_sum2", sums[name].float().numpy())
        writer.add_tensor(f"{name}.counts", np.array([chunk_count * context_length], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
