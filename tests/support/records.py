"""Synthetic bakeoff records and cluster logs, whose numbers are computed independently of the code under test."""

import json
import random
import re

from samebits._verify.audit.auditor import audit_records
from samebits._verify.core.codes.audit import AuditCode
from samebits._verify.storage.base import MemorySource
from tests.support.cli import ROOT

SHIPPED_MANIFEST = ROOT / "pinned" / "releases" / "smollm2" / "manifest.json"


def run_audit(record):
    """Audit `record`, which is bytes, text, or data to serialize as JSON."""
    text = record if isinstance(record, str | bytes) else json.dumps(record)
    return audit_records([MemorySource("record", text if isinstance(text, bytes) else text.encode())])


def get_targets(report, status="mismatch"):
    """Return the target, which is a path in the record, of each check with `status`."""
    return [check.target for check in report.checks if check.status == status]


def get_notes(report):
    """Return the notes, except the coverage summary that every report has."""
    return [check for check in report.checks if check.status == "note" and check.code is not AuditCode.COVERAGE]


def get_note_codes(report):
    return [note.code for note in get_notes(report)]


def has_note(report, code, *values):
    """Return whether a note has `code`, and each of `values` as its target or as a token of its message."""
    return any(_matches_note(note, code, *values) for note in get_notes(report))


def assert_notes(report, expected_notes):
    """Assert that the notes match `expected_notes`, each a tuple of the arguments of `has_note`, in order."""
    assert get_note_codes(report) == [code for code, *_ in expected_notes]
    for note, expected in zip(get_notes(report), expected_notes, strict=True):
        assert _matches_note(note, *expected), (note, expected)


def _matches_note(note, code, *values):
    return note.code is code and all(
        value == note.target or re.search(rf"(?<![\w.]){re.escape(value)}(?![.,]?\w)", str(note.actual))
        for value in values
    )


def set_path(data, dotted_path, value):
    """Set the value at the dotted `dotted_path` in `data`. A callable `value` maps the current value."""
    *path, last = _split_path(data, dotted_path)
    container = data
    for key in path:
        container = container[key]
    container[last] = value(container[last]) if callable(value) else value
    return data


def _split_path(data, dotted_path):
    """Split `dotted_path` into keys of `data`. A key, such as a file name, may itself contain dots."""
    first = dotted_path.partition(".")[0]
    if isinstance(data, list):
        key = int(first)
    else:
        key = max((name for name in data if f"{dotted_path}.".startswith(f"{name}.")), key=len, default=first)
    rest = dotted_path[len(str(key)) + 1 :]
    return [key, *_split_path(data[key], rest)] if rest else [key]


def _make_attempt(number, content, failure=None, finish="stop", **fields):
    return {
        "attempt": number,
        "budget": {"max_completion_tokens": 96, "reasoning_headroom_tokens": 32, "visible_answer_tokens": 64},
        "content": content,
        "content_excerpt": content[:200],
        "failure_class": failure,
        "finish_reason": finish,
        "latency_ms": 10.5 + number,
        "reasoning_chars": 0,
        "reasoning_tokens": None,
        "status": "failed" if failure else "passed",
        "usage": {"completion_tokens": 9, "prompt_tokens": 30, "total_tokens": 39},
        **fields,
    }


def _make_check(attempts, passed, status, **fields):
    counts = {"attempt_count": 3, "pass_count": passed, "pass_rate": passed / 3, "required_pass_rate": 0.6}
    return {"attempts": attempts, **counts, "status": status, **fields}


