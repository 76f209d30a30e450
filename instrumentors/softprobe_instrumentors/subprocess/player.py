"""Acts out a recorded command on the program's real pipes and files."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from softprobe_instrumentors.subprocess import timeouts
from softprobe_instrumentors.subprocess.candidate_selector import Choice
from softprobe_instrumentors.subprocess.candidates import Take
from softprobe_instrumentors.subprocess.command import Command
from softprobe_instrumentors.subprocess.descriptors import CHUNK, Descriptor, ready
from softprobe_instrumentors.subprocess.hooks import Wait
from softprobe_instrumentors.subprocess.running import Running, now
from softprobe_instrumentors.subprocess.script import Step
from softprobe_instrumentors.subprocess.spawn import Spawn
from softprobe_instrumentors.subprocess.stand_in import StandIn
from softprobe_otel.errors import SoftprobeError

_SLICE_S = 0.002
_ORDER_S = 0.05  # how long a reader is given to take one stream's piece before the other's is written
_PAUSE_S = 0.005
_LEAST_DELAY_S = 0.02


class Player(Running):
    def __init__(self, command: Command, spawn: Spawn, choice: Choice) -> None:
        super().__init__(command.episode, command.operation)
        self._choice, self._heard = choice, choice.heard
        self.outlets = {name: spawn.outlet(name) for name in spawn.outputs()}
        self._heard.hung_up = {"stdout", "stderr"} - {name for name, to in self.outlets.items() if not to.urgent}
        self._has_pipes = any(not outlet.urgent for outlet in self.outlets.values())
        self._source = command.source
        self._input = spawn.take("stdin") if self._source in ("given", "stream", "file") else Descriptor(-1)
        self._depends_on_others = self._source == "stream" and not spawn.is_pipe("stdin")
        self._depends_on_others |= any(not (to.urgent or to.descriptor.private) for to in self.outlets.values())
        self._keeps_order = not spawn.is_awaited
        self._written = ""
        self._cue: Step | None = None  # what the command is waiting for
        self._since = now()
        self._due: float | None = None
        self._recorded_polls = choice.takes[0].recording.script.polls
        self._polls = 0
        self._waits: list[Wait] = []
        self._is_watched = False
        self._returncode: int | None = None
        self._delays = command.episode.state(timeouts.Delays)
        self._stand_in = StandIn.start(spawn)

    def work(self) -> None:
        self._cue = self._due = None
        for name, outlet in self.outlets.items():
            outlet.flush()
            if outlet.abandoned:
                self._heard.hung_up.add(name)
        while self._listen() | (bool(self._choice.takes) and self._advance()):
            self._since = now()
        if self._cue and self._stand_in.has_gone():
            self._depart("the command was ended by a signal that the recording does not have")

    def _input_wanted(self) -> int:
        if not self._input or self._source == "file":
            return 0
        if self._source == "given":
            return CHUNK  # it was matched before the start
        return max((take.input_wanted(CHUNK) for take in self._choice.takes), default=0)

    def _listen(self) -> bool:
        data = self._input.read(wanted) if (wanted := self._input_wanted()) else None
        if data == b"":
            self._input.close()
        if data is not None and self._source == "stream":
            self._heard.add(data)
        return data is not None

    def _advance(self) -> bool:
        """Do one thing, if one is due."""
        choice = self._choice
        if choice.is_worth_a_pause() and not self._has_passed(_PAUSE_S):
            return False
        if not (fitting := choice.fitting()):
            # The whole input may match yet, once `ignore` and `redact` have seen all of it.
            if self._heard.digest is not None or self._has_passed(timeouts.QUIET_S):
                self._fail(choice.miss_of_input())
            return False
        if sum(take.pass_cues() for take in fitting):
            return True
        leads = choice.leads(fitting)
        lead = leads[0]
        if all(take.cue for take in leads):
            if choice.served or len(leads) > 1 or (lead.cue and lead.cue.kind in ("input", "end_input")):
                return self._wait_for(leads)
        elif choice.served:
            return self._act(lead)
        elif len(leads) > 1 and (output := choice.common_output(fitting, leads)):
            self._write(output[0], output[1:])
            return True
        elif len(leads) > 1 and not self._has_passed(timeouts.QUIET_S + (lead.cue.after_ms / 500 if lead.cue else 0)):
            return False
        choice.commit(next((take for take in leads if not take.cue), lead))
        if not choice.takes:
            self._fail(choice.miss_of_input())
        return True

    def _has_passed(self, seconds: float) -> bool:
        """Since the last thing happened. If not, there is a turn when it has."""
        self._due = self._since + seconds if now() < self._since + seconds else None
        return self._due is None

    def _wait_for(self, leads: list[Take]) -> bool:
        self._cue = cue = leads[0].cue
        assert cue
        feeding = cue.kind in ("input", "end_input") and any(wait.gathers for wait in self._waits)
        stuck = not self._depends_on_others and not feeding and timeouts.is_stuck(self._waits)
        seconds = timeouts.STUCK_S if stuck else timeouts.patience_for(cue)
        if cue.kind == "give_up":  # if the program does not, the command goes on, as the real one would
            if cue.timeout is not None and any(wait.blocks and wait.pipe is None for wait in self._waits):
                seconds = min(seconds, timeouts.GRACE_S)
            self._heard.give_ups += (passed := self._has_passed(seconds))
            return passed
        if all(take.unexpected_signal() for take in leads):
            sent = timeouts.signal_name(leads[0].unexpected_signal() or 0)
            self._depart(f"{timeouts.what_was_due(cue)}, but this run sent {sent}")
        elif self._has_passed(seconds):
            may_be_waiting = self._has_pipes or self._waits or self._is_watched
            if stuck or (may_be_waiting and not self._delays.excuse(self._since)):
                self._depart(f"{timeouts.what_was_due(cue)}, but this run waits for the command")
            return True
        return False

    def _act(self, take: Take) -> bool:
        step, script = take.step, take.recording.script
        if step is None:
            self._choice.takes = []
            return False
        if step.kind in self.outlets and not self._is_time_for(step):
            return False
        output, self._recorded_polls = take.advance(), script.polls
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
            self._stand_in.exit(self._returncode if self._returncode >= 0 else 128 - self._returncode)
        return True

    def _is_time_for(self, step: Step) -> bool:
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

    def _depart(self, detail: str) -> None:
        self._fail(self._choice.takes[0].recording.served.miss(detail, "differs"))

    def _fail(self, error: SoftprobeError) -> None:
        self.error = error
        self.drop()

    def broke(self, error: Exception) -> None:
        self.error = error if isinstance(error, SoftprobeError) else SoftprobeError(f"{self.operation}: {error!r}")
        super().broke(error)

    def drop(self) -> None:
        self._choice.takes, self._cue = [], None
        for outlet in self.outlets.values():
            outlet.close()
        self._input.close()
        self._stand_in.exit()

    def interest(self) -> tuple[dict[int, int], float | None] | None:
        wanted = self.outlet_interest() | ({self._input.number: select.POLLIN} if self._input_wanted() else {})
        if self._cue and self._stand_in.lifeline:
            wanted[self._stand_in.lifeline.number] = select.POLLIN
        if not wanted and not self._choice.takes:
            return None
        return wanted, None if self._due is None else max(self._due - now(), 0.0005)

    def _settle(self) -> None:
        """Get as far as the program's doings so far allow."""
        with self.awaited(Wait()):
            while self._choice.takes and not self._cue and not self.in_own_turn():
                ready({}, _SLICE_S)
                self.turn()

    @contextlib.contextmanager
    def awaited(self, wait: Wait) -> Iterator[None]:
        with self.lock:
            self._waits.append(wait)
            self._keeps_order &= not wait.gathers
            if timeouts.is_stuck([wait]):
                self._since = now()
        try:
            self.turn()
            yield
        finally:
            with self.lock:
                self._waits.remove(wait)

    def polled(self, poll: Callable[[], int | None], wait: Callable[[], int]) -> int | None:
        self._polls += 1
        if self._choice.takes:
            self._recorded_polls = self._choice.takes[0].recording.script.polls
        if self._polls <= self._recorded_polls and not self.error:
            return None
        self._is_watched = True
        self._settle()
        return poll() if self._stand_in.control else wait()

    def signalled(self, number: int) -> bool:
        self._settle()
        if number > 0:
            self.turn(lambda: self._heard.signals.append(number))
        return number <= 0

    def gave_up(self, timeout: float | None = None) -> None:
        self._settle()
        with self.lock:
            self._heard.give_ups += bool(self._cue and self._cue.kind == "give_up")
        self.turn()

    def timed(
        self, attempt: Callable[[float], Any], timeout: float | None, expired: type[Exception], reads: bool
    ) -> Any:
        """A wait times out where it did in the recording, and at once."""
        start = now()
        while True:
            self.turn()
            cue = self._cue
            try:
                return attempt(_SLICE_S)
            except expired:
                self.turn()
                if cue is None or cue is not self._cue or (reads and any(to.unread() for to in self.outlets.values())):
                    continue
                if cue.kind == "give_up":
                    self.gave_up()
                    # A much longer wait might have seen the command end.
                    if timeout is not None and timeout <= 2 * (cue.timeout or timeout) + 1:
                        raise
                elif timeout is not None and now() > max(start, self._since) + max(timeout, _ORDER_S):
                    raise

    def reaped(self, status: int) -> int:
        self.is_reaped = True
        self.turn()
        self.deliver()
        if self._returncode is None:
            return status
        return -self._returncode if self._returncode < 0 else self._returncode << 8

    def wind_up(self) -> None:
        if self._choice.takes:
            self._settle()
            self.turn(self._leave)
        self.deliver()

    def _leave(self) -> None:
        self._choice.takes = []
        self._input.close()
        for outlet in self.outlets.values():
            outlet.end()
        self._stand_in.exit()
