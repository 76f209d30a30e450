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

_encode = Encoder().encode
_encode_json = msgspec.json.Encoder().encode


class CallRecorder(msgspec.Struct, eq=False):
    """Records the outcome of one wrapped call that runs for real."""

    live: Live
    _shape: Shape = "value"
    _steps: list[bytes] | None = None
    _problem: str | None = None
    _generator: Any = None

    def returned(self, value: Any) -> None:
        """Finish the call with its return value."""
        if not self.live.taped:
            return self.live.finish(None)
        return self._finish(type(value).__name__, self._encoded(value))

    def raised(self, error: BaseException) -> None:
        """Finish the call with the exception that it raised."""
        end = end_for(error)
        encoded = None
        if end == "complete":
            try:
                encoded = dump_exception(error) if self.live.taped else b""  # a span needs only to know that it raised
            except UnsupportedError as cause:
                self._problem = f"{self.live.call.operation} raised {cause}, which cannot be taped. {REMEDY}"
                self.live.episode.fail(self._problem)
        self._finish(type(error).__name__, None, encoded, end)

    def _finish(self, kind: str, body: bytes | None, error: bytes | None = None, end: End = "complete") -> None:
        answer = Answer(kind, body, None if self._shape == "value" else {"shape": self._shape}, error=error, end=end)
        if self._steps is not None:
            answer.runtime_type, answer.body = self._shape, b"".join(self._steps)
        if self._problem:
            answer.body, answer.error, answer.end = None, None, "untapeable"
            answer.head = {"shape": self._shape, "problem": self._problem}
        self.live.finish(answer)

    def _encoded(self, value: Any) -> bytes:
        try:
            return _encode_json(_encode(value))
        except UnsupportedError as error:
            # Raising here would hide a result whose side effects have happened, and an agent would try again.
            self._problem = f"{self.live.call.operation} gave {error}, which cannot be taped. {REMEDY}"
            self.live.episode.fail(self._problem)
            return b"null"

    async def awaited(self, awaitable: Awaitable[Any]) -> Any:
        """Await the call's result, and finish the call with it."""
        self._shape = "awaitable"
        try:
            with self.live:
                value = await awaitable
            await self.live.wait_for_turn_async()
        except BaseException as error:
            self.raised(error)
            raise
        self.returned(value)
        return value

    def steps(self, shape: Shape, generator: Any) -> CallRecorder:
        """Follow a generator. The tape gets one JSON line a step: what the program put in, and what came out."""
        self._shape, self._steps, self._generator = shape, [], generator
        self.live.stays_open(lambda: self._finish(shape, None, end="closed"))
        return self

    def advance(self, sent: Any, thrown: BaseException | None) -> Any:
        """Take one step of the real generator, and record it."""
        given = given_to(sent, thrown)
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
                item = await Delegate(self._generator).advance_async(sent, thrown)
        except BaseException as error:
            self._last_step(given, thrown, error)
            raise
        self._step(given, "yields", item)
        return item

    def _step(self, given: Any, outcome: str, value: Any = None) -> None:
        if self._steps is not None and self.live.taped:
            self.live.arrived()
            start = b"{" if given is None else b'{"given":%b,' % _encode_json(given)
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
