"""The commands on a tape, found by what is known of them when they start."""

from __future__ import annotations

from typing import Any

import msgspec

from softprobe_instrumentors.subprocess.candidates import RecordedCommand
from softprobe_instrumentors.subprocess.command import Command
from softprobe_otel.episodes import without_line
from softprobe_otel.instrumentor import Category, Entry, Episode, Served
from softprobe_otel.tape import MISSED, encode_sorted


def _is_ours(entry: Entry) -> bool:
    """Return whether this instrumentor wrote the entry, and not `wrap_child_process`."""
    kind = entry.response.runtime_type
    return kind == "subprocess.Popen" or (entry.response.error is not None and kind != MISSED)


class CommandIndex:
    """Finds a tape's recordings of a command before its input is known."""

    def __init__(self, episode: Episode) -> None:
        self._gate, self._keys = episode.gate, episode.keys
        self._by_operation: dict[str, list[RecordedCommand]] = {}
        self._by_start: dict[str, dict[str, list[RecordedCommand]]] = {}
        for entry in episode.tape.entries:
            if entry.category is Category.CHILD_PROCESS and _is_ours(entry):
                name = self._keys.matched_name(entry.operation)
                self._by_operation.setdefault(name, []).append(RecordedCommand(Served(episode, entry)))

    def _starts(self, command: Command) -> dict[str, list[RecordedCommand]]:
        """Return the recordings of this command line, by the digest of their request without its input."""
        name = self._keys.matched_name(command.operation)
        if name not in self._by_start:
            starts: dict[str, list[RecordedCommand]] = {}
            for recording in self._by_operation.get(name, ()):
                starts.setdefault(self._start_of(recording.params), []).append(recording)
            self._by_start.setdefault(name, starts)
        return self._by_start[name]

    def _start_of(self, params: dict[str, Any]) -> str:
        return self._keys.digest(encode_sorted({"params": {**params, "input": None}}))

    def _start(self, command: Command) -> str:
        canonical = self._gate.canonical(command.call())
        return self._start_of(msgspec.json.decode(canonical)["params"])

    def reconcile_variables(self, command: Command) -> None:
        """Rewrite the request's `env` as a recording has it, if both give the command the same variables."""
        starts = self._starts(command)
        if not starts or self._start(command) in starts:
            return
        own = command.params
        for recording in (recordings[0] for recordings in starts.values()):
            chosen = recording.params.get("env", {})
            if isinstance(chosen, dict) and command.variables.agree_with(chosen, recording.script.inherited):
                command.params = {name: value for name, value in (own | {"env": chosen}).items() if value != {}}
                if self._start(command) in starts:
                    return
        command.params = own

    def candidates(self, command: Command) -> list[RecordedCommand]:
        """Return the recordings that may answer now, those of the same strand and call site first."""
        site = without_line(command.site)
        alike = self._starts(command).get(self._start(command), [])
        call = command.call()
        offered = {entry.sequence for entry in self._gate.candidates(call, [one.served.entry for one in alike])}
        command.edits = call.edits
        found = [recording for recording in alike if recording.served.entry.sequence in offered]
        return sorted(
            found, key=lambda recording: (recording.served.entry.strand != command.strand, recording.site != site)
        )
