"""The `text` and `corpus` steps on 1 GB of JSON Lines, against a minimal script."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.commands import build_cli_command
from benchmarks.inputs import BenchmarkInputs, warm_page_cache
from benchmarks.table import LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES, Baseline, Row
from benchmarks.timing import time_command
from samebits._pinned.runtime.process import Command
from samebits._pinned.toolchain.provider import ToolRequirements

_CORPUS_BYTES, _SEQUENCE_LENGTH, _SEQUENCE_COUNT = 1_000_000_000, 1024, 4096
_FILE_NAME = "documents.jsonl"
_BASELINE_SCRIPT = """
import hashlib, itertools, json, sys
path, token_count = sys.argv[1], int(sys.argv[2])
hashlib.file_digest(open(path, "rb"), "sha256")
for line in open(path, encoding="utf-8"):
    hashlib.sha256(json.loads(line)["text"].encode()).digest()
if token_count:
    import tokenizers
    tokenizer, lines = tokenizers.Tokenizer.from_file(sys.argv[3]), open(path, encoding="utf-8")
    while token_count > 0:
        texts = [json.loads(line)["text"] for line in itertools.islice(lines, 256)]
        token_count -= sum(len(encoding.ids) for encoding in tokenizer.encode_batch_fast(texts))
"""


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    documents = inputs.get_or_create_directory(
        "corpus", lambda directory: _write_documents(directory / _FILE_NAME, inputs)
    )
    libraries = inputs.toolchain.provide(ToolRequirements(environments=("converter",))).environments.values()
    baseline_command: Command = [
        "env",
        f"PYTHONPATH={os.pathsep.join(map(str, libraries))}",
        sys.executable,
        "-Sc",
        _BASELINE_SCRIPT,
    ]
    baseline_command = [*baseline_command, warm_page_cache(documents / _FILE_NAME)]
    with inputs.create_scratch_directory() as directory:
        model = inputs.copy_smollm2_weights(directory / "model")
        (model / "model.safetensors").unlink()

        def prepare_build_command(kind: str, **step: object) -> Command:
            steps = {kind: {"kind": kind, "format": "jsonl", "seed": 1, **step}}
            recipe = inputs.write_recipe(directory / kind, {"documents": documents, "model": model}, steps)
            return build_cli_command("reproduce", recipe, "--out", recipe.with_name("out"), "--fresh")

        timing = time_command(prepare_build_command("text", corpus="documents"), exit_code=3)
        baseline = Baseline("hashing the file, and parsing and hashing each line", time_command([*baseline_command, 0]))
        yield Row("a `text` step on 1 GB", timing, baseline, LOWER_BOUND_RATIO, MAX_STREAMING_MEGABYTES)

        sizes = {"sequence_length": _SEQUENCE_LENGTH, "held_out_sequences": 16, "train_sequences": _SEQUENCE_COUNT}
        timing = time_command(
            prepare_build_command("corpus", documents="documents", tokenizer="model", **sizes), exit_code=3
        )
        baseline = Baseline(
            "the same, and tokenizing as many",
            time_command([*baseline_command, _SEQUENCE_LENGTH * _SEQUENCE_COUNT, model / "tokenizer.json"]),
        )
        yield Row(
            f"a `corpus` step that draws {_SEQUENCE_LENGTH * _SEQUENCE_COUNT / 1e6:.0f}M tokens from it",
            timing,
            baseline,
            LOWER_BOUND_RATIO,
        )


def _write_documents(path: Path, inputs: BenchmarkInputs) -> None:
    """Write documents that each consist of a random number of random phrases from a real text."""
    words, rng = inputs.get_smollm2_text("calibration.txt").read_text("utf-8").split(), np.random.default_rng(0)
    phrases = [" ".join(words[index : index + 6]) for index in range(len(words))]
    with path.open("w", encoding="utf-8") as stream:
        while stream.tell() < _CORPUS_BYTES:
            indices = rng.integers(len(phrases), size=rng.integers(5, 150)).tolist()
            stream.write(json.dumps({"text": " ".join(phrases[index] for index in indices)}) + "\n")
