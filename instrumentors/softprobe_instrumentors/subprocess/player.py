"""Plays a recorded command on the program's real pipes and files."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from softprobe_instrumentors.subprocess import timeouts
from softprobe_instrumentors.subprocess.candidate_selector import CandidateSelector
from softprobe_instrumentors.subprocess.candidates import CandidateCursor
from softprobe_instrumentors.subprocess.command import Command
from softprobe_instrumentors.subprocess.descriptors import CHUNK, Descriptor, ready
from softprobe_instrumentors.subprocess.dummy_process import DummyProcess
from softprobe_instrumentors.subprocess.registry import Wait
from softprobe_instrumentors.subprocess.running import RunningCommand, now
from softprobe_instrumentors.subprocess.script import CommandStep
from softprobe_instrumentors.subprocess.spawn import Spawn
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.filesystem import files_of_episode

_SLICE_S = 0.002
_ORDER_S = 0.05  # how long a reader is given to take one stream's piece before the other's is written
_PAUSE_S = 0.005
_LEAST_DELAY_S = 0.02


class CommandPlayer(RunningCommand):
    """Writes a recording's output step by step, and checks that the program does what it did then."""

    def __init__(self, command: Command, spawn: Spawn, selector: CandidateSelector) -> None:
        super().__init__(command.episode, command.operation)
        self._selector, self._sent = selector, selector.sent
        self.outlets = {name: spawn.outlet(name) for name in spawn.outputs()}
        self._sent.hung_up = {"stdout", "stderr"} - {name for name, to in self.outlets.items() if not to.urgent}
        self._has_pipes = any(not outlet.urgent for outlet in self.outlets.values())
        self._source = command.source
        self._input = spawn.take("stdin") if self._source in ("given", "stream", "file") else Descriptor(-1)
        self._depends_on_others = self._source == "stream" and not spawn.is_pipe("stdin")
        self._depends_on_others |= any(not (to.urgent or to.descriptor.private) for to in self.outlets.values())
        self._keeps_order = not spawn.is_awaited
        self._written = ""
        self._command, self._inputs_done = command, 0
        self._awaited_event: CommandStep | None = None  # what the command is waiting for
        self._since = now()
        self._due: float | None = None
        self._recorded_polls = selector.candidates[0].recording.script.polls
        self._polls = 0
        self._waits: list[Wait] = []
        self._starter_waits = 0  # those in which the thread that started the command cannot poll
        self._still_polls = True
        self._is_watched = False
        self._returncode: int | None = None
        self._delays = command.episode.state(timeouts.Delays)
        self._dummy = DummyProcess.start(spawn)

    def work(self) -> None:
        """Read waiting input, and perform every step that is due."""
        self._awaited_event = self._due = None
        for name, outlet in self.outlets.items():
            outlet.flush()
            if outlet.abandoned:
                self._sent.hung_up.add(name)
        while self._read_input() | (bool(self._selector.candidates) and self._advance()):
            self._since = now()
        if self._awaited_event and self._dummy.has_gone():
            self._miss("the command was ended by a signal that the recording does not have")

    def _input_wanted(self) -> int:
        if not self._input or self._source == "file":
            return 0
        if self._source == "given":
            return CHUNK  # it was matched before the start
        return max((candidate.input_wanted(CHUNK) for candidate in self._selector.candidates), default=0)

    def _read_input(self) -> bool:
        data = self._input.read(wanted) if (wanted := self._input_wanted()) else None
        if data == b"":
            self._input.close()
        if data is not None and self._source == "stream":
            self._sent.add(data)
        return data is not None

    def _advance(self) -> bool:
        """Perform one step if one is due, and return whether anything changed."""
        selector = self._selector
        if selector.should_wait_for_input() and not self._has_passed(_PAUSE_S):
            return False
        if not (fitting := selector.fitting()):
            # The whole input may match yet, once `ignore` and `redact` have seen all of it.
            if self._sent.digest is not None or self._has_passed(timeouts.QUIET_S):
                self._fail(selector.miss_of_input())
            return False
        if sum(candidate.skip_past_events() for candidate in fitting):
            return True
        distinct = selector.distinct(fitting)
        first = distinct[0]
        if len(distinct) == 1 and (selector.served or first.awaited_event):
            self._change_files(first)
        if all(candidate.awaited_event for candidate in distinct):
            if (
                selector.served
                or len(distinct) > 1
                or (first.awaited_event and first.awaited_event.kind in ("input", "end_input"))
            ):
                return self._wait_for(distinct)
        elif selector.served:
            return self._perform_step(first)
        elif len(distinct) > 1 and (output := selector.common_output(fitting, distinct)):
            self._change_files(first)
            self._write(output[0], output[1:])
            return True
        elif len(distinct) > 1 and not self._has_passed(
            timeouts.QUIET_S + (first.awaited_event.after_ms / 500 if first.awaited_event else 0)
        ):
            return False
        selector.commit(next((candidate for candidate in distinct if not candidate.awaited_event), first))
        if not selector.candidates:
            self._fail(selector.miss_of_input())
        return True

    def _change_files(self, candidate: CandidateCursor) -> None:
        """Make the changes to files that the recorded command made for the input so far."""
        if candidate.inputs > self._inputs_done and (files := files_of_episode.get(self.episode)):
            inputs, self._inputs_done = range(self._inputs_done + 1, candidate.inputs + 1), candidate.inputs
            files.was_sent(self._command.call(), candidate.recording.served, inputs)

    def _has_passed(self, seconds: float) -> bool:
        """Return whether `seconds` have passed since the last event. If not, schedule a pump for then."""
        self._due = self._since + seconds if now() < self._since + seconds else None
        return self._due is None

    def _wait_for(self, distinct: list[CandidateCursor]) -> bool:
        self._awaited_event = awaited_event = distinct[0].awaited_event
        assert awaited_event
        if awaited_event.kind == "poll_timeout":
            return self._wait_for_poll(awaited_event)
        feeding = awaited_event.kind in ("input", "end_input") and any(wait.gathers for wait in self._waits)
        stuck = not self._depends_on_others and not feeding and timeouts.is_stuck(self._waits)
        seconds = timeouts.STUCK_S if stuck else timeouts.timeout_for(awaited_event)
        if awaited_event.kind == "give_up":  # if the program does not, the command goes on, as the real one would
            if awaited_event.timeout is not None and any(wait.blocks and wait.pipe is None for wait in self._waits):
                seconds = min(seconds, timeouts.GRACE_S)
            self._sent.give_ups += (passed := self._has_passed(seconds))
            return passed
        if all(candidate.unexpected_signal() for candidate in distinct):
            sent = timeouts.signal_name(distinct[0].unexpected_signal() or 0)
            self._miss(f"{timeouts.describe_expected(awaited_event)}, but this run sent {sent}")
        elif self._has_passed(seconds):
            may_be_waiting = self._has_pipes or self._waits or self._is_watched
            if stuck or (may_be_waiting and not self._delays.explain_wait(self._since)):
                self._miss(f"{timeouts.describe_expected(awaited_event)}, but this run waits for the command")
            return True
        return False

    def _wait_for_poll(self, step: CommandStep) -> bool:
        """Hold the output back, unless the program has stopped polling. Return whether to go on."""
        if self._still_polls and not self._starter_waits:
            if not self._has_passed(step.after_ms / 500 + timeouts.STUCK_S):
                return False
            self._still_polls = False
        self._sent.poll_timeouts += 1
        return True

    def _perform_step(self, candidate: CandidateCursor) -> bool:
        step, script = candidate.step, candidate.recording.script
        if step is None:
            self._selector.candidates = []
            return False
        if step.kind in self.outlets and not self._is_time_for(step):
            return False
        if candidate.is_ending and not self._is_turn():
            return False
        output, self._recorded_polls = candidate.advance(), script.polls
        if step.kind in ("stdout", "stderr"):
            self._write(step.kind, output)
        elif step.kind == "close_output" and step.stream in self.outlets:
            self.outlets[step.stream].end()
        elif step.kind == "close_input" and self._source != "given":
            self._input.close()
        elif step.kind == "exit" and self._returncode is None:
            if self._source == "file" and self._input:
                os.lseek(self._input.number, max(os.fstat(self._input.number).st_size - script.left_in_file, 0), 0)
            self._returncode = script.returncode or 0
            self._dummy.exit(self._returncode if self._returncode >= 0 else 128 - self._returncode)
        return True

    def _is_turn(self) -> bool:
        served = self._selector.served
        is_alone = threading.active_count() == 1 and any(wait.blocks for wait in self._waits)
        return served is None or served.is_turn(self.pump, is_alone=is_alone)

    def _is_time_for(self, step: CommandStep) -> bool:
        if step.after_ms and not self._waits:  # what the program prints after starting the command comes first
            return self._has_passed(max(step.after_ms / 1000, _LEAST_DELAY_S))
        other = next((to for name, to in self.outlets.items() if name == self._written != step.kind), None)
        if not self._keeps_order or other is None or not other.unread() or timeouts.is_stuck(self._waits):
            return True
        self._keeps_order = not self._has_passed(_ORDER_S)
        self._due = now()
        return not self._keeps_order

    def _write(self, stream: Any, pieces: Iterable[bytes]) -> None:
        if stream in self.outlets and (first := next(pieces := iter(pieces), b"")):
            self.outlets[stream].write((first,))
            self.outlets[stream].write(pieces)
            self._written = stream

    def _miss(self, detail: str) -> None:
        self._fail(self._selector.candidates[0].recording.served.miss(detail, "differs"))

    def _fail(self, error: SoftprobeError) -> None:
        self.error = error
        self.close()

    def on_error(self, error: Exception) -> None:
        """Keep the error for the program's next read or wait, and stop playing."""
        self.error = error if isinstance(error, SoftprobeError) else SoftprobeError(f"{self.operation}: {error!r}")
        super().on_error(error)

    def close(self) -> None:
        """Stop playing, close the streams and end the dummy process."""
        self._selector.candidates, self._awaited_event = [], None
        if self._selector.served:
            self._selector.served.give_up_turn()
        for outlet in self.outlets.values():
            outlet.close()
        self._input.close()
        self._dummy.exit()

    def interest(self) -> tuple[dict[int, int], float | None] | None:
        """Return the descriptors to poll and the longest time to wait, or None once all is played."""
        wanted = self.outlet_interest() | ({self._input.number: select.POLLIN} if self._input_wanted() else {})
        if self._awaited_event and self._dummy.exit_pipe:
            wanted[self._dummy.exit_pipe.number] = select.POLLIN
        if not wanted and not self._selector.candidates:
            return None
        return wanted, None if self._due is None else max(self._due - now(), 0.0005)

    def _catch_up(self) -> None:
        """Play until the recording ends or waits for the program."""
        with self.awaited(Wait()):
            while self._selector.candidates and not self._awaited_event and not self.is_pumping_here():
                ready({}, _SLICE_S)
                self.pump()

    @contextlib.contextmanager
    def awaited(self, wait: Wait) -> Iterator[None]:
        """Note, for the length of the block, that the program is waiting for the command."""
        stops_polling = (wait.blocks or wait.gathers) and threading.get_ident() == self.starter
        with self.lock:
            self._waits.append(wait)
            self._starter_waits += stops_polling
            self._keeps_order &= not wait.gathers
            if timeouts.is_stuck([wait]):
                self._since = now()
        try:
            self.pump()
            yield
        finally:
            with self.lock:
                self._waits.remove(wait)
                self._starter_waits -= stops_polling

    def polled(self, poll: Callable[[], int | None], wait: Callable[[], int]) -> int | None:
        """Return None as often as the recorded `poll` did, and then the command's real state."""
        self._polls += 1
        if self._selector.candidates:
            self._recorded_polls = self._selector.candidates[0].recording.script.polls
        if self._polls <= self._recorded_polls and not self.error:
            return None
        self._is_watched = True
        self._catch_up()
        return poll() if self._dummy.control else wait()

    def signalled(self, number: int) -> bool:
        """Match the signal against the recording. Only signal 0, which tests for the process, is sent."""
        self._catch_up()
        if number > 0:
            self.pump(lambda: self._sent.signals.append(number))
        return number <= 0

    def gave_up(self, timeout: float | None = None) -> None:
        """Advance past a recorded timeout, if that is the next step."""
        self._catch_up()
        with self.lock:
            self._sent.give_ups += bool(self._awaited_event and self._awaited_event.kind == "give_up")
        self.pump()

    def poll_timed_out(self) -> None:
        """Advance past a recorded timeout of a poll, if that is the next step."""
        with self.lock:
            self._sent.poll_timeouts += bool(self._awaited_event and self._awaited_event.kind == "poll_timeout")
        self.pump()

    def timed(
        self, attempt: Callable[[float], Any], timeout: float | None, expired: type[Exception], reads: bool
    ) -> Any:
        """Wait for the command, timing out at once where the recorded wait timed out."""
        start = now()
        while True:
            self.pump()
            awaited_event = self._awaited_event
            try:
                return attempt(_SLICE_S)
            except expired:
                self.pump()
                if (
                    awaited_event is None
                    or awaited_event is not self._awaited_event
                    or (reads and any(to.unread() for to in self.outlets.values()))
                ):
                    continue
                if awaited_event.kind == "poll_timeout":
                    self.poll_timed_out()
                elif awaited_event.kind == "give_up":
                    self.gave_up()
                    # A much longer wait might have seen the command end.
                    if timeout is not None and timeout <= 2 * (awaited_event.timeout or timeout) + 1:
                        raise
                elif timeout is not None and now() > max(start, self._since) + max(timeout, _ORDER_S):
                    raise

    def reaped(self, status: int) -> int:
        """Deliver the output, and return the recorded wait status in place of the dummy process's."""
        self.is_reaped = True
        self.pump()
        self.deliver()
        if self._returncode is None:
            return status
        return -self._returncode if self._returncode < 0 else self._returncode << 8

    def wind_up(self) -> None:
        """Play what needs nothing more of the program, then end the streams and the dummy process."""
        if self._selector.candidates:
            self._catch_up()
            self.pump(self._close_streams)
        self.deliver()

    def _close_streams(self) -> None:
        self._selector.candidates = []
        self._input.close()
        for outlet in self.outlets.values():
            outlet.end()
        self._dummy.exit()
