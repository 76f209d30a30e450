"""Plays a server's part from the tape."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import Context
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint
from pydantic_core import from_json

from softprobe_instrumentors.mcp import sdk
from softprobe_instrumentors.mcp.calls import CANCELLED, LISTINGS, PROGRESS, SUBSCRIPTION, Message, normal_id
from softprobe_instrumentors.mcp.events import PUSH, REPLY, Event, Origin, decode_event, decode_events
from softprobe_instrumentors.mcp.inbox import Inbox
from softprobe_instrumentors.mcp.session import SessionState
from softprobe_otel.episodes import as_tape_error, corrupt_entry
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.instrumentor import Call, Category, Entry, Episode, Served, load_exception
from softprobe_otel.serialization import find_class

_INTERNAL_ERROR = -32603
_EMPTY_SUCCESS = {"content": [], "contents": [], "messages": [], "resultType": "complete"}
# A real server takes its time, in which the session's tasks pass each notification on to the program.
_TURNS_AFTER_EVENT = 12


class _TiedEntries:
    """The entries that are tied to others, and those whose events have been played."""

    def __init__(self, episode: Episode) -> None:
        self.played: set[int] = set()
        self.replies: set[str] = set()  # their labels
        self.pushes: dict[str, dict[int, str]] = {}  # by mark and position: what each is
        for entry in episode.tape.entries:
            if entry.category is Category.MCP_CALL and entry.response.runtime_type in (PUSH, REPLY):
                match msgspec.json.decode(episode.tape.canonical_request(entry)), entry.operation.split():
                    case {"after": str(mark), "position": int(position)}, [_, _, method, *_]:
                        self.pushes.setdefault(mark, {})[position] = method
                    case {"reply_to": str(label)}, _:
                        self.replies.add(label)


class _Playback:
    """The server's part in one exchange."""

    def __init__(self, episode: Episode, origin: Origin, request: Message, context: Context | None) -> None:
        self.episode = episode
        self.origin = origin
        self.request = request
        self.context = context
        self.waiting = anyio.CancelScope()  # cancelled when the caller no longer waits
        self.pushes = list(self._take_pushes())

    def _take_pushes(self) -> Iterator[Event]:
        gate = self.episode.gate
        for position, method in sorted(self.episode.state(_TiedEntries).pushes.get(self.origin.mark, {}).items()):
            call = self.origin.push(position, method)
            if served := gate.serve(call, tied=True):
                with as_tape_error(self.episode, served.entry):
                    event = decode_event(served.read(served.response.body))
                yield event


