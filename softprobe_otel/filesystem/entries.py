"""How a fact is spelled as an entry of a tape."""

from __future__ import annotations

import os

import msgspec
from msgspec import structs

from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.errors import TapeError
from softprobe_otel.filesystem.facts import AccessKind, FileRecord, Listing
from softprobe_otel.filesystem.observing import Observation
from softprobe_otel.filesystem.places import Places, spell, unspell
from softprobe_otel.tape.format import FILE_FACT, Category, Entry


def call_for(places: Places, name: str, need: AccessKind) -> Call:
    portable = places.portable(name)
    operation = portable.removeprefix(f"<cwd>{os.sep}")
    return Call(Category.FILESYSTEM, operation, {"to": need.value, "path": portable}, read_only=True)


def answer_for(places: Places, finding: Observation) -> Answer:
    fact, body = finding.fact, finding.data
    if (listing := finding.listing) is not None:
        appeared = [(spell(name), kind) for name, kind in listing.appeared]
        body = msgspec.json.encode(Listing([*map(spell, listing.order)], appeared, [*map(spell, listing.gone)]))
    asked = places.portable(fact.asked) if fact.asked != fact.at else ""
    spelled = structs.replace(fact, at=places.portable(fact.at), asked=asked, target=spell(fact.target))
    what = {"whole": "content", "start": "content", "listed": "listing", "": fact.kind}.get(fact.content, fact.content)
    return Answer(FILE_FACT + ("refused" if fact.errno else what), body, msgspec.to_builtins(spelled))


def holds_fact(entry: Entry) -> bool:
    return entry.category is Category.FILESYSTEM and entry.response.runtime_type.startswith(FILE_FACT)


def fact_of(places: Places, entry: Entry) -> FileRecord:
    try:
        fact = msgspec.json.decode(entry.response.head, type=FileRecord)
    except ValueError as error:
        raise TapeError(f"entry {entry.sequence} says nothing sound about a file: {error}") from None
    fact.at, fact.asked = places.named(fact.at), places.named(fact.asked or fact.at)
    fact.target = unspell(fact.target)
    return fact


def listing_of(body: bytes) -> Listing:
    try:
        listing = msgspec.json.decode(body, type=Listing)
    except ValueError as error:
        raise TapeError(f"a folder's listing on the tape is damaged: {error}") from None
    appeared = [(_one_name(name), kind) for name, kind in listing.appeared]
    return Listing([*map(_one_name, listing.order)], appeared, [*map(_one_name, listing.gone)])


def _one_name(spelled: str) -> str:
    name = unspell(spelled)
    if name in ("", ".", "..") or "\0" in name or os.path.basename(name) != name:
        raise TapeError(f"a folder's listing on the tape holds {spelled!r}, which is no file's name")
    return name
