"""aiohttp's exceptions, to the tape and back."""

from __future__ import annotations

import errno
import functools
import ssl
from typing import Any

import aiohttp

from softprobe_otel.http import FailureKind, HttpRecording, HttpReplay, failure_kind, tls_error

_CLIENT = "aiohttp"
_CONNECTING: dict[str, FailureKind] = {
    "ClientProxyConnectionError": "proxy",
    "ClientHttpProxyError": "proxy",
    "ClientSSLError": "tls",
    "ServerFingerprintMismatch": "tls",
    "TimeoutError": "connect_timeout",
    "OSError": "connect",
}
_CONNECTED: dict[str, FailureKind] = {
    "TimeoutError": "read_timeout",
    "ServerDisconnectedError": "disconnected",
    "ClientPayloadError": "disconnected",
    "ClientResponseError": "disconnected",
    "OSError": "broken",
}


def note_failure(recording: HttpRecording, error: BaseException, request: Any, *, connecting: bool = False) -> None:
    """Record an error, less its connection key and request, which hold a TLS context and the proxy's password."""
    known: dict[str, object] = {}
    if key := getattr(error, "_conn_key", None):
        known["server" if (key.host, key.port) == request.connection_key[:2] else "proxy"] = key
    if info := getattr(error, "request_info", None):
        known["tunnel" if info.method == "CONNECT" else "request"] = info
    if connecting:
        recording.note(while_sending=True)
    recording.fail(error, failure_kind(error, _CONNECTING if connecting else _CONNECTED), _CLIENT, known)


def error_of(replay: HttpReplay, request: Any) -> BaseException:
    """Return the aiohttp exception that ends a replayed call."""
    key, info = request.connection_key, request.request_info
    known = {"server": key, "proxy": key, "request": info, "tunnel": info}
    if proxy := request.proxy:
        known["proxy"] = key._replace(host=proxy.raw_host, port=proxy.port, is_ssl=proxy.scheme == "https", proxy=None)
        known["tunnel"] = aiohttp.RequestInfo(request.url, "CONNECT", info.headers, proxy)
    translate = functools.partial(_error_for, bool(replay.head.status), known)
    return replay.ending(_CLIENT, translate, known) or aiohttp.ServerDisconnectedError()


def _error_for(in_body: bool, known: dict[str, Any], kind: FailureKind, message: str) -> BaseException | None:
    if kind.endswith("timeout"):
        return aiohttp.SocketTimeoutError("Timeout on reading data from socket")
    if in_body:
        return aiohttp.ClientPayloadError(f"Response payload is not completed: {message}")
    if kind == "connect":
        return aiohttp.ClientConnectorError(known["server"], ConnectionRefusedError(errno.ECONNREFUSED, message))
    if kind == "tls":
        cause = tls_error(message)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return aiohttp.ClientConnectorCertificateError(known["server"], cause)
        return aiohttp.ClientConnectorSSLError(known["server"], cause)
    if kind == "proxy":
        return aiohttp.ClientProxyConnectionError(known["proxy"], OSError(errno.ECONNREFUSED, message))
    return aiohttp.ClientOSError(errno.ECONNRESET, message) if kind == "broken" else None
