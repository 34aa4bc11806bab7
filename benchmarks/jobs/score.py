"""`score` of SmolLM2's quants, against llama-perplexity on the same number of scored positions."""

from array import array
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import time_cli
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import LOWER_BOUND_RATIO, PEER_RATIO, Baseline, Row
from benchmarks.timing import time_command
from samebits._pinned.runtime.process import Command, count_usable_cores
from samebits._verify.evaluation.fidelity.evaluator import DEFAULT_BATCH_SIZE, DEFAULT_CONTEXT_LENGTH, FidelityEvaluator
from samebits._verify.inference.llama_cpp import PROGRAM, TOOL_REQUIREMENTS

_POSITIONS_PER_CHUNK = 255


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    reference, *quants = sorted(inputs.smollm2_directory.glob("*.gguf"))
    q8_0 = [path for path in quants if path.stem.endswith("Q8_0")]
    with inputs.create_scratch_directory() as directory:
        (text := directory / "text.txt").write_bytes(inputs.get_smollm2_text("calibration.txt").read_bytes() * 4)
        for label, models, chunk_count in (("a Q8_0", q8_0, 2), ("three quants", quants, 2), ("a Q8_0", q8_0, 20)):
            positions = chunk_count * _POSITIONS_PER_CHUNK
            timing = time_cli("score", *models, "--reference", reference, "--text", text, "--positions", positions)
            peer: Command = [
                *(inputs.provide_program("llama-perplexity"), "--ctx-size", 512, "--chunks", chunk_count),
                *("--threads", count_usable_cores(), "--kl-divergence-base", directory / "logits", "--model"),
            ]
            peer_timing = time_command([*peer, reference, "--file", text])
            peer_timing = sum((time_command([*peer, model, "--kl-divergence"]) for model in models), peer_timing)
            baseline = Baseline(f"llama-perplexity, {1 + len(models)} passes", peer_timing)
            yield Row(f"`score` of {label}, {positions:,} positions", timing, baseline, PEER_RATIO)
            if chunk_count == 2 and len(models) == 1:
                lower_bound = _time_inference(inputs, [reference, *models], text, positions)
                yield Row(f"`score` of {label}, {positions:,} positions", timing, lower_bound, LOWER_BOUND_RATIO)


def _time_inference(inputs: BenchmarkInputs, models: list[Path], text: Path, positions: int) -> Baseline:
    """Time both models concurrently, with their logits discarded."""
    tools = inputs.toolchain.provide(TOOL_REQUIREMENTS)
    tokens = FidelityEvaluator(tools, 1).tokenize(models[0], text, positions, DEFAULT_CONTEXT_LENGTH)
    (tokens_path := text.with_suffix(".tokens")).write_bytes(array("i", tokens).tobytes())
    settings = f"{DEFAULT_CONTEXT_LENGTH} {DEFAULT_BATCH_SIZE} {max(1, count_usable_cores() // 2)} 0"
    script = f'"$0" logits "$2" {settings} <"$1" & "$0" logits "$3" {settings} <"$1" && wait $!'
    command: Command = ["sh", "-c", f"exec >/dev/null; {script}", tools.programs[PROGRAM], tokens_path, *models]
    return Baseline("llama.cpp evaluating both, and nothing else", time_command(command))
