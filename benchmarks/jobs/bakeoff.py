"""`bakeoff` against a loopback server that records its own delays: timing accuracy and client overhead."""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from benchmarks.commands import time_cli
from benchmarks.inputs import BenchmarkInputs
from benchmarks.table import Baseline, Row
from benchmarks.timing import Timing

_CONTEXT_LENGTH = 131_072
_DELAY_SECONDS = 0.05
_QUESTION_COUNT = 3000


def run_benchmark(inputs: BenchmarkInputs) -> Iterator[Row]:
    record, suite = inputs.directory / "bakeoff.json", inputs.directory / "questions.json"
    with _run_server(_DELAY_SECONDS) as (url, delays):
        run = time_cli("bakeoff", url, "-o", record, "--replace", "--suites", "context", max_runs=1)
    measured = [row["ttft_ms"] / 1000 for row in json.loads(record.read_bytes())["context"]["targets"]]
    # The first two requests only sample the vocabulary.
    max_error = max(
        abs(measured_delay - actual_delay) for measured_delay, actual_delay in zip(measured, delays[2:], strict=True)
    )
    job = f"`bakeoff`, worst error in time to first token, over {len(measured)} prompts of up to 128k tokens"
    yield Row(
        job, Timing(max_error, run.megabytes), Baseline("the server's delay", Timing(_DELAY_SECONDS)), max_seconds=0.002
    )

    timings = []
    for count in (_QUESTION_COUNT // 10, _QUESTION_COUNT):
        questions = [{"id": number, "prompt": "Well?", "contains": "yes"} for number in range(count)]
        suite.write_text(json.dumps(questions), encoding="utf-8")
        with _run_server(0) as (url, _):
            options = ("--replace", "--suite-file", suite, "--repetitions", 1)
            timings.append(time_cli("bakeoff", url, "-o", record, *options))
    job = f"`bakeoff`, {_QUESTION_COUNT:,} questions to a server that answers at once"
    yield Row(job, timings[1], Baseline("a tenth of them", timings[0]), 11)


@contextmanager
def _run_server(delay: float) -> Iterator[tuple[str, list[float]]]:
    """Yield the server's URL, and the seconds from each request line to the first token of its response."""
    delays: list[float] = []

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def log_message(self, *_: object) -> None:
            pass

        def parse_request(self) -> bool:
            self.arrival_time = time.perf_counter()
            return super().parse_request()

        def do_GET(self) -> None:
            self.send_headers("application/json")
            self.wfile.write(json.dumps({"data": [{"id": "known", "max_model_len": _CONTEXT_LENGTH}]}).encode())

        def do_POST(self) -> None:
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            answer = " ".join(["yes", *re.findall(r"password is (\S+)", prompt)])
            first_event = _encode_event({"choices": [{"delta": {"content": answer}}]})
            self.send_headers("text/event-stream")
            self.wfile.write(_encode_event({"choices": [{"delta": {"role": "assistant"}}]}))
            time.sleep(delay)
            delays.append(time.perf_counter() - self.arrival_time)
            self.wfile.write(first_event)
            time.sleep(delay)
            usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": 3}
            self.wfile.write(_encode_event({"choices": [{"finish_reason": "stop"}], "usage": usage}))

        def send_headers(self, content_type: str) -> None:
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", delays
        finally:
            server.shutdown()


def _encode_event(data: object) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()
