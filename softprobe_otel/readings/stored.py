"""Readings on a tape: one entry for each source and module, holding the sequence of each reader in that module."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.tape import codings
from softprobe_otel.tape.format import INLINE_LIMIT, READINGS, Entry, Shape, check_of, holds_readings
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

# In each head. A tape without it has a strand only for the tasks that a loop's `create_task` made.
EVERY_TASK = "every_task"


class ValueRun(Shape, kw_only=True):
    """Consecutive readings of one function in one strand."""

    function: str
    strand: str = ""
    process: int = 0
    values: str


_decode = msgspec.json.Decoder(list[ValueRun]).decode


def has_every_task(episode: Episode) -> bool:
    """Return whether each asyncio task has its own strand. On the oldest tapes, some share their thread's."""
    entries = episode.tape.entries if episode.mode == "replay" else ()
    return all(EVERY_TASK in entry.response.facts() for entry in entries if holds_readings(entry))


def joined(bodies: list[bytes]) -> list[ValueRun]:
    """Return one run of values for each sequence, with processes numbered from 0. Raises ValueError."""
    pieces: dict[tuple[str, str, int], list[str]] = {}
    processes: dict[int, int] = {}
    for body in bodies:
        for run in _decode(body):
            process = processes.setdefault(run.process, len(processes))
            pieces.setdefault((run.function, run.strand, process), []).append(run.values)
    return [
        ValueRun(function=function, strand=strand, process=process, values=" ".join(values))
        for (function, strand, process), values in pieces.items()
    ]


def body_of(entry: Entry, tape: Tape) -> bytes:
    """Return an entry's body, decompressed."""
    response = entry.response
    return (
        b"".join(codings.decode_leniently(tape.store.blocks(response.body), response.coding))
        if response.body
        else b"[]"
    )


def _is_joinable(entry: Entry, tape: Tape) -> bool:
    if not holds_readings(entry):
        return False
    try:
        _decode(body_of(entry, tape) if entry.response.redacted else b"[]")
    except ValueError:  # a `redact` pattern has cut through the JSON
        return False
    return True


def gather_readings(tape: Tape, store: FolderStore) -> None:
    """Join the entries of each source and module into the first. A journal has one before each call that ended."""
    groups: dict[tuple[str, bytes], list[Entry]] = {}
    for entry in [entry for entry in tape.entries if entry.category in READINGS and _is_joinable(entry, tape)]:
        groups.setdefault((entry.operation, bytes(entry.request.canonical)), []).append(entry)
    for first, *later in groups.values():
        body = msgspec.json.encode(joined([body_of(entry, tape) for entry in (first, *later)]))
        first.response.coding = coding = "zstd" if len(body) > INLINE_LIMIT else ""
        first.response.body = store.put(b"".join(codings.encode((body,), coding)))
        first.response.chunks, first.duration_us = None, 0
        first.check = check_of(first)
    if absorbed := {entry.sequence for group in groups.values() for entry in group[1:]}:
        tape.entries[:] = [entry for entry in tape.entries if entry.sequence not in absorbed]
        for position, entry in enumerate(tape.entries, 1):
            entry.sequence = position
