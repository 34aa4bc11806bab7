"""llama-imatrix does not evaluate NextN (multi-token prediction) layers."""

import gguf
import numpy as np
import pytest

from tests.support.cli import run_samebits
from tests.support.models import save_gguf, write_text

WIDTH = 256


def write_glm4(path):
    """Write a GLM-4 with one decoder layer and one NextN layer."""
    writer = gguf.GGUFWriter(path, "glm4")
    sizes = {"block_count": 2, "nextn_predict_layers": 1, "context_length": 64}
    for key, size in (sizes | {"embedding_length": WIDTH, "feed_forward_length": WIDTH}).items():
        writer.add_uint32(f"glm4.{key}", size)
    writer.add_head_count(8)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256])
    shapes = {"token_embd": (len(tokens), WIDTH), "output_norm": (WIDTH,)}
    for block in ("blk.0", "blk.1"):
        shapes |= {f"{block}.{name}_norm": (WIDTH,) for name in ("attn", "post_attention", "ffn", "post_ffw")}
        shapes |= {f"{block}.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
        shapes |= {f"{block}.ffn_up": (2 * WIDTH, WIDTH), f"{block}.ffn_down": (WIDTH, WIDTH)}
    shapes |= {"blk.1.nextn.eh_proj": (WIDTH, 2 * WIDTH), "blk.1.nextn.enorm": (WIDTH,), "blk.1.nextn.hnorm": (WIDTH,)}
    generator = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = generator.normal(scale=0.1, size=shape)
        writer.add_tensor(f"{name}.weight", values.astype(np.float16 if len(shape) > 1 else np.float32))
    save_gguf(writer)
    return path


@pytest.fixture
def write_recipe(recipe_of, tmp_path):
    inputs = {
        "source": {"source.gguf": write_glm4(tmp_path / "source.gguf")},
        "text": {"text.txt": write_text(tmp_path / "text.txt", lines=4)},
    }
    imatrix = {"kind": "imatrix", "model": "source", "text": "text", "context_length": 32, "publish": "imatrix.gguf"}
    quant = {"kind": "quantize", "model": "source", "imatrix": "imatrix", "publish": "quant.gguf"}
    return lambda **quant_keys: recipe_of(inputs, imatrix=imatrix, quant=quant | quant_keys)


def test_release_with_nextn_layer_passes_deep_verification(write_recipe):
    outcome = run_samebits("release", write_recipe(type="IQ4_NL"), "--out", "home")
    assert outcome.exit_code == 0, outcome.stderr
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("home/quant.gguf").tensors}
    assert types["blk.1.attn_q.weight"] == "IQ4_NL"
    outcome = run_samebits("verify", "home/manifest.json", "--deep")
    assert outcome.exit_code == 0, outcome.stdout


def test_nextn_layers_need_type_without_imatrix(write_recipe):
    outcome = run_samebits("reproduce", write_recipe(type="Q2_K_S"))
    assert (outcome.exit_code, "tensor_types" in outcome.stderr, "blk.1.*" in outcome.stderr) == (2, True, True)
    recipe = write_recipe(type="Q2_K_S", tensor_types=[{"names": ["blk.1.*"], "type": "Q4_K"}])
    assert run_samebits("reproduce", recipe).exit_code == 3
