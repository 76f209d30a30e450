"""The recordings that might answer a command, while its input is still arriving."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from softprobe_instrumentors.subprocess.command import Command
from softprobe_instrumentors.subprocess.script import CUES, Reel, Script, Step
from softprobe_otel.episodes import without_line
from softprobe_otel.instrumentor import Served

_LONG_LINE = 1 << 16
_FINALE = [
    *(Step("stdout"), Step("stderr"), Step("exit")),
    *(Step("close_output", stream="stdout"), Step("close_output", stream="stderr"), Step("close_input")),
]


class Recording:
    """An entry, read once however many commands it is tried for."""

    def __init__(self, served: Served) -> None:
        self.served = served
        self.site = without_line(served.entry.call_site)

    @functools.cached_property
    def script(self) -> Script:
        return Script.of(self.served)

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [*self.script.steps, *_FINALE]

    @functools.cached_property
    def canonical(self) -> bytes:
        return self.served.episode.tape.canonical_request(self.served.entry)

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        request = msgspec.json.decode(self.canonical)
        params = request.get("params") if isinstance(request, dict) else None
        return params if isinstance(params, dict) else {}

    @functools.cached_property
    def digest(self) -> str:
        return self.served.episode.keys.digest(self.canonical)

    @functools.cached_property
    def lines(self) -> list[str]:
        """Of the input that came after the start. The last is what followed the last newline."""
        return str(self.params.get("input", "") if self.params.get("stdin") == "stream" else "").split("\n")

    @functools.cached_property
    def last_cue(self) -> int:
        return max((index for index, step in enumerate(self.steps) if step.kind in CUES), default=-1)

    @property
    def is_playable(self) -> bool:
        return not self.served.response.error and self.served.response.end in ("complete", "closed")


class Heard:
    """What the program has done to the command so far."""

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
        self.hung_up: set[str] = set()

    def add(self, data: bytes) -> None:
        """With nothing, the input has ended."""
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
        """Cleaning it afresh for each piece that arrives would take quadratic time."""
        return self._partial is None and self.digest is None and len(self.data) - self._settled > _LONG_LINE

    @property
    def partial(self) -> str:
        if self._partial is None:
            self._partial = self.matched(self._text(len(self.data)))
        return self._partial

    def _text(self, end: int) -> str:
        data = bytes(self.data[self._settled : end])
        return self._command.input_text(data, is_start=not self._settled, line=len(self.lines))


class Take:
    """One recording, and how far this run has followed it."""

    def __init__(self, recording: Recording, heard: Heard) -> None:
        self.recording = recording
        self._heard = heard
        self._at = self._signals = self._give_ups = self._same_lines = 0
        self._peeked: bytes | None = None

    @property
    def step(self) -> Step | None:
        steps = self.recording.steps
        return steps[self._at] if self._at < len(steps) else None

    @property
    def cue(self) -> Step | None:
        return step if (step := self.step) and step.kind in CUES else None

    def pass_cues(self) -> bool:
        """Go past those that the program has given. Returns whether there were any."""
        start = self._at
        while (cue := self.cue) and self._is_given(cue):
            self._signals += cue.kind == "signal"
            self._give_ups += cue.kind == "give_up"
            self._at += 1
        return self._at > start

    def _is_given(self, cue: Step) -> bool:
        heard = self._heard
        match cue.kind:
            case "input":
                return heard.digest == self.recording.digest or self._has_input(cue.to)
            case "end_input":
                return heard.digest is not None
            case "hang_up":
                return cue.stream in heard.hung_up
            case "signal":
                return heard.signals[self._signals : self._signals + 1] == [cue.signal]
            case "give_up":  # which a signal implies
                return heard.give_ups > self._give_ups or len(heard.signals) > self._signals
        return False

    def _has_input(self, place: list[int] | None = None) -> bool:
        heard, lines = self._heard, self.recording.lines
        line, column = place if place and place[0] < len(lines) else (len(lines) - 1, len(lines[-1]))
        if len(heard.lines) > line:
            return line < len(lines) - 1 or heard.lines[line].startswith(heard.matched(lines[line]))
        return len(heard.lines) == line and (
            not column or heard.partial.startswith(heard.matched(lines[line][:column]))
        )

    def input_fits(self) -> bool:
        heard, recording, lines = self._heard, self.recording, self.recording.lines
        if self._at > recording.last_cue or heard.digest == recording.digest:
            return True
        for index in range(self._same_lines, min(len(heard.lines), len(lines) - 1)):
            if heard.lines[index] != heard.matched(lines[index]):
                return False
            self._same_lines += 1
        if not self._has_input():
            return heard.digest is None and len(heard.lines) < len(lines)
        is_exact = len(heard.lines) == len(lines) - 1 and heard.partial == heard.matched(lines[-1])
        return is_exact or recording.script.left_input

    def unexpected_signal(self) -> int | None:
        """One that the program has sent where the recording has another cue."""
        return next(iter(self._heard.signals[self._signals :]), None) if self.cue else None

    def input_wanted(self, most: int) -> int:
        """A command that left input unread must leave it in this run too."""
        if self._at > self.recording.last_cue:
            return 0
        if not self.recording.script.left_input:
            return most
        if self._has_input():
            return 0
        missing = self.recording.lines[len(self._heard.lines) :][:most]
        return min(max(sum(map(len, missing)) + len(missing) - 1 - len(self._heard.partial), 1), most)

    @functools.cached_property
    def _reels(self) -> dict[str, Reel]:
        served = self.recording.served
        payloads = {"stdout": served.response.body, "stderr": (served.response.attachments or {}).get("stderr")}
        return {name: Reel(served.blocks(payload)) for name, payload in payloads.items()}

    def peek(self) -> tuple[str, bytes] | None:
        """The output that is due, if any is."""
        if (step := self.step) is None or step.kind not in self._reels:
            return None
        if self._peeked is None:
            self._peeked = b"".join(self._reels[step.kind].until(step.to))
        return step.kind, self._peeked

    def advance(self) -> Iterator[bytes]:
        """Go past the step that is due. Returns its output."""
        step, peeked = self.recording.steps[self._at], self._peeked
        self._at, self._peeked = self._at + 1, None
        if peeked is not None or step.kind not in self._reels:
            return iter((peeked or b"",))
        return self._reels[step.kind].until(step.to)
