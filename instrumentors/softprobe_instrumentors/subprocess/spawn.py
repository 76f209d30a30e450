"""One call of Popen._execute_child: what is to run, and where its three streams lead."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

from softprobe_instrumentors.subprocess.descriptors import Descriptor, Outlet
from softprobe_instrumentors.subprocess.script import Output
from softprobe_otel._util import MACHINE_PROBES, POPEN_PLUMBING, callers, module_of

Source = Literal["inherited", "null", "given", "file", "stream", "terminal", "device"]
OUTPUTS: tuple[Output, Output] = ("stdout", "stderr")
# For each stream: the child's end, the program's end if Popen made a pipe, and the descriptor that it would inherit.
_ENDS = {
    "stdin": ("p2cread", "p2cwrite", 0),
    "stdout": ("c2pwrite", "c2pread", 1),
    "stderr": ("errwrite", "errread", 2),
}
_SHELL = "/bin/sh"


class Spawn:
    """The arguments of one `Popen._execute_child`, which may be changed before it runs."""

    def __init__(self, popen: Any, execute: Callable[..., None], arguments: dict[str, Any]) -> None:
        self.popen = popen
        self.arguments = arguments
        if not isinstance(arguments["args"], str | bytes | os.PathLike):
            arguments["args"] = list(arguments["args"])
        self._execute = execute
        self._spent: list[Descriptor] = []
        self._held: list[Descriptor] = []
        self.is_probe = self.is_awaited = False
        self.given_input: bytes | None = None
        for frame in _callers():
            module, function = module_of(frame), frame.f_code.co_name
            self.is_probe = module in MACHINE_PROBES
            if module == "subprocess" and function in ("run", "call"):
                self.is_awaited = True
                self.given_input = self._encoded(frame.f_locals.get("input")) if self.is_pipe("stdin") else None

    def _encoded(self, given: Any) -> bytes | None:
        stdin = self.popen.stdin
        try:
            if given is None or not self.popen.text_mode:
                return bytes(memoryview(given or b""))
            return str.encode(given, stdin.encoding, stdin.errors)
        except (TypeError, ValueError):  # which communicate() will raise for the program
            return None

    def words(self) -> tuple[list[str], bool]:
        """Return the arguments, and whether the first is a shell line. Raises for what Popen would refuse."""
        given = self.arguments["args"]
        words = [os.fsdecode(word) for word in (given if isinstance(given, list) else [given])]
        if any("\0" in word for word in [words[0], *words]):
            raise ValueError("embedded null byte")
        if self._is_system_call(words):
            return words[2:], True
        return words, bool(self.arguments["shell"])

    def executable(self) -> str | None:
        """Return the program that was given as `executable=`, or None."""
        given = self.arguments["executable"]
        return None if given is None or self._is_system_call(self.arguments["args"]) else os.fsdecode(given)

    def _is_system_call(self, words: Any) -> bool:
        return self.arguments["executable"] == _SHELL and isinstance(words, list) and words[:2] == ["sh", "-c"]

    def number(self, stream: str) -> int:
        """Return the descriptor that the child would get for `stream`."""
        child_end, _, inherited = _ENDS[stream]
        return inherited if self.arguments[child_end] == -1 else int(self.arguments[child_end])

    def is_pipe(self, stream: str) -> bool:
        """Return whether the program asked for PIPE."""
        return bool(self.arguments[_ENDS[stream][1]] != -1)

    def is_inherited(self, stream: str) -> bool:
        """Return whether the child would get one of the program's standard streams."""
        return self.number(stream) <= 2 and not self.is_pipe(stream)  # a daemon's pipes may have those numbers

    def is_null(self, stream: str) -> bool:
        """Return whether the program chose to discard the stream. Its own stdout may be null in one run only."""
        return self.number(stream) > 2 and os.path.samestat(os.fstat(self.number(stream)), os.stat(os.devnull))

    def source(self) -> Source:
        """Return the kind of thing that the command's stdin is."""
        if self.given_input is not None:
            return "given"
        if (number := self.number("stdin")) == 0 and not self.is_pipe("stdin"):
            return "inherited"
        mode = os.fstat(number).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            return "stream"
        if stat.S_ISREG(mode):
            return "file"
        return "null" if self.is_null("stdin") else "terminal" if os.isatty(number) else "device"

    def destinations(self) -> dict[str, str]:
        """Return what the program chose for the outputs, as far as that decides what a recording holds."""
        chosen: dict[str, str] = {name: "pipe" for name in OUTPUTS if self.is_pipe(name)}
        if self.number("stderr") == self.number("stdout"):
            chosen["stderr"] = "stdout"
        return chosen | {name: "null" for name in OUTPUTS if self.is_null(name)}

    def outputs(self) -> list[Output]:
        """Return the output streams that are open and not discarded."""
        present = (name for name in OUTPUTS if self.is_pipe(name) or _is_open(self.number(name)))
        return [name for name in present if not self.is_null(name)]

    def shares_destination(self) -> bool:
        """Return whether stdout and stderr lead to the same file."""
        return len(self.outputs()) == 2 and os.path.sameopenfile(self.number("stdout"), self.number("stderr"))

    def passes_channels(self) -> bool:
        """Return whether `pass_fds` holds a pipe or a socket."""
        modes = (os.fstat(number).st_mode for number in map(int, self.arguments["pass_fds"]) if number > 2)
        return any(stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) for mode in modes)

    def hold(self, descriptor: Descriptor) -> Descriptor:
        """Return `descriptor`, and close it if the start fails."""
        self._held.append(descriptor)
        return descriptor

    def take(self, stream: str) -> Descriptor:
        """Return our own copy of the descriptor that the child would get."""
        return self.hold(Descriptor.copy_of(self.number(stream), private=self.is_pipe(stream)))

    def outlet(self, stream: Output) -> Outlet:
        """Return an outlet that writes where the child's `stream` would have gone."""
        return Outlet(self.take(stream), inherited=self.is_inherited(stream))

    def give(self, stream: str, descriptor: Descriptor) -> None:
        """Give the child `descriptor` as `stream`. Our copy is closed once it has started."""
        self._spent.append(descriptor)
        descriptor.is_for_child = True
        if self.is_pipe(stream):
            os.dup2(descriptor.number, self.number(stream), inheritable=False)  # Popen closes this number itself
        else:
            self.arguments[_ENDS[stream][0]] = descriptor.number

    def run(self, **changes: Any) -> None:
        """Start the process, with `changes` to the arguments."""
        self._execute(**self.arguments | changes)
        self._held.clear()

    def clean_up(self) -> None:
        """Close the descriptors that the child now has, and after a failed start the held ones too."""
        for descriptor in (*self._spent, *self._held):
            descriptor.close()


def _is_open(number: int) -> bool:
    with contextlib.suppress(OSError):
        os.fstat(number)
        # A program that was started with no stdout may have opened something else under that number.
        return number > 2 or os.get_inheritable(number)
    return False


def _callers() -> Iterator[FrameType]:
    """Yield the frames from here to the code that asked for the command."""
    for frame in callers():
        yield frame
        if module_of(frame) not in POPEN_PLUMBING and frame.f_code.co_name != "__init__":
            return
