"""Confinement of llama.cpp programs. A shell simulates one that is compromised by a crafted model."""

import os
import socket
import sys
from pathlib import Path

import pytest

from samebits._pinned.common.errors import Unavailable
from samebits._pinned.runtime import landlock, process, sandbox
from samebits._pinned.toolchain.provider import Tools
from tests.support.prerequisites import require_program
from tests.support.sandboxes import clear_sandbox_caches, simulate_machine, write_broken_bwrap

TOOLS = Tools(
    llama_cpp="none",
    programs={"shell": Path("/bin/sh"), "python": Path(sys.executable).resolve()},
    support_paths=[Path(sys.base_prefix).resolve()],
)


def run_shell(script, model, **options):
    return process.run_command(TOOLS.build_command("shell", "-c", script, model, **options))


def run_python(script, **options):
    return process.run_command(
        TOOLS.build_command("python", "-IS", "-c", script, **options), environment=TOOLS.variables
    )


@pytest.fixture(params=["bubblewrap", "landlock"])
def mechanism(request, tmp_path):
    with simulate_machine(request.param, tmp_path):
        yield request.param


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("m[1]-00001-of-00002.gguf", "secret", "blob"):
        (tmp_path / name).write_text(name)
    (tmp_path / "m[1]-00002-of-00002.gguf").symlink_to("blob")
    return Path("m[1]-00001-of-00002.gguf")


@pytest.mark.parametrize("server", [False, True])
def test_reads_only_model_shards(mechanism, model, server):
    script = 'cd "${0%/*}"; /bin/cat "$0" "m[1]-00002-of-00002.gguf" secret 2>/dev/null; :'
    assert run_shell(script, model, server=server) == f"{model}blob"


def test_model_is_read_only_and_error_omits_sandbox_options(mechanism, model):
    with pytest.raises(process.CommandError, match=r"^sh exited") as raised:
        run_shell('echo x > "$0"', model)
    assert "bwrap" not in str(raised.value) and "landlock.py" not in str(raised.value)
    assert model.read_text() == model.name


def test_reads_cpu_topology(mechanism, model):
    path = Path("/sys/devices/system/cpu/possible")
    assert run_shell(f"/bin/cat {path}", model) == path.read_text()


def test_cannot_read_parent_environment(mechanism, model):
    with pytest.raises(process.CommandError):
        run_shell(f"/bin/cat /proc/{os.getpid()}/environ", model)


@pytest.mark.parametrize("protocol", ["tcp", "udp", "unix"])
def test_cannot_reach_local_socket(mechanism, model, protocol):
    family = socket.AF_UNIX if protocol == "unix" else socket.AF_INET
    socket_type = socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM
    with socket.socket(family, socket_type) as listener:
        listener.bind("socket" if protocol == "unix" else ("127.0.0.1", 0))
        if protocol != "udp":
            listener.listen()
        listener.setblocking(False)
        call = "sendto(b'x', " if protocol == "udp" else "connect("
        script = f"""
import contextlib, socket
with contextlib.suppress(OSError):
    socket.socket({family.value}, {socket_type.value}).{call}{listener.getsockname()!r})
"""
        run_python(script)
        with pytest.raises(BlockingIOError):
            listener.recv(1) if protocol == "udp" else listener.accept()[0].close()


def test_only_server_shares_network_namespace(model):
    require_program("bwrap")
    host_namespace = str(Path("/proc/self/ns/net").readlink())
    namespaces = [
        run_shell("readlink /proc/self/ns/net", model, server=is_server).strip() for is_server in (False, True)
    ]
    assert [namespace == host_namespace for namespace in namespaces] == [False, True]


def test_landlock_server_listens_but_cannot_connect(tmp_path):
    script = """
import socket
server = socket.create_server(("127.0.0.1", 0))
print(socket.socket().connect_ex(server.getsockname()))
"""
    with simulate_machine("landlock", tmp_path):
        assert run_python(script, server=True) == "13\n"


def test_seccomp_denies_sockets_without_landlock_network_rules(tmp_path):
    script = """
import socket
import landlock
server = socket.create_server(("127.0.0.1", 0))
client = socket.socket()
landlock._call_libc("prctl", landlock._PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
landlock._restrict_sockets(socket.AF_UNIX)
print(client.connect_ex(server.getsockname()), flush=True)
socket.socket(type=socket.SOCK_DGRAM)
"""
    with simulate_machine("landlock", tmp_path), pytest.raises(process.CommandError) as raised:
        process.run_command([sys.executable, "-c", script], cwd=Path(landlock.__file__).parent)
    assert raised.value.output.startswith("13\n") and "PermissionError" in raised.value.output


@pytest.mark.parametrize("is_on_path", [True, False])
def test_broken_bwrap_is_skipped(tmp_path, monkeypatch, is_on_path):
    working_bwrap = Path(require_program("bwrap"))
    directories = [write_broken_bwrap(tmp_path), *[working_bwrap.parent] * is_on_path]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, directories)))
    monkeypatch.setattr(sandbox, "SYSTEM_BWRAP", str(tmp_path / "absent" if is_on_path else working_bwrap))
    assert sandbox.find_sandbox.__wrapped__().bwrap == str(working_bwrap)


def test_missing_sandbox_requires_opt_out(model, tmp_path, monkeypatch):
    with simulate_machine("none", tmp_path):
        with pytest.raises(Unavailable):
            run_shell("/bin/cat secret", model)
        monkeypatch.setenv("SAMEBITS_SANDBOX", "none")
        assert run_shell("/bin/cat secret", model) == "secret"


def test_platform_without_sandbox_logs_warning(model, monkeypatch, caplog):
    monkeypatch.setattr(sys, "platform", "darwin")
    clear_sandbox_caches()
    try:
        with caplog.at_level("INFO", "samebits"):
            assert run_shell("cat secret", model) == "secret"
    finally:
        clear_sandbox_caches()
    assert len(caplog.messages) == 1
