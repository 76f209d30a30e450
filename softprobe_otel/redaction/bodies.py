"""Makes edits inside a body: through its compression, across its chunks and events, and within its format."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from softprobe_otel.redaction import containers, streams
from softprobe_otel.redaction.encoded import Fit
from softprobe_otel.redaction.replacements import (
    Edit,
    Finder,
    apply_edits,
    apply_to_stream,
    find_in_stream,
    sizes_after,
    without_overlaps,
)
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import INLINE_LIMIT
from softprobe_otel.tape.spool import Spool

JSON_START = re.compile(rb"\s*(?:[{\[]|(?:data|event|id|retry):|:)")
_EVENTS = re.compile(rb'\s*(?:(?:data|event|id|retry):|:|\{[^\n]*\n\{|\[\{\s*"candidates")')
_TEXT_MARKS = (b"\xff\xfe", b"\xfe\xff")
_SNIFFED = 8192
_DEEPEST = 2


class Scrubbed(NamedTuple):
    """A body after scrubbing."""

    body: Spool
    changed: bool
    decoded: str | None  # a small compressed body as text


class Search(NamedTuple):
    """The functions that find what to replace in a body."""

    find: Finder
    fit: Fit | None = None  # given for an answer, which the program must still be able to parse
    find_at_end: Callable[[bytes], Edit | None] | None = None
    in_archives: Finder | None = None
    in_pieces: Finder | None = None  # for text that is joined from pieces
    in_packages: Finder | None = None  # in place of `in_archives`: a package has sample keys, and a digest to fit
    passed_over: Callable[[str], object] = lambda _: None
    depth: int = 0


def decoded_blocks(body: Spool, coding: str) -> Iterator[bytes]:
    """Yield a body's blocks, decompressed as far as that works."""
    return codings.decode_leniently(body.blocks(), coding) if coding else body.blocks()


def rewrite_body(body: Spool, coding: str, search: Search) -> Scrubbed:
    """Return the body with the edits that the search finds. With none, it is the same object."""
    first = next(body.blocks())
    if not coding and first.startswith(codings.GZIP_MAGIC):
        coding = "gzip"
    plain = decoded_blocks(body, coding)
    start = next(plain, b"") if coding else first
    if coding and not start:
        coding, start, plain = "", first, body.blocks()  # it only claims to be compressed
    size, tail = 0, b""

    def watched(blocks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal size, tail
        for block in blocks:
            size, tail = size + len(block), (tail + block[-INLINE_LIMIT:])[-INLINE_LIMIT:]
            yield block

    find = _finder(search, start)
    if not coding and (edits := _in_container(body, first, search)) is not None:
        pass
    elif coding or search.find_at_end or len(first) < body.size:
        edits = find_in_stream(watched(itertools.chain((start,), plain) if coding else plain), find)
        if search.find_at_end and (last := search.find_at_end(tail)):
            edits = without_overlaps([*edits, (size - len(tail) + last[0], size, last[2])])
    else:
        edits = without_overlaps(find(first))
    decoded = None
    if coding and size <= INLINE_LIMIT:
        with contextlib.suppress(UnicodeDecodeError):
            decoded = apply_edits(tail, edits).decode()
    if not edits:
        return Scrubbed(body, False, decoded)
    rewritten = Spool(codings.encode(apply_to_stream(decoded_blocks(body, coding), edits), coding))
    rewritten.sizes = [rewritten.size] if coding else sizes_after(body.sizes, edits)
    return Scrubbed(rewritten, True, decoded)


def _finder(search: Search, start: bytes, *, has_events: bool = False) -> Finder:
    has_events = has_events or bool(_EVENTS.match(start))

    def find(window: bytes) -> list[Edit]:
        edits = search.find(window)
        if search.in_pieces and has_events:
            edits = streams.across_events(window, search.in_pieces) + edits  # first, so that a whole outranks its part
        if not edits:
            return edits
        if search.in_pieces:
            edits += streams.in_logprobs(window, search.in_pieces)
        return keeping_lengths(window, edits, search.fit) if search.fit and _is_binary(start, window) else edits

    return find


def _is_binary(start: bytes, window: bytes) -> bool:
    if start.startswith(_TEXT_MARKS):
        return False
    if JSON_START.match(start) and holds_bytes(window):
        return True
    sample = start[:_SNIFFED]
    return (
        start.startswith(b"%PDF")
        or bool(re.search(rb"[\0-\6\x0e-\x1a\x1c-\x1f]", sample))
        or "\ufffd" in sample.decode(errors="replace")[:-1]
    )


def holds_bytes(json: bytes) -> bool:
    """Return whether a tool's result, as it is stored, has binary data in it."""
    return json.find(b'"latin-1":"') >= 0 or json.find(b"\\u0000") >= 0


def keeping_lengths(data: bytes, edits: list[Edit], fit: Fit) -> list[Edit]:
    """Return the edits with replacements of the same length, since binary formats count their bytes."""
    kept = []
    for start, end, replacement in without_overlaps(edits):
        old, new = data[start:end], replacement
        if b"\0" in new and len(old) % 2:
            new = b"\0".join(bytes([letter]) for letter in fit(new.replace(b"\0", b""), len(old) // 2 + 1))
        elif len(new) != len(old) and b"\0" not in new and b"\\u0000" not in new:
            new = fit(new, len(old))
        if new != old:
            kept.append((start, end, new))
    return kept


def _in_container(body: Spool, first: bytes, search: Search) -> list[Edit] | None:
    if first.startswith(containers.ARCHIVE_MAGIC) and search.in_archives:
        data = body.read() if body.size <= containers.LARGEST else b""
        find = (search.in_packages if containers.is_package(data) else None) or search.in_archives
        inner = Search(find, search.fit, in_archives=find, passed_over=search.passed_over, depth=search.depth + 1)
        packed = None
        if data and search.depth <= _DEEPEST:
            packed = containers.rewrite_archive(
                data, lambda member: rewrite_body(Spool((member,)), "", inner).body.read()
            )
        if packed is None:
            search.passed_over("an archive that is encrypted, cut short, nested too deeply or over 64 MiB")
            return None
        return [] if packed is data else [(0, len(data), packed)]
    if first.startswith(containers.UNREAD_MAGIC):
        search.passed_over("a 7z, RAR or LZ4 file")
    if first.startswith(b"%PDF") and search.in_archives and body.size <= containers.LARGEST:
        data = body.read()
        inside = containers.in_pdf_streams(data, search.in_packages or search.in_archives)
        return without_overlaps(inside + _finder(search, first)(data))
    if containers.is_event_stream(first) and body.size <= containers.LARGEST:
        return containers.in_event_stream(body.read(), _finder(search._replace(fit=None), b"", has_events=True))
    return None
