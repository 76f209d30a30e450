"""Accepts the edits in a tape, and seals it again."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Raw

from softprobe_otel.editing.answers import Change, give_answer, plain_body
from softprobe_otel.errors import RecordingError, UsageError
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.files import finished_path, store_path
from softprobe_otel.tape.format import Entry, check_of, digest_of, encode_sorted
from softprobe_otel.tape.reader import read_tape
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tape.writer import seal_in_place, sole_writer


class Sealed(NamedTuple):
    """What sealing a tape did."""

    entries: int
    edited: dict[int, str]  # by its new number: the entry's operation


def seal_tape(path: Path, number: int | None = None, change: Callable[[bytes], Change] | None = None) -> Sealed:
    """Accept the tape's edits, and seal it again. On an error, it stays as it was.

    `change` is given the plain body of the entry with that `number`.
    """
    target = Path(os.path.realpath(path))
    read_tape(target, trusted=True)  # so that nothing is made for a path that is no tape
    with sole_writer(finished_path(target)):
        tape, store = read_tape(target, trusted=True), FolderStore(store_path(target))
        tape.payload_names(verify=True)
        if number is not None and not 1 <= number <= len(tape.entries):
            raise UsageError(f"{path} has no entry {number}; it has {len(tape.entries)}")
        ignore, edited = Fields(tape.setup.ignore), {}
        try:
            for position, entry in enumerate(tape.entries, 1):
                try:
                    if _mend(tape, entry, change if position == number else None, store):
                        edited[position] = entry.operation
                    _key_afresh(tape, entry, ignore)
                except (ValueError, RecursionError) as error:
                    raise UsageError(f"entry {position} of {path} cannot be sealed: {error}") from None
            seal_in_place(target, tape)
        except OSError as error:
            raise RecordingError(f"{path} cannot be written: {error.strerror}") from None
    return Sealed(len(tape.entries), edited)


def _mend(tape: Tape, entry: Entry, change: Callable[[bytes], Change] | None, store: FolderStore) -> bool:
    by_hand = check_of(entry) != entry.check
    if by_hand or change:
        plain = plain_body(entry.response, store, edited=by_hand)
        give_answer(entry, plain, change(plain) if change else Change(), store)
    return by_hand or change is not None


def _key_afresh(tape: Tape, entry: Entry, ignore: Fields) -> None:
    """Recompute the request's digest. After an edit, a stale one would answer the old request."""
    canonical = tape.canonical_request(entry)
    if entry.request.stored and not entry.request.stored.payload_ref:  # it was written out in place
        canonical = encode_sorted(msgspec.json.decode(canonical))
        entry.request.stored, entry.request.canonical = None, Raw(canonical)
    matched = encode_sorted(ignore.remove_from(msgspec.json.decode(canonical))) if ignore else canonical
    entry.request.canonical_digest = digest_of(matched)
