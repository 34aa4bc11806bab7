"""Bigram GGUFs that llama.cpp can run and whose output is known: each token determines the next."""

from itertools import pairwise

import gguf
import numpy as np

from tests.support.models import save_gguf

AFTER_QUESTION, AFTER_RESULT = "<|start|>assistant", "</tool_output><|eot|><|start|>assistant"
"""The suffix of a prompt after a question, and after a tool result."""
EOM, EOT, EOS = "<|eom|>", "<|eot|>", "</s>"
_HIDDEN_SIZE = 32


def render_call(tool, **arguments):
    """Render a tool call in the Muse format, without its terminator."""
    values = "".join(f'<atem:parameter name="{key}">{text}</atem:parameter>\n' for key, text in arguments.items())
    body = f'<atem:function_calls>\n<atem:invoke name="{tool}">\n{values}</atem:invoke>\n</atem:function_calls>'
    return f" to={tool}<|message|>{body}"


def write_scripted_model(path, *chains, special_tokens=("<|start|>", "<|message|>", EOM, EOT)):
    """Write a model that follows each token of each of `chains` with the next token of that chain."""
    next_tokens = dict(pair for chain in chains for pair in pairwise(chain))
    tokens = ["<unk>", "<s>", EOS, *(f"<0x{byte:02X}>" for byte in range(256)), *special_tokens]
    extra_tokens = sorted({AFTER_QUESTION, AFTER_RESULT, *next_tokens, *next_tokens.values()} - set(tokens))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(_HIDDEN_SIZE)
    writer.add_feed_forward_length(_HIDDEN_SIZE)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[3] * len(special_tokens), *[4] * len(extra_tokens)])
    writer.add_token_list(tokens := tokens + extra_tokens)
    writer.add_token_scores([0.0] * len(tokens))

    embedding, output = np.zeros((2, len(tokens), _HIDDEN_SIZE), np.float32)
    for channel, (token, next_token) in enumerate(next_tokens.items()):
        embedding[tokens.index(token), channel] = output[tokens.index(next_token), channel] = 1
    writer.add_tensor("token_embd.weight", embedding)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((_HIDDEN_SIZE, _HIDDEN_SIZE), np.float32))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_HIDDEN_SIZE, np.float32))
    writer.add_tensor("output.weight", output)
    save_gguf(writer)
    return path
