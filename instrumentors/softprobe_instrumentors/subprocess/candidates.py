"""The recordings that might answer a command, while its input is still arriving."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from softprobe_instrumentors.subprocess.command import Command
from softprobe_instrumentors.subprocess.script import PROGRAM_EVENTS, CommandScript, CommandStep, OutputReader
from softprobe_otel.episodes import without_line
from softprobe_otel.instrumentor import Served

_LONG_LINE = 1 << 16
_IMPLIED_STEPS = [
    *(CommandStep("stdout"), CommandStep("stderr"), CommandStep("exit")),
    *(
        CommandStep("close_output", stream="stdout"),
        CommandStep("close_output", stream="stderr"),
        CommandStep("close_input"),
    ),
]


class RecordedCommand:
    """A command's tape entry, decoded once however many commands it is tried for."""

    def __init__(self, served: Served) -> None:
        self.served = served
        self.site = without_line(served.entry.call_site)

    @functools.cached_property
    def script(self) -> CommandScript:
        """The recorded steps and exit code."""
        return CommandScript.of(self.served)

    @functools.cached_property
    def steps(self) -> list[CommandStep]:
        """The recorded steps, followed by the closing steps that a tape leaves out."""
        return [*self.script.steps, *_IMPLIED_STEPS]

    @functools.cached_property
    def canonical(self) -> bytes:
        """The recorded request in canonical form."""
        return self.served.episode.tape.canonical_request(self.served.entry)

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        """The fields of the recorded request."""
        request = msgspec.json.decode(self.canonical)
        params = request.get("params") if isinstance(request, dict) else None
        return params if isinstance(params, dict) else {}

    @functools.cached_property
    def digest(self) -> str:
        """The key of the recorded request under this run's matching options."""
        return self.served.episode.keys.digest(self.canonical)

    @functools.cached_property
    def lines(self) -> list[str]:
        """The lines of input that were streamed to the command. The last is what followed the last newline."""
        return str(self.params.get("input", "") if self.params.get("stdin") == "stream" else "").split("\n")

    @functools.cached_property
    def last_program_event(self) -> int:
        """The index of the last step that waits for the program, or -1."""
        return max((index for index, step in enumerate(self.steps) if step.kind in PROGRAM_EVENTS), default=-1)

    @functools.cached_property
    def other_events(self) -> list[int]:
        """The indexes of the steps that wait for the program to do something other than poll."""
        return [index for index, step in enumerate(self.steps) if step.kind in PROGRAM_EVENTS - {"poll_timeout"}]

    @property
    def is_playable(self) -> bool:
        """Whether the command started and its streams were recorded."""
        return not self.served.response.error and self.served.response.end in ("complete", "closed")


