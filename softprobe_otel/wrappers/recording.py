"""Watches a wrapped call that runs for real, and hands its outcome to the gate."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

import msgspec

from softprobe_otel.episodes.calls import Answer, end_for
from softprobe_otel.episodes.turns import Live
from softprobe_otel.serialization.exceptions import dump_exception
from softprobe_otel.serialization.values import REMEDY, Encoder, UnsupportedError
from softprobe_otel.tape.format import End
from softprobe_otel.wrappers.generators import Delegate, Shape, given_to
from softprobe_otel.wrappers.mutations import LAST_MUTATIONS, MUTATIONS
from softprobe_otel.wrappers.mutations.contents import ATOMS, Inputs
from softprobe_otel.wrappers.mutations.watching import MutationError, Watch

_encode = Encoder().encode
_encode_json = msgspec.json.Encoder().encode


class CallRecorder(msgspec.Struct, eq=False):
    """Records the outcome of one wrapped call that runs for real."""

    live: Live
    _inputs: Inputs
    _identity: list[str] | None = None
    _watch: Watch | None = None
    _mutations: list[bytes] = []  # what each stretch of watching has found
    _shape: Shape = "value"
    _steps: list[bytes] | None = None
    _problem: str | None = None
    _generator: Any = None

    def watch_inputs(self) -> None:
        """Begin to look for changes to the call's arguments and `self`."""
        if (
            self.live.episode.recorder is not None
            and self.live.taped
            and not ATOMS.issuperset(map(type, self._inputs.values.values()))
        ):
            self._watch = Watch(self.live.episode, self._inputs)

    def _stop_watching(self, result: Any = None, *, goes_on: bool = False) -> bytes | None:
        """Return the changes since `watch_inputs`, as JSON."""
        watch, self._watch = self._watch, None
        if watch is None:
            return None
        operation, episode = self.live.call.operation, self.live.episode
        try:
            found = watch.finish(result, goes_on=goes_on)
        except MutationError as error:
            self._give_up(f"{operation} {error}")
            return None
        for note in watch.notes:
            episode.note(f"{operation} {note}")
        return _encode_json(found) if found else None

    def _keep_mutations(self, result: Any = None, *, goes_on: bool = False) -> None:
        if self._watch and (found := self._stop_watching(result, goes_on=goes_on)):
            self._mutations.append(found)

    def _give_up(self, problem: str) -> None:
        """Fail the recording. Raising would hide a result whose side effects have happened, and invite a retry."""
        self._problem = problem
        self.live.episode.fail(problem)

    def returned(self, value: Any) -> None:
        """Finish the call with its return value."""
        if not self.live.taped:
            return self.live.finish(None)
        self._keep_mutations(value)
        return self._finish(type(value).__name__, self._encoded(value))

    def raised(self, error: BaseException) -> None:
        """Finish the call with the exception that it raised."""
        end = end_for(error)
        encoded = None
        if end == "complete":
            try:
                encoded = dump_exception(error) if self.live.taped else b""  # a span needs only to know that it raised
            except UnsupportedError as cause:
                self._give_up(f"{self.live.call.operation} raised {cause}, which cannot be taped. {REMEDY}")
        self._finish(type(error).__name__, None, encoded, end)

    def _finish(self, kind: str, body: bytes | None, error: bytes | None = None, end: End = "complete") -> None:
        last = self._stop_watching() if self._steps is not None else None
        self._keep_mutations()
        answer = Answer(kind, body, None if self._shape == "value" else {"shape": self._shape}, error=error, end=end)
        if self._identity is not None:
            answer.head = (answer.head or {}) | {"self": self._identity}
        if self._steps is not None:
            answer.runtime_type, answer.body = self._shape, b"".join(self._steps)
        for name, found in ((MUTATIONS, b",".join(self._mutations)), (LAST_MUTATIONS, last)):
            if found:
                answer.attachments = (answer.attachments or {}) | {name: b"[%b]" % found}
        if self._problem:
            answer.body, answer.error, answer.end = None, None, "untapeable"
            answer.head = {"shape": self._shape, "problem": self._problem}
        self.live.finish(answer)

    def _encoded(self, value: Any) -> bytes:
        try:
            return _encode_json(_encode(value))
        except UnsupportedError as error:
            self._give_up(f"{self.live.call.operation} gave {error}, which cannot be taped. {REMEDY}")
            return b"null"

    def awaited(self, awaitable: Awaitable[Any]) -> Awaitable[Any]:
        """Return a coroutine that awaits the call's result, and finishes the call with it."""
        self._shape = "awaitable"
        self._keep_mutations(goes_on=True)
        return self._awaited(awaitable)

    def _watched(self, awaitable: Awaitable[Any]) -> Awaitable[Any]:
        self.watch_inputs()
        return self._watch.awaiting(awaitable) if self._watch else awaitable

    async def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        try:
            with self.live:
                value = await self._watched(awaitable)
            await self.live.wait_for_turn_async()
        except BaseException as error:
            self.raised(error)
            raise
        self.returned(value)
        return value

    def steps(self, shape: Shape, generator: Any) -> CallRecorder:
        """Follow a generator. The tape gets one JSON line a step: what the program put in, and what came out."""
        self._shape, self._steps, self._generator = shape, [], generator
        self._keep_mutations(goes_on=True)
        self.live.stays_open(lambda: self._finish(shape, None, end="closed"))
        return self

    def advance(self, sent: Any, thrown: BaseException | None) -> Any:
        """Take one step of the real generator, and record it."""
        given = given_to(sent, thrown)
        self.watch_inputs()
        try:
            with self.live:
                item = self._generator.send(sent) if thrown is None else self._generator.throw(thrown)
        except BaseException as error:
            self._last_step(given, thrown, error)
            raise
        self._step(given, "yields", item)
        return item

    async def advance_async(self, sent: Any, thrown: BaseException | None) -> Any:
        """Take one step of the real async generator, and record it."""
        given = given_to(sent, thrown)
        try:
            with self.live:
                item = await self._watched(Delegate(self._generator).advance_async(sent, thrown))
        except BaseException as error:
            self._last_step(given, thrown, error)
            raise
        self._step(given, "yields", item)
        return item

    def _step(self, given: Any, outcome: str, value: Any = None) -> None:
        if self._steps is not None and self.live.taped:
            self.live.arrived()
            start = b"{" if given is None else b'{"given":%b,' % _encode_json(given)
            if found := self._stop_watching(value):
                start += b'"%b":%b,' % (MUTATIONS.encode(), found)
            self._steps.append(b'%b"%b":%b}\n' % (start, outcome.encode(), self._encoded(value)))

    def _last_step(self, given: Any, thrown: BaseException | None, error: BaseException) -> None:
        if isinstance(error, StopIteration | StopAsyncIteration):
            self._step(given, "returns", getattr(error, "value", None))
            self._finish(self._shape, None, end="closed" if isinstance(thrown, GeneratorExit) else "complete")
        elif error is thrown and not isinstance(error, GeneratorExit):
            self._step(given, "rethrows")
            self._finish(self._shape, None, end="closed")
        else:
            if end_for(error) == "complete":
                self._step(given, "raises")
            self.raised(error)
