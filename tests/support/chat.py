"""A mock OpenAI-compatible server on loopback, which by default answers every built-in question correctly."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

import httpx2

from tests.support.cli import run_samebits
from tests.support.web import serve_http

CHARS_PER_TOKEN = 4
_ANSWERS = {
    "capital of Norway": "It is Oslo.",
    "your name?": "Marmalade.",
    "Repeat this line": "blåbær, 東京, naïve",
    "bicycle lock?": "7305",
    "choir meet?": "Friday",
    "Ludlow": "It is in Ludlow.",
    "17 crates": str(17 * 24 - 35),
    "ferry leaves": "{}:{}".format(*divmod(9 * 60 + 47 + 95, 60)),
    "tower": "Green.",
    "Python print": str(((1 * 3 + 1) * 5 + 1) * 7 + 1),
    "SQL": "SELECT branch, COUNT(*) FROM loans GROUP BY branch;",
}
_CALLS = {
    "QX-4471": ("find_parcel", '{"tracking_code": "QX-4471"}'),
    "Birch": ("book_room", '{"projector": true, "guests": 6, "room": "Birch"}'),
    "oven": ("heat_oven", '{"celsius": 185.0}'),
}


def make_delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def make_call_events(name, arguments, index=0):
    """Return the events of a tool call as OpenAI streams them: the name, then the arguments in fragments."""
    header = {"index": index, "id": f"call{index}", "type": "function", "function": {"name": name, "arguments": ""}}
    fragments = [{"index": index, "function": {"arguments": part}} for part in (arguments[:5], arguments[5:])]
    return [make_delta(tool_calls=[call_delta]) for call_delta in (header, *fragments)]


def make_finish_events(reason="stop", prompt_tokens=20):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 5, "total_tokens": prompt_tokens + 5}
    return [make_delta(reason), {"choices": [], "usage": usage}, "[DONE]"]


def make_text_events(text, reason="stop", prompt_tokens=20):
    parts = [make_delta(content=part) for part in (text[:3], text[3:])]
    return [make_delta(role="assistant", content=""), *parts, *make_finish_events(reason, prompt_tokens)]


def answer_correctly(request, truncate=lambda prompt: prompt):
    """Return the events of the correct answer. `truncate` returns the part of the prompt that the model sees."""
    prompt = truncate(request["messages"][-1]["content"])
    if "password" in prompt:
        passwords = re.findall(r"password is (\S+)\.", prompt) if prompt.endswith("sentence.") else []
        return make_text_events(" and ".join(passwords) or "No idea.", prompt_tokens=len(prompt) // CHARS_PER_TOKEN)
    for keyword, call in _CALLS.items():
        if keyword in prompt:
            return [*make_call_events(*call), *make_finish_events("tool_calls")]
    return make_text_events(next((answer for keyword, answer in _ANSWERS.items() if keyword in prompt), "Twenty."))


@dataclass
class HttpReply:
    status: int
    body: str = ""
    headers: dict = field(default_factory=dict)


@dataclass
class MockChatServer:
    """`answer` returns None, an HttpReply, or events: objects, `data` strings, raw bytes, or callbacks."""

    answer: object = answer_correctly
    pages: dict = field(default_factory=lambda: {"/v1/models": {"data": [{"id": "mock", "max_model_len": 8192}]}})
    url: str = ""
    requests: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    closing: threading.Event = field(default_factory=threading.Event)

    def block_until_closed(self):
        self.closing.wait(60)


@contextmanager
def serve_chat(*arguments, **options):
    chat = MockChatServer(*arguments, **options)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def log_message(self, *_):
            pass

        def do_GET(self):
            chat.headers.append(dict(self.headers))
            page = chat.pages.get(self.path, HttpReply(404))
            self.send_reply(page if isinstance(page, HttpReply) else HttpReply(200, json.dumps(page)))

        def do_POST(self):
            chat.headers.append(dict(self.headers))
            chat.requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = chat.answer(request) if self.path == "/v1/chat/completions" else HttpReply(404)
            if reply is None:
                return
            with suppress(ConnectionError):
                (self.send_reply if isinstance(reply, HttpReply) else self.send_events)(reply)

        def send_reply(self, reply):
            self.send_response(reply.status)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.body.encode())

        def send_events(self, events):
            self.send_reply(HttpReply(200, headers={"Content-Type": "text/event-stream"}))
            for event in events:
                if callable(event):
                    event()
                else:
                    data = json.dumps(event) if isinstance(event, dict) else event
                    self.wfile.write(data if isinstance(data, bytes) else f"data: {data}\n\n".encode())

    with serve_http(Handler) as chat.url:
        try:
            yield chat
        finally:
            chat.closing.set()


def run_bakeoff_command(target, directory, *options, name="run.json", env=None):
    """Run `samebits bakeoff`, assert that `audit` accepts the record, and return the outcome and the record."""
    outcome = run_samebits("bakeoff", target, "-o", directory / name, "--json", *options, env=env)
    assert outcome.exit_code in (0, 1), outcome.stderr
    audited = run_samebits("audit", directory / name, "--json")
    assert audited.exit_code == 0, (audited.get_checks("mismatch"), audited.get_checks("unchecked"), audited.stderr)
    assert "audit.convention" not in {code for _, code in audited.get_codes("note")}
    return outcome, json.loads((directory / name).read_text())


def run_bakeoff_against(answer, directory, *options, **keywords):
    with serve_chat(answer) as chat:
        return run_bakeoff_command(chat.url, directory, *options, **keywords)


def create_server_client(server):
    """Return an HTTP client for a `LlamaServer`. Keep-alive would add a 40 ms delayed ACK to each reply."""
    headers = {"Authorization": f"Bearer {server.key}", "Connection": "close"}
    return httpx2.Client(base_url=server.url, headers=headers, timeout=None, trust_env=False)
