"""A client for an OpenAI-compatible server. The API key is sent only to that URL, and redacted from results."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, Self

import httpx2

from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.fetch.credentials import is_loopback, require_secure_transport
from samebits._verify.core.limits import LIMITS
from samebits._verify.formats.strict_json import parse_json
from samebits._verify.inference.stream import CompletionStream, RequestError, extract_error_message
from samebits._verify.records.bakeoff import MAX_CONTEXT_TOKENS, ChatResponse

_CONNECT_TIMEOUT_SECONDS = 4
_METADATA_TIMEOUT_SECONDS = 10
_MAX_RETRY_AFTER_SECONDS = 30
_MAX_ERROR_LENGTH = 400
# A shorter key is a placeholder such as EMPTY, and may occur in a correct answer.
_MIN_SECRET_LENGTH = 7
_HINTS = {401: "check the API key", 403: "check the API key", 404: "check the URL and --model", 405: "check the URL"}
# A forwarded port or a gateway accepts the connection even if its upstream server is down.
_SERVER_DOWN_ERRORS = ("connection_failed", "connection_lost", "timeout", 502, 503, 504)


def _parse_base_url(address: str) -> httpx2.URL:
    """Return the API's base URL. Errors omit `address`, since it may contain a secret."""
    try:
        url = httpx2.URL(address.strip())
    except httpx2.InvalidURL:
        raise SamebitsError("the server address is not a valid URL") from None
    if url.userinfo or url.query or url.fragment:
        raise SamebitsError("the URL is recorded, so it must have no credentials, query or fragment; use --api-key-env")
    if not url.host or not 0 < (url.port or 1) < 1 << 16:
        raise SamebitsError("the server URL must have a host, and a port from 1 to 65535")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")


def _create_http_client(url: httpx2.URL, key: str) -> httpx2.Client:
    trust_env = not is_loopback(url.host)
    if key:
        require_secure_transport(url, "the API key", "unset the key", trust_env=trust_env)
    try:
        return httpx2.Client(
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            follow_redirects=False,
            # On a keep-alive connection, a delayed ACK can hold back the server's first event by 40 ms.
            limits=httpx2.Limits(max_keepalive_connections=0),
            trust_env=trust_env,
            # Loading the CA certificates takes longer than a whole run against a small model.
            verify=url.scheme == "https",
        )
    except ImportError, ValueError, httpx2.InvalidURL:
        raise SamebitsError(
            "the proxy in ALL_PROXY, HTTP_PROXY or HTTPS_PROXY is unsupported; set an HTTP proxy, or unset it"
        ) from None


