"""Send a run's requests sequentially, and store each response immediately so that an interrupt loses none.

Progress is printed as lines, because the thread that draws a progress bar would distort the timings.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from samebits._pinned.common import progress
from samebits._verify.evaluation.bakeoff import thinking
from samebits._verify.evaluation.bakeoff.builtin_suites import THINKING_PROBE
from samebits._verify.evaluation.bakeoff.context_sweep import build_calibration_questions
from samebits._verify.evaluation.bakeoff.run import BakeoffRun
from samebits._verify.evaluation.bakeoff.suites import Question
from samebits._verify.inference.client import OpenAIClient
from samebits._verify.records.bakeoff import ChatResponse


def run_bakeoff(run: BakeoffRun, client: OpenAIClient, model: str | None = None) -> None:
    """Send all requests of `run` through `client`, and store the responses in `run`."""
    card, start_time = client.fetch_model_card(model, is_managed=run.served is not None), time.perf_counter()
    name, engine = client.redact(card["id"]), client.redact(ascii(card.get("owned_by"))).strip("'")
    reported = {"candidate_id": name, "model": name, "engine": engine if card.get("owned_by") else None}
    run.identity = reported | run.identity | {"base_url": client.redact(client.url)}
    run.started_at, settings = datetime.now(UTC), run.settings

    def send_question(
        question: Question, attempt: int = 0, control: dict[str, Any] | None = None, max_tokens: int = 0
    ) -> ChatResponse:
        visible_tokens = question.visible_answer_tokens or settings.visible_answer_tokens
        request = {
            "model": card["id"],
            "messages": [message.model_dump(exclude_none=True) for message in question.messages],
            "max_tokens": max_tokens or visible_tokens + settings.headroom_tokens,
            "temperature": settings.temperature,
            "seed": settings.seed + attempt,
        }
        if question.tools:
            request["tools"] = [{"type": "function", "function": tool.model_dump()} for tool in question.tools]
        return client.complete_chat(request | (control or thinking.build_control_fields(settings)))

    try:
        for control in thinking.build_probe_controls(settings):
            run.probe_responses.append(send_question(THINKING_PROBE, control=control))
        _run_suites(run, send_question)
        # The sweep runs last, since a long prompt is the most likely request to crash a server.
        if "context" in settings.suites:
            _calibrate_filler(run, send_question)
            limits = (settings.max_model_len, client.fetch_context_limit(card))
            run.context_limit = min(filter(None, limits), default=None)
            _run_context_sweep(run, send_question)
    finally:
        run.wall_ms = round((time.perf_counter() - start_time) * 1000, 3)


def _run_suites(run: BakeoffRun, send_question: Callable[..., ChatResponse]) -> None:
    for suite in run.suites:
        progress.log_info(f"suite {suite.name}: {len(suite.questions) * run.settings.repetitions:,} requests")
        for question in suite.questions:
            answers = run.answers[suite.name, question.id] = []
            for attempt in range(run.settings.repetitions):
                answers.append(send_question(question, attempt))


def _calibrate_filler(run: BakeoffRun, send_question: Callable[..., ChatResponse]) -> None:
    """Measure the filler's token count. This also loads the model, which would inflate the first latency."""
    responses = [send_question(question, max_tokens=1) for question in build_calibration_questions()]
    empty_tokens, filler_tokens = (response.prompt_tokens for response in responses)
    if empty_tokens and filler_tokens and filler_tokens > empty_tokens:
        run.sample_tokens = filler_tokens - empty_tokens


def _run_context_sweep(run: BakeoffRun, send_question: Callable[..., ChatResponse]) -> None:
    sweep, responses = run.sweep, run.context_responses
    for target in sweep.targets:
        if sweep.is_over_limit(target):
            response = ChatResponse(fault="over_limit", error=f"not sent: the limit is {sweep.limit:,} tokens")
        else:
            progress.log_info(f"suite context: {target:,} tokens")
            probe = sweep.plan_probes(responses)[len(responses)]
            response = send_question(probe.build_question(probe.build_prompt()), max_tokens=sweep.max_completion_tokens)
        responses.append(response)
