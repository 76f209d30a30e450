"""Picks, among the recordings of one command line, the one whose input this run is sending."""

from __future__ import annotations

from softprobe_instrumentors.subprocess.candidates import Heard, Recording, Take
from softprobe_instrumentors.subprocess.command import Command
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.instrumentor import Served

_FEW = 8


class Choice:
    """Recordings are followed together for as long as they agree, so that the choice is made as late as it can be."""

    def __init__(self, command: Command, recordings: list[Recording], served: Served | None) -> None:
        self._command = command
        self.heard = Heard(command)
        self.served = served
        self._recordings = recordings
        # Those that begin by waiting for input need no attention until there is some.
        attended = [one for rank, one in enumerate(recordings) if rank < _FEW or one.steps[0].kind != "input"]
        self.takes = [Take(recording, self.heard) for recording in attended]
        self._is_narrow = len(attended) < len(recordings)

    def is_worth_a_pause(self) -> bool:
        """Whether much work is saved if the rest of the input is about to arrive."""
        heard = self.heard
        return heard.is_amid_long_line() or (self._is_narrow and bool(heard.data) and heard.digest is None)

    def _widen(self) -> None:
        digest, known = self.heard.digest, {take.recording: take for take in self.takes}
        wanted = [one for one in self._recordings if one.digest == digest] or self._recordings
        self.takes = [known.get(one) or Take(one, self.heard) for one in wanted]
        self._is_narrow = False

    def fitting(self) -> list[Take]:
        digest = self.heard.digest
        if self._is_narrow and (digest or self.heard.data):
            self._widen()
        exact = [take for take in self.takes if take.recording.digest == digest] if digest else []
        return exact or [take for take in self.takes if take.input_fits()]

    def leads(self, fitting: list[Take]) -> list[Take]:
        """Recordings with the same input are served in their order, so only the first of each counts."""
        if len(fitting) == 1:
            return fitting
        first: dict[str, Take] = {}
        for take in fitting:
            first.setdefault(take.recording.digest, take)
        return list(first.values())

    def common_output(self, fitting: list[Take], leads: list[Take]) -> tuple[str, bytes] | None:
        """Go past an output that all have next."""
        output = leads[0].peek()
        if output is None or any(take.peek() != output for take in leads):
            return None
        self.takes = [take for take in fitting if take.peek() == output]
        self._is_narrow = False
        for take in self.takes:
            take.advance()
        return output

    def commit(self, take: Take) -> None:
        """Use up its entry. If another command has been quicker, it is only struck off."""
        command = self._command
        served = command.episode.gate.serve_entry(take.recording.served.entry, command.call())
        if served is None:
            self.takes.remove(take)
            self._recordings.remove(take.recording)
            if self._is_narrow:
                self._widen()
            return
        self.takes, self._is_narrow, self.served = [take], False, served

    def miss_of_input(self) -> ReplayMissError:
        return self._command.episode.gate.miss(self._command.call(bytes(self.heard.data)))
