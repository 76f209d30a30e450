"""How large and how deep a tape may be. One past a limit is refused before the program starts, and is never sealed."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.errors import TapeError
from softprobe_otel.tape import codings
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import READINGS, Category, Entry, Setup, encode_sorted
from softprobe_otel.tape.store import size_of

if TYPE_CHECKING:
    from softprobe_otel.tape.tape import Tape

DEEPEST_JSON = 640  # a wrapped call's value may be 200 deep, and a tag takes up to three levels
MOST_CODINGS = 3
FREE_EXPANSION = 100  # times its own size, for any compressed body
MOST_EXPANSION = 256 << 20  # beyond that, for all of a tape's bodies together

_BEST_RATIO = {"gzip": 1032, "deflate": 1032, "zstd": 32768}  # what each format can reach; brotli has no useful bound
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_SURELY_SHALLOW = 2 * DEEPEST_JSON
_BRACE, _BACKSLASH = b"{\\"
_NESTING = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


class _Headers(msgspec.Struct):
    headers: list[str] = []


_decode_headers = msgspec.json.Decoder(_Headers).decode


def check_limits(tape: Tape) -> None:
    """Raise TapeError if the tape is nested too deeply, or its compressed bodies expand too far."""
    expansion = Expansion()
    try:
        _check_setup(tape.setup)
    except (ValueError, OverflowError, RecursionError) as error:
        raise TapeError(f"{tape.path} is refused for its first line: {error}") from None
    for entry in tape.entries:
        response = entry.response
        request, head = bytes(entry.request.canonical), bytes(response.head) if response.head else b""
        try:
            for json in (request, head):
                if json and not (json[0] == _BRACE and len(json) <= _SURELY_SHALLOW and json.isascii()):
                    _check_json(json)
            if response.body and (response.coding or entry.category in READINGS or (head and _may_name_coding(head))):
                _count_body(tape, entry, expansion)
        except TapeError as error:
            raise TapeError(f"{tape.path} is refused at entry {entry.sequence}: {error}") from None


def _check_setup(setup: Setup) -> None:
    Fields([*setup.ignore, *setup.redact, *setup.ordinary])
    if setup.input is not None and _is_too_deep(encode_sorted(setup.input)):
        raise ValueError(f"its input is nested over {DEEPEST_JSON} deep")
    if any("\0" in path for path in (*setup.places.values(), *setup.folders.values(), *setup.workspaces)):
        raise ValueError("one of its folders has a NUL in its path")


def _check_json(json: bytes) -> None:
    if not json.startswith(b"{"):
        raise TapeError("its canonical request and its head must be JSON objects")
    if len(json) > _SURELY_SHALLOW and _is_too_deep(json):
        raise TapeError(f"it is nested over {DEEPEST_JSON} deep")
    if not json.isascii():  # the parser has only skipped over it
        try:
            json.decode()
        except UnicodeDecodeError:
            raise TapeError("it is not UTF-8") from None


def _is_too_deep(json: bytes) -> bool:
    if json.count(b"[") + json.count(b"{") <= DEEPEST_JSON:
        return False
    brackets = _STRING.sub(b"", json).translate(None, _NOT_BRACKETS)
    return max(itertools.accumulate(map(_NESTING.__getitem__, brackets)), default=0) > DEEPEST_JSON


def _count_body(tape: Tape, entry: Entry, expansion: Expansion) -> None:
    body = entry.response.body
    held_whole = entry.category in READINGS  # these are all in memory at once
    for coding in _codings_of(entry) or ([""] if held_whole else []):
        if body and (held_whole or size_of(body) * _BEST_RATIO.get(coding, 2**64) > MOST_EXPANSION):
            expansion.count(tape.store.blocks(body), 0 if held_whole or body.delta else size_of(body), coding)


class Expansion:
    """Measures compressed bodies against one allowance, in bounded memory."""

    def __init__(self) -> None:
        self._allowance = MOST_EXPANSION

    def count(self, blocks: Iterable[bytes], size: int, coding: str) -> None:
        """Charge one body's expansion to the allowance. Raises TapeError when that is used up."""
        if coding.count(",") >= MOST_CODINGS:
            raise TapeError(f"its body is compressed more than {MOST_CODINGS} times over")
        free = size * FREE_EXPANSION
        for layer in reversed(coding.split(",")):  # each is counted, since a client holds one whole to undo the next
            blocks = _at_most(codings.decode_leniently(blocks, layer), free + self._allowance)
        self._allowance -= max(sum(map(len, blocks)) - free, 0)


def declared_coding(content_encodings: Iterable[str]) -> str:
    """Return the codings that a client would undo. It skips one that it does not know."""
    return ",".join(filter(None, map(codings.known_coding, ",".join(content_encodings).split(","))))


def _at_most(blocks: Iterable[bytes], most: int) -> Iterable[bytes]:
    for block in blocks:
        if (most := most - len(block)) < 0:
            raise TapeError(f"its compressed bodies expand by more than {MOST_EXPANSION >> 20} MiB")
        yield block


def _may_name_coding(head: bytes) -> bool:
    return head.lower().find(b"content-encoding") >= 0 or (_BACKSLASH in head and head.find(b"\\u") >= 0)


def _codings_of(entry: Entry) -> list[str]:
    """Return the codings in `coding` and in the HTTP headers, which may disagree in a hand-made entry."""
    response = entry.response
    found = [response.coding] if response.coding else []
    if entry.category is Category.HTTP_CLIENT and _may_name_coding(bytes(response.head)):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # such an entry is never served
            lines = (line.lower().partition(":") for line in _decode_headers(response.head).headers)
            declared = declared_coding(value for name, _, value in lines if name.strip() == "content-encoding")
            found += [declared] if declared and declared != response.coding else []
    return found
