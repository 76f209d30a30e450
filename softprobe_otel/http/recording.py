"""A real HTTP exchange, collected for the tape as the program sends and reads it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from softprobe_otel.episodes.calls import Answer, end_for
from softprobe_otel.episodes.context import scope
from softprobe_otel.episodes.turns import Live
from softprobe_otel.http.failures import FailureKind
from softprobe_otel.http.framing import Unchunker, is_bodiless
from softprobe_otel.http.request import Headers, HttpRequest, describe_request
from softprobe_otel.http.response_headers import declared_length, is_chunked, last_header, taped_lines
from softprobe_otel.redaction.signatures import note_received
from softprobe_otel.serialization.exceptions import dump_exception
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import End
from softprobe_otel.tape.spool import BLOCK, Spool, pack_sizes

_SMALL = 1 << 14
_NO_MORE: Any = object()


def as_bytes(piece: Any) -> bytes:
    """Return a piece of a request's body as a client would send it."""
    if isinstance(piece, bytes):
        return piece
    return piece.encode() if isinstance(piece, str) else bytes(memoryview(piece or b""))


class HttpRecording:
    """Collects a real HTTP exchange for the tape. No method raises, and calls after the end do nothing."""

    def __init__(self, live: Live, request: HttpRequest, *, uploading: bool = False) -> None:
        self.live = live
        self._request = request
        self._upload = Spool() if uploading else None
        self._uploaded = False
        self._head: dict[str, Any] = {}
        self._body: Spool | None = None
        self._coding = ""
        self._expected_size: int | None = None
        self._chunked = False
        self._unchunker: Unchunker | None = None
        self._reads: list[int] | None = None
        self._read_to = 0
        live.stays_open(self.abandon)

    @property
    def uploading(self) -> bool:
        """Whether the request's body is to be kept as it is sent."""
        return self._upload is not None

    def watch(self, body: Iterable[Any]) -> Iterator[Any]:
        """Yield the pieces of the request's body, and keep each for the tape."""
        self._restart_upload()
        with self._in_program_scope():
            pieces = iter(body)
        while True:
            with self._in_program_scope():
                piece = next(pieces, _NO_MORE)
            if piece is _NO_MORE:
                break
            self.sent(piece)
            yield piece
        self.sent_all()

    async def watch_async(self, body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """Yield the pieces of an asynchronous request body, and keep each for the tape."""
        self._restart_upload()
        pieces = aiter(body)
        while True:
            with self._in_program_scope():
                piece = await anext(pieces, _NO_MORE)
            if piece is _NO_MORE:
                break
            self.sent(piece)
            yield piece
        self.sent_all()

    def _restart_upload(self) -> None:
        """A pool starts again when the connection that it chose turns out to be unusable."""
        if self._upload is not None and self._upload.size:
            self._upload, self._uploaded = Spool(), False

    @contextlib.contextmanager
    def _in_program_scope(self) -> Iterator[None]:
        """Tape the files and calls that the body's generator uses, since a replay runs it too."""
        token = scope.set(self.live.outer)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # the garbage collector is closing it, outside its context
                scope.reset(token)

    def sent(self, piece: Any) -> None:
        """Keep a piece of the request's body that the client is sending."""
        if self._upload is not None:
            with contextlib.suppress(TypeError, UnicodeError):  # the client is about to refuse it in its own words
                self._keep(self._upload, as_bytes(piece))

    def sent_all(self) -> None:
        """Note that the request's body has been sent in full."""
        self._uploaded = True

    def _keep(self, spool: Spool, piece: bytes, joined: bool = False) -> None:
        try:
            spool.append(piece, joined=joined)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.live.episode.fail(f"{self.live.call.operation} could not be kept for the tape: {error}")
        self.live.finish(None)
        self._upload = self._body = None

    def begin(self, status: int, reason: str, version: str, headers: Headers) -> None:
        """Record the response's status line and headers. `version` is such as HTTP/1.1."""
        live = self.live
        live.arrived()
        self._head.update(status=status, reason=reason, version=version)
        if status == 101:
            call = live.call
            live.episode.gate.touch(call.category.value, call.operation, "unsupported", call.call_site or "")
        if not live.taped:
            self._finish()
            return
        if self._request.nonces:
            self._head["nonces"] = self._request.nonces
        note_received(" ".join(value.decode("latin-1") for name, value in headers if name.lower() == b"location"))
        self._head["headers"] = taped_lines(headers, live.episode.redactor.secrets)
        self._coding = codings.known_coding(last_header(headers, b"content-encoding").decode("latin-1"))
        if self._coding and self._coding in self._request.header(b"accept-encoding"):
            self._head["negotiated"] = True
        self._body = Spool()
        if is_bodiless(self._request.method, status):
            self._expected_size = 0
        elif is_chunked(headers):
            self._chunked = True
        else:
            self._expected_size = declared_length(headers)
        if self._expected_size == 0:
            self._finish()

    def feed(self, piece: bytes, *, joined: bool = False) -> None:
        """Record a piece of the body, still compressed. A `joined` one continues the chunk before it."""
        body = self._body
        if body is None:
            return
        if self._expected_size is not None and len(piece) > self._expected_size - body.size:
            piece = piece[: self._expected_size - body.size]
        self._keep(body, piece, joined)
        if piece and not joined:
            self.live.arrived()
        if body.size == self._expected_size:
            self._finish()

    def feed_wire(self, data: bytes) -> None:
        """Record bytes of the body that still have their HTTP/1.1 framing."""
        if not self._chunked:
            self.feed(data, joined=self._reads is not None and self._unread() > 0)
            return
        unchunker = self._unchunker = self._unchunker or Unchunker()
        for piece, continues in unchunker.feed(data):
            self.feed(piece, joined=continues)
        if unchunker.ended:
            self.end()
        elif unchunker.malformed:
            self.fail(None, "disconnected", "")

    @property
    def ends_with_connection(self) -> bool:
        """Whether only the end of the connection marks the end of the body."""
        return self._body is not None and not self._chunked and self._expected_size is None

    def received_so_far(self) -> tuple[list[bytes], str]:
        """Return the part of an unfinished body that has arrived, unless it is large, and its content coding."""
        body = self._body
        return [body.read()] if body is not None and body.size <= BLOCK else [], self._coding

    def mark_read(self) -> None:
        """Note that the program can see all that has arrived. A client that buffers calls this from `begin` on."""
        if self._reads is None:
            self._reads = []
        if unread := self._unread():
            self._reads.append(unread)
            self._read_to += unread

    def _unread(self) -> int:
        return self._body.size - self._read_to if self._body else 0

    def end(self) -> None:
        """Finish the entry: the body has arrived whole."""
        self._finish()

    def close(self) -> None:
        """Finish the entry: the program has stopped reading, by choice or because it was cancelled or interrupted."""
        if self.live.is_open:
            unwinding = sys.exception()
            end = "closed" if unwinding is None else end_for(unwinding)
            self._finish("closed" if end == "complete" else end)

    def abandon(self) -> None:
        """Finish the entry as cancelled: the program stopped waiting, or ended, with more still to come."""
        self._finish("cancelled")

    def note(self, **facts: Any) -> None:
        """Add fields to the response's head on the tape."""
        if self.live.is_open:
            self._head.update(facts)

    def fail(
        self, error: BaseException | None, kind: FailureKind, client: str, known: Mapping[str, object] | None = None
    ) -> None:
        """Finish the entry with a transport failure.

        `client` names the library whose exception this is. With no exception, each client raises its own for `kind`.
        """
        if error is not None and end_for(error) != "complete":
            self._finish(end_for(error))
        elif self.live.is_open:
            client, error = (client, error) if error is not None else ("", ConnectionError("the response was cut off"))
            try:
                message = str(error).encode(errors="backslashreplace").decode()
                self._head["failure"] = {"kind": kind, "client": client, "message": message}
                self._finish(error=dump_exception(error, known))
            except Exception as problem:
                self._give_up(problem)

    def _finish(self, end: End = "complete", error: bytes | None = None) -> None:
        live = self.live
        if not live.is_open:
            return
        if self._upload is not None:
            self._describe_upload(self._upload)
        if self._unchunker and self._unchunker.missing:
            self._head["missing"] = self._unchunker.missing
        kind = "HttpResponse" if "status" in self._head else "HttpFailure"
        body = self._body if self._body is not None and self._body.size else None
        if body is not None and body.size <= _SMALL and not live.call.model_call:
            note_received(body.read().decode("latin-1"))
        if body is not None and self._reads is not None:
            if error is None:  # a failure discards what the program had not yet read
                self.mark_read()
            if self._reads != body.sizes:
                self._head["reads"] = pack_sizes(self._reads) or self._reads
        self._body = self._upload = None  # first, since another thread may still be reading an abandoned stream
        live.finish(Answer(kind, body, self._head, self._coding, error=error, end=end))

    def _describe_upload(self, upload: Spool) -> None:
        """Describe the request again, now with its body. A server may answer before the client has sent all of it."""
        if not self._uploaded and self._request.header(b"content-length") != str(upload.size):
            return
        live = self.live
        try:
            live.describe_again(describe_request(live.episode, self._request, upload))
        except OSError as error:
            self._give_up(error)
