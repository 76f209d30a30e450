"""Wrappers for the methods of a connection. Between `endheaders` and `getresponse` it has a request under way."""

from __future__ import annotations

import contextlib
import io
import weakref
from collections.abc import Iterable
from typing import Any

from softprobe_instrumentors.http_client.errors import note_failure, raise_failure
from softprobe_instrumentors.http_client.outgoing import UNDER_WAY, Outgoing, origin_of, translated
from softprobe_otel.http import HttpRecording, TapeSocket, episode_for, open_connection
from softprobe_otel.instrumentor import Episode, current_episode

Arguments = tuple[Any, ...]


def endheaders(wrapped: Any, connection: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
    """Begin to record or replay the request whose head is complete."""
    if connection._HTTPConnection__state == "Request-started":  # or else it is about to raise
        vars(connection).pop(UNDER_WAY, None)
        if episode := episode_for(translated, connection):
            body = args[0] if args else kwargs.get("message_body")
            vars(connection)[UNDER_WAY] = Outgoing(episode, connection, body)
        elif isinstance(connection.sock, TapeSocket):
            connection.sock = None
    wrapped(*args, **kwargs)


def send(wrapped: Any, connection: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
    """Pass data to the request under way, if there is one."""
    outgoing: Outgoing | None = vars(connection).get(UNDER_WAY)
    if outgoing is None:
        wrapped(*args, **kwargs)
        return
    for piece in _pieces(args[0] if args else kwargs["data"], connection.blocksize):
        outgoing.send(wrapped, piece)


def _pieces(data: Any, size: int) -> Iterable[Any]:
    if isinstance(data, io.TextIOBase):
        return iter(lambda: data.read(size).encode("latin-1"), b"")
    if hasattr(data, "read"):
        return iter(lambda: data.read(size) or b"", b"")
    with contextlib.suppress(TypeError):
        memoryview(data)
        return (data,)
    return data if isinstance(data, Iterable) else (data,)


def getresponse(wrapped: Any, connection: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Return the response to the request under way."""
    outgoing: Outgoing | None = vars(connection).get(UNDER_WAY)
    earlier = connection._HTTPConnection__response
    if outgoing is None or (earlier and not earlier.isclosed()):  # it raises, and may be called again
        return wrapped(*args, **kwargs)
    try:
        return outgoing.respond(lambda: wrapped(*args, **kwargs))
    finally:
        vars(connection).pop(UNDER_WAY, None)
        if isinstance(connection.sock, TapeSocket):
            _lend_socket(outgoing.episode, connection)


def close(wrapped: Any, connection: Any, args: Arguments, kwargs: dict[str, Any]) -> None:
    """Close the connection, and end its request under way."""
    if outgoing := vars(connection).pop(UNDER_WAY, None):
        outgoing.close()
    wrapped(*args, **kwargs)


def connect(wrapped: Any, connection: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Record or replay a connection that the program opens itself, ahead of any request."""
    episode = current_episode()
    if episode is None:
        return wrapped(*args, **kwargs)
    exchange = open_connection(episode, origin_of(connection))
    if not isinstance(exchange, HttpRecording):
        if exchange is not None and not exchange.head.status:
            raise_failure(exchange)
        return _lend_socket(episode, connection)
    try:
        with exchange.live:
            result = wrapped(*args, **kwargs)
    except BaseException as error:
        note_failure(exchange, error, connection, sending=True)
        raise
    exchange.begin(204, "Connected", "HTTP/1.1", ())
    return result


def _lend_socket(episode: Episode, connection: Any) -> None:
    """Give a connection a socket with no network: programs check `sock`, and set timeouts on it."""
    if hasattr(connection, "is_connected"):  # urllib3's, which would poll it
        connection.sock = None
    else:
        connection.sock = TapeSocket(None, episode)
        episode.state(_borrowers).add(connection)


def _borrowers(episode: Episode) -> weakref.WeakSet[Any]:
    connections: weakref.WeakSet[Any] = weakref.WeakSet()

    def take_back() -> None:
        for connection in connections:
            if isinstance(connection.sock, TapeSocket):
                connection.sock = None

    episode.at_end.callback(take_back)
    return connections
