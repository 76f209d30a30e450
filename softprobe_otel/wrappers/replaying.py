"""Gives a wrapped call its recorded outcome, in the recorded shape."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.order.timeline import END
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import UntapeableValueError
from softprobe_otel.serialization.exceptions import load_exception
from softprobe_otel.serialization.values import Decoder, UnsupportedError
from softprobe_otel.tape.format import encode_sorted
from softprobe_otel.wrappers.generators import Shape, async_generator_over, generator_over, given_to
from softprobe_otel.wrappers.mutations import LAST_MUTATIONS, MUTATIONS
from softprobe_otel.wrappers.mutations.changes import NotAsRecordedError
from softprobe_otel.wrappers.mutations.contents import Inputs
from softprobe_otel.wrappers.mutations.replaying import replay_mutations

_STEPPED = ("generator", "async_generator")
_parse = msgspec.json.Decoder().decode
_parse_mutations = msgspec.json.Decoder(list[dict[str, Any]]).decode
_parse_step = msgspec.json.Decoder(dict[str, Any]).decode


def _new_decoder(_: Episode) -> Decoder:
    return Decoder()


class CallReplayer:
    """Rebuilds the recorded outcome of one wrapped call."""

    def __init__(self, served: Served, inputs: Inputs) -> None:
        self._served, self._inputs = served, inputs
        self._is_generator = False
        self._lines: deque[bytes] = deque()
        self._taken = 0

    def result(self, shape: Shape | None) -> Any:
        """Return the recorded value, awaitable or generator, or raise the recorded exception."""
        served = self._served
        head = served.head()
        recorded = head.get("shape", "value")
        if "problem" in head:
            self._cannot(str(head["problem"]))
        if shape and (shape in _STEPPED) != (recorded in _STEPPED) and not served.response.error:
            raise served.miss(f"it was recorded as a {recorded}, and is now a {shape}", "differs")
        shape = shape or recorded
        if shape == "value":
            served.wait_for_turn()
            return self._value()
        if shape == "awaitable":
            return self._awaited()
        self._lines = deque(served.read(served.response.body).splitlines())
        self._is_generator = True
        self._change_inputs()
        return generator_over(self) if shape == "generator" else async_generator_over(self)

    def _value(self) -> Any:
        response = self._served.response
        if response.error is not None:
            self._change_inputs()
            raise self._error()
        if response.end != "complete":
            raise self._served.miss()
        return self._change_inputs(self._rebuilt(self._decode, self._served.read(response.body)))

    def _change_inputs(self, result: Any = None, name: str = MUTATIONS) -> Any:
        """Do to the arguments and `self` what the call did, and return its result."""
        if (attachments := self._served.response.attachments) and (payload := attachments.get(name)):
            for recorded in self._rebuilt(_parse_mutations, self._served.read(payload)):
                result = self._mutate(recorded, result)
        return result

    def _mutate(self, recorded: Any, result: Any) -> Any:
        try:
            return self._rebuilt(lambda one: replay_mutations(self._served, self._inputs, one, result), recorded)
        except NotAsRecordedError as error:
            raise self._served.miss(f"it changed {error}", "differs") from None

    def _decode(self, body: bytes) -> Any:
        value = _parse(body)
        return self._served.episode.state(_new_decoder).decode(value) if b'"$' in body else value

    async def _awaited(self) -> Any:
        await self._wait(END, may_be_cancelled=True)
        return self._value()

    async def _wait(self, part: int, *, may_be_cancelled: bool) -> None:
        """Wait for this part's turn, and for the program to cancel a call that the recording cancelled."""
        try:
            await self._served.wait_for_turn_async(part)
            if may_be_cancelled:
                await self._served.await_cancellation()
        except BaseException:
            if may_be_cancelled and self._served.response.end == "cancelled":
                self._change_inputs(name=LAST_MUTATIONS if self._is_generator else MUTATIONS)
            raise

    def _error(self) -> BaseException:
        error: BaseException = self._rebuilt(load_exception, self._served.read(self._served.response.error))
        return error

    def advance(self, sent: Any, thrown: BaseException | None) -> Any:
        """Replay the generator's next step."""
        line, part = self._next_step(thrown)
        self._served.wait_for_turn(part)
        return self._step(line, sent, thrown, StopIteration)

    async def advance_async(self, sent: Any, thrown: BaseException | None) -> Any:
        """Replay the async generator's next step."""
        line, part = self._next_step(thrown)
        await self._wait(part, may_be_cancelled=line is None and thrown is None)
        return self._step(line, sent, thrown, StopAsyncIteration)

    def _next_step(self, thrown: BaseException | None) -> tuple[bytes | None, int]:
        """Its line, and the part of the answer that it is."""
        if isinstance(thrown, GeneratorExit):
            self._served.give_up_turn()
        line, self._taken = self._lines.popleft() if self._lines else None, self._taken + 1
        return line, self._taken - 1 if self._lines else END

    def _step(self, line: bytes | None, sent: Any, thrown: BaseException | None, stop: type[Exception]) -> Any:
        step = self._rebuilt(_parse_step, line) if line else {}
        given = given_to(sent, thrown)
        if given is not None:
            given = self._served.episode.keys.scrubbed_value(given)
        if not step or encode_sorted(step.get("given")) != encode_sorted(given):
            if isinstance(thrown, GeneratorExit):  # leaving early asks nothing of the tape
                if not step:  # where the recording left it too
                    self._change_inputs(name=LAST_MUTATIONS)
                raise thrown
            if not step:
                raise self._served.miss()
            raise self._served.miss(f"the generator was given {step.get('given')}, and is now given {given}", "differs")
        value = self._rebuilt(self._served.episode.state(_new_decoder).decode, step.get("yields", step.get("returns")))
        if MUTATIONS in step:
            value = self._mutate(step[MUTATIONS], value)
        if "raises" in step:
            raise self._error()
        if "rethrows" in step and thrown is not None:
            raise thrown
        if "returns" in step:
            raise stop(value)
        return value

    def _rebuilt(self, rebuild: Callable[[Any], Any], encoded: Any) -> Any:
        entry = self._served.entry
        try:
            return rebuild(encoded)
        except NotAsRecordedError:
            raise
        except UnsupportedError as error:
            self._cannot(f"{entry.operation} (entry {entry.sequence}) gave {error}")
        except Exception as error:  # whatever a hand-made tape holds must end as our error
            self._cannot(f"{entry.operation} (entry {entry.sequence}) gave a value that cannot be rebuilt: {error!r}")

    def _cannot(self, problem: str) -> NoReturn:
        self._served.episode.fail(problem)
        raise UntapeableValueError(problem) from None
