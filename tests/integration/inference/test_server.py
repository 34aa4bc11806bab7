import signal
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import httpx2
import pytest

from samebits._pinned.runtime.process import CommandError
from samebits._verify.inference.server import TOOL_REQUIREMENTS, serve_model
from tests.support.chat import create_server_client
from tests.support.cli import ROOT
from tests.support.models import write_llama


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("served") / "tiny.gguf")


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def wait_until_closed(url):
    """Return whether the port closes in time. A sandboxed server exits shortly after its parent."""
    deadline = time.monotonic() + 60
    while is_listening(url) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not is_listening(url)


@pytest.mark.parametrize("sandbox", ["auto", "landlock"])
def test_requires_api_key_and_stops_after_exception(toolchain, model, sandbox, monkeypatch):
    monkeypatch.setenv("SAMEBITS_SANDBOX", sandbox)
    request = {"prompt": [1, 70, 71], "n_predict": 5, "temperature": 0, "ignore_eos": True}
    with (
        pytest.raises(KeyError),
        serve_model(toolchain.provide(TOOL_REQUIREMENTS), model, context=256, threads=1) as server,
        create_server_client(server) as client,
    ):
        assert client.post("/completion", json=request).json()["tokens_predicted"] == 5
        assert httpx2.post(f"{server.url}/completion", json=request, trust_env=False).status_code == 401
        raise KeyError
    assert wait_until_closed(server.url)


def test_load_failure_includes_server_log(toolchain, tmp_path):
    (broken := tmp_path / "broken.gguf").write_bytes(b"GGUF")
    with (
        pytest.raises(CommandError, match=r"(?s)llama-server exited.*broken\.gguf.*failed to load"),
        serve_model(toolchain.provide(TOOL_REQUIREMENTS), broken, context=256, threads=1),
    ):
        pass


def test_server_exits_when_parent_is_killed(toolchain, model):
    script = """if True:
        import pathlib, sys, time
        from samebits._pinned.toolchain.provider import Tools
        from samebits._verify.inference.server import serve_model
        tools, model = Tools.model_validate_json(sys.argv[1]), pathlib.Path(sys.argv[2])
        with serve_model(tools, model, context=256, threads=1) as server:
            print(server.url, flush=True)
            time.sleep(600)"""
    command = [sys.executable, "-c", script, toolchain.provide(TOOL_REQUIREMENTS).model_dump_json(), model]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as parent:
        url = parent.stdout.readline().strip()
        was_listening = is_listening(url)
        parent.send_signal(signal.SIGKILL)
    assert was_listening and wait_until_closed(url)
