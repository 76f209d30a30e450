"""For clients that parse HTTP/1.1 themselves: recording listens beneath the parser, and replay supplies its bytes."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, cast

from softprobe_otel.diagnostics import unsupported
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.http.failures import FailureKind, failure_kind
from softprobe_otel.http.framing import is_bodiless
from softprobe_otel.http.recording import HttpRecording
from softprobe_otel.http.replay import HttpReplay
from softprobe_otel.http.response_headers import declared_length, is_chunked
from softprobe_otel.tape.format import Category

if TYPE_CHECKING:
    from http.client import HTTPResponse

WIRE_CLIENT = "http.client"  # which also reads the bodies of urllib3
LAST_CHUNK = b"0\r\n\r\n"
_KINDS: dict[str, FailureKind] = {"TimeoutError": "read_timeout", "OSError": "broken"}


def record_response(response: HTTPResponse, recording: HttpRecording) -> None:
    """Record an `http.client` response as it is read. Its head must be parsed, and its body unread."""
    headers = [
        (name.encode("latin-1"), value.replace("\r", "").replace("\n", "").encode("latin-1", "replace"))
        for name, value in response.msg.raw_items()
    ]
    recording.begin(response.status, response.reason, "HTTP/1.0" if response.version == 10 else "HTTP/1.1", headers)
    if recording.live.is_open and response.fp is not None:
        response.fp = cast(io.BufferedReader, _RecordingFile(response.fp, recording))


class _RecordingFile:
    """Passes on each read of a response's file, and tells the recording what it brought."""

    def __init__(self, file: io.BufferedReader, recording: HttpRecording) -> None:
        self._file = file
        self._recording = recording
        self._peeked = 0  # bytes that the recording has, and that are still to be read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int | None = -1) -> bytes:
        data = self._recorded_read(self._file.read, size)
        if size is None or size < 0 or len(data) < size:
            self._at_end_of_file()
        return data

    def read1(self, size: int = -1) -> bytes:
        data = self._recorded_read(self._file.read1, size)
        if size and not data:
            self._at_end_of_file()
        return data

    def readline(self, size: int | None = -1) -> bytes:
        data = self._recorded_read(self._file.readline, size)
        if len(data) != size and not data.endswith(b"\n"):
            self._at_end_of_file()
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def peek(self, size: int = 0) -> bytes:
        data = self._recorded_read(self._file.peek, size)
        self._peeked = len(data)
        if not data:
            self._at_end_of_file()
        return data

    def close(self) -> None:
        self._recording.close()
        self._file.close()

    def _recorded_read(self, read: Callable[[Any], bytes], size: int | None) -> bytes:
        try:
            data = read(size)
        except BaseException as error:
            self._recording.fail(error, failure_kind(error, _KINDS), WIRE_CLIENT)
            raise
        self._recording.feed_wire(data[self._peeked :])
        self._peeked = max(self._peeked - len(data), 0)
        return data

    def _at_end_of_file(self) -> None:
        if self._recording.ends_with_connection:
            self._recording.end()
        else:
            self._recording.fail(None, "disconnected", WIRE_CLIENT)


