"""A small synthetic release with a manifest in Kvist's format.

The `gguf` package writes the model and llama.cpp quantizes it. Each number is read from those files or is a
literal, so none comes from the code under test.
"""

import json
import subprocess
from collections import Counter

import gguf
import numpy as np
from safetensors.numpy import save_file

from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.gguf.reorder import reorder_gguf
from tests.support.models import compute_sha256, save_gguf, write_text

HIDDEN, FFN, HEADS, KV_HEADS, LAYERS, HEAD_SIZE, VOCABULARY = 96, 256, 8, 2, 8, 32, 320
BF16, Q8_0, Q5_0_MIX, IQ4_NL_MIX = (f"Twig-{kind}.gguf" for kind in ("BF16", "Q8_0", "Q5_0-mix", "IQ4_NL-mix"))


def write_muse(path, hidden=HIDDEN):
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "muse-glimmer")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_quantization_version(2)
    writer.add_context_length(512)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(FFN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_sliding_window(64)
    writer.add_sliding_window_pattern(4)
    writer.add_logit_scale(1.0)
    writer.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list(tokens + [f"<spare{number}>" for number in range(VOCABULARY - len(tokens))])
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[5] * (VOCABULARY - len(tokens))])

    def add_tensor(name, *shape):
        values = (rng.normal(size=shape) / shape[-1] ** 0.5).astype(np.float32)
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", values + 1)
        else:
            kind = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    block = {
        **dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (hidden,)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD_SIZE,)),
        **dict.fromkeys(["attn_q", "attn_gate"], (queries, hidden)),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, hidden)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (FFN, hidden)),
        "attn_output": (hidden, queries),
        "ffn_down": (hidden, FFN),
    }
    add_tensor("token_embd", VOCABULARY, hidden)
    for layer in range(LAYERS):
        for name, shape in block.items():
            add_tensor(f"blk.{layer}.{name}", *shape)
    add_tensor("output_norm", hidden)
    add_tensor("output", VOCABULARY, hidden)
    save_gguf(writer)
    return path


