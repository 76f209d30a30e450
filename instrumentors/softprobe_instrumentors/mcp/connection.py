"""Stands between a session and its transport, and asks the gate about each message.

The episode is looked up for each message and not for the connection, which may serve a wrapped tool or outlive it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any

import anyio
from anyio.abc import TaskGroup

from softprobe_instrumentors.mcp import sdk
from softprobe_instrumentors.mcp.calls import (
    CANCELLED,
    HANDSHAKES,
    INITIALIZED,
    LISTEN,
    PROGRESS,
    REPEATABLE,
    SETS_UP,
    Message,
    call_for,
)
from softprobe_instrumentors.mcp.events import CONNECT, Origin
from softprobe_instrumentors.mcp.inbox import Inbox, Stream
from softprobe_instrumentors.mcp.link import Link, Transport
from softprobe_instrumentors.mcp.recording import McpRecorder, next_mark
from softprobe_instrumentors.mcp.repeats import Repeats
from softprobe_instrumentors.mcp.replaying import McpPlayer
from softprobe_instrumentors.mcp.rounds import Rounds
from softprobe_instrumentors.mcp.servers import Server
from softprobe_instrumentors.mcp.session import SessionState
from softprobe_instrumentors.mcp.session_hooks import show_session_id, watching_session_id
from softprobe_otel.instrumentor import Call, Episode, Live, Served, current_episode
from softprobe_otel.redaction import placeholders_in_value

awaited: ContextVar[list[Any] | None] = ContextVar("softprobe_mcp_awaited", default=None)  # takes the id that is sent


class Writer(Stream):
    """The write stream that a session is given."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def send(self, item: Any) -> None:
        """Pass a message to the connection."""
        if self.closed:
            raise anyio.ClosedResourceError
        await self.connection.send(item)

    def close(self) -> None:
        """Close the stream, and the real transport's too."""
        super().close()
        self.connection.hang_up()


