"""What a tape holds of a command besides its output: how it ended, and who did what in which order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from softprobe_otel.episodes import LONGEST_WAIT_S
from softprobe_otel.errors import TapeError
from softprobe_otel.instrumentor import Answer, Served
from softprobe_otel.tape import Pair, Size

Output = Literal["stdout", "stderr"]
# What the command did, and what the program did. A replay performs the former, and waits for the latter.
CommandEvent = Literal["stdout", "stderr", "close_output", "close_input", "exit"]
ProgramEvent = Literal["input", "end_input", "hang_up", "signal", "give_up", "poll_timeout", "unfinished"]
PROGRAM_EVENTS = frozenset({"input", "end_input", "hang_up", "signal", "give_up", "poll_timeout", "unfinished"})
_MOST_INLINE_STEPS = 64


class CommandStep(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One thing that the command or the program did, as the tape holds it."""

    kind: CommandEvent | ProgramEvent
    to: Pair | None = None  # lines, and bytes or characters after them; None stands for all the rest
    stream: Output | None = None
    signal: Size = 0
    timeout: float | None = None  # in seconds, if the program named one
    after_ms: Annotated[int, Meta(ge=0, le=2**40)] = 0  # how long the recording took to get here

    def __post_init__(self) -> None:
        self.after_ms = min(self.after_ms, LONGEST_WAIT_S * 1000)


class CommandScript(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The head of a command's entry: its steps and how it ended.

    After the last step, the command writes what is left of its output and exits.
    """

    returncode: Annotated[int, Meta(ge=-126, le=255)] | None = None
    steps: list[CommandStep] = []
    polls: Size = 0  # how often poll() found it running
    left_input: bool = False  # it ended with input unread, so more input changes nothing
    left_in_file: Size = 0  # bytes of an input file that it did not read
    stdin_was: str = ""  # see inherited.py
    stdin_digest: str = ""
    read_of_stdin: Size = 0
    inherited: dict[str, str] = {}  # see variables.py
    has_few_variables: bool = False

    def put_in(self, answer: Answer) -> None:
        """Store the script in the answer's head, with a long list of steps as an attachment."""
        answer.head = msgspec.to_builtins(self)
        if len(self.steps) > _MOST_INLINE_STEPS:
            answer.attachments = {**(answer.attachments or {}), "steps": msgspec.json.encode(answer.head.pop("steps"))}

    @classmethod
    def of(cls, served: Served) -> CommandScript:
        """Decode the script of a served entry. A damaged one fails the episode with `TapeError`."""
        try:
            script = msgspec.convert(served.head(), cls)
            if steps := (served.response.attachments or {}).get("steps"):
                script.steps = msgspec.json.decode(served.read(steps), type=list[CommandStep])
        except msgspec.MsgspecError as error:
            problem = f"entry {served.entry.sequence} is not a command that this release can replay: {error}"
            served.episode.fail(problem)
            raise TapeError(problem) from None
        return script


def positions_after(pieces: Iterable[bytes] | Iterable[str]) -> Iterator[list[int]]:
    """Yield the line and column at which each piece ends.

    Lines stay put when a placeholder replaces a secret, which byte offsets would not.
    """
    lines = column = 0
    for piece in pieces:
        text = piece if isinstance(piece, str) else piece.decode("latin-1")
        lines += text.count("\n")
        column = len(text) - text.rfind("\n") - 1 if "\n" in text else column + len(text)
        yield [lines, column]


class OutputReader:
    """Reads a recorded output from one line and column to the next."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block, self._at = b"", 0
        self._lines = self._column = 0

    def until(self, position: list[int] | None) -> Iterator[bytes]:
        """Yield the bytes up to `position`, or all the rest if it is None."""
        while self._at < len(self._block) or self._load():
            start = self._at
            self._at = len(self._block) if position is None else self._find(*position)
            if self._at == start:
                return
            yield self._block[start : self._at]

    def _load(self) -> bool:
        self._block, self._at = next(filter(None, self._blocks), b""), 0
        return bool(self._block)

    def _find(self, lines: int, column: int) -> int:
        block, at = self._block, self._at
        while self._lines < lines:
            if (newline := block.find(b"\n", at)) < 0:
                return len(block)
            at, self._lines, self._column = newline + 1, self._lines + 1, 0
        end = min(at + max(column - self._column, 0), len(block)) if self._lines == lines else at
        if (newline := block.find(b"\n", at, end)) >= 0:
            end = newline
        self._column += end - at
        return end
