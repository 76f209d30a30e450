"""What passes between a program and a command that runs for real, and the entry that is made of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from softprobe_instrumentors.subprocess.command import Command
from softprobe_instrumentors.subprocess.running import now
from softprobe_instrumentors.subprocess.script import (
    PROGRAM_EVENTS,
    CommandScript,
    CommandStep,
    Output,
    positions_after,
)
from softprobe_otel.filesystem import files_of_episode
from softprobe_otel.instrumentor import Answer, Live, Spool
from softprobe_otel.tape import cut

_LONGEST_DIALOGUE = 4 << 20


@dataclass(slots=True)
class _Event:
    step: CommandStep
    end: int = 0  # the stream's size after it


def _ms_since(then: float) -> int:
    return round((now() - then) * 1000) or 1


class Transcript:
    """Collects a real command's input, output and events, in order."""

    def __init__(self, command: Command, live: Live) -> None:
        self.script = CommandScript(inherited=command.variables.inherited, has_few_variables=command.variables.are_few)
        self.times_output = False
        self._command, self._live = command, live
        self._files = files_of_episode.get(live.episode)
        self._inputs = 0  # the steps of input so far, with its end
        self._awaits_answer = False
        self._data = {"input": Spool(), "stdout": Spool(), "stderr": Spool()}
        self._events: list[_Event] = []
        self._start = self._last = self._last_input = now()

    def note(self, step: CommandStep, end: int = 0) -> None:
        """Append a step, with its delay where a replay needs that. `end` is its stream's size after it."""
        if self._awaits_answer and self._files and step.kind in ("stdout", "stderr"):
            self._awaits_answer = False
            self._files.has_answered(self._live)
        if step.kind in ("input", "end_input"):
            self._inputs += 1
            step.after_ms, self._last_input = _ms_since(self._last_input), now()
        elif step.kind == "poll_timeout":
            step.after_ms = _ms_since(self._last)
        elif step.kind in PROGRAM_EVENTS:
            # It may come from a timer, which runs as long on replay however fast the output is.
            step.after_ms = _ms_since(self._start)
            self._start = self._start if step.timeout is None else now()
        elif self.times_output and step.kind in ("stdout", "stderr"):
            step.after_ms = _ms_since(self._last)
        self._last = now()
        if step.kind in PROGRAM_EVENTS and step.kind != "poll_timeout":
            # With no output in between, those timeouts come by themselves on replay.
            while self._events and self._events[-1].step.kind == "poll_timeout":
                self._events.pop()
        self._events.append(_Event(step, end))

    def about_to_send(self, data: bytes) -> None:
        """Have the command's file changes so far collected, if this input, or the end of it, starts a step."""
        if self._files and not (data and self._events and self._events[-1].step.kind == "input"):
            self._files.about_to_send(self._live, self._inputs + 1)
            self._awaits_answer = True

    def add(self, stream: Any, data: bytes) -> None:
        """Append bytes to a stream, extending the last step if it is of that stream."""
        spool = self._data[stream]
        spool.append(data, joined=True)
        if self._events and (last := self._events[-1]).step.kind == stream:
            last.end, self._last = spool.size, now()
            if stream == "input":
                last.step.after_ms, self._last_input = last.step.after_ms + _ms_since(self._last_input), now()
        else:
            self.note(CommandStep(stream), spool.size)

    def note_before_unread(self, step: CommandStep, unread: dict[Output, int]) -> None:
        """Append a step of the program's, placing it before the output that the program had not yet read."""
        self.note(step)
        for stream, count in unread.items():
            size = self._data[stream].size
            for event in reversed(self._events if count else ()):
                if event.step.kind == stream and event.end <= size - count:
                    break
                if event.step.kind == stream:
                    event.end = max(size - count, 0)
            if count:
                self.note(CommandStep(stream), size)

    def finish(self, live: Live) -> None:
        """Build the command's answer, with passwords hidden, and finish the call with it."""
        command, scrubber = self._command, live.episode.redactor.scrubber
        self._hide_passwords(live)
        for stream in ("stdout", "stderr"):
            command.credentials.learn_settings(self._data[stream].blocks())
            self._set_positions(stream, lambda _index, _line, piece: scrubber.scrub(piece))
        if command.source == "stream" and not command.is_untapeable:
            live.describe_again(command.call(self._data["input"].read()))
            self._set_positions(
                "input", lambda index, line, piece: command.input_text(piece, is_start=not index, line=line)
            )
        self.script.steps = steps = [event.step for event in self._events]
        unfinished = bool(steps) and steps[-1].kind == "unfinished"
        while steps and steps[-1].kind in ("close_output", "close_input", "exit"):
            steps.pop()  # these go without saying, as does a single output
        if len(steps) == 1 and steps[0].kind not in PROGRAM_EVENTS and not steps[0].after_ms:
            steps.pop()
        answer = Answer("subprocess.Popen", end="closed" if unfinished else "complete")
        if command.is_untapeable:
            answer.end = "untapeable"
        if self._data["stdout"].size:
            answer.body = self._data["stdout"]
        if self._data["stderr"].size:
            answer.attachments = {"stderr": self._data["stderr"]}
        self.script.put_in(answer)
        live.finish(answer)

    def _hide_passwords(self, live: Live) -> None:
        """Describe the call again with passwords replaced. Only now is it known what the command asked for."""
        command = self._command
        if typed := command.given or self._data["input"].read():
            from softprobe_instrumentors.subprocess.prompts import password_lines

            command.credentials.asked_for = password_lines(command.operation, typed, self._outputs())
        if command.credentials.asked_for:
            command.give(typed)
            live.describe_again(command.call())

    def _outputs(self) -> Iterator[tuple[int, bytes]]:
        """Yield each piece of output, with the size of the input that came before it."""
        pieces = {stream: self._pieces(stream) for stream in ("stdout", "stderr")}
        sent = len(self._command.given)
        for event in self._events:
            if event.step.kind == "input":
                sent = event.end
            elif event.step.kind in pieces and self._data[event.step.kind].size <= _LONGEST_DIALOGUE:
                yield sent, next(pieces[event.step.kind])

    def _pieces(self, stream: str) -> Iterator[bytes]:
        ends = (event.end for event in self._events if event.step.kind == stream)
        sizes = [end - start for start, end in itertools.pairwise([0, *ends])]
        cuts = cut(self._data[stream].blocks(), filter(None, sizes))
        return (next(cuts) if size else b"" for size in sizes)

    def _set_positions(self, stream: str, clean: Callable[[int, int, bytes], Any]) -> None:
        """Say where each step ends in the stream as the tape will hold it."""
        events = [event for event in self._events if event.step.kind == stream][:-1]

        def cleaned() -> Iterator[Any]:
            line = 0
            for index, piece in enumerate(self._pieces(stream)):
                yield clean(index, line, piece)
                line += piece.count(b"\n")

        for event, position in zip(events, positions_after(cleaned()), strict=False):
            event.step.to = position