class Wire:
    """A recorded response as an HTTP/1.1 server would send it."""

    def __init__(self, replay: HttpReplay, method: str) -> None:
        self._replay = replay
        headers = replay.headers
        self.bodiless = is_bodiless(method, replay.head.status)
        self.chunked = not self.bodiless and is_chunked(headers)
        self.length = 0 if self.bodiless else None if self.chunked else declared_length(headers)
        self.ends_with_connection = not self.chunked and self.length is None

    def head(self) -> bytes:
        """Return the status line and the headers."""
        head = self._replay.head
        version = "HTTP/1.0" if head.version == "HTTP/1.0" else "HTTP/1.1"
        status_line = f"{version} {head.status} {head.reason}".encode("latin-1", "replace")
        return b"\r\n".join([status_line, *map(b": ".join, self._replay.headers), b"\r\n"])

    def chunks(self, *, ends_apart: bool = False) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Yield each chunk of the body with the framing before and after it. The last one ends a complete body.

        With `ends_apart`, the end of a chunked body comes by itself.
        """
        replay = self._replay
        chunks = iter(()) if self.bodiless else replay.chunks()
        if not self.chunked:
            yield from ((b"", chunk, b"") for chunk in chunks)
            return
        end = LAST_CHUNK if replay.complete else b""
        chunk = next(chunks, None)
        if chunk is None and end:
            yield b"", b"", end
        while chunk is not None:
            following = next(chunks, None)
            if following is None and replay.head.missing:
                yield b"%x\r\n" % (len(chunk) + replay.head.missing), chunk, b""
            elif following is None and end and ends_apart:
                yield b"%x\r\n" % len(chunk), chunk, b"\r\n"
                yield b"", b"", end
            else:
                yield b"%x\r\n" % len(chunk), chunk, b"\r\n" if following else b"\r\n" + end
            chunk = following

    def response(self) -> Iterator[bytes]:
        """Yield the head, if one was recorded, and then the framed body."""
        if self._replay.head.status:
            self._replay.served.wait_for_turn(self._replay.head_part)
            yield self.head()
        yield from self.body()

    def body(self) -> Iterator[bytes]:
        """Yield the framed body, and end as the recording did: whole, cut off, or with a socket's error."""
        replay = self._replay
        for part, piece in replay.parts(
            map(b"".join, self.chunks(ends_apart=replay.served.is_held())), last_is_end=self.chunked
        ):
            replay.served.wait_for_turn(part)
            yield piece
        replay.served.wait_for_turn()
        if replay.complete and replay.head.status:
            return
        replay.wait_for_the_end()
        if error := replay.ending(WIRE_CLIENT, _socket_error):
            raise error
        if self.ends_with_connection:  # as after HTTP/2, where a plain end would pass for the whole body
            raise ConnectionResetError(errno.ECONNRESET, "the response was cut off")


def _socket_error(kind: FailureKind, message: str) -> BaseException | None:
    if kind == "disconnected":
        return None
    return TimeoutError("timed out") if kind.endswith("timeout") else ConnectionResetError(errno.ECONNRESET, message)


class _TapeFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._piece = memoryview(b"")

    @property
    def _sock(self) -> TapeSocket:
        """Where botocore and others set a timeout for the rest of the body."""
        return TapeSocket(None)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._piece:
            self._piece = memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._piece))
        buffer[:size], self._piece = self._piece[:size], self._piece[size:]
        return size


class TapeSocket:
    """Stands in for a connection's socket, and for the `real` one that it had before."""

    def __init__(self, pieces: Iterator[bytes] | None, episode: Episode | None = None, real: Any = None) -> None:
        self._pieces = pieces
        self._episode = episode
        self._real = real

    def makefile(self, *_: object, **__: object) -> io.BufferedReader:
        """Return a file that reads the recorded response."""
        if self._pieces is None:
            self._refuse("makefile")
        return io.BufferedReader(_TapeFile(self._pieces))

    def close(self) -> None:
        """Close the real socket, if the connection had one."""
        if self._real is not None:
            self._real.close()

    def _ignore(self, *_: object) -> None:
        pass

    gettimeout = settimeout = setsockopt = setblocking = shutdown = _ignore

    def __getattr__(self, name: str) -> Any:
        import socket

        # NTLM clients ask beneath a response for the server's certificate, and do without it on a plain socket.
        if name.startswith("_") or (self._episode is None and not hasattr(socket.socket, name)):
            raise AttributeError(name)
        return lambda *_, **__: self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        if self._episode is None:
            raise OSError(errno.ENOTCONN, "a replayed response has no socket")
        raise self._episode.report.record_miss(
            unsupported(
                Category.HTTP_CLIENT.value,
                f"socket.{name}",
                call_site(),
                detail="the program uses the socket of an HTTP connection directly, and a replay opens none",
                remedies=["wrap that code with @sp.tool"],
            )
        )
