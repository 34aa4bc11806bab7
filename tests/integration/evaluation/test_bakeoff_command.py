import json
import time

import pytest

from tests.support.chat import (
    CHARS_PER_TOKEN,
    HttpReply,
    answer_correctly,
    make_call_events,
    make_delta,
    make_finish_events,
    make_text_events,
    run_bakeoff_against,
    run_bakeoff_command,
    serve_chat,
)
from tests.support.cli import run_samebits

CONTEXT = ("--suites", "context")
ONCE = ("--repetitions", 1)


def test_correct_model_passes_every_suite(tmp_path):
    outcome, record = run_bakeoff_against(answer_correctly, tmp_path, "--voice-ms", "120,300.5,90")

    assert outcome.exit_code == 0 and record["failures"] == []
    assert {subject for subject, _ in outcome.get_codes("ok")} == {"chat", "context", "tool", "session", "intelligence"}
    assert record["tool"]["checks"][0]["attempts"][2]["arguments"] == {"tracking_code": "QX-4471"}
    # Wilson's interval for 5 of 5 starts at 5 / (5 + 1.96²).
    assert record["intelligence"]["pass_rate_interval"] == [0.5655, 1.0]
    assert record["score_inputs"]["voice_latency_ms"] == 510.5
    assert record["samebits"]["rules"] == "samebits-bakeoff/2"


def test_echo_model_passes_only_echo_questions(tmp_path):
    outcome, _ = run_bakeoff_against(
        lambda request: make_text_events(request["messages"][-1]["content"][-200:]), tmp_path, *ONCE
    )

    assert outcome.exit_code == 1
    assert {target for _, _, target in outcome.get_targets("ok")} == {"keeps_unicode", "reads_a_tool_result"}


def test_leaked_template_marker_fails_chat_suite(tmp_path):
    outcome, _ = run_bakeoff_against(lambda _: make_text_events("Oslo<|im_end|>"), tmp_path, "--suites", "chat", *ONCE)

    [check] = [mismatch for mismatch in outcome.get_checks("mismatch") if mismatch["target"] == "ends_its_turn"]
    assert list(check["expected"]) == ["contains_none"]


@pytest.mark.parametrize(("minimum_pass_rate", "status"), [(0.66, "passed"), (0.67, "failed")])
def test_check_applies_minimum_pass_rate(tmp_path, minimum_pass_rate, status):
    def handle_request(request):
        return make_text_events("No.") if request["seed"] == 8 else answer_correctly(request)

    _, record = run_bakeoff_against(
        handle_request, tmp_path, "--suites", "session", "--minimum-pass-rate", minimum_pass_rate, "--seed", 7
    )

    check = record["session"]["checks"][0]
    assert [attempt["status"] for attempt in check["attempts"]] == ["passed", "failed", "passed"]
    assert check["status"] == status


@pytest.mark.parametrize(
    ("events", "failure_class"),
    [
        ([make_delta(reasoning="Hmm"), *make_finish_events("length")], "reasoning_budget_exhausted"),
        ([make_delta(reasoning_content="Hmm"), *make_text_events("\n\n", "length")], "reasoning_budget_exhausted"),
        (
            [make_delta(reasoning="Hmm"), *make_text_events("7305", "length")],
            "completion_budget_exhausted_after_visible_output",
        ),
        (make_text_events("7305", "length"), "visible_answer_budget_exhausted"),
        (make_text_events("7305", "content_filter"), "unexpected_finish_reason"),
        (make_text_events("7305", None), "unexpected_finish_reason"),
        ([make_delta(reasoning="7305"), *make_text_events(" ")], "visible_answer_missing"),
        (make_text_events("7306"), "deterministic_check_failed"),
        ([*make_call_events("open", "{}"), *make_text_events("7305")], "deterministic_check_failed"),
    ],
)
def test_assigns_failure_class(tmp_path, events, failure_class):
    _, record = run_bakeoff_against(lambda _: events, tmp_path, "--suites", "session", *ONCE)

    assert record["failures"][0]["prompt_id"] == "recalls_the_first_turn"
    assert record["failures"][0]["failure_classes"] == [failure_class]


@pytest.mark.parametrize(
    ("calls", "error"),
    [
        (make_call_events("book_room", '{"room": "Birch", "guests": "6", "projector": true}'), "not the expected ones"),
        (make_call_events("book_room", '{"room": "Birch", "guests": 6, "projector": 1}'), "not the expected ones"),
        (make_call_events("find_parcel", "{}"), "find_parcel was called"),
        ([*make_call_events("book_room", "{}"), *make_call_events("book_room", "{}", 1)], "2 calls"),
        (
            [
                make_delta(tool_calls=[{"index": 0, "id": id, "function": {"name": "a", "arguments": "{}"}}])
                for id in "xy"
            ],
            "2 calls",
        ),
        ([make_delta(content="Booked.")], "0 calls"),
    ],
)
def test_reports_tool_call_error(tmp_path, calls, error):
    _, record = run_bakeoff_against(
        lambda _: [*calls, *make_finish_events("tool_calls")], tmp_path, "--suites", "tool", *ONCE
    )

    [attempt] = record["tool"]["checks"][1]["attempts"]
    assert attempt["failure_class"] == "deterministic_check_failed"
    assert error in attempt["validation_errors"][-1]


