"""Build the record of a run: the published format, extended with samebits' fields."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from samebits._pinned import __version__
from samebits._pinned.common.digests import compute_json_sha256
from samebits._verify.evaluation.bakeoff.context_sweep import ContextProbe
from samebits._verify.evaluation.bakeoff.responses import grade_response
from samebits._verify.evaluation.bakeoff.run import VOICE_FIELDS, BakeoffRun
from samebits._verify.evaluation.bakeoff.settings import BUILTIN_SUITES, BakeoffSettings
from samebits._verify.evaluation.bakeoff.suites import Question, Suite
from samebits._verify.evaluation.bakeoff.thinking import build_thinking_section
from samebits._verify.evaluation.intervals import compute_wilson_interval
from samebits._verify.records import bakeoff
from samebits._verify.records.bakeoff import FAILED, NOT_RUN, PASSED, ChatResponse, compute_nearest_rank_percentile

Fields = dict[str, Any]
_UNFINISHED = "unfinished"
_MIN_COMPARABLE_REPETITIONS = 3


def build_record(run: BakeoffRun) -> Fields:
    """Grade the responses of `run` and return its record as JSON data."""
    settings, sweep, started_at = run.settings, run.sweep, run.started_at
    suites = {suite.name: _build_suite(suite, run) for suite in run.suites}
    probes = sweep.plan_probes(run.context_responses)
    rows = [_build_context_row(settings, *pair) for pair in zip_longest(probes, run.context_responses[: len(probes)])]
    passed = [row for row in rows if row["status"] == PASSED]
    sections = {name: suites.get(name, {"status": NOT_RUN, "checks": []}) for name in bakeoff.TOP_LEVEL_SUITES}
    chat, voice = _summarize_timing(passed), _build_voice_section(run.voice)
    selected_suites = [name for name in BUILTIN_SUITES if name in settings.suites]
    return {
        "schema": bakeoff.SCHEMA,
        "run_id": started_at and f"fast-bakeoff-{bakeoff.format_run_timestamp(started_at)}",
        "identity": run.identity | {"started_at": started_at and f"{started_at:%Y-%m-%dT%H:%M:%SZ}"},
        bakeoff.SAMEBITS_SECTION: {
            # A step's evidence has no timestamp and no version, so that a later samebits produces the same bytes.
            "version": started_at and __version__,
            "rules": bakeoff.RULES_VERSIONS[bool(settings.whole_words)],
            "completed": run.is_complete,
            "settings": settings.to_json(),
            "nonce": run.nonce,
            "suites_sha256": compute_json_sha256({name: suite["sha256"] for name, suite in suites.items()}),
            "served": run.served,
        },
        "selection": {
            "suites": selected_suites + ["voice"] * bool(run.voice),
            "context_targets": sweep.targets,
            "requests_per_context": 1,
            "endpoint_already_loaded": run.served is None,
        },
        "evaluation_protocol": {
            "version": bakeoff.CURRENT_PROTOCOL,
            "repetitions": settings.repetitions,
            "minimum_comparable_repetitions": _MIN_COMPARABLE_REPETITIONS,
            "minimum_pass_rate": settings.minimum_pass_rate,
            "visible_answer_tokens": settings.visible_answer_tokens,
            "reasoning_headroom_tokens": settings.headroom_tokens,
            "records_finish_reason": True,
            "records_full_visible_answer": True,
            "records_reasoning_channel_metadata": True,
        },
        "score_inputs": {
            "usable_context_tokens": max((row["target_tokens"] for row in passed), default=None),
            "longest_passed_prompt_tokens": max((row["prompt_tokens"] or 0 for row in passed), default=None),
            "ttft_p50_ms": chat.get("ttft_p50_ms"),
            "e2e_p50_ms": chat.get("e2e_p50_ms"),
            "tool_call_passed": sections["tool"]["status"] == PASSED,
            "session_recall_passed": sections["session"]["status"] == PASSED,
            "intelligence_pass_rate": sections["intelligence"].get("pass_rate"),
            "thinking_mode": settings.thinking,
            "voice_latency_ms": voice["total_turn_latency_ms"],
        },
        "failures": list(_iter_failures(rows, suites)),
        "timing": {"chat": chat, "wall_ms": run.wall_ms},
        "thinking": build_thinking_section(settings, run.probe_responses),
        "voice": voice,
        "context": {
            "max_model_len": sweep.limit,
            "cap_tokens": sweep.max_prompt_tokens,
            "completion_allowance_tokens": sweep.max_completion_tokens,
            **({"sample_tokens": run.sample_tokens} if run.sample_tokens else {}),
            "targets": rows,
        },
        **sections,
        "suites": {name: suite for name, suite in suites.items() if name not in sections},
    }


def _compute_pass_rate(results: list[Fields]) -> Fields:
    rate = sum(result["status"] == PASSED for result in results) / len(results)
    interval = [round(bound, 4) for bound in compute_wilson_interval(rate, len(results))]
    return {"pass_rate": rate, "pass_rate_interval": interval}


def _build_suite(suite: Suite, run: BakeoffRun) -> Fields:
    checks = [_build_check(question, run.get_answers(suite, question), run.settings) for question in suite.questions]
    statuses = {check["status"] for check in checks}
    status = FAILED if FAILED in statuses else statuses.pop() if len(statuses) == 1 else _UNFINISHED
    digests = {"sha256": suite.sha256, "file_sha256": suite.file_sha256}
    return {"status": status, **_compute_pass_rate(checks), **digests, "checks": checks}


def _build_check(question: Question, responses: list[ChatResponse], settings: BakeoffSettings) -> Fields:
    check: Fields = {"id": question.id, "name": question.id, "status": _UNFINISHED if responses else NOT_RUN}
    visible_tokens = question.visible_answer_tokens or settings.visible_answer_tokens
    budget = {
        "visible_answer_tokens": visible_tokens,
        "reasoning_headroom_tokens": settings.headroom_tokens,
        "max_completion_tokens": visible_tokens + settings.headroom_tokens,
    }
    attempts = [
        {"attempt": number}
        | grade_response(response, question, settings)
        | {"latency_ms": response.e2e_ms, "budget": budget}
        for number, response in enumerate(responses, 1)
    ]
    if attempts:
        pass_count = sum(attempt["status"] == PASSED for attempt in attempts)
        check |= {"attempt_count": len(attempts), "pass_count": pass_count, **_compute_pass_rate(attempts)}
        if len(attempts) == settings.repetitions:
            check["status"] = PASSED if check["pass_rate"] >= settings.minimum_pass_rate else FAILED
    if call := question.call:
        check |= {"expected_function": call.name, "expected_arguments": call.arguments}
    check["required_pass_rate"] = settings.minimum_pass_rate
    return check | {"question": question.to_json(), "attempts": attempts}


def _build_context_row(settings: BakeoffSettings, probe: ContextProbe, response: ChatResponse | None) -> Fields:
    row: Fields = {"status": NOT_RUN, "target_tokens": probe.target, "clamped_tokens": probe.clamped}
    if response is None:
        return row
    output_tokens = response.usage and response.usage.completion_tokens
    row |= {
        "attempted_context_tokens": probe.clamped,
        "chars_per_token": probe.chars_per_token,
        "estimated_prompt_tokens": int(probe.character_count / probe.chars_per_token),
        "prompt_tokens": response.prompt_tokens,
        "output_tokens": output_tokens,
        "planted": probe.needles,
    }
    first_output_ms, first_visible_ms, end_ms = response.time_to_first_output_ms, response.ttft_ms, response.e2e_ms
    if first_output_ms and first_visible_ms and end_ms and response.prompt_tokens:
        row |= {"generation_ms": end_ms - first_output_ms, "visible_generation_ms": end_ms - first_visible_ms}
        row["effective_prefill_tok_s"] = response.prompt_tokens / first_output_ms * 1000
        if output_tokens and output_tokens > 1 and end_ms > first_output_ms:
            row["decode_tok_s"] = (output_tokens - 1) / (end_ms - first_output_ms) * 1000
            row["mean_inter_token_latency_ms"] = (end_ms - first_output_ms) / (output_tokens - 1)
    return row | grade_response(response, probe.build_question(), settings)


def _summarize_timing(passed: list[Fields]) -> Fields:
    chat: Fields = {"output_tokens": sum(row["output_tokens"] or 0 for row in passed)}
    for name in ("ttft", "time_to_first_output", "e2e"):
        if sorted_values := sorted(row[f"{name}_ms"] for row in passed if f"{name}_ms" in row):
            for percent in (50, 95):
                chat[f"{name}_p{percent}_ms"] = compute_nearest_rank_percentile(sorted_values, percent)
    return chat


def _build_voice_section(latencies: list[float] | None) -> Fields:
    status, total_ms = ("recorded", sum(latencies)) if latencies else (NOT_RUN, None)
    return {"status": status, **dict(zip_longest(VOICE_FIELDS, latencies or ())), "total_turn_latency_ms": total_ms}


def _iter_failures(rows: list[Fields], suites: dict[str, Fields]) -> Iterator[Fields]:
    for row in rows:
        if row["status"] == FAILED:
            yield {"suite": "context", "target_tokens": row["target_tokens"], **_summarize_causes([row])}
    for name, suite in suites.items():
        id_key = "prompt_id" if name in BUILTIN_SUITES else "eval_id"
        for check in suite["checks"]:
            if check["status"] == FAILED:
                causes = _summarize_causes(check["attempts"])
                yield {"suite": name, id_key: check["id"], "pass_rate": check["pass_rate"], **causes}


def _summarize_causes(answers: list[Fields]) -> Fields:
    classes = sorted({answer["failure_class"] for answer in answers if answer["failure_class"]})
    faults = sorted({answer["fault"] for answer in answers if answer.get("fault")})
    error = next((answer["error"] for answer in answers if answer.get("error")), ", ".join(classes))
    return {"failure_classes": classes, "faults": faults, "error": error}