def _make_context_row(target, clamped, ratio, prompt_tokens, first_token, **fields):
    return {
        "attempted_context_tokens": clamped,
        "chars_per_token": ratio,
        "clamped_tokens": clamped,
        "e2e_ms": first_token + 50,
        "estimated_prompt_tokens": clamped,
        "output_tokens": 8,
        "status": "passed",
        "target_tokens": target,
        "ttft_ms": first_token,
        "usage": {"completion_tokens": 8, "prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens + 8},
        **fields,
    }


def make_bakeoff():
    """Return a protocol 3 record with nearest-rank percentiles and one failure of most kinds."""

    def make_city_check(passed):
        return {"text_checks": [{"name": "city", "passed": passed, "contains_any": ["Oslo", "Christiania"]}]}

    call = {"arguments": {"shelf": "7"}, "tool_call_count": 1, "valid_tool_call_count": 1, "validation_errors": []}
    failed_request = {"attempt": 3, "error": "HTTP 503", "failure_class": "request_error", "status": "failed"}
    calls = [*(_make_attempt(n, "", finish="tool_calls", **call) for n in (1, 2)), failed_request]
    answers = [
        _make_attempt(1, "It is Oslo.", **make_city_check(True)),
        _make_attempt(2, "Bergen.", "deterministic_check_failed", **make_city_check(False)),
        _make_attempt(3, "", "reasoning_budget_exhausted", "length", reasoning_chars=310, **make_city_check(False)),
    ]
    truncated_attempts = [
        _make_attempt(n, "Oslo, " * 50, "visible_answer_budget_exhausted", "length", **make_city_check(True))
        for n in (1, 2, 3)
    ]
    failed_row = {"target_tokens": 6000, "clamped_tokens": 6000, "status": "failed", "error": "timed out"}
    record = {
        "context": {
            "cap_tokens": 7104,
            "max_model_len": 8192,
            # 1000 x 3.0 / 750 = 4.0, 2000 x 4.0 / 2500 = 3.2, and 4000 x 3.2 / 4096 = 3.125.
            "targets": [
                _make_context_row(1000, 1000, 3.0, 750, 110.0),
                _make_context_row(2000, 2000, 4.0, 2500, 420.0),
                _make_context_row(4000, 4000, 3.2, 4096, 330.0),
                failed_row,
                _make_context_row(8192, 7104, 3.125, 7000, 940.0),
            ],
        },
        "evaluation_protocol": {
            "minimum_comparable_repetitions": 3,
            "minimum_pass_rate": 0.6,
            "reasoning_headroom_tokens": 32,
            "repetitions": 3,
            "version": 3,
            "visible_answer_tokens": 64,
        },
        "failures": [
            {"suite": "context", "target_tokens": 6000},
            {"suite": "intelligence", "prompt_id": "capital", "pass_rate": 1 / 3},
            {"suite": "brevity", "eval_id": "short", "failure_classes": ["visible_answer_budget_exhausted"]},
        ],
        "identity": {"model": "twig", "started_at": "2026-09-03T08:05:09Z"},
        "intelligence": {
            "checks": [
                _make_check(answers, 1, "failed", id="capital"),
                _make_check(
                    [_make_attempt(n, "Oslo", **make_city_check(True)) for n in (1, 2, 3)], 3, "passed", id="harbour"
                ),
            ],
            "status": "failed",
        },
        "run_id": "fast-bakeoff-20260903T080509Z",
        "schema": "anvil-serving.fast-tier-bakeoff/v1",
        "score_inputs": {
            "e2e_p50_ms": 380.0,
            "intelligence_pass_rate": 0.5,
            "session_recall_passed": True,
            "tool_call_passed": True,
            "ttft_p50_ms": 330.0,
            "usable_context_tokens": 8192,
        },
        "session": {
            "checks": [_make_check([_make_attempt(n, "ELM-4", expected="ELM-4") for n in (1, 2, 3)], 3, "passed")],
            "status": "passed",
        },
        "suites": {
            "brevity": {"checks": [_make_check(truncated_attempts, 0, "failed", id="short")], "status": "failed"}
        },
        "thinking": {"mode": "default"},
        "timing": {
            "chat": {"e2e_p50_ms": 380.0, "e2e_p95_ms": 990.0, "output_tokens": 32, "ttft_p50_ms": 330.0},
            "wall_ms": 4000.5,
        },
        "tool": {"checks": [_make_check(calls, 2, "passed", expected_arguments={"shelf": "7"})], "status": "passed"},
        "voice": {"status": "not_run", "total_turn_latency_ms": None},
    }
    return json.loads(json.dumps(record))


def make_legacy_bakeoff():
    """Return a record without protocol, attempts or calibration. Its p50 of four samples is the third."""
    record = make_bakeoff()
    for key in ("evaluation_protocol", "suites", "thinking"):
        del record[key]
    for row in record["context"]["targets"]:
        row.pop("chars_per_token", None)
    graded = {"content_excerpt": "Bergen.", "text_checks": [{"name": "city", "passed": False}]}
    record |= {
        "identity": {"model": "twig", "started_at": "2026-06-30T23:59:01Z"},
        "run_id": "fast-bakeoff-20260630T235901Z",
        "failures": [record["failures"][0], {"suite": "tool"}, {"suite": "intelligence", "prompt_id": "capital"}],
        "intelligence": {"checks": [{"id": "capital", **graded, "status": "failed"}], "status": "failed"},
        "session": {
            "checks": [{"content_excerpt": "ELM-4", "expected": "ELM-4", "status": "passed"}],
            "status": "passed",
        },
        "tool": {"checks": [{"error": "connection reset", "status": "failed"}], "status": "failed"},
    }
    medians = {"e2e_p50_ms": 470.0, "ttft_p50_ms": 420.0}
    record["timing"]["chat"] |= medians
    record["score_inputs"] |= {**medians, "intelligence_pass_rate": 0.0, "tool_call_passed": False}
    return record


def make_cluster_log(rounds=8, *, start=0, worker_first=False, extra_fields=False, deadline=60):
    """Return a log in which each round merges 100 batches and every third round is validated.

    Worker `oak` leaves in the second-to-last round.
    """
    rng, batches = random.Random(1), 100 * rounds
    warmup, cooldown = batches // 4, batches // 2
    lines = [
        'corpus: 900 train rows, 90 val rows, suites ["sums", "names", "dates"] (2s)',
        f"plan: stage a, 2 epochs, {batches} batches, {warmup} warmup, {cooldown} cooldown",
        *[f"resume: round {start}, {100 * start} of {batches} batches merged"] * bool(start),
        f"cluster: oak (192.0.2.7:4001) joins round {start} as worker 1 (Cpu, BF16)",
        f"worker 0 (elm): joined round {start}",
    ]
    for number in range(start, rounds):
        merged, is_single_worker = 100 * (number + 1), number >= rounds - 2
        if number == rounds - 2:
            lines.append("cluster: oak left; requeued 17 batches")
        rate = min(1, (merged + 1) / warmup, 0.1 + 0.9 * (batches - merged) / cooldown)
        steps, speed, loss = (
            100 if is_single_worker else rng.randint(55, 75),
            rng.randint(800, 900),
            rng.uniform(1, 3),
        )
        extra_metrics = f" aux {rng.random():.3f} grad -1.5e-3" * extra_fields
        entries = [f"elm {steps} steps {speed} tok/s nll {loss:.4f}{extra_metrics}"]
        entries += [f"oak {100 - steps} steps 410 tok/s nll {loss + 0.1:.4f}{extra_metrics}"] * (not is_single_worker)
        overrun = 14.0 if number % 3 == 0 and number > start else 2.0
        seconds, overrun = (deadline + overrun, overrun) if number < rounds - 1 else (deadline / 2, 0.0)
        sections = [
            f"round {number}: {merged}/{batches} lr\N{MULTIPLICATION SIGN}{rate:.3f} eta 3m",
            *entries,
            *["replay 12 steps of 40"] * extra_fields,
            f"{seconds:.1f}s, closed {overrun:.1f}s past the deadline, outer step 0.1s",
            *["drift 0.02"] * extra_fields,
        ]
        worker_line = (
            f"worker 0 round {number}: {steps} steps {speed} tok/s (950 padded) nll {loss:.4f}{extra_metrics} gpu 90%"
        )
        pair = [" | ".join(sections), f"{worker_line} | delta sent 0.1s, waited {overrun:.1f}s, update 0.0s"]
        lines += reversed(pair) if worker_first else pair
        if number % 3 == 2:
            accuracy = 0.7 if number == 2 else 0.6
            lines += [
                f"val @{merged}: sums {accuracy:.3f}/0.912  names 0.500/1.204",
                f"saved run at {merged} batches, 0 epochs",
            ]
    return "\n".join(lines) + "\n"
