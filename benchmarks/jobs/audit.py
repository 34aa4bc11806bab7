"""`audit` of one record, of a thousand, and of a log at two lengths."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import build_api_command, build_cli_command, time_cli
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import Baseline, Row
from benchmarks.timing import time_command
from samebits._verify.records.bakeoff import SCHEMA

_RECORD_COUNT = 1000
_ROUND_COUNT = 100_000
_PARSE_SCRIPT = "import json, sys; [json.load(open(path)) for path in sys.argv[1:]]"


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    with inputs.create_scratch_directory() as directory:
        records = [_write_bakeoff(directory / f"run-{seed}.json", seed) for seed in range(_RECORD_COUNT)]
        for job, command, paths, max_seconds in (
            ("`audit`, one bakeoff record", build_cli_command("audit", records[0]), records[:1], 0.4),
            (f"`audit`, {_RECORD_COUNT:,} of them", build_cli_command("audit", *records), records, 5),
            ("`samebits.audit()` of those", build_api_command("audit", *records), records, 5),
        ):
            baseline = Baseline("`json.load` alone", time_command([sys.executable, "-c", _PARSE_SCRIPT, *paths]))
            yield Row(job, time_command(command), baseline, max_seconds=max_seconds)
        short_timing, long_timing = (
            time_cli("audit", _write_log(directory / f"{round_count}.log", round_count))
            for round_count in (_ROUND_COUNT // 10, _ROUND_COUNT)
        )
    yield Row(
        f"`audit`, a log of {_ROUND_COUNT:,} rounds", long_timing, Baseline("a tenth of that log", short_timing), 11
    )


def _write_bakeoff(path: Path, seed: int) -> Path:
    """Write a record as large as a published one: three context rows, and four checks of three attempts."""
    rng = random.Random(seed)
    usage = {"prompt_tokens": 50, "completion_tokens": 40, "total_tokens": 90}
    budget = {"visible_answer_tokens": 256, "reasoning_headroom_tokens": 0, "max_completion_tokens": 256}
    answer = {"content": "word " * 40, "content_excerpt": "word " * 40, "finish_reason": "stop"}
    grades = {"status": "passed", "failure_class": None, "text_checks": [{"name": "a", "passed": True}] * 3}
    attempts = [
        {"attempt": number, "latency_ms": rng.random(), "usage": usage, "budget": budget} | answer | grades
        for number in (1, 2, 3)
    ]
    counts = {"attempt_count": 3, "pass_count": 3, "pass_rate": 1.0, "required_pass_rate": 1.0}
    check = {"status": "passed", "attempts": attempts, **counts}
    times = sorted(rng.uniform(100, 9000) for _ in range(3))
    targets = [
        {"status": "passed", "ttft_ms": time, "e2e_ms": time + 50, "chars_per_token": 3.0}
        | dict.fromkeys(("target_tokens", "clamped_tokens", "estimated_prompt_tokens"), size)
        | {"usage": {"prompt_tokens": size, "completion_tokens": 8, "total_tokens": size + 8}}
        for size, time in zip((8192, 32768, 65536), times, strict=True)
    ]
    record = {
        "schema": SCHEMA,
        "run_id": "fast-bakeoff-20260901T120000Z",
        "identity": {"model": f"model-{seed}", "started_at": "2026-09-01T12:00:00Z"},
        "evaluation_protocol": {"version": 3, "repetitions": 3, "minimum_comparable_repetitions": 3},
        "context": {"max_model_len": 131072, "cap_tokens": 129984, "targets": targets},
        "timing": {"chat": {"ttft_p50_ms": times[1], "ttft_p95_ms": times[2], "e2e_p50_ms": times[1] + 50}},
        "score_inputs": {"usable_context_tokens": 65536, "intelligence_pass_rate": 1.0},
        "failures": [],
        **{
            name: {"status": "passed", "checks": [check] * count}
            for name, count in (("tool", 1), ("session", 1), ("intelligence", 2))
        },
    }
    path.write_text(json.dumps(record, indent=2), encoding="utf-8")
    return path


def _write_log(path: Path, round_count: int) -> Path:
    rng, batches = random.Random(0), 30 * round_count
    with path.open("w", encoding="utf-8") as log:
        log.write(f"plan: stage a, 1 epochs, {batches} batches, 1 warmup, {batches} cooldown\n")
        for number in range(round_count):
            merged, delay = 30 * (number + 1), rng.randint(1, 99) / 10
            worker_summaries = [f"10 steps {rng.randint(900, 999)} tok/s nll {rng.random():.4f}" for _ in range(3)]
            log.write(
                f"round {number}: {merged}/{batches} "
                f"lr\N{MULTIPLICATION SIGN}{1 - 0.9 * merged / batches:.3f} "
                f"| a {worker_summaries[0]} | b {worker_summaries[1]} | c {worker_summaries[2]} "
                f"| {300 + delay:.1f}s, closed {delay:.1f}s past the deadline\n"
                f"worker 0 round {number}: {worker_summaries[0]} | waited {delay:.1f}s\n"
            )
    return path
