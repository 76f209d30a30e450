"""Follows what passes between a session and its real server, and tapes it."""

from __future__ import annotations

import zlib
from collections import Counter
from typing import Any

import msgspec
from pydantic_core import to_json

from softprobe_instrumentors.mcp import sdk
from softprobe_instrumentors.mcp.calls import CANCELLED, LISTEN, PROGRESS, REPEATABLE, SUBSCRIPTION, Message, normal_id
from softprobe_instrumentors.mcp.events import CONNECT, PUSH, REPLY, Event, Origin, encode
from softprobe_instrumentors.mcp.session import SessionState
from softprobe_otel.instrumentor import Answer, Call, Episode, Live, dump_exception
from softprobe_otel.serialization import class_name
from softprobe_otel.tape import End


def _occurrences(_: Episode) -> Counter[str]:
    return Counter()


def next_mark(episode: Episode, operation: str, canonical: bytes = b"") -> str:
    """Return a name for one call that no other has, and that a second recording would give it too."""
    checksum = f"{zlib.crc32(canonical, zlib.crc32(operation.encode(errors='replace'))):08x}"
    seen = episode.state(_occurrences)
    seen[checksum] += 1
    return f"{checksum}-{seen[checksum]}"


class _Exchange:
    """A message of the client's, and what came of it. Without `live` it is not taped: an outer call owns it."""

    def __init__(self, message: Message, live: Live | None) -> None:
        self.message = message
        self.live = live
        self.events: list[Event] = []
        self.labels = self.pushes = 0
        self.origin = Origin("", "")
        if live and live.taped:
            call = live.call
            mark = next_mark(live.episode, call.operation, live.canonical)
            self.origin = Origin(mark, call.scope, message.target, call.call_site)

    def tape(self, call: Call, answer: Answer) -> None:
        """Make an entry that is tied to this one."""
        if self.live and self.live.taped and self.live.episode.is_open:
            gate = self.live.episode.gate
            gate.record(call, answer)


