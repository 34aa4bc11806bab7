"""Checks the shipped smollm2 release against its manifest and against independent tools."""

import json
import os
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

from samebits._pinned.runtime.process import count_usable_cores
from samebits._pinned.toolchain.provider import ToolRequirements
from samebits._reproduce.engine.store import Store
from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile
from samebits._verify.evaluation.fidelity import evaluator
from samebits._verify.evaluation.fidelity.logits import compare_logits
from samebits._verify.inference import llama_cpp
from samebits._verify.inference import server as serving
from tests.support.chat import run_bakeoff_command
from tests.support.cli import run_samebits
from tests.support.prerequisites import require_peer_program

# The outputs of the stock converter and llama-quantize, identical for gcc, zig and conda-forge builds.
REFERENCE_DIGESTS = {
    "bf16": "6f96bdb08a3d3499511aeb9771f40fc7391948a6d3a58214cac8aafd9d59437c",
    "q8_0": "264a7af145e158b1825f5562ab9ea654f2f1b33a348d9a17c376da04a323012d",
    "q4_k_m": "4abade0d5f0aef0bad999c0008d6a93fcf01b2ff68a133540992ac78039bb285",
}
TYPES = ["BF16", "Q8_0", "Q5_0-mix", "IQ4_NL-mix"]
TRANSFORMERS_SCRIPT = """
import json, sys, numpy, torch, transformers
model_directory, text, target = sys.argv[1:]
tokens = transformers.AutoTokenizer.from_pretrained(model_directory)(open(text).read())["input_ids"][:512]
model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
with torch.no_grad():
    numpy.savez(target, tokens=tokens, logits=model(torch.tensor([tokens])).logits[0].numpy())
"""


class BuiltRelease:
    def __init__(self, output_directory, toolchain):
        self.output_directory, self.cache = output_directory, toolchain.cache
        self.outcome = run_samebits(
            "reproduce", "--out", output_directory, "--json", env={"SAMEBITS_CACHE": self.cache.root}
        )
        self.manifest = json.loads((output_directory / "manifest.json").read_text())
        self.evaluator = evaluator.FidelityEvaluator(toolchain.provide(llama_cpp.TOOL_REQUIREMENTS), threads=2)

    def get_model_path(self, quant_type):
        return self.output_directory / f"SmolLM2-135M-Instruct-{quant_type}.gguf"

    def get_text_path(self, name):
        return Store(self.cache).get_path(self.manifest["steps"]["text"]["outputs"][f"{name}.txt"])

    def compute_logits(self, quant_type, tokens):
        return np.stack(
            [
                np.frombuffer(row, "f4")
                for row in self.evaluator.iter_logits(self.get_model_path(quant_type), tokens, 512, 128)
            ]
        )


@pytest.fixture(scope="module")
def built_release(tmp_path_factory, toolchain):
    return BuiltRelease(tmp_path_factory.mktemp("smollm2"), toolchain)


def test_rebuild_matches_committed_manifest(built_release):
    assert (built_release.outcome.exit_code, built_release.outcome.get_checks("mismatch")) == (0, [])
    assert run_samebits("verify", built_release.output_directory / "manifest.json").exit_code == 0
    assert {name: gate["verdict"] for name, gate in built_release.manifest["gates"].items()} == {
        "q8_0": "PASS",
        "q4_k_m": "FAIL",
        "iq4_nl": "FAIL",
    }


def test_committed_evidence_matches_manifest():
    outcome = run_samebits("verify", BUNDLED_RELEASES / "smollm2" / "manifest.json", "--json")
    assert (outcome.exit_code, outcome.get_checks("mismatch")) == (3, [])
    assert outcome.get_codes("unchecked") == {
        (f"SmolLM2-135M-Instruct-{quant_type}.gguf", "file.presence") for quant_type in TYPES
    }


def test_digests_before_reordering_match_reference(built_release):
    steps = built_release.manifest["steps"]
    assert {name: steps[name]["facts"]["sha256_before_reordering"] for name in REFERENCE_DIGESTS} == REFERENCE_DIGESTS


def test_mix_has_expected_types_and_block_order(built_release):
    tensors = gguf.GGUFReader(built_release.get_model_path("IQ4_NL-mix")).tensors
    assert (tensors[0].name, tensors[-1].name) == ("token_embd.weight", "output_norm.weight")
    assert [int(tensor.name.split(".")[1]) for tensor in tensors[1:-1]] == [
        block for block in range(30) for _ in range(9)
    ]
    for tensor in tensors:
        expected = "F32" if "norm" in tensor.name else "IQ3_S" if "ffn_down" in tensor.name else "IQ4_NL"
        assert tensor.tensor_type.name == expected


