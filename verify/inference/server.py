"""Serve a GGUF with the pinned llama-server, on loopback and for this process only."""

import os
import re
import secrets
import select
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from samebits._pinned.runtime.process import Command, CommandError
from samebits._pinned.toolchain.provider import ToolRequirements, Tools

PROGRAM = "llama-server"
TOOL_REQUIREMENTS = ToolRequirements(programs=(PROGRAM,), backend=True)

_LISTENING_PATTERN = re.compile(r"listening on (http://127\.0\.0\.1:\d+)\s")
_POLL_SECONDS = 0.01
# The stdin pipe closes when this process exits, even on SIGKILL, and the watchdog then kills the server.
_WATCHDOG_SCRIPT = 'exec 3<&0; (read -r _ <&3 || kill -KILL $$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
# The defaults would change the arithmetic, or make it depend on the machine or on earlier requests.
_DETERMINISTIC_OPTIONS = "--flash-attn off --fit off --cache-ram 0 --batch-size 512 --ubatch-size 512"


@dataclass(frozen=True)
class LlamaServer:
    """The address and credentials of a running llama-server."""

    url: str
    key: str = field(repr=False)
    """An API key generated for this run, so that no other user or web page can use the server."""


@contextmanager
def serve_model(
    tools: Tools, model: Path, *, context: int, threads: int, options: Command = ()
) -> Iterator[LlamaServer]:
    """Run llama-server on `model` for the duration of the context.

    `tools` must satisfy TOOL_REQUIREMENTS. A `context` of 0 selects the model's context length.
    """
    command = tools.build_command(
        *(PROGRAM, "--model", model, "--host", "127.0.0.1", "--port", 0, "--offline"),
        *("--ctx-size", context, "--parallel", 1, "--threads", threads, "--threads-http", 2),
        *("--gpu-layers", tools.gpu_layers, "--log-verbosity", 4 if tools.gpu_layers else 3, "--jinja"),
        *_DETERMINISTIC_OPTIONS.split(),
        *options,
        server=True,
    )
    key = secrets.token_hex(16)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *map(str, command)],
            env=tools.variables | {"LLAMA_API_KEY": key},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            start_new_session=True,
        ) as process,
    ):
        try:
            while not (match := _LISTENING_PATTERN.search(_read_log(log))):
                if (return_code := process.poll()) is not None:
                    raise CommandError(command, return_code, _read_log(log))
                # Under faketime, which `vary` uses, time.sleep fails.
                select.select([], [], [], _POLL_SECONDS)
            tools.require_offload(match.string)
            yield LlamaServer(match[1], key)
        finally:
            assert process.stdin
            process.stdin.write(b"\n")
            process.kill()
            process.wait()


def _read_log(log: IO[bytes]) -> str:
    """Return the contents of `log` without moving the file offset at which the server writes."""
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