class ProgramInput:
    """The input, signals and timeouts that the program has given the command so far."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self.matched = command.episode.keys.matched_name
        self.data = bytearray()
        self.lines: list[str] = []
        self._settled = 0
        self._partial: str | None = ""
        self.digest: str | None = None  # of the whole request, once the input has ended
        self.signals: list[int] = []
        self.give_ups = 0
        self.poll_timeouts = 0
        self.hung_up: set[str] = set()

    def add(self, data: bytes) -> None:
        """Append input. Empty `data` marks its end."""
        if not data:
            episode = self._command.episode
            self.digest = episode.keys.digest(episode.gate.canonical(self._command.call(bytes(self.data))))
        self.data += data
        self._partial = None
        if b"\n" in data:
            end = self.data.rfind(b"\n") + 1
            self.lines += map(self.matched, self._text(end).split("\n")[:-1])
            self._settled = end

    def is_amid_long_line(self) -> bool:
        """Return whether a long line is still arriving. Redacting it for each piece would take quadratic time."""
        return self._partial is None and self.digest is None and len(self.data) - self._settled > _LONG_LINE

    @property
    def partial(self) -> str:
        """The unfinished last line, in the form in which it is matched."""
        if self._partial is None:
            self._partial = self.matched(self._text(len(self.data)))
        return self._partial

    def _text(self, end: int) -> str:
        data = bytes(self.data[self._settled : end])
        return self._command.input_text(data, is_start=not self._settled, line=len(self.lines))


class CandidateCursor:
    """A position in one recording's steps: how far this run has followed it."""

    def __init__(self, recording: RecordedCommand, sent: ProgramInput) -> None:
        self.recording = recording
        self._sent = sent
        self._at = self._signals = self._give_ups = self._poll_timeouts = self._same_lines = 0
        self.inputs = 0  # how many steps of input it has passed, with the end of input
        self._peeked: bytes | None = None

    @property
    def step(self) -> CommandStep | None:
        """The next step, or None at the end."""
        steps = self.recording.steps
        return steps[self._at] if self._at < len(steps) else None

    @property
    def is_ending(self) -> bool:
        """Whether the next step is the first to show the program that the command is over."""
        step, recording = self.step, self.recording
        is_last = self._at > recording.last_program_event and self._at >= len(recording.script.steps)
        return step is not None and is_last and step.kind in ("exit", "close_output")

    @property
    def awaited_event(self) -> CommandStep | None:
        """The next step if it is something that the program must do, or else None."""
        return step if (step := self.step) and step.kind in PROGRAM_EVENTS else None

    def skip_past_events(self) -> bool:
        """Advance past the awaited events that have happened, and return whether there were any."""
        start = self._at
        while (awaited_event := self.awaited_event) and self._has_happened(awaited_event):
            self.inputs += awaited_event.kind in ("input", "end_input")
            self._signals += awaited_event.kind == "signal"
            self._give_ups += awaited_event.kind == "give_up"
            self._poll_timeouts += (
                awaited_event.kind == "poll_timeout" and self._sent.poll_timeouts > self._poll_timeouts
            )
            self._at += 1
        return self._at > start

    def _has_happened(self, awaited_event: CommandStep) -> bool:
        sent = self._sent
        match awaited_event.kind:
            case "input":
                return sent.digest == self.recording.digest or self._has_input(awaited_event.to)
            case "end_input":
                return sent.digest is not None
            case "hang_up":
                return awaited_event.stream in sent.hung_up
            case "signal":
                return sent.signals[self._signals : self._signals + 1] == [awaited_event.signal]
            case "give_up":  # which a signal implies
                return sent.give_ups > self._give_ups or len(sent.signals) > self._signals
            case "poll_timeout":
                return sent.poll_timeouts > self._poll_timeouts or self._has_done_next_event()
        return False

    def _has_done_next_event(self) -> bool:
        events = self.recording.other_events
        later = bisect.bisect(events, self._at)
        return later < len(events) and self._has_happened(self.recording.steps[events[later]])

    def _has_input(self, position: list[int] | None = None) -> bool:
        sent, lines = self._sent, self.recording.lines
        line, column = position if position and position[0] < len(lines) else (len(lines) - 1, len(lines[-1]))
        if len(sent.lines) > line:
            return line < len(lines) - 1 or sent.lines[line].startswith(sent.matched(lines[line]))
        return len(sent.lines) == line and (not column or sent.partial.startswith(sent.matched(lines[line][:column])))

    def input_fits(self) -> bool:
        """Return whether the input so far agrees with this recording's."""
        sent, recording, lines = self._sent, self.recording, self.recording.lines
        if self._at > recording.last_program_event or sent.digest == recording.digest:
            return True
        for index in range(self._same_lines, min(len(sent.lines), len(lines) - 1)):
            if sent.lines[index] != sent.matched(lines[index]):
                return False
            self._same_lines += 1
        if not self._has_input():
            return sent.digest is None and len(sent.lines) < len(lines)
        is_exact = len(sent.lines) == len(lines) - 1 and sent.partial == sent.matched(lines[-1])
        return is_exact or recording.script.left_input

    def unexpected_signal(self) -> int | None:
        """Return a signal that the program sent where the recording awaits something else, or None."""
        return next(iter(self._sent.signals[self._signals :]), None) if self.awaited_event else None

    def input_wanted(self, most: int) -> int:
        """Return how many bytes of input to read now. Input that the recorded command left unread stays unread."""
        if self._at > self.recording.last_program_event:
            return 0
        if not self.recording.script.left_input:
            return most
        if self._has_input():
            return 0
        missing = self.recording.lines[len(self._sent.lines) :][:most]
        return min(max(sum(map(len, missing)) + len(missing) - 1 - len(self._sent.partial), 1), most)

    @functools.cached_property
    def _readers(self) -> dict[str, OutputReader]:
        served = self.recording.served
        payloads = {"stdout": served.response.body, "stderr": (served.response.attachments or {}).get("stderr")}
        return {name: OutputReader(served.blocks(payload)) for name, payload in payloads.items()}

    def peek(self) -> tuple[str, bytes] | None:
        """Return the stream and bytes of the next step without advancing, or None if it is not output."""
        if (step := self.step) is None or step.kind not in self._readers:
            return None
        if self._peeked is None:
            self._peeked = b"".join(self._readers[step.kind].until(step.to))
        return step.kind, self._peeked

    def advance(self) -> Iterator[bytes]:
        """Advance past the next step, and return its output."""
        step, peeked = self.recording.steps[self._at], self._peeked
        self._at, self._peeked = self._at + 1, None
        if peeked is not None or step.kind not in self._readers:
            return iter((peeked or b"",))
        return self._readers[step.kind].until(step.to)