class Connection:
    """Routes each message of one session to the tape or to the real server."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._session = SessionState(Server(transport.arguments), self._live_session_id)
        self._id_in_header: str | None = None
        self._recorder = McpRecorder(self._session)
        self._inbox = Inbox(self._recorder.received)
        self._link = Link(transport, self._inbox)
        self.player = McpPlayer(self._session, self._inbox)

    def _live_session_id(self) -> str | None:
        return get() if (get := self._link.session_id) else self._id_in_header

    def _ends(self) -> tuple[Any, ...]:
        ends = (self._inbox, Writer(self))
        if self._transport.is_streamable and sdk.is_first_generation():
            return (*ends, lambda: self._session.id or self._session.live_id())
        return ends

    def _attempt(self, episode: Episode) -> tuple[Origin, Call]:
        """Return the origin and call for an attempt to connect.

        Attempts are numbered, since only some have an entry.
        """
        call = call_for(episode, self._session.server, Message(None, CONNECT, {}))
        call.read_only = True
        gate = episode.gate
        call.request["attempt"] = next_mark(episode, episode.keys.matched_name(call.operation))
        gate.canonical(call)
        return Origin(call.request["attempt"], call.scope, "", call.call_site), call

    @contextlib.asynccontextmanager
    async def to_server(self, episode: Episode | None) -> AsyncIterator[tuple[Any, ...]]:
        """Open the real transport, and yield the streams for the session.

        The transport is entered in the program's own task, so that its failures reach the program as they would.
        """
        attempt = episode and self._attempt(episode)
        self._watch_session_id()
        own: BaseException | None = None
        connected = False
        try:
            async with self._transport.opened() as ends:
                connected = True
                if episode and attempt:
                    self._recorder.connected(episode, *attempt)
                try:
                    with _ungrouped():
                        async with self._running() as tasks:
                            self._link.attach(ends, tasks)
                            yield self._ends()
                except BaseException as error:
                    own = error
                    raise
        except Exception as error:
            if connected:
                self._note_crash(error, own)
            elif episode and attempt:
                self._recorder.connected(episode, *attempt, error)
            raise

    def _watch_session_id(self) -> None:
        if tell := self._transport.arguments.get("on_session_created"):

            def created(session_id: str) -> None:
                self._session.id = session_id
                tell(session_id)

            self._transport.arguments["on_session_created"] = created

    def _note_crash(self, error: Exception, own: BaseException | None) -> None:
        raised = error.exceptions if isinstance(error, ExceptionGroup) else (error,)
        if theirs := [one for one in raised if not _within(one, own)]:
            self._recorder.crashed(theirs, on_exit=not isinstance(own, anyio.get_cancelled_exc_class()))

    @contextlib.asynccontextmanager
    async def to_tape(self, episode: Episode) -> AsyncIterator[tuple[Any, ...]]:
        """Yield streams that the tape answers. The real transport is opened only for a live call."""
        origin, call = self._attempt(episode)
        gate = episode.gate
        is_live = gate.is_live(call)
        if served := gate.serve(call):
            if served.response.error:
                raise served.error()
            if tell := self._transport.arguments.pop("on_session_created", None):
                tell(served.head().get("session"))
        async with self._running():
            if not is_live:
                self.player.connected(episode, origin)
            yield self._ends()
        if self.player.errors_on_exit:
            raise BaseExceptionGroup("unhandled errors in a TaskGroup", self.player.errors_on_exit)

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[TaskGroup]:
        async with anyio.create_task_group() as tasks:
            self._link.tasks = self.player.tasks = tasks
            try:
                with watching_session_id(self._transport.arguments, functools.partial(setattr, self, "_id_in_header")):
                    yield tasks
            finally:
                self.close()
                tasks.cancel_scope.cancel()

    def take_over(self, ends: tuple[Any, ...], tasks: TaskGroup) -> tuple[Inbox, Writer]:
        """Adopt a transport that is open already, and return the streams for its session."""
        self.player.tasks = tasks
        self._link.attach(ends, tasks)
        return self._inbox, Writer(self)

    def close(self) -> None:
        """Tape the unanswered requests, and close the streams."""
        self._session.server.stored_tokens.close()
        self._recorder.close()
        self._link.close()
        self._inbox.close()

    async def send(self, item: Any) -> None:
        """Serve a message of the session from the tape, or send it to the server. Raises ReplayMissError."""
        message = sdk.read(item)
        if message.method in (CANCELLED, INITIALIZED, PROGRESS) or not message.method:
            await self._send_aside(message, item)
            return
        if message.id is not None and (sent := awaited.get()) is not None:
            sent.append(message.id)
        if message.method == LISTEN:
            self._session.subscriptions.append(message.id)
        await self.player.settle()
        live = None
        if episode := current_episode():
            call = call_for(episode, self._session.server, message, self._session.read_only_tools)
            call.waits_for_turn = True
            turn = self._decide(episode, call, message)
            if isinstance(turn, Served):
                if turn.response.error or message.id is None:  # the sending itself was the whole call
                    await turn.wait_for_turn_async()
                self._remember(message, item)
                if message.method == "initialize" and not turn.muted and (session_id := turn.head().get("session")):
                    await show_session_id(self._transport.arguments, str(session_id))
                self.player.play(message, call, turn, self._link.senders_context())
                return
            live = turn
        self._recorder.sent(message, live)
        try:
            await self._link.send(item)
        except Exception as error:
            self._recorder.not_sent(message.id, error)
            raise

    def _decide(self, episode: Episode, call: Call, message: Message) -> Served | Live:
        gate, method = episode.gate, message.method
        if method in REPEATABLE:
            call.needs_answer = True
            reached = None if method in HANDSHAKES else self.player.reached
            if gate.uses_tape(call) and (served := episode.state(Repeats).serve(call, reached)):
                return served
        self._session.name, rounds = call.scope, episode.state(Rounds)
        return gate.open(
            call,
            lambda: [*self._session.server.placeholders(), *placeholders_in_value(message.content)],
            follows_live=rounds.follows_live_call(call.scope, message),
            before_live=lambda: rounds.refuse_taped_state(call, message),
        )

    async def _send_aside(self, message: Message, item: Any) -> None:
        """Handle a reply, cancellation or other message that belongs to another, and so never starts a server."""
        if message.method == CANCELLED:
            self.give_up(message.content.get("requestId"))
        elif not message.method:
            if self.player.replied(message):
                return
            self._recorder.replied(message)
        if self._link.is_open:
            await self._link.send(item)
        else:
            self._remember(message, item)

    def _remember(self, message: Message, item: Any) -> None:
        if message.method in SETS_UP:
            self._link.remember(item)

    def give_up(self, request_id: Any) -> None:
        """Note that the caller no longer waits for a request's answer."""
        self._recorder.given_up(request_id)
        self.player.given_up(request_id)

    def hang_up(self) -> None:
        """Note that the client has closed its write stream."""
        self._session.hung_up = True
        self._link.stop_sending()


def _within(error: BaseException, own: BaseException | None) -> bool:
    """Return whether an error is the program's own.

    A task group may split, and so copy, a group that passes through.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(_within(member, own) for member in error.exceptions)
    return error is own or (isinstance(own, BaseExceptionGroup) and any(_within(error, one) for one in own.exceptions))


@contextlib.contextmanager
def _ungrouped() -> Iterator[None]:
    """Unwrap a lone exception, so that the program's own does not gain a group from our task group."""
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context


async def connect(transport: Transport) -> AsyncIterator[tuple[Any, ...]]:
    """Yield a session's streams, in place of the transport's own generator."""
    episode = current_episode()
    connection = Connection(transport)
    opening = connection.to_tape(episode) if episode and episode.gate.replaying else connection.to_server(episode)
    async with opening as ends:
        yield ends
