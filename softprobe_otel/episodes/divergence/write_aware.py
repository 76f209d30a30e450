"""Keeps the recorded world consistent for a run that takes another route through it."""

from __future__ import annotations

import bisect
from collections.abc import Callable

import msgspec

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.divergence import effects
from softprobe_otel.episodes.divergence.edited_files import UNEDITED, FileState
from softprobe_otel.episodes.divergence.write_history import WriteHistory
from softprobe_otel.episodes.index import Index, Key
from softprobe_otel.episodes.observer import Observer
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.format import MISSED, Category, Entry
from softprobe_otel.tape.tape import Tape

_COMMAND = Category.CHILD_PROCESS
_MARKED_BY_TAPE = (_COMMAND, Category.MCP_CALL)


class _Answers:
    """Recorded answers to one call, in groups that have the same writes before them."""

    def __init__(self, indexes: list[int], history: WriteHistory) -> None:
        self.indexes = indexes
        self._groups: dict[int, list[int]] = {}
        for index in indexes:
            self._groups.setdefault(history.writes_before(index), []).append(index)
        self._counts = list(self._groups)

    def agreeing(self, history: WriteHistory) -> list[int]:
        """To be served in order, and the last of them from then on."""
        place = bisect.bisect(self._counts, history.unbroken) - 1
        group = self._groups[self._counts[max(place, 0)]]
        is_past = place >= 0 and not (self._counts[place] == history.unbroken and history.is_as_recorded)
        return group[-1:] if is_past else group


class _Runs:
    """The runs of one command, by the state of the files that were edited between them."""

    def __init__(self, states: dict[int, dict[str, str]], history: WriteHistory) -> None:
        first = next(iter(states.values()))
        self._names = sorted({name for files in states.values() for name, _ in files.items() ^ first.items()})
        grouped: dict[tuple[str, ...], list[int]] = {}
        for index, files in states.items():
            grouped.setdefault(self._relevant(files), []).append(index)
        self._by_state = {state: _Answers(indexes, history) for state, indexes in grouped.items()}

    def _relevant(self, files: dict[str, str]) -> tuple[str, ...]:
        return tuple(files.get(name, UNEDITED) for name in self._names)

    def agreeing(self, files: dict[str, str]) -> tuple[_Answers, bool]:
        """Also tells whether the files are exactly as they were then."""
        now = self._relevant(files)
        if now in self._by_state:
            return self._by_state[now], True
        first = next(iter(self._by_state))
        holding = (
            s for s in reversed(self._by_state) if all(x in (a, b) for x, a, b in zip(s, first, now, strict=True))
        )
        return self._by_state[next(holding)], False


