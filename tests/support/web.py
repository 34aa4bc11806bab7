"""Real HTTP servers on loopback."""

import ipaddress
import socket
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock


@contextmanager
def serve_http(handler):
    """Run a server with `handler` on loopback, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


class _SilentFileHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def serve_directory(directory):
    """Serve the files in `directory` on loopback, and yield the URL."""
    return serve_http(partial(_SilentFileHandler, directory=directory))


@contextmanager
def block_remote_hosts():
    """Fail every DNS lookup and non-loopback connection in this process, and yield a list of the hosts."""
    blocked_hosts = []
    getaddrinfo, connect = socket.getaddrinfo, socket.socket.connect

    def require_loopback(host):
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_loopback:
                return
        blocked_hosts.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "blocked by the test")

    def getaddrinfo_if_loopback(host, *arguments, **options):
        require_loopback(host)
        return getaddrinfo(host, *arguments, **options)

    def connect_if_loopback(connection, address):
        if connection.family != socket.AF_UNIX:
            require_loopback(address[0])
        return connect(connection, address)

    with (
        mock.patch.object(socket, "getaddrinfo", getaddrinfo_if_loopback),
        mock.patch.object(socket.socket, "connect", connect_if_loopback),
    ):
        yield blocked_hosts
