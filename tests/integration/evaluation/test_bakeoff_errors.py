import json
import os
import signal
import socket
import threading
import time
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.toolchain.provider import Tools
from samebits._verify.evaluation.bakeoff import output
from samebits._verify.evaluation.bakeoff.local import run_for_evidence
from samebits._verify.evaluation.bakeoff.run import BakeoffRun
from samebits._verify.evaluation.bakeoff.settings import BakeoffSettings
from samebits._verify.inference import client
from samebits._verify.inference.stream import CompletionStream, RequestError
from tests.support.chat import (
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
from tests.support.cli import run_samebits, start_samebits, wait_for_result
from tests.support.models import write_llama

KEY = "sk-very/secret-1234"
SESSION = ("--suites", "session", "--repetitions", 1)


def inject_reply(reply, request_index=0):
    """Return a handler that sends `reply` to request `request_index` and answers all others correctly."""
    indices = count()
    return lambda request: reply if next(indices) == request_index else answer_correctly(request)


def test_connection_refused_exits_3_without_record(tmp_path):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        outcome = run_samebits(
            "bakeoff", f"http://127.0.0.1:{bound_socket.getsockname()[1]}", "-o", tmp_path / "run.json"
        )

    assert (outcome.exit_code, list(tmp_path.iterdir())) == (3, [])
    assert "http://127.0.0.1:" in outcome.stderr


@pytest.mark.parametrize("closes", [True, False])
def test_unresponsive_port_exits_3(tmp_path, monkeypatch, closes):
    monkeypatch.setattr(client, "_METADATA_TIMEOUT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as port:
        if closes:
            threading.Thread(target=lambda: port.accept()[0].close(), daemon=True).start()
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        outcome = run_samebits("bakeoff", address, "-o", tmp_path / "run.json", *SESSION, "--timeout", 0.1)

    assert (outcome.exit_code, list(tmp_path.iterdir())) == (3, [])


def test_bad_gateway_exits_3(tmp_path):
    with serve_chat(lambda _: HttpReply(502), {"/v1/models": HttpReply(502)}) as chat:
        outcome = run_samebits("bakeoff", chat.url, "-o", tmp_path / "run.json")

    assert (outcome.exit_code, chat.requests) == (3, [])


@pytest.mark.parametrize(
    ("reply", "fault", "detail"),
    [
        (HttpReply(429, '{"error": {"message": "slow down"}}', {"Retry-After": "0"}), "rate_limited", "429: slow down"),
        (HttpReply(500, '{"object": "error", "message": "engine dead"}'), "server_error", "500: engine dead"),
        (HttpReply(502, "<html>"), "server_error", "502: <html>"),
        (HttpReply(400, '{"error": "no tools"}'), "refused", "400: no tools"),
        ([make_delta(content="73"), {"error": {"message": "out of memory"}}], "server_error", "out of memory"),
        (None, "connection_lost", "disconnected"),
        ([make_delta(content="7305")], "stream_cut", ""),
        ([make_delta(content="7305"), b'data: {"choi'], "stream_cut", ""),
        (HttpReply(200, "", {"Content-Type": "text/event-stream", "Content-Length": "99"}), "stream_cut", "closed"),
        (["{not json", *make_text_events("7305")], "malformed_event", "{not json"),
        ([make_delta(content=7305), *make_finish_events()], "malformed_event", "7305"),
        ([make_delta(content="\ud800"), *make_finish_events()], "malformed_event", "ud800"),
        (HttpReply(200, "{}", {"Content-Type": "application/json"}), "malformed_event", "application/json"),
        ([make_delta(content="7305"), make_delta("stop"), "[DONE]"], "usage_missing", "include_usage"),
    ],
)
def test_records_request_error_and_continues(tmp_path, reply, fault, detail):
    outcome, record = run_bakeoff_against(inject_reply(reply), tmp_path, *SESSION)

    [failure] = record["failures"]
    assert (failure["failure_classes"], failure["faults"], outcome.exit_code) == (["request_error"], [fault], 1)
    assert detail in failure["error"]
    assert [check["status"] for check in record["session"]["checks"]] == ["failed", "passed", "passed"]


@pytest.mark.parametrize("sends_keepalives", [False, True])
def test_stalled_or_slow_stream_times_out(tmp_path, sends_keepalives):
    with serve_chat() as chat:
        stall_events = (
            [b": still here\n\n", lambda: time.sleep(0.02)] * 3000 if sends_keepalives else [chat.block_until_closed]
        )
        chat.answer = inject_reply([make_delta(content="73"), *stall_events])
        _, record = run_bakeoff_command(chat.url, tmp_path, *SESSION, "--timeout", 1)

    first, _, last = record["session"]["checks"]
    assert (first["attempts"][0]["fault"], first["attempts"][0]["received"]) == ("timeout", "73")
    assert last["attempt_count"] == 1


def test_sweep_error_fails_only_its_row(tmp_path):
    _, record = run_bakeoff_against(inject_reply(HttpReply(503), 3), tmp_path, "--suites", "context")

    assert [row.get("fault") for row in record["context"]["targets"]] == [None, "server_error", None, None, None]
    assert [failure["target_tokens"] for failure in record["failures"]] == [1024]


@pytest.mark.parametrize("arguments", ['{"tracking_code": "QX', "[1]", '{"a": NaN}', '{"a": 1e999}', "[" * 5000])
def test_records_malformed_arguments_verbatim(tmp_path, arguments):
    reply = [*make_call_events("find_parcel", arguments), *make_finish_events("tool_calls")]
    _, record = run_bakeoff_against(inject_reply(reply), tmp_path, "--suites", "tool", "--repetitions", 1)

    [failure] = record["failures"]
    assert failure["faults"] == ["malformed_tool_arguments"]
    assert record["tool"]["checks"][0]["attempts"][0]["tool_calls"][0]["arguments"] == arguments


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_keeps_partial_record(tmp_path, stop_signal):
    reached, path = threading.Event(), tmp_path / "run.json"
    with serve_chat() as chat:
        chat.answer = inject_reply([reached.set, chat.block_until_closed], 13)
        process = start_samebits(
            "bakeoff", chat.url, "-o", path, preexec_fn=lambda: signal.signal(stop_signal, signal.SIG_DFL)
        )
        assert reached.wait(60)
        process.send_signal(stop_signal)
        outcome = wait_for_result(process)

    record, audited = json.loads(path.read_text()), run_samebits("audit", path, "--json")
    assert (outcome.exit_code, record["samebits"]["completed"], audited.exit_code) == (130, False, 0)
    assert [check["status"] for check in record["tool"]["checks"]] == ["passed", "unfinished", "not_run"]
    assert record["score_inputs"]["tool_call_passed"] is False
    assert (str(path), "audit.bakeoff.unfinished") in audited.get_codes("note")


def test_signal_during_write_keeps_record(tmp_path, monkeypatch):
    def write_with_signal(path, content):
        signal.raise_signal(signal.SIGTERM)
        path.write_bytes(content)

    monkeypatch.setattr(output, "write_atomically", write_with_signal)
    monkeypatch.setattr(os, "_exit", lambda _: pytest.fail("the signal was not deferred"))

    assert run_bakeoff_against(answer_correctly, tmp_path, *SESSION)[1]["samebits"]["completed"]


def test_concurrently_created_file_is_not_overwritten(tmp_path):
    path = tmp_path / "run.json"
    with serve_chat(inject_reply([lambda: path.write_text("another run"), *make_text_events("7305")])) as chat:
        outcome = run_samebits("bakeoff", chat.url, "-o", path, *SESSION)

    [record_path] = set(tmp_path.iterdir()) - {path}
    assert (outcome.exit_code, path.read_text(), run_samebits("audit", record_path).exit_code) == (2, "another run", 0)
    assert str(record_path) in outcome.stderr


def test_api_key_is_sent_and_redacted(tmp_path):
    replies = iter(
        [
            HttpReply(500, "x" * 385 + KEY),
            make_text_events(f"You sent {KEY}"),
            [*make_call_events(KEY, f'"{KEY}"'), *make_finish_events()],
        ]
    )
    page = tmp_path / "page.html"
    with serve_chat(lambda _: next(replies)) as chat:
        outcome, _ = run_bakeoff_command(
            chat.url, tmp_path, *SESSION, "--html", page, env={"SAMEBITS_API_KEY": f"{KEY}\n"}
        )

    assert {headers["Authorization"] for headers in chat.headers} == {f"Bearer {KEY}"}
    written = outcome.stdout + outcome.stderr + page.read_text() + (tmp_path / "run.json").read_text()
    assert KEY[:4] not in written and "You sent [key]" in written


def test_other_key_variable_is_opt_in(tmp_path):
    with serve_chat() as chat:
        run_bakeoff_command(chat.url, tmp_path, *SESSION, env={"OPENAI_API_KEY": KEY})
        assert not any("Authorization" in headers for headers in chat.headers)
        run_bakeoff_command(
            chat.url, tmp_path, *SESSION, "--replace", "--api-key-env", "OPENAI_API_KEY", env={"OPENAI_API_KEY": KEY}
        )

    assert chat.headers[-1]["Authorization"] == f"Bearer {KEY}"


def test_ignores_redirect_and_loopback_proxy(tmp_path):
    with serve_chat() as other:
        redirect = HttpReply(307, headers={"Location": f"{other.url}/v1/chat/completions"})
        with serve_chat(lambda _: redirect, {"/v1/models": redirect}) as chat:
            variables = {"SAMEBITS_API_KEY": KEY, "http_proxy": other.url, "no_proxy": "", "NO_PROXY": ""}
            _, record = run_bakeoff_command(chat.url, tmp_path, *SESSION, env=variables)

    assert other.headers == []
    assert record["failures"][0]["faults"] == ["redirect"]


def test_reports_unsupported_proxy(monkeypatch):
    monkeypatch.setattr(client, "is_loopback", lambda _: False)
    monkeypatch.setattr(os, "environ", {"all_proxy": "socks://127.0.0.1"})

    with pytest.raises(SamebitsError, match="ALL_PROXY"):
        client.OpenAIClient("http://127.0.0.1", None, 1)


def test_usage_errors_omit_secrets(tmp_path):
    output_options = ("-o", tmp_path / "run.json")
    with serve_chat(lambda _: HttpReply(401, f"{KEY} is wrong")) as chat:
        outcomes = [
            run_samebits("bakeoff", chat.url, *output_options, env={"SAMEBITS_API_KEY": KEY}),
            run_samebits("bakeoff", chat.url, *output_options, env={"SAMEBITS_API_KEY": f"{KEY}\nX: y"}),
            run_samebits("bakeoff", f"{chat.url}/v1?key={KEY}", *output_options),
            run_samebits("bakeoff", chat.url.replace("//", "//me:secret@"), *output_options),
            run_samebits("bakeoff", chat.url, *output_options, "--api-key-env", KEY),
        ]

    assert [(outcome.exit_code, "secret" in outcome.stderr) for outcome in outcomes] == [(2, False)] * 5
    assert len(chat.requests) == 1 and "HTTP 401" in outcomes[0].stderr


def test_server_crash_produces_no_evidence(tmp_path):
    model, program = write_llama(tmp_path / "tiny.gguf", layers=1), tmp_path / "llama-server"
    with serve_chat(inject_reply(None, 2)) as chat:
        program.write_text(f"#!/bin/sh\necho listening on {chat.url}\nexec sleep 60\n")
        program.chmod(0o755)
        tools = Tools(llama_cpp="none", programs={program.name: program})
        with pytest.raises(Unavailable, match="llama-server"):
            run_for_evidence(BakeoffRun(BakeoffSettings(suites=["chat"]), []), model, tools, 1)


_KEYS = st.sampled_from(["choices", "delta", "content", "tool_calls", "function", "name", "usage", "error", "index"])
_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(st.lists(_JSON, max_size=3))
def test_arbitrary_events_yield_response_or_request_error(events):
    stream = CompletionStream()
    try:
        for event in (*events, *make_text_events("end")):
            stream.add_event(event if event == "[DONE]" else json.dumps(event), 1.0)
        assert stream.build_response(str).content.endswith("end")
    except RequestError as error:
        assert error.kind in ("malformed_event", "server_error")