def test_sizes_prompts_from_token_counts(tmp_path):
    _, record = run_bakeoff_against(answer_correctly, tmp_path, *CONTEXT, "--reasoning-headroom-tokens", 0)

    rows, cap = record["context"]["targets"], 8192 - 1024 - 256
    assert [row["target_tokens"] for row in rows] == [512, 1024, 2048, 4096, cap]
    assert [row["chars_per_token"] for row in rows] == [3.0, *[CHARS_PER_TOKEN] * 4]
    assert [row["prompt_tokens"] for row in rows] == [384, 1024, 2048, 4096, cap]
    assert record["score_inputs"]["longest_passed_prompt_tokens"] == cap


@pytest.mark.parametrize("limit", [512, 1024, 8192])
@pytest.mark.parametrize("tokens_per_character", [0.6, 1, 1.4])
def test_prompts_fit_byte_level_vocabulary(tmp_path, limit, tokens_per_character):
    def handle_request(request):
        tokens = 30 + int(len(request["messages"][0]["content"]) * tokens_per_character)
        if tokens + request["max_tokens"] > limit:
            return HttpReply(400, "too long")
        return [*answer_correctly(request)[:-3], *make_finish_events("stop", tokens)]

    outcome, record = run_bakeoff_against(handle_request, tmp_path, *CONTEXT, "--max-model-len", limit)

    assert outcome.exit_code == 0
    # Without filler, the two needles and the question have about 200 characters.
    min_tokens = 30 + 200 * tokens_per_character
    for row in record["context"]["targets"]:
        assert row["prompt_tokens"] == pytest.approx(max(row["target_tokens"], min_tokens), rel=0.05, abs=50)


@pytest.mark.parametrize(
    "truncate",
    [lambda text: text[-6000:], lambda text: text[:6000], lambda text: text[:3000] + text[3000:][-3000:]],
    ids=["the end", "the start", "both ends"],
)
def test_silent_truncation_fails_context_suite(tmp_path, truncate):
    outcome, record = run_bakeoff_against(lambda request: answer_correctly(request, truncate), tmp_path, *CONTEXT)

    assert outcome.exit_code == 1
    assert [row["status"] for row in record["context"]["targets"]] == ["passed"] * 2 + ["failed"] * 3
    assert record["score_inputs"]["longest_passed_prompt_tokens"] == 1024


def test_records_only_sent_context_lengths(tmp_path):
    outcome, record = run_bakeoff_against(answer_correctly, tmp_path, *CONTEXT, "--context-targets", "8192,32768")

    assert [row["target_tokens"] for row in record["context"]["targets"]] == [512, 5888, 32768]
    assert record["score_inputs"]["usable_context_tokens"] == 8192 - 1024 - 256 - 1024
    assert outcome.get_targets() == {("context", "bakeoff.question", "32,768 tokens")}
    assert record["failures"][0]["faults"] == ["over_limit"]


def test_prompt_prefixes_are_unique_across_runs(tmp_path):
    with serve_chat() as chat:
        for name in ("first.json", "second.json"):
            run_bakeoff_command(chat.url, tmp_path, *CONTEXT, name=name)

    prompts = [text for request in chat.requests if "password" in (text := request["messages"][0]["content"])]
    assert len({prompt[:12] for prompt in prompts}) == len(prompts) == 10


@pytest.mark.parametrize(
    ("card", "pages", "limit"),
    [
        ({"max_model_len": 4096}, {}, 4096),
        ({"meta": {"n_ctx": 2048, "n_ctx_train": 8192}}, {}, 2048),
        ({"meta": {"n_ctx_train": 8192}}, {"/props": {"default_generation_settings": {"n_ctx": 1024}}}, 1024),
        (
            {},
            {"/api/ps": {"models": [{"name": "b", "context_length": 99}, {"name": "a", "context_length": 3000}]}},
            3000,
        ),
        ({"max_model_len": "long"}, {"/props": [], "/api/ps": {"models": 3}}, None),
    ],
    ids=["vLLM and SGLang", "llama-server", "an older llama-server", "Ollama", "none"],
)
def test_discovers_context_limit(tmp_path, card, pages, limit):
    with serve_chat(pages={"/v1/models": {"data": [{"id": "a", **card}]}, **pages}) as chat:
        outcome, record = run_bakeoff_command(f"{chat.url}/v1/chat/completions", tmp_path, *CONTEXT)

    assert (outcome.exit_code, record["context"]["max_model_len"]) == (0, limit)


@pytest.mark.parametrize(
    ("card", "code"),
    [
        ({"id": "other.gguf"}, 2),
        ({"id": "Mock:latest"}, 0),
        ({"id": "other.gguf", "aliases": ["mock"]}, 0),
        ({"id": "*"}, 0),
    ],
)
def test_rejects_model_name_not_served(tmp_path, card, code):
    with serve_chat(pages={"/v1/models": {"data": [card]}}) as chat:
        outcome = run_samebits("bakeoff", chat.url, "-o", tmp_path / "run.json", "--model", "mock", *CONTEXT)

    assert (outcome.exit_code, "other.gguf" in outcome.stderr) == (code, code == 2)


