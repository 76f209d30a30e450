"""Translates between one attempt of a urllib3 pool and our requests and responses."""

from __future__ import annotations

import functools
import http.client
import sys
from collections.abc import Callable
from typing import Any, cast

from softprobe_otel.episodes import open_scope, running
from softprobe_otel.http import (
    Exchange,
    FailureKind,
    HttpRecording,
    HttpReplay,
    HttpRequest,
    TapeSocket,
    Wire,
    as_bytes,
    episode_for,
    failure_kind,
    open_exchange,
    open_upload,
    record_response,
)
from softprobe_otel.instrumentor import Episode, Spool

_CLIENT = "urllib3"
_KINDS: dict[str, FailureKind] = {
    "NewConnectionError": "connect",
    "ConnectTimeoutError": "connect_timeout",
    "SSLError": "tls",
    "ProxyError": "proxy",
    "ReadTimeoutError": "read_timeout",
    "TimeoutError": "write_timeout",
    "HTTPException": "disconnected",
    "RemoteDisconnected": "disconnected",
    "OSError": "broken",
}
_TUNNEL_DUE = "_softprobe_tunnel_due"


def defer_tunnel(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Put off connecting to a proxy until the request is known to be live."""
    if not running and open_scope() is None:
        wrapped(*args, **kwargs)
        return
    # The rest must happen now: a connection with no tunnel set is given the proxy's headers to send.
    state = vars(args[0] if args else kwargs["conn"])
    state["connect"] = functools.partial(state.__setitem__, _TUNNEL_DUE, True)
    try:
        wrapped(*args, **kwargs)
    finally:
        del state["connect"]


def make_request(names: tuple[str, ...], wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record or replay one attempt. `names` are the parameters of `_make_request`."""
    given = dict(zip(names, args, strict=False), **kwargs)
    connection = given["conn"]
    tunnel_due = vars(connection).pop(_TUNNEL_DUE, False)
    episode = episode_for(functools.partial(_translated, pool), given)
    if episode is None:
        if tunnel_due:
            _open_tunnel(pool, connection)
        return wrapped(*args, **kwargs)
    exchange = _open(episode, pool, given)
    if isinstance(exchange, HttpReplay):
        return _replayed(exchange, pool, given)
    try:
        with exchange.live:
            if tunnel_due:
                _open_tunnel(pool, connection)
            response = wrapped(**given | {"preload_content": False})
    except BaseException as error:
        kind = failure_kind(error, _KINDS)
        if connection.proxy:
            exchange.note(past_proxy=connection.has_connected_to_proxy)
            kind = "proxy" if tunnel_due and "Tunnel connection failed" in str(error) else kind
        exchange.fail(error, kind, _CLIENT, {"pool": pool, "connection": connection})
        raise
    record_response(response._original_response, exchange)
    if given.get("preload_content", True):
        _preload(response, given)
    return response


def _open_tunnel(pool: Any, connection: Any) -> None:
    try:
        connection.connect()
    except OSError as error:
        pool._raise_timeout(err=error, url=pool.proxy.url, timeout_value=connection.timeout)
        raise


def _preload(response: Any, given: dict[str, Any]) -> None:
    """Read the body as the response's constructor would have: before it is tied to its pool."""
    pool, connection, response._pool, response._connection = response._pool, response._connection, None, None
    try:
        response._body = response.read(decode_content=given.get("decode_content", True))
    finally:
        response._pool, response._connection = pool, connection


def _open(episode: Episode, pool: Any, given: dict[str, Any]) -> Exchange:
    request, body = _translated(pool, given), given.get("body")
    if body is None or isinstance(body, bytes):
        return open_exchange(episode, request, body or b"")
    util = sys.modules["urllib3.util.request"]
    chunks, length = util.body_to_chunks(body, method=request.method, blocksize=given["conn"].blocksize)
    if length is not None:  # text or a buffer, which reading does not use up
        return open_exchange(episode, request, b"".join(map(as_bytes, chunks)))
    exchange = open_upload(episode, request)
    if exchange is None:
        spool = Spool(map(as_bytes, chunks))
        exchange, given["body"] = open_exchange(episode, request, spool), spool.blocks()
    elif isinstance(exchange, HttpRecording):
        given["body"] = exchange.watch(chunks)
    return exchange


def _translated(pool: Any, given: dict[str, Any]) -> HttpRequest:
    scheme, host, port, target = pool.scheme, pool.host, pool.port, given["url"]
    util = sys.modules["urllib3.util"]
    if not target.startswith(("/", "*")):  # for a proxy, the whole URL
        url = util.parse_url(target)
        scheme, host, port, target = url.scheme or scheme, url.host or host, url.port, url.request_uri
    headers = given.get("headers") or {}
    encoded = [
        (_header_bytes(name), _header_bytes(value)) for name, value in headers.items() if value != util.SKIP_HEADER
    ]
    unix_socket = getattr(pool, "socket_path", None)  # as Docker's SDK names it
    tls = getattr(pool, "cert_file", None) or getattr(given["conn"], "ssl_context", None)
    return HttpRequest(given["method"], scheme, host, port, target, encoded, unix_socket, tls=tls)


def _header_bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode("latin-1", "backslashreplace")


def _replayed(replay: HttpReplay, pool: Any, given: dict[str, Any]) -> Any:
    urllib3, connection = sys.modules["urllib3"], given["conn"]
    pool.num_requests += 1
    replay.served.wait_for_turn(replay.head_part)
    if not replay.head.status:
        # urlopen() blames the proxy for a failure unless the connection says that it had got past it.
        past_proxy = replay.head.past_proxy
        connection._has_connected_to_proxy = not replay.failed_sending if past_proxy is None else past_proxy
        replay.wait_for_the_end()
        known = {"pool": pool, "connection": connection}
        error = replay.ending(_CLIENT, functools.partial(_error_for, pool, given), known)
        raise error or http.client.RemoteDisconnected("Remote end closed connection without response")
    headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in replay.headers]
    original = _parsed_response(replay, given["method"], headers)
    header_dict = urllib3.HTTPHeaderDict()
    for name, value in headers:
        header_dict.add(name, value)
    response = urllib3.HTTPResponse(
        body=original,
        headers=header_dict,
        status=original.status,
        version=original.version,
        reason=original.reason,
        preload_content=given.get("preload_content", True),
        decode_content=given.get("decode_content", True),
        original_response=original,
        enforce_content_length=given.get("enforce_content_length", True),
        request_method=given["method"],
        request_url=given["url"],
        retries=given.get("retries"),
    )
    response.version_string = "HTTP/1.1"
    response._sock_shutdown = lambda _: None
    response._pool, response._connection = pool, given.get("response_conn")
    return response


