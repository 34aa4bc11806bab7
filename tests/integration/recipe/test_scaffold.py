"""`init`, and the conversion of what it pins."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import tomlkit
from safetensors.numpy import load_file, save_file

from samebits._reproduce.recipe.model import RecipeFile
from tests.support.checkpoints import build_llama_tensors
from tests.support.cli import run_samebits
from tests.support.hub import serve_loopback_hub
from tests.support.models import compute_sha256
from tests.support.recipes import replace_in_file
from tests.support.web import serve_directory

SMOLLM2 = RecipeFile.load("smollm2").recipe
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}


@pytest.fixture
def model(tmp_path, monkeypatch, cache):
    """A model directory with a list of licenses in its card, a Python file and a pickle."""
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "models" / "Tiny-1M-Instruct").mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(SMOLLM2.inputs["model"].fetch(name, cache), directory / name)
    (directory / "config.json").write_text(json.dumps(CONFIG))
    (directory / "README.md").write_text("---\nlicense:\n- mit\n- apache-2.0\n---\n")
    (directory / "modeling.py").write_text("raise SystemExit('remote code ran')")
    (directory / "pytorch_model.bin").write_bytes(b"a pickle")
    save_file(build_llama_tensors(CONFIG["vocab_size"]), directory / "model.safetensors")
    return directory


def write_config(model, **changes):
    (model / "config.json").write_text(json.dumps(CONFIG | changes))


def run_init(model, *options):
    outcome = run_samebits("init", model, "-o", "recipe.toml", *options)
    assert outcome.exit_code == 0, outcome.stderr
    return RecipeFile.load("recipe.toml").recipe


def keep_only_convert_step(recipe):
    document = tomlkit.parse(Path(recipe).read_text()).unwrap()
    document |= {"steps": {"bf16": document["steps"]["bf16"]}, "gates": {}}
    Path(recipe).write_text(tomlkit.dumps(document))
    return recipe


def test_hub_model_yields_shipped_recipe(tmp_path):
    source = SMOLLM2.inputs["model"]
    assert run_samebits("init", f"hf://{source.hub}@{source.revision}", "-o", tmp_path / "r.toml").exit_code == 0
    replace_in_file(tmp_path / "r.toml", 'type_label_scope = "blocks"', "")
    written = RecipeFile.load(tmp_path / "r.toml")
    assert written.recipe == SMOLLM2.model_copy(update={"name": "smollm2-135m-instruct"})
    assert written.recipe.format == "samebits-recipe/2"
    assert b"# Inputs are pinned by sha256" in written.content


def test_conversion_is_independent_of_directory(model, tmp_path):
    assert run_samebits("init", model, "-o", "recipe.toml", "--llama-cpp", "b10355").exit_code == 0
    pinned = RecipeFile.load("recipe.toml").recipe.inputs["model"]
    assert pinned.path == "models/Tiny-1M-Instruct"
    assert pinned.files == {
        path.name: compute_sha256(path) for path in model.iterdir() if path.suffix not in (".py", ".bin")
    }
    assert run_samebits("reproduce", keep_only_convert_step("recipe.toml"), "--out", "first").exit_code == 3
    fields = gguf.GGUFReader("first/Tiny-1M-Instruct-BF16.gguf").fields
    assert (fields["general.basename"].contents(), fields["general.license"].contents()) == ("Tiny", "mit,apache-2.0")

    moved_directory = model.rename(tmp_path / "Another-Name")
    run_samebits("reproduce", "recipe.toml", "--fresh", "--input", f"model={moved_directory}", "--out", "second")
    assert compute_sha256("first/Tiny-1M-Instruct-BF16.gguf") == compute_sha256("second/Tiny-1M-Instruct-BF16.gguf")


def test_external_directory_is_cached_and_its_path_omitted(model, tmp_path, cache):
    assert run_samebits("init", model, "-o", "release/recipe.toml").exit_code == 0
    written = RecipeFile.load("release")
    assert b"models/" not in written.content
    weights = compute_sha256(model / "model.safetensors")
    shutil.rmtree(model)
    assert compute_sha256(written.recipe.inputs["model"].fetch("model.safetensors", cache)) == weights


def test_rejects_pickle_only_model(model):
    (model / "model.safetensors").unlink()
    outcome = run_samebits("init", model, "-o", "recipe.toml")
    assert (outcome.exit_code, "safetensors" in outcome.stderr, Path("recipe.toml").exists()) == (2, True, False)


def test_rejects_remote_code_model(model):
    remote_code_config = {
        "architectures": ["MyOwn"],
        "model_type": "my-own",
        "auto_map": {"AutoConfig": "modeling.Config"},
    }
    run_samebits("init", model, "-o", "recipe.toml")
    write_config(model, **remote_code_config)
    init_outcome = run_samebits("init", model, "-o", "other.toml")
    assert (init_outcome.exit_code, "auto_map" in init_outcome.stderr) == (2, True)

    run_samebits("pin", "recipe.toml", "model", model)
    outcome = run_samebits("reproduce", keep_only_convert_step("recipe.toml"))
    assert (outcome.exit_code, "auto_map" in outcome.stderr, "remote code ran" in outcome.stderr) == (2, True, False)


def test_rejects_index_that_names_unpinned_weights(model):
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../../other.safetensors"}}')
    run_samebits("init", model, "-o", "recipe.toml")
    outcome = run_samebits("reproduce", keep_only_convert_step("recipe.toml"))
    assert (outcome.exit_code, "../../other.safetensors" in outcome.stderr) == (2, True)


def test_does_not_overwrite_recipe(model):
    Path("recipe.toml").write_text("mine")
    assert (run_samebits("init", model, "-o", "recipe.toml").exit_code, Path("recipe.toml").read_text()) == (2, "mine")


def test_output_directory_gets_default_file_name(model):
    assert run_samebits("init", model, "-o", ".").exit_code == 0
    assert RecipeFile.load("recipe.toml").recipe.name == "tiny-1m-instruct"


def test_unknown_tokenizer_converts_with_pre_tokenizer(model):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][100:]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert run_samebits("init", model, "-o", "recipe.toml").exit_code == 0
    recipe = Path(keep_only_convert_step("recipe.toml"))
    assert "`pre_tokenizer`" in run_samebits("reproduce", recipe, "--out", "out").stderr

    replace_in_file(recipe, 'kind = "convert"', 'kind = "convert"\npre_tokenizer = "smolm"')
    assert "'smollm'" in run_samebits("reproduce", recipe, "--out", "out").stderr

    replace_in_file(recipe, "smolm", "smollm")
    assert run_samebits("reproduce", recipe, "--out", "out").exit_code == 3
    (gguf_path,) = Path("out").glob("*.gguf")
    assert gguf.GGUFReader(gguf_path).fields["tokenizer.ggml.pre"].contents() == "smollm"


def test_unreachable_llama_cpp_source_only_warns(model, tmp_path):
    with serve_directory(tmp_path) as empty_mirror:
        variables = {"SAMEBITS_LLAMA_CPP_MIRROR": empty_mirror, "SAMEBITS_CACHE": tmp_path / "empty"}
        outcome = run_samebits("init", model, "-o", "recipe.toml", "--llama-cpp", "b10353", env=variables)
    assert (outcome.exit_code, "b10353" in outcome.stderr) == (0, True)
    assert RecipeFile.load("recipe.toml").recipe.llama_cpp == "b10353"


@pytest.mark.parametrize(
    ("architectures", "expected_text"), [(["ResNetModel"], "ResNetModel"), (None, "`architectures`")]
)
def test_rejects_unknown_architecture_before_download(model, tmp_path, architectures, expected_text):
    write_config(model, architectures=architectures)
    with serve_loopback_hub(tmp_path / "hf") as hub:
        hub.faults.bare_listing = True
        outcome = run_samebits("init", hub.publish("acme/model", model), "-o", "recipe.toml")
        assert hub.bytes_sent < (model / "model.safetensors").stat().st_size / 2
    assert (outcome.exit_code, expected_text in outcome.stderr, Path("recipe.toml").exists()) == (2, True, False)


def test_encoder_gets_quants_without_gates(model):
    write_config(model, architectures=["BertModel"])
    recipe = run_init(model, "--quant", "Q6_K")
    assert (list(recipe.steps), list(recipe.inputs), recipe.gates) == (
        ["bf16", "q8_0", "q4_k_m", "q6_k"],
        ["model"],
        {},
    )


@pytest.mark.parametrize("context_length", [128, 128.0, "128"], ids=repr)
def test_short_context_keeps_calibration_token_count(model, context_length):
    write_config(model, max_position_embeddings=context_length, time_step_limit=[0, float("inf")])
    steps = run_init(model).steps
    assert (steps["imatrix"].context_length, steps["imatrix"].chunks, steps["reference"].context_length) == (
        128,
        32,
        128,
    )


def test_f16_weights_convert_to_f16(model):
    weights = load_file(model / "model.safetensors")
    save_file({name: values.astype(np.float16) for name, values in weights.items()}, model / "model.safetensors")
    steps = run_init(model).steps
    assert (steps["f16"].type, steps["reference"].model, "bf16" in steps) == ("F16", "f16", False)


def test_extra_quant_is_deduplicated_and_gated(model):
    recipe = run_init(model, "--quant", "q5_k_m", "--quant", "Q5_K_M", "--quant", "Q8_0")
    assert list(recipe.gates) == ["q8_0", "q4_k_m", "iq4_nl", "q5_k_m"]
    step = recipe.steps[recipe.steps[recipe.gates["q5_k_m"].evidence].model]
    assert (step.type, step.imatrix) == ("Q5_K_M", "imatrix")
    assert "'Q6_K'" in run_samebits("init", model, "-o", "other.toml", "--quant", "Q6K").stderr


def test_gpt2_converts_without_masks_or_n_ctx(model):
    sizes = {"n_embd": 32, "n_head": 1, "n_layer": 1, "n_positions": 64, "vocab_size": 49152}
    (model / "config.json").write_text(
        json.dumps({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", **sizes})
    )
    qkv = np.arange(32 * 96, dtype=np.float32).reshape(32, 96)
    masks = {"h.0.attn.bias": np.ones((1, 1, 64, 64), np.float32), "h.0.attn.masked_bias": np.ones(1)}
    weights = {"h.0.attn.c_attn.weight": qkv, "h.0.attn.c_attn.bias": qkv[1].copy()}
    shapes = {"wte": (49152, 32), "wpe": (64, 32), "ln_f": (32,), "h.0.ln_1": (32,), "h.0.ln_2": (32,)}
    shapes |= {"h.0.attn.c_proj": (32, 32), "h.0.mlp.c_fc": (32, 128), "h.0.mlp.c_proj": (128, 32)}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = np.ones(shape, np.float32)
        if name not in ("wte", "wpe"):
            weights[f"{name}.bias"] = np.ones(shape[-1], np.float32)
    save_file(weights | masks, model / "model.safetensors")
    run_init(model)
    replace_in_file(Path("recipe.toml"), 'type = "BF16"', 'type = "F32"')
    assert run_samebits("reproduce", keep_only_convert_step("recipe.toml"), "--out", "out").exit_code == 3
    reader = gguf.GGUFReader("out/Tiny-1M-Instruct-F32.gguf")
    assert {tensor.name: tensor.data.tolist() for tensor in reader.tensors if "attn_qkv" in tensor.name} == {
        "blk.0.attn_qkv.weight": qkv.T.tolist(),
        "blk.0.attn_qkv.bias": qkv[1].tolist(),
    }
    assert reader.fields["gpt2.context_length"].contents() == 64
