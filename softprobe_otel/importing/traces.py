"""Finds the episodes among exported spans, and puts the pieces of one's tape together again."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

from softprobe_otel._util.text import counted
from softprobe_otel.errors import TapeError
from softprobe_otel.importing.collector_files import ExportedSpan, read_spans
from softprobe_otel.importing.sources import Candidate
from softprobe_otel.tape import span_names
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tracing.tape_archive import piece_content, unpack

_LOST = "a sampler, a filter or a full queue dropped spans, or the rest is in another file"


class _Piece(NamedTuple):
    length: int
    kept_at: int  # in the file of all the pieces that were read


@dataclass
class _Episode:
    name: str = ""
    span: ExportedSpan | None = None
    total: int | None = None
    pieces: dict[int, _Piece] = field(default_factory=dict)
    spoilt: str = ""

    def add_piece(self, attributes: dict[str, Any], kept: IO[bytes]) -> None:
        """Keep one piece of the tape. A piece may come twice, and only one copy need be whole."""
        offset, length, total = map(
            attributes.get, (span_names.PIECE_OFFSET, span_names.PIECE_LENGTH, span_names.PIECE_TOTAL)
        )
        content = piece_content(attributes)
        if content is None or not (isinstance(offset, int) and isinstance(length, int) and isinstance(total, int)):
            self.spoilt = "its payloads were removed on the way; import the file that is written before they are"
        elif len(content) != length or not length:
            self.spoilt = "its payloads were truncated or rewritten on the way, as a limit on attribute length does"
        elif offset not in self.pieces:
            self.total, self.pieces[offset] = total, _Piece(length, kept.tell())
            kept.write(content)

    def in_order(self) -> Iterator[_Piece]:
        """Yield the pieces in order, as far as the first gap."""
        offset = 0
        while piece := self.pieces.get(offset):
            yield piece
            offset += piece.length

    def refusal(self, damage: list[str]) -> str:
        if sum(piece.length for piece in self.in_order()) == self.total:
            return ""
        said = self.span and self.span.attributes.get(span_names.PAYLOADS)
        if said and said != span_names.SENT:
            return f"it has no payloads: {said}"
        if self.spoilt:
            return self.spoilt
        cause = damage[0] if damage else _LOST
        if self.total is not None:
            arrived = sum(piece.length for piece in self.pieces.values())
            return f"only {arrived:,} of the {self.total:,} bytes of its payloads are here: {cause}"
        if self.span is None:
            return f"its own span and its payloads are missing: it had not ended, or {cause}"
        return f"its payloads were sent but are not here: {cause}"

    def caveat(self) -> str:
        untaped = self.span and self.span.attributes.get(span_names.UNTAPED)
        if not untaped or not isinstance(untaped, int):
            return ""
        dependencies = counted(untaped, "dependency", "dependencies")
        return f"the run also had {dependencies} that no tape can hold, such as a raw socket; a replay will miss there"

    def description(self) -> str:
        if self.span is None:
            return "(its own span is missing)"
        span = self.span
        began = datetime.fromtimestamp(min(max(span.start_ns, 0), 2**63) // 10**9, UTC)
        ending = f"failed ({span.attributes.get('error.type', 'error')})" if span.failed else "ok"
        entries = span.attributes.get(span_names.ENTRIES)
        size = f"  {counted(entries, 'entry', 'entries')}" if isinstance(entries, int) else ""
        return f"{began:%Y-%m-%dT%H:%M:%SZ}  {span.attributes.get(span_names.EPISODE_MODE)}  {ending}{size}"

    def load(self, scratch: Path) -> Tape:
        with open(scratch / "pieces", "rb") as kept, open(scratch / "archive", "w+b") as archive:
            for piece in self.in_order():
                kept.seek(piece.kept_at)
                archive.write(kept.read(piece.length))
            archive.seek(0)
            try:
                return unpack(archive, scratch)
            except TapeError as error:
                cause = str(error).replace(str(scratch / "exported.tape"), "its tape").partition(". Restore")[0]
                raise TapeError(f"{self.name} cannot be imported: its payloads changed on the way: {cause}") from None


def episodes_in(source: Path, scratch: Path) -> list[Candidate]:
    """Return the episodes in a file, or in a folder of rotated files. Raises TapeError if there is none."""
    episodes: dict[tuple[str, str], _Episode] = defaultdict(_Episode)  # by the ids of the episode's span
    called: dict[str, str] = {}  # an episode that has a dependency's span here: its trace
    damage: list[str] = []
    count = 0
    with open(scratch / "pieces", "wb") as kept:
        for path in sorted(filter(Path.is_file, source.iterdir())) if source.is_dir() else [source]:
            for span in read_spans(path, damage):
                count += 1
                name = span.attributes.get(span_names.EPISODE_ID)
                if not isinstance(name, str):
                    continue
                if span_names.PAYLOADS in span.attributes:
                    episode = episodes[span.trace_id, span.span_id]
                    episode.name, episode.span = name, span
                elif span_names.EPISODE_MODE in span.attributes:
                    called.setdefault(name, span.trace_id)
                else:
                    episode = episodes[span.trace_id, span.parent_id]
                    episode.name = name
                    episode.add_piece(span.attributes, kept)
    for name in called.keys() - {episode.name for episode in episodes.values()}:
        episodes[called[name], name] = _Episode(name)
    if not episodes:
        others = f"it has {counted(count, 'span')}, none of them from softprobe-otel"
        expected = "expected a Collector's file output, as JSON lines or length-prefixed protobuf, or a cassette"
        nothing = f"{damage[0] if damage else 'it has no spans'}; {expected}"
        cause = f"{others}; a sampler may have left the episode out" if count else nothing
        raise TapeError(f"{source} holds no episode: {cause}")
    in_order = sorted(episodes.items(), key=lambda item: (item[1].span.start_ns if item[1].span else 2**64, item[0]))
    return [
        Candidate(
            tuple(dict.fromkeys((episode.name, *ids))),
            episode.description(),
            episode.refusal(damage),
            functools.partial(episode.load, scratch),
            episode.caveat(),
        )
        for ids, episode in in_order
    ]
