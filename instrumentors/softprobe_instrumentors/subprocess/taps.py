"""The pipes that a recording puts between a program and its command."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import stat
import termios
import threading
from typing import Any

from softprobe_instrumentors.subprocess.descriptors import Descriptor, Outlet
from softprobe_instrumentors.subprocess.inherited import system_tee
from softprobe_instrumentors.subprocess.registry import by_pid
from softprobe_instrumentors.subprocess.script import CommandStep, Output
from softprobe_instrumentors.subprocess.spawn import Spawn
from softprobe_instrumentors.subprocess.transcript import Transcript

_OUTPUT_MODES = 1  # an index into what tcgetattr returns


def _channel_like(model: Descriptor) -> tuple[Descriptor, Descriptor]:
    """Return the read and write ends of a new channel with the kind and capacity of `model`."""
    if stat.S_ISSOCK(os.fstat(model.number).st_mode):
        import socket

        left, right = socket.socketpair()
        return Descriptor.pair(left.detach(), right.detach())
    reader, writer = Descriptor.pipe()
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(writer.number, fcntl.F_SETPIPE_SZ, fcntl.fcntl(model.number, fcntl.F_GETPIPE_SZ))
    return reader, writer


class OutputTap:
    """A pipe, socket or terminal through which one of the command's outputs is relayed."""

    def __init__(self, spawn: Spawn, name: Output, *, merged: bool) -> None:
        self.name = name
        self.outlet = spawn.outlet(name)
        self._modes: list[Any] | None = None
        if os.isatty(self.outlet.descriptor.number):
            self.source, child_end = self._terminal()
        else:
            self.source, child_end = _channel_like(self.outlet.descriptor)
        spawn.hold(self.source)
        for stream in ("stdout", "stderr") if merged else (name,):
            spawn.give(stream, child_end)

    def _terminal(self) -> tuple[Descriptor, Descriptor]:
        ours, child_end = os.openpty()
        real = self.outlet.descriptor.number
        modes = termios.tcgetattr(real)
        modes[_OUTPUT_MODES] &= ~termios.OPOST  # the real terminal adds the carriage returns
        termios.tcsetattr(child_end, termios.TCSANOW, modes)
        termios.tcsetwinsize(child_end, termios.tcgetwinsize(real))
        self._modes = termios.tcgetattr(ours)
        return Descriptor.pair(ours, child_end)

    def read(self) -> bytes | None:
        """Return the output that has arrived: None if there is none yet, and empty at the end."""
        data = self.source.read()
        if self._modes is not None and data is not None:
            with contextlib.suppress(termios.error):
                self._pass_modes_on()
        return data

    def _pass_modes_on(self) -> None:
        """Copy changed terminal modes to the real terminal. An editor sets them through its stdout."""
        if (modes := termios.tcgetattr(self.source.number)) != self._modes:
            self._modes = list(modes)
            modes[_OUTPUT_MODES] = termios.tcgetattr(self.outlet.descriptor.number)[_OUTPUT_MODES]
            termios.tcsetattr(self.outlet.descriptor.number, termios.TCSANOW, modes)

    def interest(self) -> dict[int, int]:
        """Return the descriptor to poll, unless the outlet must first catch up."""
        return {self.source.number: select.POLLIN} if self.source and not self.outlet.is_behind else {}


class FileTap:
    """Reads an output file after the command has ended. The command gets the file itself, and may seek in it."""

    def __init__(self, spawn: Spawn, name: Output) -> None:
        self.name = name
        self._file = spawn.hold(Descriptor(os.open(f"/proc/self/fd/{spawn.number(name)}", os.O_RDONLY)))

    @staticmethod
    def suits(spawn: Spawn, name: Output) -> bool:
        """Return whether the stream is an empty file that nothing but the command can be writing to."""
        number = spawn.number(name)
        status = os.fstat(number)
        is_new = number > 2 and stat.S_ISREG(status.st_mode) and not status.st_size
        is_alone = spawn.is_awaited and not by_pid and sum(not thread.daemon for thread in threading.enumerate()) == 1
        appends = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_APPEND
        return is_new and is_alone and not appends and os.access(f"/proc/self/fd/{number}", os.R_OK)

    def copy_to(self, transcript: Transcript) -> None:
        """Add the file's contents to the transcript, and close our descriptor."""
        while data := self._file.read():
            transcript.add(self.name, data)
        self._file.close()


