"""A recorded HTTP response, for an instrumentor to turn into its client's own."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import msgspec

from softprobe_otel._util.clock import steady_ns
from softprobe_otel.episodes.damage import corrupt_entry
from softprobe_otel.episodes.order.timeline import END
from softprobe_otel.episodes.turns import Served
from softprobe_otel.http.failures import BEFORE_RESPONSE, FailureKind
from softprobe_otel.http.logins import Logins
from softprobe_otel.http.request import HttpRequest
from softprobe_otel.http.response_headers import declared_length
from softprobe_otel.http.telemetry import empty_success
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import Pair, Shape, Size
from softprobe_otel.tape.store import size_of

_LARGEST_REWRITTEN = 4 << 20
Translate = Callable[[FailureKind, str], BaseException | None]


class _Failure(Shape):
    kind: FailureKind
    client: str
    message: str = ""


class Head(Shape):
    """A response's status, headers and transport details, as a tape holds them."""

    status: int = 0  # none: the call failed before a response began
    reason: str = ""
    version: str = "HTTP/1.1"
    headers: list[str] = []
    negotiated: bool = False  # the body is compressed because the client offered that
    missing: Size = 0  # bytes that the last chunk announced and that never came
    reads: list[Size | Pair] | None = None  # how much had arrived at each read, for a client that buffers chunks
    failure: _Failure | None = None
    while_sending: bool = False  # the failure came before the client began to wait for a response
    past_proxy: bool | None = None  # whether urllib3 took the proxy to be blameless
    nonces: dict[str, str] = {}  # the `state` and `nonce` of the login that the request started


_decode_head = msgspec.json.Decoder(Head).decode


def read_head(raw: msgspec.Raw) -> Head:
    """Decode the head of a recorded response. Raises ValueError if it is malformed."""
    return _decode_head(raw) if raw else Head()


def _name_and_value(line: str) -> tuple[bytes, bytes]:
    name, _, value = line.encode("latin-1").partition(b": ")
    return name, value


def _success(body: bytes) -> Head:
    content_type = ["Content-Type: application/json"] if body else []
    return Head(status=200, reason="OK", headers=[*content_type, f"Content-Length: {len(body)}"])


class HttpReplay:
    """A recorded response, with its headers fitted to the client that replays it."""

    def __init__(self, served: Served, request: HttpRequest) -> None:
        self.served = served
        response = served.response
        self._muted_body = empty_success(request) if served.muted else None
        try:
            self.head = read_head(response.head) if self._muted_body is None else _success(self._muted_body)
        except ValueError as error:
            raise corrupt_entry(served.episode, served.entry, error) from None
        if self.head.status == 101:
            raise served.miss("the connection became a WebSocket, which is not taped", "unsupported")
        self.complete = response.end == "complete" and self.head.failure is None
        # Another client, or this one without an optional library, may be unable to undo the recorded compression.
        self._unpack = self.head.negotiated and response.coding not in request.header(b"accept-encoding")
        logins = served.episode.state(Logins)
        logins.nonces.pair(self.head.nonces, request.nonces)
        self._rewritten = self._rewritten_body(logins)
        lines = self.head.headers
        if self._unpack:
            lines = [line for line in lines if not line.lower().startswith(("content-encoding:", "content-length:"))]
        elif self._rewritten is not None:
            lines = [self._with_true_length(line, len(self._rewritten)) for line in lines]
        elif response.redacted and response.body:
            lines = [self._with_true_length(line, size_of(response.body)) for line in lines]
        # Whether the body has the bytes that the recording saw.
        self.exact = not (self._unpack or response.redacted) and self._rewritten is None
        try:
            self.headers = [(name, logins.in_answer(value)) for name, value in map(_name_and_value, lines)]
        except ValueError as error:
            raise corrupt_entry(served.episode, served.entry, error) from None

    def _rewritten_body(self, logins: Logins) -> bytes | None:
        """Return the body with working stand-ins and this run's nonces, or None if it needs neither."""
        response = self.served.response
        if not (response.body and self.complete and (response.redacted or logins.nonces.has_echoes)):
            return None
        plain = bytearray()
        try:
            for block in codings.decode(self.served.blocks(response.body), response.coding):
                plain += block
                if len(plain) > _LARGEST_REWRITTEN:
                    return None
        except codings.UndecodableError:
            return None
        changed = logins.in_answer(bytes(plain))
        return None if changed == plain else b"".join(codings.encode((changed,), response.coding))

    def _with_true_length(self, line: str, size: int) -> str:
        name, _, value = line.partition(": ")
        if name.lower() != "content-length" or not value.isdecimal():
            return line
        return f"{name}: {size if self.complete else max(size + 1, int(value))}"

    def chunks(self) -> Iterator[bytes]:
        """Return the body as far as it was recorded. Unless `complete`, raise `ending()` if the program reads on."""
        if self._muted_body is not None:
            return filter(None, (self._muted_body,))
        chunks = self.served.chunks() if self._rewritten is None else iter((self._rewritten,))
        return codings.decode_leniently(chunks, self.served.response.coding) if self._unpack else chunks

    @property
    def head_part(self) -> int:
        """The part to wait for before the program sees the head. With no body, that is the call's end."""
        return 0 if self.head.status and self.served.response.body else END

    def parts(self, pieces: Iterator[bytes], *, last_is_end: bool = False) -> Iterator[tuple[int, bytes]]:
        """Yield each piece of the body with the part to wait for before the program sees it."""
        if not self.served.is_held():
            yield from zip(itertools.repeat(0), pieces)
            return
        # A client that knows the length does not ask for more.
        last_is_end = self.complete and (last_is_end or declared_length(self.headers) is not None)
        for part, (piece, following) in enumerate(itertools.pairwise(itertools.chain(pieces, [b""])), 1):
            yield END if last_is_end and not following else part, piece

    @property
    def failed_sending(self) -> bool:
        """Whether the recorded call failed while it was connecting or sending."""
        failure = self.head.failure
        return failure is not None and (self.head.while_sending or failure.kind in BEFORE_RESPONSE)

    def wait_for_the_end(self) -> None:
        """Block a daemon thread until this run ends, if it was still waiting when the recording ended."""
        served = self.served
        served.wait_for_turn()
        if served.response.end != "cancelled" or not threading.current_thread().daemon:
            return
        deadline = steady_ns() + served.patience_s * 1e9
        while served.episode.is_open and steady_ns() < deadline:
            time.sleep(0.02)
        if not served.episode.is_open:
            raise SystemExit  # which ends a thread in silence

    def ending(
        self, client: str, translate: Translate, known: Mapping[str, object] | None = None
    ) -> BaseException | None:
        """Return the recorded failure as this client's exception, or a miss if the recording stopped reading here.

        `translate` gives the client's exception for a failure that another client recorded, or None for its own.
        """
        failure = self.head.failure
        if failure is None:
            return self.served.miss()
        if failure.client == client or failure.kind == "other":
            return self.served.error(known)
        return translate(failure.kind, failure.message)