class McpRecorder:
    """Writes the entries for one connection's real traffic."""

    def __init__(self, session: SessionState) -> None:
        self._session = session
        self._pending: dict[Any, _Exchange] = {}
        self._asked: dict[Any, tuple[_Exchange, Event]] = {}  # the server's requests, by their ids
        self._last: _Exchange | None = None  # the taped one that began or ended last
        self._name = ""  # the mark of the first that ended

    def connected(self, episode: Episode, origin: Origin, call: Call, error: Exception | None = None) -> None:
        """Tape an attempt to connect, if it failed or gave the program a session id."""
        self._last = _Exchange(Message(None, CONNECT, {}), None)
        self._last.live, self._last.origin = Live(episode, call, b""), origin
        if error is not None:
            self._last.tape(call, Answer(CONNECT, error=self._dump(episode, error)))
        elif self._session.id:
            self._last.tape(
                call,
                Answer(
                    CONNECT, head={"session": episode.redactor.for_response_credential("session", self._session.id)}
                ),
            )

    def sent(self, message: Message, live: Live | None) -> None:
        """Start following a message that goes to the real server."""
        exchange = _Exchange(message, live)
        if message.id is None:
            self._finish(exchange, Answer("notification"))
            return
        self._pending[normal_id(message.id)] = exchange
        if live:
            self._last = exchange if live.taped else self._last
            live.stays_open(lambda: self.given_up(message.id))

    def not_sent(self, request_id: Any, error: Exception) -> None:
        """Tape a request that the transport refused."""
        if (exchange := self._pending.pop(normal_id(request_id), None)) and exchange.live:
            self._finish(exchange, Answer(type(error).__name__, error=self._dump(exchange.live.episode, error)))

    def given_up(self, request_id: Any) -> None:
        """Tape a request as cancelled, if it is still unanswered."""
        if exchange := self._pending.pop(normal_id(request_id), None):
            self._finish(exchange, Answer("unanswered"), "cancelled")

    def replied(self, reply: Message) -> None:
        """Tape the client's reply to a request from the server."""
        if asked := self._asked.pop(normal_id(reply.id), None):
            exchange, event = asked
            exchange.events.append(Event("replied", label=event.label))
            exchange.tape(exchange.origin.reply(event.label, event.method, reply), Answer(REPLY))

    def received(self, item: Any) -> None:
        """Tape an item that the session has taken from the real server. None is the end of the stream."""
        if item is None:
            self._disconnected()
        elif isinstance(item, Exception):
            if exchange := self._likeliest_exchange():
                self._add(exchange, Event("unreadable", errors=self._encode_error(exchange, item)))
        elif (message := sdk.read(item)).method:
            self._unprompted(message)
        else:
            self._answered(message, item)

    def _answered(self, answer: Message, item: Any) -> None:
        kind: Any = "error" if answer.failed else "result"
        exchange = self._pending.pop(normal_id(answer.id), None)
        if exchange is None:
            subscription = self._session.subscription_of(answer.id)
            if subscription is not None and (exchange := self._likeliest_exchange()):
                event = Event(kind, content=answer.content, subscription=subscription)
                self._add(exchange, self._with_failure(exchange, event, item))
            return
        self._session.learn(exchange.live.episode if exchange.live else None, exchange.message, answer, is_live=True)
        if answer.failed and sdk.failure_of(item):
            exchange.events.append(self._with_failure(exchange, Event(kind, content=answer.content), item))
        wanted = exchange.origin.mark or answer.failed or answer.content.get("isError")  # a span tells of an error
        self._finish(exchange, Answer(kind, to_json(answer.content) if wanted else None))

    def _with_failure(self, exchange: _Exchange, event: Event, item: Any) -> Event:
        if failure := sdk.failure_of(item):
            event.error_type = class_name(failure[0])
            event.errors = self._encode_error(exchange, failure[1]) if failure[1] else []
        return event

    def _unprompted(self, message: Message) -> None:
        if message.method == "ping":  # when it comes is a matter of time, and its answer says nothing
            return
        content = dict(message.content)
        event = Event("notification" if message.id is None else "request", message.method, content)
        exchange = self._likeliest_exchange()
        if message.method == PROGRESS:
            token = normal_id(content.pop("progressToken", None))
            with_token = (
                one for one in self._pending.values() if normal_id(one.message.meta("progressToken")) == token
            )
            exchange = next(with_token, None)
        elif message.method == CANCELLED:
            cancelled = normal_id(content.pop("requestId", None))
            if cancelled in self._asked:
                event.label = self._asked[cancelled][1].label
            else:
                event.subscription = self._session.subscription_of(cancelled)
        elif (listen := normal_id(message.meta(SUBSCRIPTION))) is not None:
            content["_meta"] = {name: value for name, value in content["_meta"].items() if name != SUBSCRIPTION}
            event.subscription = self._session.subscription_of(listen)
            # A subscription's entry ends once it is acknowledged. Its news belongs after the calls that cause it.
            if listen in self._pending and self._pending[listen].message.method == LISTEN:
                exchange = self._pending.pop(listen)
                exchange.events.append(event)
                self._finish(exchange, Answer("subscription"))
                return
        if exchange is None:
            return
        if message.id is not None:
            exchange.labels += 1
            event.label = f"{exchange.origin.mark}/{exchange.labels}"
            self._asked[normal_id(message.id)] = exchange, event
        self._add(exchange, event)

    def _likeliest_exchange(self) -> _Exchange | None:
        """Return the newest open request, since the protocol does not say which one a log line belongs to."""
        waiting = [*reversed(self._pending.values())]
        return next((one for one in waiting if one.message.method not in REPEATABLE), self._last)

    def _add(self, exchange: _Exchange, event: Event) -> None:
        if self._pending.get(normal_id(exchange.message.id)) is exchange:
            exchange.events.append(event)
        else:
            exchange.pushes += 1
            call = exchange.origin.push(exchange.pushes, event.method or event.kind)
            exchange.tape(call, Answer(PUSH, encode(event)))

    def _disconnected(self) -> None:
        """Tape the end of the stream on the last exchange only, so that a replay cuts off no answered call."""
        last = self._last
        if last and not self._session.hung_up:
            self._add(last, Event("disconnected"))
            if self._pending.get(normal_id(last.message.id)) is last:
                self._finish(self._pending.pop(normal_id(last.message.id)), Answer("disconnected"))
        self.close()
        self._last = last

    def crashed(self, errors: list[Exception], *, on_exit: bool) -> None:
        """Tape the exceptions that the transport raised."""
        if last := self._last:
            encoded = [one for error in errors for one in self._encode_error(last, error)]
            self._add(last, Event("crashed", errors=encoded, on_exit=on_exit))

    def close(self) -> None:
        """Tape every unanswered request as cancelled."""
        for request_id in list(self._pending):
            self.given_up(request_id)

    def _finish(self, exchange: _Exchange, answer: Answer, end: End = "complete") -> None:
        if not exchange.live:
            return
        self._name = self._name or exchange.origin.mark
        answer.end, answer.head = end, {"connection": self._name, "mark": exchange.origin.mark}
        if exchange.message.method == "initialize" and (session_id := self._session.live_id()):
            answer.head["session"] = exchange.live.episode.redactor.for_response_credential("session", session_id)
        if exchange.live.taped:
            answer.attachments = {"events": encode(exchange.events)} if exchange.events else None
            self._last = exchange
        exchange.live.finish(answer)

    def _dump(self, episode: Episode, error: Exception) -> bytes:
        return self._session.server.hide_url(episode, dump_exception(error).decode()).encode()

    def _encode_error(self, exchange: _Exchange, error: Exception) -> list[Any]:
        live = exchange.live
        return [msgspec.json.decode(self._dump(live.episode, error))] if live and live.taped else []
