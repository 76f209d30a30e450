"""Picks, among the recordings of one command line, the one whose input this run is sending."""

from __future__ import annotations

from softprobe_instrumentors.subprocess.candidates import CandidateCursor, ProgramInput, RecordedCommand
from softprobe_instrumentors.subprocess.command import Command
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.instrumentor import Served

_MOST_FOLLOWED_EAGERLY = 8


class CandidateSelector:
    """Chooses the recording that answers a command whose input is still arriving.

    Recordings are followed together for as long as they agree, so that the choice is made as late as it can be.
    """

    def __init__(self, command: Command, recordings: list[RecordedCommand], served: Served | None) -> None:
        self._command = command
        self.sent = ProgramInput(command)
        self.served = served
        self._recordings = recordings
        # Those that begin by waiting for input need no attention until there is some.
        followed = [
            one for rank, one in enumerate(recordings) if rank < _MOST_FOLLOWED_EAGERLY or one.steps[0].kind != "input"
        ]
        self.candidates = [CandidateCursor(recording, self.sent) for recording in followed]
        self._follows_subset = len(followed) < len(recordings)

    def should_wait_for_input(self) -> bool:
        """Return whether a short wait for the rest of the input would save much work."""
        sent = self.sent
        return sent.is_amid_long_line() or (self._follows_subset and bool(sent.data) and sent.digest is None)

    def _follow_all(self) -> None:
        digest, known = self.sent.digest, {candidate.recording: candidate for candidate in self.candidates}
        wanted = [one for one in self._recordings if one.digest == digest] or self._recordings
        self.candidates = [known.get(one) or CandidateCursor(one, self.sent) for one in wanted]
        self._follows_subset = False

    def fitting(self) -> list[CandidateCursor]:
        """Return the candidates that agree with the input so far, or only the exact ones once it has ended."""
        digest = self.sent.digest
        if self._follows_subset and (digest or self.sent.data):
            self._follow_all()
        exact = [candidate for candidate in self.candidates if candidate.recording.digest == digest] if digest else []
        return exact or [candidate for candidate in self.candidates if candidate.input_fits()]

    def distinct(self, fitting: list[CandidateCursor]) -> list[CandidateCursor]:
        """Return the first candidate for each recorded input, since equal ones are served in order."""
        if len(fitting) == 1:
            return fitting
        first: dict[str, CandidateCursor] = {}
        for candidate in fitting:
            first.setdefault(candidate.recording.digest, candidate)
        return list(first.values())

    def common_output(
        self, fitting: list[CandidateCursor], distinct: list[CandidateCursor]
    ) -> tuple[str, bytes] | None:
        """Return the stream and bytes that all candidates write next and advance past them, or None."""
        output = distinct[0].peek()
        if output is None or any(candidate.peek() != output for candidate in distinct):
            return None
        self.candidates = [candidate for candidate in fitting if candidate.peek() == output]
        self._follows_subset = False
        for candidate in self.candidates:
            candidate.advance()
        return output

    def commit(self, candidate: CandidateCursor) -> None:
        """Claim the candidate's entry and drop the others. If another command claimed it first, drop it instead."""
        command = self._command
        served = command.episode.gate.serve_entry(candidate.recording.served.entry, command.call())
        if served is None:
            self.candidates.remove(candidate)
            self._recordings.remove(candidate.recording)
            if self._follows_subset:
                self._follow_all()
            return
        self.candidates, self._follows_subset, self.served = [candidate], False, served

    def miss_of_input(self) -> ReplayMissError:
        """Record and return the miss for input that no recording has."""
        return self._command.episode.gate.miss(self._command.call(bytes(self.sent.data)))