def _parsed_response(replay: HttpReplay, method: str, headers: list[tuple[str, str]]) -> Any:
    """Return an `http.client` response as `begin` would leave it, without that parser's limits on headers."""
    wire, head = Wire(replay, method), replay.head
    response: Any = http.client.HTTPResponse(cast(Any, TapeSocket(wire.body())), method=method)
    response.headers = response.msg = http.client.HTTPMessage()
    for name, value in headers:
        response.msg.set_raw(name, value)
    response.code = response.status = head.status
    response.reason, response.version = head.reason, 10 if head.version == "HTTP/1.0" else 11
    response.chunked, response.chunk_left, response.length = wire.chunked, None, wire.length
    response.will_close = wire.ends_with_connection
    return response


def _error_for(pool: Any, given: dict[str, Any], kind: FailureKind, message: str) -> BaseException | None:
    errors = sys.modules["urllib3.exceptions"]
    makers: dict[FailureKind, Callable[[], BaseException]] = {
        "connect": lambda: errors.NewConnectionError(given["conn"], message),
        "connect_timeout": lambda: errors.ConnectTimeoutError(given["conn"], message),
        "tls": lambda: errors.SSLError(message),
        "proxy": lambda: errors.ProxyError(message, OSError(message)),
        "write_timeout": lambda: TimeoutError(message),
        "read_timeout": lambda: errors.ReadTimeoutError(pool, given["url"], message),
        "broken": lambda: ConnectionResetError(message),
    }
    return makers[kind]() if kind in makers else None