class McpPlayer:
    """Delivers recorded answers and events to one session."""

    def __init__(self, session: SessionState, inbox: Inbox) -> None:
        self._session = session
        self._inbox = inbox
        self._playing: dict[Any, _Playback] = {}
        self._asked: dict[str, tuple[_Playback, Event, anyio.Event]] = {}  # by label, which is also the request's id
        self.reached: Entry | None = None
        self._disconnected = False
        self._pushing: list[anyio.Event] = []
        self.misses: dict[Any, ReplayMissError] = {}  # for callers that are about to be sent an error
        self.errors_on_exit: list[BaseException] = []
        self.tasks: TaskGroup

    def connected(self, episode: Episode, origin: Origin) -> None:
        """Deliver the events that followed the connection."""
        self._push(_Playback(episode, origin, Message(None, "", {}), None))

    async def settle(self) -> None:
        """Wait until the events that are due have been delivered, as they were before the recording's next request."""
        while self._pushing:
            await self._pushing[0].wait()
        if self._disconnected:
            raise anyio.ClosedResourceError

    def play(self, request: Message, call: Call, served: Served, context: Context | None) -> None:
        """Deliver a request's recorded events and answer, or raise its recorded error."""
        if served.muted:
            if request.id is not None:
                self._inbox.put(sdk.build(Message(request.id, "", _EMPTY_SUCCESS)))
            return
        if served.response.error:
            raise served.error()
        try:
            self._begin(request, call, served, context)
        except (ValueError, TypeError, RecursionError) as error:
            raise corrupt_entry(served.episode, served.entry, error) from None

    def _begin(self, request: Message, call: Call, served: Served, context: Context | None) -> None:
        response, head, tied = served.response, served.head(), served.episode.state(_TiedEntries)
        is_further = self.reached is None or served.entry.sequence > self.reached.sequence
        if is_further and request.method not in LISTINGS and request.method != "ping":
            self.reached = served.entry
        self._session.id = head.get("session", self._session.id)
        mark = head.get("mark", "")
        if response.end == "complete" and not response.attachments and mark not in tied.pushes and not served.is_held():
            self._answer(request, served, context)
            return
        origin = Origin(mark, call.scope, request.target, served.episode.gate.site_of(call))
        part = _Playback(served.episode, origin, request, context)
        events = decode_events(served.read(response.attachments.get("events"))) if response.attachments else []
        if served.entry.sequence in tied.played:  # a listing is served again, but what happened meanwhile is not
            events = [event for event in events if event.kind in ("error", "disconnected")]
        tied.played.add(served.entry.sequence)
        self._playing[normal_id(request.id)] = part
        self.tasks.start_soon(self._play, part, served, events)

    def _answer(self, request: Message, served: Served, context: Context | None) -> None:
        kind = served.response.runtime_type
        if kind in ("result", "error"):
            with as_tape_error(served.episode, served.entry):
                answer = Message(request.id, "", from_json(served.read(served.response.body)), kind == "error")
                self._session.learn(served.episode, request, answer, is_live=False)
                built = sdk.build(answer)
            self._inbox.put(built, context)

    async def _play(self, part: _Playback, served: Served, events: list[Event]) -> None:
        with part.waiting:
            await self._play_all(part, events)
            await served.wait_for_turn_async()
            if not any(event.kind == "error" and event.subscription is None for event in events):
                self._answer(part.request, served, part.context)
            ends_in_crash = any(event.kind == "crashed" and not event.on_exit for event in part.pushes)
            if served.response.end != "complete" and not ends_in_crash:
                await served.await_cancellation()
                self._fail(part, served.miss())
        self._playing.pop(normal_id(part.request.id), None)
        self._push(part)

    def _push(self, part: _Playback) -> None:
        async def push(pushes: list[Event], done: anyio.Event) -> None:
            try:
                await _let_the_session_run()
                await self._play_all(part, pushes)
            finally:
                self._pushing.remove(done)
                done.set()

        pushes, part.pushes = part.pushes, []
        if pushes:
            self._pushing.append(done := anyio.Event())
            self.tasks.start_soon(push, pushes, done)

    async def _play_all(self, part: _Playback, events: list[Event]) -> None:
        for event in events:
            if event.kind == "replied":
                if event.label in self._asked:
                    await self._asked[event.label][2].wait()
            elif event.kind == "crashed" and event.on_exit:
                self.errors_on_exit += _errors(part, event)
            elif event.kind == "crashed":
                await self._raise(_errors(part, event))
            elif event.kind == "disconnected":
                self._disconnected = True
                self._inbox.put(None)
            else:
                with as_tape_error(part.episode, None):
                    item = self._item(part, event)
                if item:
                    self._inbox.put(item, part.context)
                    await _let_the_session_run()

    async def _raise(self, errors: list[BaseException]) -> None:
        """Raise errors into the task group around the program, as the real transport's tasks did."""
        for error in errors[1:]:
            self.tasks.start_soon(self._raise, [error])
        for error in errors[:1]:
            raise error

    def _item(self, part: _Playback, event: Event) -> Any:
        """Return what the session receives for an event, with this run's ids in it."""
        if event.kind == "unreadable":
            return next(iter(_errors(part, event)), None)
        content, about = dict(event.content), part.request.id
        if event.subscription is not None:
            if not 0 <= event.subscription < len(self._session.subscriptions):
                return None
            about = self._session.subscriptions[event.subscription]
        if event.kind in ("result", "error"):
            kind = find_class(event.error_type, Exception) if event.error_type else None
            metadata = sdk.failure_metadata(kind, next(iter(_errors(part, event)), None))
            return sdk.build(Message(about, "", content, event.kind == "error"), metadata)
        if event.kind == "request":
            self._asked[event.label] = part, event, anyio.Event()
            return sdk.build(Message(event.label, event.method, content))
        if event.method == PROGRESS:
            content["progressToken"] = part.request.meta("progressToken")
            if content["progressToken"] is None:
                return None
        elif event.method == CANCELLED:
            content["requestId"] = event.label or (about if event.subscription is not None else "")
        elif event.subscription is not None:
            content["_meta"] = {**content.get("_meta", {}), SUBSCRIPTION: about}
        return sdk.build(Message(None, event.method, content))

    def replied(self, reply: Message) -> bool:
        """Check the client's reply against the recorded one. Returns False if the question came from a real server."""
        if reply.id not in self._asked:
            return False
        part, question, answered = self._asked.pop(str(reply.id))
        try:
            if question.label in part.episode.state(_TiedEntries).replies and part.episode.is_open:
                gate, call = part.episode.gate, part.origin.reply(question.label, question.method, reply)
                if gate.serve(call, tied=True) is None:  # no rule helps: the question came from no real server
                    raise gate.miss(call)
        except ReplayMissError as miss:
            if self._playing.get(normal_id(part.request.id)) is part:
                self._fail(part, miss)
                return True
        answered.set()
        return True

    def _fail(self, part: _Playback, miss: ReplayMissError) -> None:
        self.misses[part.request.id] = miss
        part.waiting.cancel()
        error = {"code": _INTERNAL_ERROR, "message": str(miss)}
        self._inbox.put(sdk.build(Message(part.request.id, "", error, failed=True)))

    def given_up(self, request_id: Any) -> None:
        """Stop playing a request whose caller no longer waits."""
        if part := self._playing.get(normal_id(request_id)):
            part.waiting.cancel()
            self._push(part)


def _errors(part: _Playback, event: Event) -> list[BaseException]:
    with as_tape_error(part.episode, None):
        return [load_exception(msgspec.json.encode(error)) for error in event.errors]


async def _let_the_session_run() -> None:
    for _ in range(_TURNS_AFTER_EVENT):
        await checkpoint()