def test_timings_are_ordered(tmp_path):
    """Checks only the order. The benchmark checks the accuracy of the timings."""

    def handle_request(request):
        role, *content_events, finish, usage, done = answer_correctly(request)
        return [
            role,
            sleep_briefly,
            make_delta(reasoning="Hmm"),
            sleep_briefly,
            *content_events,
            sleep_briefly,
            finish,
            usage,
            done,
        ]

    def sleep_briefly():
        time.sleep(0.02)

    _, record = run_bakeoff_against(handle_request, tmp_path, *CONTEXT, "--context-targets", 512)

    [row] = record["context"]["targets"]
    assert 0 < row["time_to_first_output_ms"] < row["ttft_ms"] < row["e2e_ms"]


def make_reasoning_handler(get_reasoning_length):
    return lambda request: [
        make_delta(reasoning_content="Hmm. " * get_reasoning_length(request)),
        *answer_correctly(request),
    ]


def is_thinking_enabled(request):
    return request["chat_template_kwargs"]["enable_thinking"]


def get_effort_level(request):
    return ["none", "low", "high"].index(request["reasoning_effort"])


@pytest.mark.parametrize(
    ("option", "handle_request", "status"),
    [
        ("--thinking=disabled", make_reasoning_handler(is_thinking_enabled), "verified"),
        ("--thinking=Enabled", make_reasoning_handler(is_thinking_enabled), "verified"),
        ("--thinking=disabled", make_reasoning_handler(lambda _: 1), "ignored"),
        (
            "--thinking=disabled",
            lambda request: [make_delta(content="<think>Hm</think>"), *answer_correctly(request)],
            "ignored",
        ),
        ("--thinking=enabled", answer_correctly, "ignored"),
        ("--thinking=disabled", answer_correctly, "requested_unverified"),
        ("--reasoning-effort=none", make_reasoning_handler(get_effort_level), "verified"),
        ("--reasoning-effort=low", make_reasoning_handler(get_effort_level), "verified"),
        ("--reasoning-effort=high", make_reasoning_handler(get_effort_level), "verified"),
        ("--reasoning-effort=low", make_reasoning_handler(lambda _: 1), "requested_unverified"),
    ],
)
def test_probe_classifies_thinking_control(tmp_path, option, handle_request, status):
    outcome, record = run_bakeoff_against(handle_request, tmp_path, "--suites", "session", *ONCE, option)

    assert (record["thinking"]["control_status"], outcome.exit_code) == (status, int(status == "ignored"))


def test_max_tokens_is_sum_of_budgets(tmp_path):
    budgets = ("--visible-answer-tokens", 100, "--reasoning-headroom-tokens", 23)
    with serve_chat() as chat:
        run_bakeoff_command(chat.url, tmp_path, "--suites", "chat", *ONCE, *budgets)

    assert {request["max_tokens"] for request in chat.requests} == {123}


def test_replace_overwrites_only_records(tmp_path):
    (notes := tmp_path / "notes.json").write_text("{}")
    with serve_chat() as chat:
        run_bakeoff_command(chat.url, tmp_path, "--suites", "chat")
        request_count = len(chat.requests)
        repeated = run_samebits("bakeoff", chat.url, "-o", tmp_path / "run.json")
        other = run_samebits("bakeoff", chat.url, "-o", notes, "--replace")
        assert (repeated.exit_code, other.exit_code, len(chat.requests), notes.read_text()) == (
            2,
            2,
            request_count,
            "{}",
        )
        run_bakeoff_command(chat.url, tmp_path, "--suites", "tool", "--replace")

    assert json.loads((tmp_path / "run.json").read_text())["selection"]["suites"] == ["tool"]


@pytest.mark.parametrize(
    ("options", "identifier"),
    [
        (["--suites", "tools"], "'tool'"),
        (["--suites", ""], "--suites"),
        (["--minimum-pass-rate", "90"], "minimum_pass_rate"),
        (["--context-targets", "lots"], "context_targets"),
        (["--voice-ms", "1,2"], "--voice-ms"),
        (["--suites", "chat,voice"], "--voice-ms"),
        (["--suites", "chat", "--context-targets", "4096"], "context_targets"),
        (["--thinking", "enabled", "--reasoning-effort", "none"], "reasoning_effort"),
        (["--timeout", "nan"], "--timeout"),
        (["--model", "\udcff"], "--model"),
        ([], "--model: a, b"),
    ],
)
def test_rejects_invalid_options_before_any_request(tmp_path, options, identifier):
    with serve_chat(pages={"/v1/models": {"data": [{"id": "a"}, {"id": "b"}]}}) as chat:
        outcome = run_samebits("bakeoff", chat.url, "-o", tmp_path / "run.json", *options)

    assert (outcome.exit_code, chat.requests) == (2, [])
    assert identifier in outcome.stderr
