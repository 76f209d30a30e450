"""Reads a cassette's interactions, in whichever of its layouts."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from softprobe_otel.errors import TapeError
from softprobe_otel.http.request import Headers, HttpRequest
from softprobe_otel.importing.vcr import plain_yaml
from softprobe_otel.importing.vcr.plain_yaml import Opaque


class Interaction(NamedTuple):
    """One request and its response in a cassette."""

    number: int
    request: HttpRequest
    sent: bytes
    status: int
    reason: str | None  # None if the cassette does not say
    version: str
    headers: Headers
    received: bytes


def read_cassette(path: Path) -> list[Interaction]:
    """Return the cassette's interactions in the order of their calls. Raises TapeError."""
    try:
        listed = _listed(_document(path))
    except OSError as error:
        raise TapeError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TapeError(f"{path} cannot be read as a cassette: {error}") from None
    numbered = list(enumerate(listed, 1))
    if _is_cassetters(listed):  # which sorts them by address
        numbered.sort(key=lambda pair: str(pair[1]["recorded_at"]))
    interactions: list[Interaction] = []
    for number, item in numbered:
        try:
            interactions.append(_interaction(number, item))
        except (ValueError, RecursionError) as error:
            raise TapeError(f"{path}, interaction {number}: {error}") from None
    return interactions


def _document(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return json.loads(data)
    except ValueError as error:
        if path.suffix.lower() == ".json":
            cause = error if isinstance(error, json.JSONDecodeError) else "it is not text in UTF-8 or UTF-16"
            raise ValueError(f"it is not valid JSON: {cause}") from None
    document = plain_yaml.load(data)
    return plain_yaml.load(data, version_1_2=True) if _is_cassetters(_listed(document)) else document


def _listed(document: Any) -> list[Any]:
    match document:
        case {"version": version} if str(version) not in ("1", "1.0"):
            raise ValueError("only version 1 of the format is known")
        case {"grpc_interactions": [_, *_]} | {"ws_interactions": [_, *_]}:
            raise ValueError("it holds gRPC or WebSocket traffic, which a tape cannot")
        case {"interactions": list() as listed} | (list() as listed):  # a bare list before vcrpy 1.0
            return listed
    raise ValueError("it has no list of `interactions`")


def _is_cassetters(listed: list[Any]) -> bool:
    return bool(listed) and all(isinstance(item, dict) and "recorded_at" in item for item in listed)


def _interaction(number: int, item: Any) -> Interaction:
    asked, answer = _part(item, "request"), _part(item, "response")
    request = _request(asked)
    status = answer.get("status", answer.get("status_code"))
    code, reason = (status.get("code"), status.get("message")) if isinstance(status, dict) else (status, None)
    if not (isinstance(code, int | str) and str(code).isdecimal() and 100 <= int(code) <= 999):
        raise ValueError("its response has no status code of three digits")
    typed = "recorded_at" in item
    return Interaction(
        number,
        request,
        _typed_body(asked.get("body")) if typed else _sent(asked, request),
        int(code),
        None if reason is None else _line(reason).decode("latin-1"),
        _line(answer.get("http_version") or "HTTP/1.1").decode("latin-1"),
        _headers(answer.get("headers")),
        _typed_body(answer.get("body")) if typed else _received(answer),
    )


def _part(item: Any, name: str) -> dict[str, Any]:
    if not isinstance(item, dict) or not isinstance(part := item.get(name), dict):
        raise ValueError(f"it has no `{name}`")
    return part


def _request(asked: dict[str, Any]) -> HttpRequest:
    uri, method = asked.get("uri"), asked.get("method")
    if uri is None and "host" in asked:  # before vcrpy 1.0
        scheme, host, port, path = (_line(asked.get(name)) for name in ("protocol", "host", "port", "path"))
        uri = b"%b://%b:%b%b" % (scheme, host, port, path)
    if not uri or not method:
        raise ValueError("its request has no `uri` or no `method`")
    try:
        url = urlsplit(_line(uri).decode("latin-1"))
        number = url.port
    except ValueError:
        raise ValueError("its `uri` has a bad host or port; if a filter replaced that, put it back") from None
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("its `uri` does not start with http:// or https:// and a host; write the whole address there")
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    verb = _line(method).decode("latin-1").upper()
    if not re.fullmatch(r"[A-Z_-]+", verb):
        raise ValueError("its `method` is not an HTTP method")
    return HttpRequest(verb, url.scheme, url.hostname, number, target, _headers(asked.get("headers")))


def _headers(given: Any) -> Headers:
    """A mapping to values or to lists of them; in the oldest cassettes, a list of pairs or of lines."""
    if not isinstance(given, dict | list | None):
        raise ValueError("its `headers` are not a mapping")
    headers = []
    for item in given.items() if isinstance(given, dict) else given or ():
        match item.split(":", 1) if isinstance(item, str) else item:
            case [name, values]:
                headers += [(_line(name), _line(value)) for value in _flat(values) if value is not None]
            case _:
                raise ValueError("one of its `headers` has no value")
    return headers


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]


def _line(value: Any) -> bytes:
    if isinstance(value, str) and max(value, default="") <= "\xff":
        value = value.encode("latin-1")  # as most clients decoded it
    return b" ".join(_bytes(value).strip().splitlines())


def _bytes(value: Any) -> bytes:
    if isinstance(value, bytes | None):
        return value or b""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, int | float):
        return json.dumps(value).encode()
    return _refuse(value)


def _refuse(value: Any) -> bytes:
    found = f"a Python object ({value.name})" if isinstance(value, Opaque) else f"a {type(value).__name__}"
    raise ValueError(f"it holds {found} where the text or bytes that were sent should be; record this one afresh")


def _json(value: Any) -> bytes:
    return _bytes(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_refuse))


def _sent(asked: dict[str, Any], request: HttpRequest) -> bytes:
    if "parsed_body" in asked:  # a common custom serializer's
        return _json(asked["parsed_body"])
    if "body" not in asked:
        raise ValueError("its request has no `body`; write null for an empty one")
    if not isinstance(body := asked["body"], dict | list):
        return _bytes(body)
    # For aiohttp, vcrpy keeps the argument and not the bytes. For others, a list is the pieces of an upload.
    if "x-www-form-urlencoded" in request.header(b"content-type") and isinstance(body, dict):
        return urlencode([(_bytes(name), _bytes(one)) for name, value in body.items() for one in _flat(value)]).encode()
    is_upload = request.header(b"transfer-encoding") or request.header(b"content-length")
    if isinstance(body, list) and (is_upload or any(isinstance(piece, bytes) for piece in body)):
        return b"".join(map(_bytes, body))
    return _json(body)


def _received(answer: dict[str, Any]) -> bytes:
    if "parsed_body" in answer:
        return _json(answer["parsed_body"])
    match answer:
        case {"body": {"string": body}} | {"content": body}:  # the second is httpx's, before vcrpy 6
            return _bytes(body)
        case {"body": body}:
            return _bytes(body or None)
    raise ValueError("its response has no `body`")


def _typed_body(body: Any) -> bytes:
    match body:
        case None | {"type": "none"}:
            return b""
        case {"type": "json", "content": content}:
            return _json(content)
        case {"type": "text", "content": content}:
            return _bytes(content)
        case {"type": "binary", "content": content}:
            return bytes.fromhex(_bytes(content).decode("latin-1"))
        case {"string": content} | (str() | bytes() as content):
            return _bytes(content)
    raise ValueError("one of its bodies is of an unknown type")
