"""Keeps API keys, tokens and passwords from leaving this machine in cleartext."""

import ipaddress
import os
import socket
from contextlib import suppress
from urllib.request import getproxies

import httpx2

from samebits._pinned.common.errors import SamebitsError


def is_loopback(host: str) -> bool:
    """Return whether connections to `host` stay on this machine.

    0.0.0.0 and :: count, since servers print them and users copy them.
    """
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    if host == "localhost":
        return True
    # Some resolvers send "localhost." and "NAME.localhost" to DNS, which may return any address.
    if host.rstrip(".").rpartition(".")[2] == "localhost":
        with suppress(OSError, UnicodeError):
            return all(is_loopback(str(result[4][0])) for result in socket.getaddrinfo(host, None))
    return False


def require_secure_transport(url: httpx2.URL, credential: str, remedy: str, *, trust_env: bool = True) -> None:
    """Raise SamebitsError if a request would carry `credential` over plain HTTP to another host or a proxy.

    `credential` is a name for the message, never the value. `trust_env` is the client's option of that name.
    """
    if url.scheme == "http" and (not is_loopback(url.host) or (trust_env and _may_use_proxy(url.host))):
        raise SamebitsError(
            f"refusing to send {credential} unencrypted to http://{url.netloc.decode()}; "
            f"use https:// or a port forwarded to loopback, or {remedy}"
        )


def check_request_credentials(request: httpx2.Request) -> None:
    """Apply `require_secure_transport` to a request with a password. An event hook sees each redirect."""
    if request.url.userinfo or "Authorization" in request.headers:
        require_secure_transport(request.url, "a password", "remove the password")


def disable_proxy_for_loopback(url: httpx2.URL) -> bool:
    """Add the host of an http:// loopback `url` to NO_PROXY, and return whether that changed the variable.

    The environment is the only setting that httpx2, huggingface_hub and hf_xet all read. It affects only
    clients that are created afterwards.
    """
    if url.scheme != "http" or not _may_use_proxy(url.host) or not is_loopback(url.host):
        return False
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*_get_no_proxy_hosts(), url.host])
    return True


def redact_url(url: str) -> str:
    """Return `url` without its user name and password."""
    scheme, separator, rest = url.partition("://")
    authority, slash, path = rest.partition("/")
    return scheme + separator + authority.rpartition("@")[2] + slash + path


def _may_use_proxy(host: str) -> bool:
    """Clients match NO_PROXY patterns differently, so only an exact entry or * rules a proxy out."""
    return bool(getproxies().keys() & {"http", "all"}) and not {host, "*"} & set(_get_no_proxy_hosts())


def _get_no_proxy_hosts() -> list[str]:
    return getproxies().get("no", "").replace(",", " ").split()