def run_llama_program(toolchain, directory, program, *arguments):
    path = toolchain.provide(ToolRequirements(programs=(program,))).programs[program]
    process = subprocess.run([path, *map(str, arguments)], cwd=directory, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stderr[-2000:]


def count_tensor_types(path):
    """Return the tensor count and the byte count of each type."""
    counts, sizes = Counter(), Counter()
    for tensor in gguf.GGUFReader(path).tensors:
        counts[tensor.tensor_type.name] += 1
        sizes[tensor.tensor_type.name] += int(tensor.n_bytes)
    return counts, sizes


def write_kvist_release(directory, toolchain):
    """Write the release to `directory`, and return the path of its manifest."""
    directory.mkdir(exist_ok=True)
    save_file({"weight": np.arange(12, dtype=np.float32)}, directory / "model-00000.safetensors")
    write_muse(directory / BF16)
    write_text(directory / "calibration.txt", lines=10)

    def quantize_model(name, kind, *options):
        run_llama_program(toolchain, directory, "llama-quantize", *options, BF16, "unordered", kind, 1)
        reorder_gguf(directory / "unordered", directory / name, directory / BF16)
        (directory / "unordered").unlink()

    quantize_model(Q8_0, "Q8_0")
    quantize_model(Q5_0_MIX, "Q4_K_M")
    flags = "-c 64 --chunks 2 -t 1 --process-output"
    run_llama_program(
        toolchain, directory, "llama-imatrix", "-m", Q8_0, "-f", "calibration.txt", "-o", "imatrix.gguf", *flags.split()
    )
    overrides = ["ffn_down=IQ3_S", "attn_output=IQ3_S", "weight=IQ4_NL"]
    quantize_model(
        IQ4_NL_MIX,
        "IQ4_NL",
        "--imatrix",
        "imatrix.gguf",
        *(argument for override in overrides for argument in ("--tensor-type", override)),
    )

    files = {
        name: {"sha256": compute_sha256(directory / name), "bytes": (directory / name).stat().st_size}
        for name in (BF16, Q8_0, Q5_0_MIX, IQ4_NL_MIX)
    }
    counts, sizes = count_tensor_types(directory / IQ4_NL_MIX)
    files[Q5_0_MIX]["note"] = "requested as llama.cpp Q4_K_M, of which few blocks fit rows of 96"
    files[IQ4_NL_MIX] |= {
        "note": "IQ3_S on ffn_down and attn_output, IQ4_NL on every other matrix",
        "types": dict(counts),
        "share_by_type": {kind: round(size / sizes.total(), 4) for kind, size in sizes.items()},
        "imatrix": {
            "model": f"{Q8_0} (sha256 {files[Q8_0]['sha256']})",
            "chunks": 2,
            "ctx": 64,
            "flags": flags,
            "imatrix_sha256": compute_sha256(directory / "imatrix.gguf"),
        },
        "fidelity_vs_bf16": {
            "positions_scored": 400,
            "mean_kld": 0.0713,
            "top1_agreement_pct": 91.25,
            "top1_margin_qualified_pct": 98.5,
            "mean_top8_overlap": 0.905,
            "verdict": "FAIL",
        },
    }
    record = {
        "artifact": "Twig",
        "artifact_files": {
            "safetensors": {"model-00000.safetensors": compute_sha256(directory / "model-00000.safetensors")},
            "gguf": files,
            "layout": "both of the two files are in block order: token_embd, blk.0..7, output_norm, output",
        },
        **_PRUNING_SECTIONS,
        **_TRAINING_SECTIONS,
        "measured": _MEASURED_SECTION,
    }
    (manifest := directory / "twig.json").write_text(json.dumps(record, indent=1))
    return manifest


_PRUNING_SECTIONS = {
    "parent": {
        "repo": "example/Branch",
        "revision": "b" * 40,
        "files_sha256": {"model.safetensors": "c" * 64},
        "parameters_total": 3_010_560,
        "parameters_language_model": 2_969_728,
        "parameters_vision": 40_832,
    },
    "pruning": {
        "calibration": "4 x 64 = 256 tokens",
        "widths": {"hidden": [128, 96], "ffn": [512, 256], "heads": [12, 8], "kv_heads": [2, 2], "layers": [8, 8]},
        # 8 x 128 x (1152 + 128 + 1536 + 4) + 128, and 8 x 96 x (768 + 128 + 768 + 4) + 96.
        "parameters": {
            "embedding": [40_960, 30_720],
            "blocks": [2_887_808, 1_281_120],
            "lm_head": [40_960, 30_720],
            "total": [2_969_728, 1_342_560],
        },
        "fraction_of_language_model_kept": 0.4521,
        "vision_encoder": "dropped (0 of 40832 parameters)",
    },
}


def _make_segment(run, resume, steps, general, policy, seconds, **fields):
    counts = {"general_steps": general, "policy_steps": policy, "general_positions": general * 126}
    return {
        "run": run,
        "resume": resume,
        "steps": steps,
        **counts,
        "policy_loss_positions": 37 * policy,
        "wall_seconds": seconds,
        "trainer_sha256": "d" * 64,
        **fields,
    }


_TRAINING_SECTIONS = {
    "general_kd": {
        "resume_chain": "pruned -> kd/checkpoint-00300",
        "steps": 300,
        "windows_per_step": 2,
        "predicted_positions_per_window": 63,
        "tokens": 37_800,
        "seed": 7,
        "corpus": {"sequences": 2400, "seq_len": 64, "tokens": 153_600, "fraction_used": 0.25},
    },
    "envelope": {
        "resume": "kd/checkpoint-00300, with its optimizer state",
        "steps_budgeted": 100,
        "steps_run": 80,
        "checkpoint_released": "checkpoint-00080",
        "run_released": "third",
        "segments": [
            _make_segment("first", "kd/checkpoint-00300", [1, 20], 10, 10, 41.5, note="gated, and failed E1"),
            _make_segment("second", "first/checkpoint-00020", [21, 51], 20, 11, 60.2, general_per_policy=2),
            _make_segment("third", "second/checkpoint-00051", [52, 80], 22, 7, 58.3, general_per_policy=3),
        ],
        "general_steps": "2 general windows x 64 tokens",
        "general_tokens": 6552,
        "policy_loss_positions": 1036,
        "mean_step_seconds": 1.7,
        "wall_seconds": 160.0,
        "trainer_sha256": f"{'d' * 64} (of the last segment)",
    },
}


def _make_score(kld, top1, margin_q, **fields):
    return {"mean_kld": kld, "top1": top1 / 1024, "margin_q": margin_q / 1024, "top8": 0.5, **fields}


_MEASURED_SECTION = {
    "k_gates": {
        "instrument": "16 held-out windows, 1024 positions",
        "K1_pruned": _make_score(2.5, 401, 455, rule="top1 >= 0.20", verdict="PASS"),
        "K2_half": _make_score(1.1, 700, 760, rule="mean_kld <= 1.25 (half of K1)", verdict="PASS"),
        "read_later": _make_score(0.9, 750, 801),
        "K3_end": _make_score(0.7, 811, 871, rule="margin_q >= 0.80 for a model release", verdict="PASS"),
    },
    "envelope_gate": {
        "E4_retention": _make_score(0.72, 805, 869, rule="mean_kld <= 0.770 and margin_q >= 0.80", verdict="pass"),
        "E3_closed_loop": {
            "task_set": "40 tasks",
            "n_tasks": 40,
            "reference": {"success_n": 38},
            "control": {"success_n": 4},
            "treated": {"success_n": 36},
            "rule": "treated >= control + 15 points and treated >= 0.9 x reference",
            "min_required_n": 35,
            "verdict": "pass",
        },
        "E1_E2_E5": {
            "reference": {"scored": 50, "E1": [50, 50], "E2": [20, 20], "E5": [1, 50]},
            "control": {"scored": 400, "E1": [12, 400], "E2": [1, 9], "E5": [300, 400]},
            "treated": {"scored": 400, "E1": [400, 400], "E2": [150, 150], "E5": [8, 400]},
            "rules": {
                "E1": "well formed >= 0.98 of scored and strictly above the control",
                "E2": "valid >= 0.95 of calls; keys are known (holds by construction)",
                "E5": "loop rate <= control's and <= reference's + 5 points",
            },
            "verdicts": {"E1": "pass", "E2": "pass", "E5": "pass"},
        },
        "outcome": "all five arms pass",
    },
    "gguf_fidelity_vs_own_bf16": {
        "instrument": "figures made up for the tests, bar KLD <= 0.05 and margin-q >= 97%",
        "positions": "400",
        "Q8_0": {"mean_kld": "0.0002", "top1_pct": "99.75%", "margin_q_pct": "100.00%", "verdict": "PASS"},
    },
}
