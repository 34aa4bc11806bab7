"""Ctrl-C stops the subprocesses of the interrupted operation, and no others. A kill leaves no partial file."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from samebits._pinned.runtime import process
from samebits._pinned.runtime.parallel import map_in_threads, open_thread_pool
from samebits._pinned.toolchain.provider import Tools
from samebits._verify.core.prefetch import prefetch_chunks
from tests.support.cli import ROOT


def test_other_thread_is_unaffected(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(map_in_threads, process.run_command, [["cat", pipe]])
        with pipe.open("w") as writer:
            with pytest.raises(KeyboardInterrupt), open_thread_pool(1):
                raise KeyboardInterrupt
            writer.write("still here")
    assert future.result() == ["still here"]


def test_interrupt_stops_streaming_confined_process():
    tools = Tools(llama_cpp="none", programs={"shell": Path("/bin/sh")})

    def read_rows():
        command = tools.build_command("shell", "-c", "echo row; exec sleep 600")
        with process.stream_output(command, b"", tools.variables) as output:
            yield from iter(output.readline, b"")

    with (
        pytest.raises(KeyboardInterrupt),
        closing(read_rows()) as source_rows,
        prefetch_chunks(source_rows, 2) as prefetched_rows,
    ):
        assert next(prefetched_rows) == b"row\n"
        raise KeyboardInterrupt
    # The reader reached EOF, which happens only if the process has exited.
    assert source_rows.gi_frame is None


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="only Linux has O_TMPFILE")
def test_sigkill_during_atomic_write_leaves_no_file(tmp_path):
    script = """
import os, pathlib, sys
from samebits._pinned.common.atomic import open_atomic_file
with open_atomic_file(pathlib.Path(sys.argv[1])) as stream:
    stream.write(bytes(1_000_000))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "file"], cwd=ROOT).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())
