"""The gate's two verdicts: a call is served from the tape, or it runs for real."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Struct, field

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.waiting import running_loop, suspend_until
from softprobe_otel.diagnostics import Reason
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.context import Scope, scope
from softprobe_otel.episodes.damage import as_tape_error
from softprobe_otel.episodes.misses import RECORD_AGAIN, about_entry, live_remedy
from softprobe_otel.episodes.order.held_answer import HeldAnswer
from softprobe_otel.episodes.order.timeline import END
from softprobe_otel.errors import ReplayMissError, TapeError
from softprobe_otel.redaction import stand_ins
from softprobe_otel.serialization.exceptions import load_exception
from softprobe_otel.tape.format import Category, Entry, Payload
from softprobe_otel.tape.spool import cut, unpack_sizes

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

LONGEST_WAIT_S = 3600  # whatever a stranger's tape says
_CANCELLATION_GRACE_S = 5.0
_ENDINGS = {
    "closed": "the recording stopped reading here, but this run reads on",
    "cancelled": "the recording cancelled the call here, but this run waits for more",
    "interrupted": "the recording was interrupted during this call",
    "untapeable": "its answer could not be taped",
    "complete": "the recording ended here",
}


class Served:
    """An entry that answers a call. A `muted` one is on no tape, and stands for an empty success."""

    __slots__ = ("entry", "episode", "held", "muted", "response")

    def __init__(self, episode: Episode, entry: Entry, *, muted: bool = False, held: HeldAnswer | None = None) -> None:
        self.held = held
        self.muted = muted
        self.episode = episode
        self.entry = entry
        self.response = entry.response

    def head(self) -> Any:
        """Return the `head` of the recorded `Answer`."""
        return self.response.facts()

    def read(self, payload: Payload | None) -> bytes:
        """Return the bytes of a payload, such as `response.body`. None gives no bytes."""
        if payload is None:
            return b""
        try:
            data = self.episode.redactor.secrets.restore(self.episode.tape.store.read(payload))
        except TapeError as error:
            self._damaged(error)
        is_value = self.entry.category in (Category.TOOL_CALL, Category.MCP_CALL) and not self.response.chunks
        return stand_ins.expand(self.episode.redactor.secrets.known, data) if is_value else data

    def blocks(self, payload: Payload | None) -> Iterator[bytes]:
        """Yield the bytes of a payload in bounded blocks."""
        try:
            blocks = self.episode.tape.store.blocks(payload) if payload else ()
            yield from map(self.episode.redactor.secrets.restore, blocks)
        except TapeError as error:
            self._damaged(error)

    def chunks(self) -> Iterator[bytes]:
        """Yield the body in the pieces in which it arrived."""
        body, sizes = self.response.body, self.response.chunks
        blocks = self.blocks(body) if body and body.payload_ref else (self.read(body),)
        return cut(blocks, unpack_sizes(sizes)) if sizes else filter(None, blocks)

    def error(self, known: Mapping[str, object] | None = None) -> BaseException:
        """Return the recorded exception. `known` gives classes by their name on the tape.

        One that cannot be rebuilt fails the run.
        """
        data = self.read(self.response.error)
        with as_tape_error(self.episode, self.entry):
            return load_exception(data, known)

    def _damaged(self, error: TapeError) -> NoReturn:
        self.episode.fail(f"the tape changed during the replay, at entry {self.entry.sequence}: {error}")
        raise error

    def miss(self, detail: str = "", reason: Reason = "unfinished") -> ReplayMissError:
        """Report a miss for a program that asks more of this entry than it holds. The caller raises it."""
        entry = self.entry
        remedies = [RECORD_AGAIN, *live_remedy(entry.category, entry.operation, entry.model_call)]
        detail = f"entry {entry.sequence}: {detail or _ENDINGS[self.response.end]}"
        return self.episode.report.record_miss(about_entry(entry, self.episode.tape, reason, detail, remedies))

    def is_held(self, part: int = END) -> bool:
        """Return whether this part of the answer, by default its end, still has to wait for its turn."""
        return self.held is not None and self.held.is_held(part)

    def wait_for_turn(self, part: int = END) -> None:
        """Block until what came before this part in the recording has come here. Parts count `Live.arrived` from 0."""
        if self.held is not None:
            self.held.wait(part)

    async def wait_for_turn_async(self, part: int = END) -> None:
        """Suspend the task until what came before this part in the recording has come here."""
        if self.held is not None:
            await self.held.wait_async(part)

    def is_turn(self, wake: Callable[[], object], *, is_alone: bool = False) -> bool:
        """Return whether the answer may end now, without waiting. If not, another thread calls `wake` at its next turn.

        `is_alone` says that the program's only thread is blocked on this answer.
        """
        return self.held is None or self.held.is_due(END, wake, is_alone=is_alone)

    def give_up_turn(self) -> None:
        """Let no other answer wait for this one, which the program has closed."""
        if self.held is not None:
            self.held.give_up()

    async def await_cancellation(self) -> None:
        """Give this run the time to cancel the call, if the recording cancelled it."""
        if self.response.end == "cancelled":
            await _sleep(self.patience_s)

    @property
    def patience_s(self) -> float:
        """How long to wait for this run to give up a call that the recording gave up."""
        return min(self.entry.duration_us / 1e6, LONGEST_WAIT_S) + _CANCELLATION_GRACE_S


async def _sleep(seconds: float) -> None:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        import anyio  # the loop is trio's, on which our libraries run through anyio

        await anyio.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


class Live(Struct, eq=False):
    """A call that runs for real. Inside `with`, it owns every call beneath it. `finish` tapes its answer."""

    episode: Episode
    call: Call
    canonical: bytes
    muted: bool = False
    is_open: bool = True
    outer: Scope | None = field(default_factory=scope.get)
    on_abandon: Callable[[], None] | None = None
    watched: bool = False  # an observer wants the answer, though no tape may
    within: AbstractContextManager[None] | None = None  # an observer's, entered with this call
    started_ns: int = field(default_factory=steady_ns)
    ticket: int = 0  # for `Overlaps`
    times: list[int] | None = None  # its start and each part's arrival, on the run's clock, if a tape is being written
    _token: Any = None

    def __repr__(self) -> str:
        return f"<Live {self.call.operation}>"  # a struct's own would show the request, secrets and all

    def __enter__(self) -> None:
        self._token = scope.set(self)
        if self.within is not None:
            self.within.__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            scope.reset(self._token)
        except ValueError:  # the garbage collector is closing a coroutine, outside its context
            return
        if self.within is not None:
            self.within.__exit__(None, None, None)

    @property
    def taped(self) -> bool:
        """Whether the answer is wanted. If not, the instrumentor need not collect it."""
        return (self.episode.recorder is not None and not self.muted) or self.watched

    def arrived(self) -> None:
        """Note that the program is about to see the next part of the answer, such as a chunk of a stream."""
        if self.times is not None:
            self.times.append(self.episode.gate.clock.now_us())

    async def wait_for_turn_async(self) -> None:
        """Let other tasks finish with a call that has just ended. Awaited before `finish`, it settles ties."""
        if self.times is not None and self.is_open and running_loop():
            await suspend_until(functools.partial(self.episode.gate.overlaps.is_turn_in_loop, self.call.strand or ""))

    def describe_again(self, call: Call) -> None:
        """Replace the request, for a call such as an upload that is known in full only at its end."""
        call.call_site, call.edits, call.strand = self.call.call_site, self.call.edits, self.call.strand
        self.call, self.canonical = call, self.episode.gate.canonical(call)

    def stays_open(self, on_abandon: Callable[[], None]) -> None:
        """Mark the call as a stream. If the episode ends first, `on_abandon` must finish it with what has arrived."""
        self.on_abandon = on_abandon
        self.episode.gate.live_calls.open_streams.add(self)

    def finish(self, answer: Answer | None) -> None:
        """Tape the answer, before the program sees the call's end. Only the first call counts. It never raises."""
        if self.is_open:
            self.is_open = False
            self.episode.gate.live_calls.finish(self, answer)
