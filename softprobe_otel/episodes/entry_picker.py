"""Picks the entry of the tape that answers a call, and marks it as used."""

from __future__ import annotations

from collections.abc import Sequence

from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.canonicaliser import Canonicaliser
from softprobe_otel.episodes.divergence.write_aware import WriteAwareMatcher
from softprobe_otel.episodes.index import Index
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.format import Entry


class EntryPicker:
    """Gives out equal entries in recorded order, once each.

    A run that may go live can take another route than its recording. It has a `write_aware` matcher, which picks the
    entry that agrees with the writes so far.
    """

    def __init__(
        self,
        index: Index,
        canonicaliser: Canonicaliser,
        run_state: SharedRunState,
        write_aware: WriteAwareMatcher | None,
    ) -> None:
        self._index, self._canonicaliser, self._run_state = index, canonicaliser, run_state
        self._write_aware = write_aware

    def recorded(self, call: Call, canonical: bytes) -> Sequence[Entry]:
        """Return every entry with the call's key, used or not."""
        return self._index.recorded(self._canonicaliser.key(call, canonical))

    def take(self, call: Call, canonical: bytes, *, in_order: bool = False) -> tuple[Entry, bytes] | None:
        """Claim the entry for a call. Return it with the canonical form that matched.

        With `in_order`, the writes so far do not count.
        """
        if entry := self._take(call, canonical, in_order):
            return entry, canonical
        for alternative, recognised in self._canonicaliser.alternatives(call, canonical):
            if entry := self._take(call, alternative, in_order):
                self._canonicaliser.adopt(recognised)
                return entry, alternative
        return None

    def _take(self, call: Call, canonical: bytes, in_order: bool) -> Entry | None:
        key = self._canonicaliser.key(call, canonical)
        if self._write_aware and not in_order:
            entry = self._write_aware.take(key, call)
            return entry and self._write_aware.marked(entry)
        return self._index.take_among(self._index.places(key), call)

    def take_miss(self, call: Call, canonical: bytes) -> Entry | None:
        """Claim the entry that stands for this call's miss in the run that wrote an `out` tape."""
        return self._index.take_miss(self._canonicaliser.key(call, canonical), call)

    def available(self, entries: Sequence[Entry], call: Call) -> list[Entry]:
        """Return those of `entries` that may answer the call now."""
        held = self._run_state.held() if entries else set()
        offered = {entry.index for entry in entries}
        if self._write_aware:
            offered = set()
            for key in set(map(self._canonicaliser.key_of, entries)):
                agreeing, again = self._write_aware.offers(key, call)
                offered.update(agreeing)
                held.difference_update(agreeing[-1:] if again else ())
        return [entry for entry in entries if entry.index in offered and entry.index not in held]

    def unused_before(self, entries: Sequence[Entry], last: int) -> list[Entry]:
        """Return those of `entries` that are unused, up to the one numbered `last`."""
        return [entry for entry in entries if entry.sequence <= last and not self._run_state.is_held(entry.index)]

    def mark_used(self, entry: Entry) -> None:
        """Mark as used an entry that may be served any number of times."""
        self._run_state.claim(entry.index)

    def claim(self, entry: Entry) -> Entry | None:
        """Claim an entry that the caller has chosen. Return None if it is used, and may not be served again."""
        is_first = self._run_state.claim(entry.index)
        if self._write_aware:
            return self._write_aware.marked(entry) if is_first or self._write_aware.is_read(entry) else None
        return entry if is_first else None

    def note_served(self, entry: Entry) -> None:
        """Count the entry among this run's writes, if it is one."""
        if self._write_aware:
            self._write_aware.happened(entry)

    def note_live(self, call: Call, canonical: bytes) -> None:
        """Count a real call among this run's writes, if it is one."""
        if self._write_aware:
            self._write_aware.ran_live(self._canonicaliser.key(call, canonical), call)

    def checkpoint(self) -> set[int]:
        """Return the indexes of the entries that are in use, for `rewind`."""
        return self._run_state.held()

    def rewind(self, checkpoint: set[int]) -> None:
        """Let the entries that were claimed since `checkpoint` be served again."""
        self._index.give_back(self._run_state.held() - checkpoint)
