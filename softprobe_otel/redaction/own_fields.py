"""Keeps `redact` away from the parts of a JSON document that belong to the tape, and from JSON's own syntax."""

import bisect
import enum
import re
from collections.abc import Iterator
from typing import Literal

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction.replacements import Edit
from softprobe_otel.tape.format import FILE_FACT, READINGS, READINGS_TYPE, Category


class Document(enum.Enum):
    """What a piece of data is to the tape."""

    PAYLOAD = enum.auto()  # the program's data, perhaps with the tags of encoded Python values
    REQUEST = enum.auto()  # a canonical request
    HEAD = enum.auto()  # facts about an answer, or a folder's listing
    MUTATIONS = enum.auto()  # what a tool did to its arguments
    OWN = enum.auto()  # the tape's alone, as clock readings and a command's steps are


_TOKEN = lazy_pattern(rb'"((?:[^"\\]++|\\.)*+)(?:"(\s*:)?|\\?\Z)|[{}]|-?\d[\d.eE+-]*', re.DOTALL)
_ESCAPE = lazy_pattern(rb"\\(?:u[dD][89abAB]..\\u....|u....|.)", re.DOTALL)
_DIGEST = lazy_pattern(rb"sha256:[0-9a-f]{64}")
_CLASS = lazy_pattern(rb"[A-Za-z_][\w.]*:[A-Za-z_][\w.<>]*")
_NAMES_A_CLASS = {b"$object", b"$enum", b"$namedtuple", b"$url", b"$sketch", b"classes"}
_HAVE_OWN_KEYS = ([b"$exception"], [b"$object"], [b"$namedtuple"], [b"trace"])
_OWN_IN_REQUEST = {b"method", b"to", b"module"}
# In a head, these hold what the program or a server wrote. All else is a kind, a count, a digest or a time.
_TEXT_IN_HEAD = {b"headers", b"trailers", b"reason", b"message", b"problem", b"at", b"asked", b"target", b"session"}
_TEXT_IN_HEAD |= {b"order", b"appeared", b"gone"}  # of a folder's listing
_FRAMING_HEADER = lazy_pattern(rb"(?i)(content-(length|encoding|type)|transfer-encoding|connection):.*|[^:]*: ?")
_PATH_TOKEN = lazy_pattern(rb"<\w+>")
_IS_JSON = lazy_pattern(rb'\s*(?:"|[{\[][\s{\[]*["\d-]|(?:data|event|id):)')

_LISTINGS = (f"{FILE_FACT}listing", f"{FILE_FACT}native list")
_ATTACHMENTS = {"steps": Document.OWN, "mutations": Document.MUTATIONS, "last_mutations": Document.MUTATIONS}
_OWN_IN_MUTATIONS = {b"at", b"kind", b"length", b"start", b"stop", b"after", b"number", b"in_doubt"}

Span = tuple[int, int, Literal["key", "text", "number"]]


def document_of(category: Category, runtime_type: str) -> Document:
    """Return what the body of an answer is to the tape."""
    if category in READINGS and runtime_type == READINGS_TYPE:
        return Document.OWN
    return Document.HEAD if runtime_type in _LISTINGS else Document.PAYLOAD


def document_of_attachment(name: str) -> Document:
    """Return what an answer's attachment is to the tape."""
    return _ATTACHMENTS.get(name, Document.PAYLOAD)


def confined(data: bytes, edits: list[Edit], document: Document) -> list[Edit]:
    """Return the parts of the edits that lie in the program's data. JSON stays valid: a number becomes a string."""
    if document is Document.OWN:
        return []
    if not edits or (document is Document.PAYLOAD and not _is_json(data)):
        return edits
    spans = list(_open_spans(data, document))
    ends = [span[1] for span in spans]
    escapes = [escape.span() for escape in _ESCAPE.finditer(data)]
    kept = []
    for start, end, new in edits:
        for index in range(bisect.bisect_right(ends, start), len(spans)):
            first, last, kind = spans[index]
            if first >= end:
                break
            if kind == "key" and not first - 1 <= start < end <= last + 1:
                continue  # a match that runs through a key is about its value
            if kind == "number":
                kept.append((first, last, b'"%b"' % new))
            elif (part := _between_escapes(max(start, first), min(end, last), escapes))[0] < part[1]:
                kept.append((*part, new))
    return kept


def _is_json(data: bytes) -> bool:
    """Unlike a log that begins with `[2027-01-04]`, whose text would lie outside every string."""
    rest = re.sub(rb"(?m)^(?:data:|(?:event|id|retry|):.*)|true|false|null|\[DONE\]", b"", _TOKEN.sub(b"", data))
    return bool(_IS_JSON.match(data)) and not rest.strip(b"[], \t\r\n") and b'"' in data


def _between_escapes(start: int, end: int, escapes: list[tuple[int, int]]) -> tuple[int, int]:
    """Return the span less any escape that it holds only a part of, as `\\w+` takes the n of `\\n`."""
    before_start, before_end = (bisect.bisect_left(escapes, (at, 0)) - 1 for at in (start, end))
    if before_start >= 0 and escapes[before_start][1] > start:
        start = escapes[before_start][1]
    return start, escapes[before_end][0] if before_end >= 0 and escapes[before_end][1] > end else end


def _open_spans(data: bytes, document: Document) -> Iterator[Span]:
    keys = [b""]
    for token in _TOKEN.finditer(data):
        text = token[1]
        if token[0] == b"{":
            keys.append(b"")
        elif token[0] == b"}":
            keys = keys[:-1] or [b""]
        elif token[2]:
            keys[-1] = text
            if not _is_own_key(keys, document):
                yield *token.span(1), "key"
        elif keys[-3:-1] == [b"$exception", b"trace"]:
            continue  # a traceback's files and lines
        elif document is Document.MUTATIONS and _OWN_IN_MUTATIONS.intersection(keys[1:3]):
            continue
        elif text is None:
            if document is not Document.HEAD and not keys[-1].startswith(b"$"):
                yield *token.span(), "number"
        elif not _is_own_value(text, keys, document):
            own = _FRAMING_HEADER.match(text) if document is Document.HEAD and keys[-1] == b"headers" else None
            own = own or _PATH_TOKEN.match(text)
            yield token.start(1) + (own.end() if own else 0), token.end(1), "text"


def _is_own_key(keys: list[bytes], document: Document) -> bool:
    is_tagged = keys[-1].startswith(b"$") or keys[-1] == b"latin-1" or keys[-2:-1] in _HAVE_OWN_KEYS
    is_outer = document is Document.REQUEST and (
        len(keys) == 2 or (len(keys) == 3 and keys[1] in (b"params", b"bytes"))
    )
    is_outer = is_outer or (document is Document.MUTATIONS and len(keys) <= 3)
    return document is Document.HEAD or is_outer or is_tagged or keys[-1].startswith(b"__pydantic_")


def _is_own_value(text: bytes, keys: list[bytes], document: Document) -> bool:
    if document is Document.HEAD:
        return keys[-1] not in _TEXT_IN_HEAD or (keys[-1] == b"appeared" and text in (b"file", b"dir", b"link"))
    if document is Document.REQUEST and (_DIGEST.fullmatch(text) or (len(keys) == 2 and keys[1] in _OWN_IN_REQUEST)):
        return True
    return keys[-1] in (b"$enum", b"$known", b"$defaultdict") or (
        keys[-1] in _NAMES_A_CLASS and bool(_CLASS.fullmatch(text))
    )