class WriteAwareMatcher(Observer):
    """Reads are served again, writes once, and of a read's answers the one that agrees with the writes so far."""

    def __init__(
        self, tape: Tape, index: Index, run_state: SharedRunState, files: FileState, note: Callable[[str], None]
    ) -> None:
        self._lock = ForkSafeLock(LockRank.WRITE_HISTORY)
        self._note = note
        self._tape, self._entries, self._index, self._run_state, self._files = (
            tape,
            tape.entries,
            index,
            run_state,
            files,
        )
        self._file_sums: dict[int, int] = {}
        self._looking = self._commands_that_only_look()
        writes = [
            place
            for place, entry in enumerate(self._entries)
            if effects.may_write(entry) and place not in self._looking and entry.response.runtime_type != MISSED
        ]
        self._history = WriteHistory(writes, run_state)
        self._answers: dict[Key, _Answers] = {}
        self._runs: dict[Key, _Runs] = {}
        self._made_live: dict[Key, int] = {}

    def _commands_that_only_look(self) -> set[int]:
        """They changed no file, and are well known, or the recording ran them again to see what an edit had done."""
        files, changes, changes_before, changing = FileState(), 0, {}, set()
        for place, entry in enumerate(self._entries):
            for name, digest in (entry.edits or {}).items():
                files.set(name, digest)
                changes += 1
            if entry.category is _COMMAND:
                self._file_sums[place], changes_before[place] = files.sum, changes
            if effects.changed_files(entry, self._tape):
                changing.add(place)
                changes += 1
        looking: set[int] = set()
        for (category, line, _), places in self._index.by_key() if changes_before else ():
            if category is _COMMAND and changing.isdisjoint(places):
                first, last = self._entries[places[0]].response, self._entries[places[-1]].response
                differ = (first.body, first.attachments, first.head) != (last.body, last.attachments, last.head)
                saw_an_edit = differ and changes_before[places[0]] != changes_before[places[-1]]
                if effects.only_inspects(line) or (saw_an_edit and not effects.may_send(line)):
                    looking.update(places)
        return looking

    def is_read(self, entry: Entry) -> bool:
        """Return whether an entry changed nothing, and so may be served again."""
        return entry.read_only or entry.index in self._looking

    def offers(self, key: Key, call: Call) -> tuple[list[int], bool]:
        """The entries that may answer a call now, and whether the last of them may do so again."""
        places = self._index.places(key)
        if not places:
            return places, False
        # A wrapped tool's mark counts as it is today. A server's is known only once this run has listed its tools.
        is_read = call.read_only or (call.category in _MARKED_BY_TAPE and self.is_read(self._entries[places[-1]]))
        if len(places) == 1 or not (is_read or call.category is _COMMAND):
            return places, is_read
        with self._lock:
            self._history.catch_up()
            if call.category is not _COMMAND:
                answers = self._answers.get(key) or self._answers.setdefault(key, _Answers(places, self._history))
                return answers.agreeing(self._history), True
            answers, is_exact = self._runs_of(key, places).agreeing(self._files.files)
            if is_read:
                return answers.agreeing(self._history), True
            is_spent = not is_exact and all(map(self._run_state.is_held, answers.indexes))
            return places if is_spent else answers.indexes, False

    def _runs_of(self, key: Key, places: list[int]) -> _Runs:
        if key not in self._runs:
            files, states, wanted = FileState(), {}, set(places)
            for place in self._file_sums:
                for name, digest in (self._entries[place].edits or {}).items():
                    files.set(name, digest)
                if place in wanted:
                    states[place] = dict(files.files)
            self._runs[key] = _Runs(states, self._history)
        return self._runs[key]

    def take(self, key: Key, call: Call) -> Entry | None:
        """Claim the entry that answers a call after the writes so far, if there is one."""
        places, again = self.offers(key, call)
        entry = self._index.take_among(places, call)
        return self._entries[places[-1]] if entry is None and again else entry

    def marked(self, entry: Entry) -> Entry:
        """Return the entry, flagged and noted if it was recorded under other writes than this run has made."""
        if not self._disagrees(entry):
            return entry
        self._note(f"recorded under other writes: entry {entry.sequence}, {entry.operation}")
        return msgspec.structs.replace(entry, under_other_writes=True)

    def _disagrees(self, entry: Entry) -> bool:
        place = entry.index
        if self._file_sums.get(place, self._files.sum) != self._files.sum:
            return True
        if entry.model_call or not self.is_read(entry):
            return False
        with self._lock:
            history = self._history
            history.catch_up()
            return not history.is_as_recorded or history.writes_before(place) != history.unbroken

    def happened(self, entry: Entry) -> None:
        """Count an entry that answers a call among the writes, if it is one."""
        if effects.may_write(entry) and not self.is_read(entry):
            with self._lock:
                self._history.add(entry.index)

    def ran_live(self, key: Key, call: Call) -> None:
        """A live write counts as the recorded one that it equals."""
        places = self._index.places(key)
        if not effects.may_write(call) or (places and places[0] in self._looking):
            return
        if call.category is _COMMAND and not places and effects.only_inspects(call.operation):
            return
        with self._lock:
            self._history.catch_up()
            at = self._made_live.get(key, 0)
            while at < len(places) and self._history.has_happened(places[at]):
                at += 1
            self._made_live[key] = at
            self._history.add(places[at] if at < len(places) else None)

    def forked(self) -> Callable[[], None]:
        """Return a function that forgets the writes that follow."""
        with self._lock:
            undo = self._history.mark()

        def go_back() -> None:
            with self._lock:
                undo()
                self._made_live.clear()

        return go_back
