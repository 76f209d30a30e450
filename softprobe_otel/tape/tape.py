"""A tape in memory."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import msgspec

from softprobe_otel.errors import TapeError
from softprobe_otel.tape.format import SCHEMA, Entry, Setup
from softprobe_otel.tape.limits import check_limits
from softprobe_otel.tape.store import MemoryStore, PayloadReader

_skim = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Tape:
    """The calls of one run, in the order in which they began."""

    schema = SCHEMA

    def __init__(self, setup: Setup, entries: list[Entry], store: PayloadReader, path: Path | None = None) -> None:
        self.setup = setup
        self.store = store
        self.path = path
        self.sealed = True
        self._entries = entries
        self._sound: set[str] = set()  # the stored requests that are known to be JSON
        self._follow: Callable[[], Tape] | None = None

    @property
    def entries(self) -> list[Entry]:
        """During a recording, the calls that have finished so far."""
        if self._follow is not None:
            self._take(self._follow())
        return self._entries

    @property
    def blank(self) -> bool:
        """Whether nothing was ever recorded here. A recorded run may well have made no calls."""
        return not self.setup.episode_id and not self._entries

    def follow(self, read_journal: Callable[[], Tape]) -> None:
        """Make `entries` read the journal of a recording in progress."""
        self._follow = read_journal

    def become(self, other: Tape) -> None:
        """Take the other tape's content, and stop following a journal."""
        self._follow = None
        self._take(other)

    def _take(self, other: Tape) -> None:
        self.setup, self._entries, self.store = other.setup, other._entries, other.store

    def canonical_request(self, entry: Entry) -> bytes:
        """Return the entry's request as JSON."""
        request = entry.request
        if not request.stored:
            return bytes(request.canonical) or b"{}"
        canonical = self.store.read(request.stored)
        if request.stored.payload_ref not in self._sound:
            try:
                _skim(canonical)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise self._damaged(entry, f"its request cannot be read: {error}") from None
            self._sound.add(request.stored.payload_ref or "")
        return canonical

    def _damaged(self, entry: Entry, cause: object) -> TapeError:
        return TapeError(f"{self.path or 'the tape'} is damaged at entry {entry.sequence}: {cause}")

    def payload_names(self, *, verify: bool = False) -> set[str]:
        """Return the files of the store that this tape needs. `verify` checks them, and the tape's limits."""
        names: set[str] = set()
        for entry in self.entries:
            request, response = entry.request, entry.response
            body = response.body
            if not (
                (body and body.payload_ref) or request.stored or request.body or response.error or response.attachments
            ):
                continue  # the usual entry, which is not worth a generator
            try:
                for payload in entry.payloads():
                    if payload.payload_ref:
                        self.store.collect(payload, names, verify=verify)
            except TapeError as error:
                raise self._damaged(entry, error) from None
        if verify:
            check_limits(self)
        return names

    def in_memory(self) -> Tape:
        """Return a copy that needs no file."""
        files = {name: b"".join(self.store.file_blocks(name)) for name in self.payload_names()}
        return Tape(self.setup, self.entries, MemoryStore(files))

    def __repr__(self) -> str:
        return f"<Tape {self.path or 'in memory'}: {len(self.entries)} entries>"


def empty_tape() -> Tape:
    """Return a blank tape in memory, for `episode()` to record on."""
    return Tape(Setup(), [], MemoryStore())
