"""A request's body in the form that it is matched by."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from softprobe_otel.episodes.episode import Episode
from softprobe_otel.matching.prefix_cache import parse_json
from softprobe_otel.redaction.bodies import Search, rewrite_body
from softprobe_otel.redaction.replacements import Literals
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secret_names import Secrecy, is_subject, secrecy
from softprobe_otel.tape import codings
from softprobe_otel.tape.spool import Spool

PARSED_LIMIT = 32 << 20  # a larger body is matched by its digest, and never held in memory

_BOUNDARY = re.compile(r';\s*boundary="?([^";]+)"?', re.IGNORECASE)
_PART_NAME = re.compile(r'[; ]name="([^"]*)"')
_FORM = re.compile(rb"[^\s={}]+=[^\s]*")


def parameters(text: str) -> dict[str, Any]:
    """Parse a query or a form. The order of names does not count; that of one name's values does."""
    found: dict[str, list[str | None]] = {}
    for pair in filter(None, text.split("&")):
        name, equals, value = (unquote_plus(part, errors="backslashreplace") for part in pair.partition("="))
        found.setdefault(name, []).append(value if equals else None)
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def map_values(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to the value, or each of the values, that `parameters` has given a name."""
    if isinstance(value, list):
        return [map_values(one, change) for one in value]
    return None if value is None else change(value)


def describe_content(
    canonical: dict[str, Any],
    headers: dict[str, str],
    body: bytes | Spool,
    episode: Episode,
    scope: str,
    mask_head: Callable[[dict[str, Any]], None],
) -> Spool | None:
    """Put the body in `canonical`. Returns the bytes to keep beside it, if it names any only by their digest.

    `mask_head` is called once, before anything is scrubbed, with the top-level fields of a form or a JSON object.
    """
    if "content-encoding" in headers and (coding := codings.known_coding(headers["content-encoding"])):
        with contextlib.suppress(codings.UndecodableError):  # a gzip header holds the time, so the plain bytes count
            body = Spool(codings.decode(body.blocks() if isinstance(body, Spool) else (body,), coding))
            del headers["content-encoding"]
    content_type = headers.get("content-type", "")
    boundary = b""
    if content_type[:10].lower() == "multipart/" and (named := _BOUNDARY.search(content_type)):
        boundary, headers["content-type"] = named[1].encode("latin-1"), _BOUNDARY.sub("", content_type)
    if isinstance(body, Spool) and body.size <= PARSED_LIMIT:
        body = body.read()
    readable = body if isinstance(body, bytes) and len(body) <= PARSED_LIMIT else None
    if readable == b"" or (
        readable and not boundary and _put_json(canonical, readable, episode.keys.conversations.parse)
    ):
        mask_head(fields if isinstance(fields := canonical.get("json"), dict) else {})
        return None
    content = _Content(episode.redactor.scrubber, scope, canonical.get("url", ""))
    if readable and "x-www-form-urlencoded" in content_type and (form := _form(readable)) is not None:
        mask_head(form)
        canonical["form"] = {name: map_values(form[name], functools.partial(content.field, name)) for name in form}
        return None
    mask_head({})
    if readable and content.put_readable(canonical, readable, boundary):
        return content.binary_parts(readable, boundary)
    kept = content.kept(body, boundary)
    canonical["bytes"] = _digest(kept)
    return kept


def _put_json(canonical: dict[str, Any], body: bytes, parse: Callable[[bytes], Any] = parse_json) -> bool:
    if body[:64].lstrip()[:1] not in (b"{", b"["):
        return False
    try:
        canonical["json"] = parse(body)
    except (ValueError, RecursionError):
        return False
    return True


def _form(body: bytes) -> dict[str, Any] | None:
    try:
        return parameters(body.decode()) if _FORM.fullmatch(body) else None
    except UnicodeDecodeError:
        return None


def _is_credential_field(name: str) -> bool:
    return secrecy(name) is Secrecy.CERTAIN or name.lower() in ("pass", "pwd")


def _digest(body: Spool) -> dict[str, Any]:
    digest = hashlib.sha256()
    for block in body.blocks():
        digest.update(block)
    return {"digest": f"sha256:{digest.hexdigest()}", "size": body.size}


class _BinaryPart(NamedTuple):
    start: int
    end: int
    kept: Spool
    known: int  # how many secrets were known when it was scrubbed


class _Content:
    """Describes a body that is not JSON: a form, a multipart body, text or bytes."""

    def __init__(self, scrubber: Scrubber, scope: str, url: str) -> None:
        self._url = url
        self._scrubber = scrubber
        self._scope = scope
        self._binary: list[_BinaryPart] = []

    def put_readable(self, canonical: dict[str, Any], body: bytes, boundary: bytes) -> bool:
        if boundary:
            parts = self._parts(body, boundary)
            canonical.update({"multipart": parts} if parts else {})
            return bool(parts)
        try:
            body.decode()
        except UnicodeDecodeError:
            return False
        canonical["text"] = self._scrubber.scrub(body, self._scope).decode(errors="replace")
        return True

    def field(self, name: str, value: str) -> str:
        if not _is_credential_field(name):
            return value
        return self._scrubber.secrets.for_request_credential(
            self._scope, name, value, exact=is_subject(name, self._url)
        )

    def _parts(self, body: bytes, boundary: bytes) -> dict[str, Any] | None:
        preamble, *sections = (b"\r\n" + body).split(b"\r\n--" + boundary)
        if preamble.strip() or not sections or sections.pop().strip() != b"--":
            return None
        parts: dict[str, list[Any]] = {}
        end = len(preamble) - 2
        for section in sections:
            end += len(b"\r\n--" + boundary) + len(section)
            head, _, data = section.partition(b"\r\n\r\n")
            lines = head.decode(errors="backslashreplace").strip().split("\r\n")
            name = named[1] if (named := _PART_NAME.search(lines[0]) or _PART_NAME.search(" ".join(lines))) else ""
            parts.setdefault(name, []).append(self._part(name, lines, data, end))
        return {name: values[0] if len(values) == 1 else values for name, values in parts.items()}

    def _part(self, name: str, lines: list[str], data: bytes, end: int) -> Any:
        part: dict[str, Any] = {}
        if _is_credential_field(name):
            part["text"] = self.field(name, data.decode(errors="replace"))
        elif not (_put_json(part, data) or self.put_readable(part, data, b"")):
            known, kept = self._known(), self.kept(data, b"")
            self._binary.append(_BinaryPart(end - len(data), end, kept, known))
            part["bytes"] = _digest(kept)
        if lines == [f'Content-Disposition: form-data; name="{name}"'] and "text" in part:
            return part["text"]
        return part | {"headers": sorted(f"{n.lower()}:{v}" for n, _, v in (line.partition(":") for line in lines))}

    def binary_parts(self, body: bytes, boundary: bytes) -> Spool | None:
        """Return the whole body if it has binary parts. Each is scrubbed alone, so that an archive is recognised."""
        if not self._binary:
            return None
        edges = [0, *(edge for part in self._binary for edge in (part.start, part.end)), len(body)]
        first, *rest = [
            self.kept(body[start:end], boundary) for start, end in zip(edges[::2], edges[1::2], strict=True)
        ]
        pieces = [first]
        for part, after in zip(self._binary, rest, strict=True):
            is_current = part.known == self._known()  # or a later field has named a secret
            pieces += [part.kept if is_current else self.kept(body[part.start : part.end], b""), after]
        return Spool(block for piece in pieces for block in piece.blocks())

    def _known(self) -> int:
        return len(self._scrubber.secrets.known.literals.replacements)

    def kept(self, body: bytes | Spool, boundary: bytes) -> Spool:
        spool = body if isinstance(body, Spool) else Spool((body,))
        if boundary:
            marks = Literals()
            marks.add(b"--" + boundary, b"--boundary")
            spool = rewrite_body(spool, "", Search(lambda window: marks.find(window) + self._secret_parts(window))).body
        return self._scrubber.scrub_body(spool, scope=self._scope).body

    def _secret_parts(self, window: bytes) -> list[tuple[int, int, bytes]]:
        return [
            (*part.span(2), self.field(name, part[2].decode(errors="replace")).encode())
            for part in re.finditer(rb'; name="([\w.-]{1,64})"\r\n\r\n([^\r]{1,4096})(?=\r\n--)', window)
            if _is_credential_field(name := part[1].decode())
        ]
