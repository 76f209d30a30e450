"""Records a command that runs for real. It is the program's own child; only its streams pass through us."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import select
import subprocess
from collections.abc import Callable
from typing import Any

from softprobe_instrumentors.subprocess import inherited
from softprobe_instrumentors.subprocess.command import Command
from softprobe_instrumentors.subprocess.descriptors import Descriptor
from softprobe_instrumentors.subprocess.registry import by_pid
from softprobe_instrumentors.subprocess.running import RunningCommand, now
from softprobe_instrumentors.subprocess.script import CommandStep
from softprobe_instrumentors.subprocess.spawn import Spawn
from softprobe_instrumentors.subprocess.taps import FileTap, OutputTap, input_tap
from softprobe_instrumentors.subprocess.transcript import Transcript
from softprobe_otel.instrumentor import Answer, Live, unobserved

_EXIT_GRACE_S = 0.25  # a process closes its streams a moment before it has a status
_CHECK_EVERY_S = 0.005
_READS_AFTER_EXIT = 32  # enough to empty any pipe, though a background job may keep filling it


class CommandRecorder(RunningCommand):
    """Relays the streams of a real command, and writes its entry when it ends."""

    def __init__(self, command: Command, spawn: Spawn, live: Live, *, taped: bool) -> None:
        super().__init__(command.episode, live.call.operation)
        self._live = live
        self._transcript = Transcript(command, live)
        self._script = self._transcript.script
        self._is_taped = taped
        taped = taped and not command.is_untapeable
        merged = spawn.shares_destination()
        names = spawn.outputs()[: 1 if merged else 2] if taped else []
        self._transcript.times_output = not spawn.is_awaited and all(map(spawn.is_inherited, names))
        self._files = [FileTap(spawn, name) for name in names if FileTap.suits(spawn, name)]
        direct = [file.name for file in self._files]
        self._taps = [OutputTap(spawn, name, merged=merged) for name in names if name not in direct]
        self.outlets = {tap.name: tap.outlet for tap in self._taps}
        self._input = input_tap(spawn, self._transcript) if taped and command.source == "stream" else None
        self._file = spawn.take("stdin") if taped and command.source == "file" else Descriptor(-1)
        self._waiting = inherited.waiting() if taped and command.source == "inherited" else None
        self._is_only_reader = spawn.is_awaited and inherited.is_only_thread()
        self._ending = Descriptor(-1)  # readable once the command has exited
        self._closed_at: dict[str, float] = {}
        self._lost_at: float | None = None
        self._status: int | None = None

    def started(self, popen: Any) -> None:
        """Begin to watch the process that `popen` has started."""
        with contextlib.suppress(AttributeError, OSError):
            self._ending = Descriptor(os.pidfd_open(popen.pid))
        self._live.stays_open(self.wind_up)
        super().started(popen)

    def work(self) -> None:
        """Relay waiting input and output, and write the entry once the command has ended."""
        if self._input:
            self._input.work()
        for tap in self._taps:
            self._relay(tap)
        if self._script.returncode is None and (returncode := self._returncode()) is not None:
            self._exited(returncode)
        if self._script.returncode is not None and not any(tap.source for tap in self._taps):
            self._finish()
        for tap in self._taps:
            # The end of the output is the end of the call to many programs, so it waits until the call is taped.
            if now() > self._closed_at.get(tap.name, math.inf) + (_EXIT_GRACE_S if self._live.is_open else -1):
                del self._closed_at[tap.name]
                self._transcript.note(CommandStep("close_output", stream=tap.name))
                tap.outlet.end()

    def _relay(self, tap: OutputTap, *, eagerly: bool = False) -> bool:
        tap.outlet.flush()
        if not tap.source or (tap.outlet.is_behind and not eagerly):
            return False
        data = b"" if tap.outlet.abandoned else tap.read()
        if data and self._live.is_open:
            if self._input:
                self._input.work()  # what the command answers goes before the answer
            self._transcript.add(tap.name, data)
        if data:
            tap.outlet.write((data,))
        elif data is not None:
            if tap.outlet.abandoned and not tap.outlet.urgent:
                self._transcript.note(CommandStep("hang_up", stream=tap.name))
            self._closed_at[tap.name] = now()
            tap.source.close()
        return bool(data)

    def _returncode(self) -> int | None:
        """Return the exit code, or None while the command runs. Reaping is left to the program."""
        if self._status is not None:
            return os.waitstatus_to_exitcode(self._status)
        try:
            found = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except AttributeError:
            return None
        except ChildProcessError:  # whoever has just reaped it will tell us; if nobody does, Popen says 0 too
            self._ending.close()
            self._lost_at = self._lost_at or now()
            return 0 if now() > self._lost_at + 20 * _EXIT_GRACE_S else None
        return found and (found.si_status if found.si_code == os.CLD_EXITED else -found.si_status)

    def _exited(self, returncode: int) -> None:
        self._script.returncode = returncode
        self._ending.close()
        self._drain()
        for file in self._files:
            file.copy_to(self._transcript)
        self._transcript.note(CommandStep("exit"))

    def _drain(self) -> None:
        for tap in self._taps:
            for _ in range(_READS_AFTER_EXIT):
                if not self._relay(tap, eagerly=True):
                    break

    def _finish(self) -> None:
        if self._input:
            self._input.stop()
        if self._file:
            left = os.fstat(self._file.number).st_size - os.lseek(self._file.number, 0, os.SEEK_CUR)
            self._script.left_in_file = max(left, 0)
            self._file.close()
        if self._waiting:
            inherited.note_read(self._waiting, self._script, is_only_reader=self._is_only_reader)
        self._tape()

    def _tape(self) -> None:
        if self._live.is_open and self._is_taped:
            self._transcript.finish(self._live)
        for_span = Answer("subprocess.Popen", head={"returncode": self._script.returncode})
        self._live.finish(None if self._live.taped else for_span)

    def wind_up(self) -> None:
        """Record the command as unfinished because the episode is ending. It goes on, and so does its output."""
        self.pump(self._drain)
        with self.lock, unobserved():
            if self._live.is_open:
                self._transcript.note(CommandStep("unfinished"))
                self._tape()
        self.pump()
        self.deliver()

    def interest(self) -> tuple[dict[int, int], float | None] | None:
        """Return the descriptors to poll and the longest time to wait, or None once all is relayed."""
        wanted = self.outlet_interest() | (self._input.interest() if self._input else {})
        for tap in self._taps:
            wanted |= tap.interest()
        if self._ending:
            wanted[self._ending.number] = select.POLLIN
        if not self._live.is_open and not any(tap.outlet.descriptor for tap in self._taps) and not wanted:
            return None
        blind = self._live.is_open and self._script.returncode is None and not self._ending
        return wanted, _CHECK_EVERY_S if blind or self._closed_at else None

    def close(self) -> None:
        """Close our descriptors, and end the call with no entry if it is still open."""
        for tap in self._taps:
            tap.source.close()
            tap.outlet.close()
        self._ending.close()
        self._file.close()
        if self._input:
            self._input.close()
        self._taps.clear()
        self._closed_at.clear()
        self._live.finish(None)

    def polled(self, poll: Callable[[], int | None], wait: Callable[[], int]) -> int | None:
        """Run the real `poll`, and count it if the command is still running."""
        with self.lock:
            returncode = poll()
            self._script.polls += returncode is None
            return returncode

    def signalled(self, number: int) -> bool:
        """Record the signal. Return True, since a real command must get it."""

        def note() -> None:
            if self._input:
                self._input.catch_up()
            self._transcript.note(CommandStep("signal", signal=number))

        if number > 0:
            self.pump(note)
        return True

    def gave_up(self, timeout: float | None = None) -> None:
        """Record that the program stopped waiting, before any output that it had not read."""
        self._note_before_unread(CommandStep("give_up", timeout=timeout))

    def poll_timed_out(self) -> None:
        """Record the timeout, before any output that the program had not read."""
        if self._live.is_open:
            self._note_before_unread(CommandStep("poll_timeout"))

    def _note_before_unread(self, step: CommandStep) -> None:
        with self.lock:
            unread = {name: outlet.unread() for name, outlet in self.outlets.items()}
            self._transcript.note_before_unread(step, unread)

    def timed(
        self, attempt: Callable[[float], Any], timeout: float | None, expired: type[Exception], reads: bool
    ) -> Any:
        """Wait for the real command, and record a timeout if one expires."""
        deadline = None if timeout is None else now() + timeout
        while True:
            try:
                return attempt(timeout if self.has_thread and timeout is not None else _CHECK_EVERY_S)
            except expired:
                if deadline is not None and (self.has_thread or now() >= deadline):
                    self.gave_up(timeout)
                    raise
            self.pump()

    def reaped(self, status: int) -> int:
        """Finish the entry and deliver the output, then return `status` unchanged."""
        self.is_reaped = True
        self._status = self._status or status  # a second waiter, which found the child gone, reports 0
        self.pump()
        self.deliver()
        return status

    def hand_over_to_cat(self) -> None:
        """Start `cat` to relay the output, so that a command that outlives the program can still write."""
        self.pump()
        self.deliver([outlet for outlet in self.outlets.values() if not outlet.descriptor.private], timeout=1)
        with self.lock, unobserved():
            for tap in self._taps:
                if tap.source and tap.outlet.descriptor and not tap.outlet.descriptor.private:
                    _start_cat(tap.source.number, tap.outlet.descriptor.number)
                    tap.source.close()
                    tap.outlet.close()


def _start_cat(source: int, destination: int) -> None:
    line = "exec 3<&0; cat <&3 3<&- &"  # a shell gives a background job no stdin unless told to
    with contextlib.suppress(OSError):
        quiet, env = subprocess.DEVNULL, {"PATH": os.defpath}
        subprocess.call(
            line, shell=True, stdin=source, stdout=destination, stderr=quiet, env=env, start_new_session=True
        )


@atexit.register
def _hand_over_all() -> None:
    for running in list(by_pid.values()):
        if isinstance(running, CommandRecorder):
            running.hand_over_to_cat()
