"""Checks that apply to a new release, and not to the rebuild of a published one."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from samebits._reproduce.release import commands
from tests.support.cli import ROOT, run_samebits
from tests.support.models import save_gguf, write_llama

QUANTIZE = {"kind": "quantize", "model": "source", "type": "Q8_0", "publish": "model.gguf"}


def write_bert(path):
    """Write a one-layer encoder with no output matrix, whose tokenizer appends an EOS token."""
    writer, width = gguf.GGUFWriter(path, "bert"), 32
    sizes = {"block_count": 1, "context_length": 16, "embedding_length": width, "feed_forward_length": width}
    for key, size in sizes.items():
        writer.add_uint32(f"bert.{key}", size)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([f"t{index}" for index in range(128)])
    writer.add_token_type_count(2)
    writer.add_add_eos_token(True)
    writer.add_eos_token_id(102)
    row_counts = {"token_embd": 128, "token_types": 2, "position_embd": 16}
    linear_names = [f"blk.0.{name}" for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")]
    for name, row_count in (row_counts | dict.fromkeys(linear_names, width)).items():
        writer.add_tensor(f"{name}.weight", np.ones((row_count, width), np.float32))
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        for suffix in ("weight", "bias"):
            writer.add_tensor(f"{name}.{suffix}", np.ones(width, np.float32))
    save_gguf(writer)
    return path


@pytest.mark.parametrize("command", ["release", "reproduce"])
def test_model_that_llama_cpp_cannot_load_is_not_published(recipe_of, tmp_path, command):
    content = write_llama(tmp_path / "source.gguf", layers=1).read_bytes()
    source = {"source.gguf": content.replace(b"blk.0.ffn_norm.weight", b"blk.0.ffn_nope.weight")}
    outcome = run_samebits(command, recipe_of({"source": source}, quant=QUANTIZE), "--out", "out")
    assert (outcome.exit_code, "blk.0.ffn_norm.weight" in outcome.stderr) == (2, True)
    assert not [*Path("out").iterdir(), *Path("home").glob("manifest.json")]


def test_encoder_passes_the_load_check(recipe_of, tmp_path):
    recipe = recipe_of({"source": {"source.gguf": write_bert(tmp_path / "source.gguf")}}, quant=QUANTIZE)
    outcome = run_samebits("release", recipe, "--json")
    assert outcome.exit_code == 0, outcome.stderr
    assert ("model.gguf", "release.model_loads") in outcome.get_codes("ok")
    assert list(json.loads(Path("home/manifest.json").read_bytes())["steps"]) == ["quant"]


def test_corpus_refuses_weighted_messages_in_a_new_release_only(recipe_of, monkeypatch):
    rows = [{"messages": [{"role": "assistant", "content": f"{index} " * 20, "weight": 1}]} for index in range(9)]
    rows[6]["messages"][0]["weight"] = 0
    inputs = {
        "chats": {"chats.jsonl": "\n".join(map(json.dumps, rows)).encode()},
        "tokenizer": {path.name: path for path in (ROOT / "tests/fixtures/tiny-muse/tokenizer").iterdir()},
    }
    step = {"kind": "corpus", "documents": "chats", "tokenizer": "tokenizer", "render": "plain", "seed": 1}
    step |= {"sequence_length": 16, "contamination_ngram_size": 15, "held_out_sequences": 1, "publish": "corpus"}
    recipe = recipe_of(inputs, corpus=step)
    with monkeypatch.context() as version_030:
        version_030.setattr(commands, "build_with_checks", lambda builder, plan: builder.execute(plan))
        assert run_samebits("release", recipe).exit_code == 0
    assert run_samebits("reproduce", recipe).exit_code == 0

    # The stored result of the corpus step must not bypass the check.
    outcome = run_samebits("release", recipe, "--replace")
    assert (outcome.exit_code, "chats.jsonl: line 7" in outcome.stderr) == (2, True)
