"""`fork_at`: up to one entry, the tape answers even the calls that a `live` rule covers."""

from __future__ import annotations

import contextlib
from collections import deque

import msgspec

from softprobe_otel.config.rules import Rules
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.index import Index, Key
from softprobe_otel.matching.keys import RequestKeys
from softprobe_otel.matching.model_calls import for_any_model
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.format import MISSED, Category, Entry, digest_of, encode_sorted
from softprobe_otel.tape.tape import Tape

_PASSED = b"fork-point"


class ForkPoint:
    """Serves the calls that a `live` rule covers, up to the entry numbered `last`."""

    def __init__(
        self, last: int, live: Rules, tape: Tape, index: Index, keys: RequestKeys, run_state: SharedRunState
    ) -> None:
        self.last = last
        self._tape, self._index, self._keys, self._run_state = tape, index, keys, run_state
        self._due: dict[tuple[Category, bool], deque[Entry]] = {}
        self._by_key: dict[Key, list[int]] = {}
        self._for_any_model: dict[str, list[int]] | None = None
        for entry in tape.entries[:last]:
            if live.cover(entry.category, entry.operation, entry.model_call) and entry.response.runtime_type != MISSED:
                self._due.setdefault((entry.category, entry.model_call), deque()).append(entry)

    def due(self, call: Call) -> Entry | None:
        """The first entry of this kind that is still to be replayed."""
        queue = self._due.get((call.category, call.model_call), deque())
        with contextlib.suppress(IndexError):
            while self._run_state.is_held((entry := queue[0]).index):
                with contextlib.suppress(ValueError):  # another thread was quicker
                    queue.remove(entry)
            return entry
        return None

    def take(self, key: Key, call: Call, canonical: bytes) -> Entry | None:
        """Claim the entry for a call. The run is meant to go on with another model, so its name does not count."""
        if self.due(call) is None:
            return None
        if key not in self._by_key:
            self._by_key[key] = [place for place in self._index.places(key) if place < self.last]
        entry = self._index.take_among(self._by_key[key], call)
        if entry is None and call.model_call and call.category is Category.HTTP_CLIENT:
            entry = self._index.take_among(self._alike(canonical), call)
        return _without_cookies(entry) if entry and entry.model_call else entry

    def _alike(self, canonical: bytes) -> list[int]:
        if self._for_any_model is None:
            alike: dict[str, list[int]] = {}
            for place, entry in enumerate(self._tape.entries[: self.last]):
                if entry.model_call and entry.response.runtime_type != MISSED:
                    alike.setdefault(self._likeness(self._tape.canonical_request(entry)), []).append(place)
            self._for_any_model = alike
        return self._for_any_model.get(self._likeness(canonical), [])

    def _likeness(self, canonical: bytes) -> str:
        return digest_of(encode_sorted(for_any_model(msgspec.json.decode(self._keys.matched_part(canonical)))))

    def lets_through(self, key: Key, call: Call, canonical: bytes) -> bool:
        """Return whether a call that `take` had nothing for may go live.

        If not, the run has left the tape before the fork.
        """
        due = self.due(call)
        if due is None or (due.read_only and not due.model_call) or self._run_state.number(_PASSED, None):
            return True
        # Of calls that run side by side, one from after the fork may come first.
        if not self._was_recorded_later(key, call, canonical):
            return False
        self._run_state.number(_PASSED, "passed")
        return True

    def _was_recorded_later(self, key: Key, call: Call, canonical: bytes) -> bool:
        if key in self._index or not call.model_call:
            return key in self._index
        likeness = self._likeness(canonical)
        later = (entry for entry in self._tape.entries[self.last :] if entry.model_call)
        return any(self._likeness(self._tape.canonical_request(entry)) == likeness for entry in later)


def _without_cookies(entry: Entry) -> Entry:
    """A taped cookie is a placeholder, which the client would send along with the first live call."""
    head = entry.response.facts()
    if not isinstance(lines := head.get("headers"), list):
        return entry
    head["headers"] = [line for line in lines if not str(line).lower().startswith("set-cookie:")]
    response = msgspec.structs.replace(entry.response, head=msgspec.Raw(encode_sorted(head)))
    return msgspec.structs.replace(entry, response=response)
