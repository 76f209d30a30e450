"""Converts between a `FileRecord` and a tape's entry."""

from __future__ import annotations

import os

import msgspec
from msgspec import structs

from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.errors import TapeError
from softprobe_otel.filesystem.native.entries import use_of
from softprobe_otel.filesystem.observing import Observation
from softprobe_otel.filesystem.places import Places, decode_name, encode_name
from softprobe_otel.filesystem.records import AccessKind, FileRecord, Listing
from softprobe_otel.tape.format import FILE_FACT, OWN_WRITES, Category, Entry


def call_for(places: Places, name: str, need: AccessKind) -> Call:
    """Return the call that stands for one kind of access to a path."""
    portable = places.portable(name)
    operation = portable.removeprefix(f"<cwd>{os.sep}")
    return Call(Category.FILESYSTEM, operation, {"to": need.value, "path": portable}, read_only=True)


def answer_for(places: Places, observation: Observation) -> Answer:
    """Return an observation as a call's answer, with portable paths."""
    record, body = observation.record, observation.data
    if (listing := observation.listing) is not None:
        appeared = [(encode_name(name), kind) for name, kind in listing.appeared]
        body = msgspec.json.encode(
            Listing([*map(encode_name, listing.order)], appeared, [*map(encode_name, listing.gone)])
        )
    asked = places.portable(record.asked) if record.asked != record.at else ""
    encoded = structs.replace(record, at=places.portable(record.at), asked=asked, target=encode_name(record.target))
    what = {"whole": "content", "start": "content", "listed": "listing", "": record.kind}.get(
        record.content, record.content
    )
    return Answer(FILE_FACT + ("refused" if record.errno else what), body, msgspec.to_builtins(encoded))


def holds_record(entry: Entry) -> bool:
    """Return whether the entry holds a `FileRecord` that one of Python's calls led to."""
    is_finding = entry.category is Category.FILESYSTEM and entry.response.runtime_type.startswith(FILE_FACT)
    is_finding &= entry.response.runtime_type != OWN_WRITES
    return is_finding and use_of(entry) is None


def record_of(places: Places, entry: Entry) -> FileRecord:
    """Decode an entry's `FileRecord`. Raises TapeError if it is damaged."""
    try:
        record = msgspec.json.decode(entry.response.head, type=FileRecord)
    except ValueError as error:
        raise TapeError(f"entry {entry.sequence} says nothing sound about a file: {error}") from None
    record.at, record.asked = places.named(record.at), places.named(record.asked or record.at)
    record.target = decode_name(record.target)
    return record


def listing_of(body: bytes) -> Listing:
    """Decode a folder's listing. Raises TapeError if it is damaged or a name could lead out of the folder."""
    try:
        listing = msgspec.json.decode(body, type=Listing)
    except ValueError as error:
        raise TapeError(f"a folder's listing on the tape is damaged: {error}") from None
    appeared = [(_one_name(name), kind) for name, kind in listing.appeared]
    return Listing([*map(_one_name, listing.order)], appeared, [*map(_one_name, listing.gone)])


def _one_name(encoded: str) -> str:
    name = decode_name(encoded)
    if name in ("", ".", "..") or "\0" in name or os.path.basename(name) != name:
        raise TapeError(f"a folder's listing on the tape holds {encoded!r}, which is no file's name")
    return name