class OpenAIClient:
    """A streaming chat client for the server at `address`. `timeout` limits each request, in seconds."""

    def __init__(self, address: str, key: str | None, timeout: float) -> None:
        url, self._key, self._timeout = _parse_base_url(address), (key or "").strip(), timeout
        if not re.fullmatch("[!-~]*", self._key):
            raise SamebitsError("the API key contains a character that is invalid in an HTTP header")
        self.url = str(url)
        self._has_sent_request, self._retry_after_seconds = False, 0.0
        self._client = _create_http_client(url, self._key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def redact(self, text: str) -> str:
        """Replace the API key in `text`, in plain or JSON-escaped form."""
        if len(self._key) < _MIN_SECRET_LENGTH:
            return text
        return text.replace(self._key, "[key]").replace(json.dumps(self._key)[1:-1], "[key]")

    def fetch_model_card(self, requested_name: str | None, *, is_managed: bool) -> dict[str, Any]:
        """Return the server's entry for the model `requested_name`. The result always has an `id`.

        A server that lists no models may accept any name. `is_managed` means that samebits started the server.
        """
        cards = {card["id"]: card for card in _get_named_entries(self._fetch_json("/models"), "data", "id")}
        if requested_name is None and len(cards) > 1:
            names = self.redact(", ".join(cards))
            raise SamebitsError(f"{self.url} serves several models; choose one with --model: {names}")
        name = requested_name or next(iter(cards), "default")
        if len(cards) != 1:
            return cards.get(name) or {"id": name}
        [card] = cards.values()
        # llama-server and SGLang accept any name, so the record would name a model that never ran.
        if not is_managed and not _matches_name(card, name):
            raise SamebitsError(f"{self.url} serves only {self.redact(card['id'])}; pass that as --model, or omit it")
        return card | {"id": name}

    def fetch_context_limit(self, card: dict[str, Any]) -> int | None:
        """Return the served context length, never the trained one. Ollama reports it only for a loaded model."""
        if limit := (
            _get_context_length(card, "max_model_len")
            or _get_context_length(card, "meta", "n_ctx")
            or _get_context_length(self._fetch_json("/props", at_root=True), "default_generation_settings", "n_ctx")
        ):
            return limit
        for entry in _get_named_entries(self._fetch_json("/api/ps", at_root=True), "models", "name"):
            if entry["name"] in (card["id"], f"{card['id']}:latest"):
                return _get_context_length(entry, "context_length")
        return None

    def _fetch_json(self, path: str, *, at_root: bool = False) -> Any:
        """Return the JSON at `path`, or None if there is none. Raises Unavailable if the server is down."""
        url = (self.url.removesuffix("/v1") if at_root else self.url) + path
        try:
            with self._send_request("GET", url, _METADATA_TIMEOUT_SECONDS) as (_, body):
                return parse_json(b"".join(body))
        except RequestError as error:
            if not at_root and (error.status or error.kind) in _SERVER_DOWN_ERRORS:
                raise Unavailable(f"{self.url}: the server is unavailable: {self._format_error(error)}") from None
        except ValueError:
            pass
        return None

    def complete_chat(self, request: dict[str, Any]) -> ChatResponse:
        """Send a streaming chat request. A failure is returned in the response's `fault` and `error`.

        Raises SamebitsError if the first request shows that the URL or the API key is wrong.
        """
        if self._retry_after_seconds:
            time.sleep(self._retry_after_seconds)
        is_first, self._has_sent_request, self._retry_after_seconds = not self._has_sent_request, True, 0.0
        stream = CompletionStream()
        try:
            self._stream_completion(request | {"stream": True, "stream_options": {"include_usage": True}}, stream)
            return stream.build_response(self.redact)
        except RequestError as error:
            if is_first and (hint := _HINTS.get(error.status or 0)):
                raise SamebitsError(f"{self.url}: {self._format_error(error)}; {hint}") from None
            received = self.redact(stream.text) or None
            return ChatResponse(fault=error.kind, error=self._format_error(error), received=received)

    def _format_error(self, error: RequestError) -> str:
        message = self.redact(str(error))
        if self._key:
            message = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "[key]", message)
        return message[:_MAX_ERROR_LENGTH]

    def _stream_completion(self, request: dict[str, Any], stream: CompletionStream) -> None:
        sent_at = 0.0

        def record_send_time(event: str, _: object) -> None:
            """Start the clock once the connection is established and the request is encoded."""
            nonlocal sent_at
            if event.endswith("send_request_headers.started"):
                sent_at = time.perf_counter()

        url, options = f"{self.url}/chat/completions", {"json": request, "extensions": {"trace": record_send_time}}
        with self._send_request("POST", url, self._timeout, **options) as (response, body):
            headers = {"Content-Type": response.headers.get("Content-Type", "").partition(";")[0]}
            limited_response = httpx2.Response(200, headers=headers, content=body, request=response.request)
            for event in httpx2.EventSource(limited_response):
                stream.add_event(event.data, round((time.perf_counter() - sent_at) * 1000, 3))
                if stream.done:
                    break

    @contextmanager
    def _send_request(
        self, method: str, url: str, timeout_seconds: float, **options: Any
    ) -> Iterator[tuple[httpx2.Response, Iterator[bytes]]]:
        """Yield the response and its body chunks. Every transport or HTTP failure raises RequestError."""
        deadline, response = time.monotonic() + timeout_seconds, None
        timeout = httpx2.Timeout(timeout_seconds, connect=min(timeout_seconds, _CONNECT_TIMEOUT_SECONDS))
        try:
            with self._client.stream(method, url, timeout=timeout, **options) as response:
                body = _limit_body(response.iter_bytes(), deadline)
                if not response.is_success:
                    raise self._build_status_error(response, extract_error_message(b"".join(body)))
                yield response, body
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise RequestError("connection_failed", str(error) or "no connection") from None
        except httpx2.TimeoutException:
            raise RequestError("timeout", f"no complete response within {timeout_seconds:g} s") from None
        except (httpx2.SSEError, httpx2.DecodingError) as error:
            raise RequestError("malformed_event", str(error)) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise RequestError("stream_cut" if response else "connection_lost", str(error) or "no response") from None

    def _build_status_error(self, response: httpx2.Response, message: str) -> RequestError:
        status = response.status_code
        if status < 400:
            return RequestError("redirect", f"HTTP {status}: a redirect, which is not followed", status)
        if re.fullmatch("[0-9]{1,9}", retry_after := response.headers.get("Retry-After", "")):
            self._retry_after_seconds = min(int(retry_after), _MAX_RETRY_AFTER_SECONDS, self._timeout)
        kind = "rate_limited" if status == 429 else "server_error" if status >= 500 else "refused"
        return RequestError(kind, f"HTTP {status}: {message or response.reason_phrase}", status)


def _limit_body(chunks: Iterator[bytes], deadline: float) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        if time.monotonic() > deadline:
            raise httpx2.ReadTimeout("")
        if (size := size + len(chunk)) > LIMITS.evidence_bytes:
            raise RequestError("malformed_event", f"the reply is over {LIMITS.evidence_bytes:,} bytes")
        yield chunk


def _matches_name(card: dict[str, Any], name: str) -> bool:
    """Return whether `name` refers to `card`. Ollama appends a tag, and a gateway may list a glob pattern."""
    return name in (card["id"], *_get_list(card, "aliases")) or any(
        fnmatchcase(candidate.lower(), card["id"].lower()) for candidate in (name, f"{name}:latest")
    )


def _get_value(data: Any, key: str) -> Any:
    return data.get(key) if isinstance(data, dict) else None


def _get_list(data: Any, key: str) -> list[Any]:
    return value if isinstance(value := _get_value(data, key), list) else []


def _get_named_entries(data: Any, key: str, name_key: str) -> list[dict[str, Any]]:
    """Return the objects in the list `data[key]` whose `name_key` is a printable string."""
    entries = _get_list(data, key)
    return [entry for entry in entries if isinstance(name := _get_value(entry, name_key), str) and name.isprintable()]


def _get_context_length(data: Any, *keys: str) -> int | None:
    value = reduce(_get_value, keys, data)
    return value if type(value) is int and 16 <= value <= MAX_CONTEXT_TOKENS else None
