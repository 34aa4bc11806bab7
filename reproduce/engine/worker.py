"""The code that runs one step inside its sandboxed process, and reports progress to the parent."""

import gc
import importlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samebits._pinned.common import progress
from samebits._pinned.common.errors import SamebitsError, from_os_error
from samebits._pinned.toolchain.provider import Tools
from samebits._reproduce.engine.step import StepContext

RESPONSE_NAME = "response.json"
_PROGRESS_PREFIX = "samebits-progress "
_PARENT_POLL_SECONDS = 0.2


class _ParentDisplay(progress.Display):
    """Sends messages, and the progress of the outermost task, to the parent through standard output."""

    _depth = 0

    @contextmanager
    def track_task(self, title: str, **_: object) -> Iterator[progress.ProgressCallback]:
        is_outermost, self._depth = not self._depth, self._depth + 1
        try:
            yield lambda done, total: self._send([done, total]) if is_outermost else None
        finally:
            self._depth -= 1

    def log_info(self, message: str) -> None:
        self._send(message)

    def _send(self, payload: object) -> None:
        print(f"\n{_PROGRESS_PREFIX}{json.dumps(payload)}", flush=True)


def forward_progress(line: str, on_progress: progress.ProgressCallback) -> None:
    """In the parent, display `line` of the worker's output if it is a progress update or a message."""
    if line.startswith(_PROGRESS_PREFIX):
        payload = json.loads(line.removeprefix(_PROGRESS_PREFIX))
        progress.log_info(payload) if isinstance(payload, str) else on_progress(*payload)


def strip_progress(output: str) -> str:
    """Return the worker's `output` without progress lines."""
    return "\n".join(line for line in output.splitlines() if line and not line.startswith(_PROGRESS_PREFIX))


def _exit_with_parent(parent_pid: int) -> None:
    """Terminate this process when its parent exits. bubblewrap does that itself."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def run_request(request: dict[str, Any]) -> None:
    """Run the step in `request`, and write its facts or its error to RESPONSE_NAME."""
    # Unwinding the stack terminates any program that the step is waiting for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Importing torch and transformers creates a million long-lived objects, which each collection would scan.
    gc.set_threshold(50_000)
    if request["parent_pid"]:
        threading.Thread(target=_exit_with_parent, args=[request["parent_pid"]], daemon=True).start()
    step_class = getattr(importlib.import_module(request["module"]), request["class"])
    context = StepContext(request["inputs"], Tools(**request["tools"]), request["threads"], request["options"])
    try:
        with progress.use_display(_ParentDisplay()):
            response = {"facts": step_class.model_validate(request["step"]).run(context)}
    except (SamebitsError, OSError) as failure:
        error = from_os_error(failure) if isinstance(failure, OSError) else failure
        response = {"error": str(error), "exit_code": error.exit_code}
    Path(RESPONSE_NAME).write_text(json.dumps(response), encoding="utf-8")
    # Collecting torch's objects at exit would take most of a second.
    gc.freeze()