class InputTap:
    """Passes on input that only this command is meant to read."""

    def __init__(self, spawn: Spawn, transcript: Transcript) -> None:
        self.transcript = transcript
        self.source = spawn.take("stdin")
        child_end, ours = _channel_like(self.source)
        self.outlet = Outlet(spawn.hold(ours))
        spawn.give("stdin", child_end)

    def work(self) -> None:
        """Forward waiting input, and note if the command has closed its stdin."""
        self.outlet.flush()
        if self.outlet.abandoned and self.source:
            self.stop()
            self.transcript.note(CommandStep("close_input"))
        elif self.source and not self.outlet.is_behind:
            self._forward()

    def _forward(self) -> bytes | None:
        if (data := self.source.read()) is not None:
            self.transcript.about_to_send(data)
        if data:
            self.transcript.add("input", data)
            self.outlet.write((data,))
        elif data is not None:
            self.transcript.note(CommandStep("end_input"))
            self.source.close()
            self.outlet.end()
        return data

    def catch_up(self) -> None:
        """Take what the program has written by now, even if the command is not reading."""
        if self.source and self._forward() and self.source:
            self._forward()

    def stop(self) -> None:
        """Record the last of the input and whether any was left unread, then close."""
        if self.source:
            behind = self.outlet.is_behind or bool(self.source.unread())
            self.catch_up()
            self.transcript.script.left_input = behind and bool(self.source)
        self.close()

    def close(self) -> None:
        """Close both of our ends."""
        self.source.close()
        self.outlet.close()

    def interest(self) -> dict[int, int]:
        """Return the descriptors and the events to poll them for."""
        reading = self.source and not self.outlet.is_behind
        return self.outlet.interest() | ({self.source.number: select.POLLIN} if reading else {})


class SharedInputTap(InputTap):
    """Passes on input from a pipe that others may read afterwards, such as another command's stdout.

    The command is shown a copy, and only what it has read is taken from the pipe.
    """

    def __init__(self, spawn: Spawn, transcript: Transcript, tee: Any) -> None:
        super().__init__(spawn, transcript)
        self._tee = tee
        self._copied = 0
        # A pipe of one page can be written to exactly when it is empty.
        fcntl.fcntl(self.outlet.descriptor.number, fcntl.F_SETPIPE_SZ, 1)

    def work(self) -> None:
        """Copy more input to the command once it has read the last copy."""
        has_closed = self.outlet.descriptor.events(0)
        self.catch_up()
        if has_closed and self.source:
            self.stop()
            self.transcript.note(CommandStep("close_input"))
        elif self.source and not self._copied:
            copied = self._tee(self.source.number, self.outlet.descriptor.number, 1 << 16, os.SPLICE_F_NONBLOCK)
            self._copied = max(copied, 0)
            if copied == 0:
                self.transcript.note(CommandStep("end_input"))
                self.close()

    def catch_up(self) -> None:
        """Take from the shared pipe, and record, as much as the command has read."""
        if self.source and self.outlet.descriptor and (read := self._copied - self.outlet.descriptor.unread()):
            self._copied -= read
            self.transcript.add("input", self.source.read(read) or b"")

    def stop(self) -> None:
        """Record what the command read and whether input remains, then close."""
        self.catch_up()
        self.transcript.script.left_input |= bool(self.source)
        self.close()

    def interest(self) -> dict[int, int]:
        """Return the descriptors and the events to poll them for."""
        if not self.source:
            return {}
        if self._copied:
            return {self.outlet.descriptor.number: select.POLLOUT}
        return {self.outlet.descriptor.number: 0, self.source.number: select.POLLIN}


def input_tap(spawn: Spawn, transcript: Transcript) -> InputTap:
    """Return the tap that suits the command's stdin."""
    if not spawn.is_pipe("stdin") and stat.S_ISFIFO(os.fstat(spawn.number("stdin")).st_mode) and (tee := system_tee()):
        return SharedInputTap(spawn, transcript, tee)
    return InputTap(spawn, transcript)