@pytest.mark.parametrize("quant_type", TYPES)
def test_independent_llama_cpp_runs_model(built_release, quant_type):
    command = [
        require_peer_program("llama-simple"),
        "-m",
        built_release.get_model_path(quant_type),
        "-n",
        "8",
        "The capital of France is",
    ]
    assert "Paris" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_metrics_match_transformers_logits(built_release, toolchain, tmp_path):
    source = RecipeFile.load("smollm2").recipe.inputs["model"]
    for name in source.files:
        (tmp_path / name).symlink_to(source.fetch(name, built_release.cache))
    environment = toolchain.provide(ToolRequirements(environments=("converter",))).environments["converter"]
    command = [
        sys.executable,
        "-SPc",
        TRANSFORMERS_SCRIPT,
        tmp_path,
        built_release.get_text_path("held-out"),
        tmp_path / "reference.npz",
    ]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(environment)}, check=True)
    with np.load(tmp_path / "reference.npz") as archive:
        tokens, reference = archive["tokens"].tolist(), archive["logits"]
    evidence = json.loads((built_release.output_directory / "evidence/fidelity-iq4_nl.json").read_text())
    assert [position[0] for position in evidence["positions"]] == tokens

    # An independent implementation of the metrics, on whole matrices.
    p, q = (
        logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for logits in (built_release.compute_logits("IQ4_NL-mix", tokens).astype("f8"), reference.astype("f8"))
    )
    rows = np.arange(len(tokens))
    top_ids = [np.argpartition(-logits, 8, axis=1)[:, :8] for logits in (p, q)]
    expected = {
        "positions": 512,
        "mean_kld": (np.exp(p) * (p - q)).sum(axis=1).mean(),
        "top1": (p.argmax(axis=1) == q.argmax(axis=1)).mean(),
        "margin_q": (q.max(axis=1) - q[rows, p.argmax(axis=1)] <= 0.5).mean(),
        "top8": np.mean(
            [
                len(set(variant_ids) & set(reference_ids)) / 8
                for variant_ids, reference_ids in zip(*top_ids, strict=True)
            ]
        ),
    }
    assert built_release.manifest["gates"]["iq4_nl"]["metrics"] == pytest.approx(expected, rel=0.015)


def test_kl_divergence_matches_llama_perplexity(built_release, toolchain, tmp_path):
    program = toolchain.provide(ToolRequirements(programs=("llama-perplexity",))).programs["llama-perplexity"]
    common = [
        program,
        "-c",
        "512",
        "-b",
        "512",
        "--chunks",
        "1",
        "-fa",
        "off",
        "--kl-divergence-base",
        tmp_path / "base",
    ]
    subprocess.run(
        [*common, "-m", built_release.get_model_path("BF16"), "-f", built_release.get_text_path("calibration")],
        check=True,
        capture_output=True,
    )
    completed = subprocess.run(
        [*common, "-m", built_release.get_model_path("Q5_0-mix"), "--kl-divergence"], capture_output=True, text=True
    )
    expected_kld = float(re.search(r"Mean +KLD: +([\d.]+)", completed.stdout + completed.stderr)[1])

    tokens = built_release.evaluator.tokenize(
        built_release.get_model_path("BF16"), built_release.get_text_path("calibration"), 512, 512
    )
    reference, variant = (
        built_release.compute_logits("BF16", tokens),
        built_release.compute_logits("Q5_0-mix", tokens),
    )
    # llama-perplexity scores the second half of a window, except the last token, as KL(reference || variant).
    actual_kld = np.mean([compare_logits(0, reference[index], variant[index]).kld for index in range(256, 511)])
    assert actual_kld == pytest.approx(expected_kld, rel=0.01)


@pytest.mark.parametrize("build", ["pinned", pytest.param("conda-forge", marks=pytest.mark.slow)])
def test_served_model_passes_chat_and_fails_tool_use(built_release, toolchain, tmp_path, build):
    tools = toolchain.provide(serving.TOOL_REQUIREMENTS)
    if build != "pinned":
        other = require_peer_program(serving.PROGRAM).absolute()
        tools = tools.model_copy(update={"programs": {serving.PROGRAM: other}, "support_paths": [other.parents[1]]})
    short_run_options = ("--repetitions", 1, "--visible-answer-tokens", 32, "--reasoning-headroom-tokens", 0)
    with serving.serve_model(
        tools, built_release.get_model_path("Q8_0"), context=2048, threads=count_usable_cores()
    ) as server:
        suite_options = ("--suites", "chat,tool,context", "--context-targets", 256)
        outcome, record = run_bakeoff_command(
            server.url, tmp_path, *suite_options, *short_run_options, env={"SAMEBITS_API_KEY": server.key}
        )

    assert (outcome.exit_code, record["tool"]["pass_rate"], record["context"]["max_model_len"]) == (1, 0, 2048)
    assert ("chat", "bakeoff.question", "ends_its_turn") in outcome.get_targets("ok")
    assert 128 < record["context"]["targets"][0]["prompt_tokens"] <= 256
