"""A tape as the conversation that it holds, for assertions."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, structs

from softprobe_otel.conversation.exchanges import Exchange, read_exchanges
from softprobe_otel.conversation.messages import Message, ToolCall, read_message
from softprobe_otel.tape.inspection import is_background, open_tape
from softprobe_otel.tape.tape import Tape

TapeSource = Tape | str | os.PathLike[str]

_INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction")
_SINGLE_PROMPTS = ("prompt", "input", "inputText", "contents")


class ModelTurn(Struct, kw_only=True):
    """One answer of a model, and what it had just been told."""

    sequence: int  # of its entry
    model: str | None
    messages: list[Message]  # what this request added to the conversation
    continues: int | None  # the entry whose conversation it goes on with
    answer: Message
    alternatives: list[Message]  # further answers, if the request asked for several
    stop_reason: str | None  # in the API's own words
    error: str | None  # if the stream ended with one
    input_tokens: int | None
    output_tokens: int | None

    @property
    def text(self) -> str:
        """The text of the answer."""
        return self.answer.text

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tools that the answer asks for."""
        return self.answer.tool_calls


class Totals(Struct, kw_only=True):
    """A tape's numbers of calls and tokens, and its time."""

    calls: int  # every entry but readings of the clock and of randomness, and checks on files
    by_category: dict[str, int]
    model_calls: int
    tool_calls: int  # that the models asked for
    input_tokens: int | None  # None if no answer says
    output_tokens: int | None
    seconds: float  # from the start of the run to the end of its last call
    model_seconds: float


class Trajectory:
    """What the models on a tape were told, and what they said and asked for."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.calls = [entry for entry in tape.entries if not is_background(entry)]
        self.exchanges = read_exchanges(tape)

    @functools.cached_property
    def turns(self) -> list[ModelTurn]:
        """The models' answers in order, each with what led to it."""
        turns: list[ModelTurn] = []
        unanswered = _Unanswered()
        for exchange in self.exchanges.values():
            messages = list(self.added_by(exchange))
            unanswered.answer(messages)
            if exchange.is_turn:
                turns.append(_turn(exchange, messages))
                unanswered.add(turns[-1].answer)
        return turns

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Every tool call that the models asked for, in order."""
        return [call for turn in self.turns for call in turn.tool_calls]

    @property
    def final_answer(self) -> str | None:
        """The text of the last turn. None if there is no turn, or the last one said nothing."""
        last = next((exchange for exchange in reversed(self.exchanges.values()) if exchange.is_turn), None)
        return (last.reply.messages[0].text or None) if last else None

    @functools.cached_property
    def totals(self) -> Totals:
        """The tape's numbers of calls and tokens, and its time."""
        exchanges = self.exchanges.values()
        return Totals(
            calls=len(self.calls),
            by_category={str(name): n for name, n in Counter(entry.category for entry in self.calls).most_common()},
            model_calls=len(exchanges),
            tool_calls=sum(len(each.reply.messages[0].tool_calls) for each in exchanges if each.is_turn),
            input_tokens=_known_sum([each.usage.input_tokens for each in exchanges]),
            output_tokens=_known_sum([each.usage.output_tokens for each in exchanges]),
            seconds=max((entry.start_us + entry.duration_us for entry in self.calls), default=0) / 1e6,
            model_seconds=sum(each.entry.duration_us for each in exchanges) / 1e6,
        )

    def added_by(self, exchange: Exchange) -> Iterator[Message]:
        """Yield the messages that a request adds to its conversation, new instructions included."""
        prompt = exchange.prompt
        before = self.exchanges.get(prompt.continues or 0)
        if (instructions := _instructions(exchange)) and not (before and _instructions(before) == instructions):
            message = read_message(instructions)
            message.role = "system"  # Gemini's SDK calls it the user's
            yield message
        if prompt.field:
            yield from map(read_message, prompt.new.values())
        elif single := next(filter(None, map(prompt.settings.body.get, _SINGLE_PROMPTS)), None):
            yield read_message(single)

    def __repr__(self) -> str:
        return f"<Trajectory of {self.tape.path or 'a tape in memory'}: {len(self.turns)} turns>"


def read_trajectory(tape: TapeSource) -> Trajectory:
    """Read the model turns and tool calls of a tape, or of the tape at a path. Raises TapeError."""
    return Trajectory(tape if isinstance(tape, Tape) else open_tape(tape))


def _instructions(exchange: Exchange) -> Any:
    return next(filter(None, map(exchange.prompt.settings.body.get, _INSTRUCTIONS)), None)


def _known_sum(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _turn(exchange: Exchange, messages: list[Message]) -> ModelTurn:
    reply, usage = exchange.reply, exchange.usage
    # The calls are copied, since they will be given their results: a reply stays what the model said.
    answer = structs.replace(reply.messages[0], tool_calls=[*map(structs.replace, reply.messages[0].tool_calls)])
    return ModelTurn(
        sequence=exchange.entry.sequence,
        model=exchange.model,
        messages=messages,
        continues=exchange.prompt.continues,
        answer=answer,
        alternatives=reply.messages[1:],
        stop_reason=reply.stop_reason,
        error=reply.error,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
    )


class _Unanswered:
    """Gives each tool call its result: by id, or where the API has no ids, by name and order."""

    def __init__(self) -> None:
        self._by_id: dict[str, ToolCall] = {}
        self._latest: list[ToolCall] = []

    def add(self, answer: Message) -> None:
        self._by_id |= {call.id: call for call in answer.tool_calls if call.id}
        self._latest = answer.tool_calls or self._latest
        self.answer([answer])  # a tool that the provider runs has its result in the same answer

    def answer(self, messages: list[Message]) -> None:
        for result in (result for message in messages for result in message.tool_results):
            call = self._by_id.get(result.id)
            if call is None:
                waiting = (call for call in self._latest if call.result is None and not (call.id and result.id))
                call = next((call for call in waiting if result.name in ("", call.name)), None)
            if call is not None:
                call.result, result.name = result.text, call.name
