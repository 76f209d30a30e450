"""An HTTP request in the form that it is matched by, whichever client made it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

from msgspec import Struct

from softprobe_otel._util.ports import DEFAULT_PORTS
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.http.content import describe_content, parameters
from softprobe_otel.matching import volatile
from softprobe_otel.matching.model_calls import Needs, fields_of_model_call, is_model_call
from softprobe_otel.redaction.secret_names import Secrecy, is_opaque, secrecy
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.format import Category
from softprobe_otel.tape.spool import Spool

Headers = Sequence[tuple[bytes, bytes]]

_ESCAPE = re.compile(r"%([0-9a-fA-F]{2})")
_HTTP_CLIENT = Category.HTTP_CLIENT
_ORDINARY, _CERTAIN = Secrecy.NONE, Secrecy.CERTAIN
header_name = itemgetter(0)


class HttpRequest(Struct, gc=False):
    method: str
    scheme: str
    host: str
    port: int | None
    target: str  # the path and the query, as sent
    headers: Headers
    unix_socket: str | None = None  # not matched, since a route is not; it tells equal requests apart

    def header(self, lowercase_name: bytes) -> str:
        return ", ".join(value.decode("latin-1") for name, value in self.headers if name.lower() == lowercase_name)


class EditableRequest(HttpRequest):
    """Its headers are the client's own list, so a change to them is what gets sent."""


@functools.lru_cache(maxsize=1024)
def _route(method: str, scheme: str, host: str, port: int | None, path: str) -> tuple[str, str, str, list[Needs]]:
    """The authority, the URL, the operation, and the model APIs that may be there."""
    host = host.lower()
    authority = f"[{host}]" if ":" in host and not host.startswith("[") else host
    if port is not None and port != DEFAULT_PORTS.get(scheme):
        authority += f":{port}"
    path = _ESCAPE.sub(_one_spelling, path) or "/"
    url = f"{scheme}://{authority}{path}"
    return authority, url, f"{method} {url}", fields_of_model_call(path) if method == "POST" else []


def _one_spelling(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if character.isascii() and (character.isalnum() or character in "-._~") else escape[0].upper()


def describe_request(episode: Episode, request: HttpRequest, body: bytes | Spool | None) -> Call:
    """`body` is None for an upload that the client gave up before its end."""
    method = request.method
    path, _, query = request.target.partition("?")
    authority, url, operation, model_apis = _route(method, request.scheme, request.host, request.port, path)
    secrets = episode.redactor.secrets
    secrets.refresh()
    headers = _headers(request.headers, authority, secrets)
    canonical: dict[str, Any] = {"method": method, "url": url}
    if query:
        canonical["query"] = _query(query, authority, secrets)
    call = Call(_HTTP_CLIENT, operation, canonical, read_only=method in ("GET", "HEAD"), scope=authority)
    if request.unix_socket:
        call.causal_parent = f"unix:{request.unix_socket}"
    if body is None:
        canonical["unsent"] = True
        headers.pop("content-type", None)
    else:
        call.body = describe_content(canonical, headers, body, episode, authority)
    if model_apis and is_model_call(model_apis, canonical.get("json")):
        call.model_call = True
        for field in volatile.MODEL_BODY_FIELDS:
            canonical["json"].pop(field, None)
    if headers:
        canonical["headers"] = headers
    if secrets.redact.spelled:
        episode.keys.hide_fields(canonical, authority)
    return call


def _shown(secrets: Secrets, authority: str, name: str, value: str, level: Secrecy, label: str = "") -> str:
    if level is _CERTAIN:
        return secrets.sent(authority, name, value)
    return secrets.withheld(value, after=label) if is_opaque(value) and len(value) >= 16 else value


def _headers(raw: Headers, authority: str, secrets: Secrets) -> dict[str, str]:
    are_ordinary, may_be_secret = _layout(tuple(map(header_name, raw)))
    headers = _ordinary_headers(authority, *compress(raw, are_ordinary)).copy()
    for position, name, level in may_be_secret:
        value = _shown(secrets, authority, name, raw[position][1].decode("latin-1"), level)
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


@functools.lru_cache(maxsize=256)
def _layout(raw_names: tuple[bytes, ...]) -> tuple[list[bool], list[tuple[int, str, Secrecy]]]:
    """Which of these headers count as they stand, and which may hold a secret. A client sends few sets of names."""
    names = [name.decode("latin-1").lower() for name in raw_names]
    levels = [None if n in volatile.HEADERS or n.startswith(volatile.HEADER_PREFIXES) else secrecy(n) for n in names]
    others = [(at, names[at], level) for at, level in enumerate(levels) if level not in (None, _ORDINARY)]
    return [level is _ORDINARY for level in levels], others


@functools.lru_cache(maxsize=256)
def _ordinary_headers(authority: str, *raw: tuple[bytes, bytes]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    # Clients differ in whether they spell out these two defaults.
    if headers.get("accept") == "*/*":
        del headers["accept"]
    if headers.get("host", "").lower() == authority:
        del headers["host"]
    return headers


def _query(query: str, authority: str, secrets: Secrets) -> dict[str, Any]:
    def value_of(name: str, value: str) -> str:
        if name in volatile.DATED_CREDENTIALS:
            value = value.partition("/")[0]
        level = secrecy(name)
        return value if level is _ORDINARY else _shown(secrets, authority, name, value, level, f"{name}=")

    found = parameters(query, value_of)
    left_out = volatile.QUERY_WITH_AWS_KEY if "AWSAccessKeyId" in found else volatile.QUERY
    return {name: value for name, value in found.items() if name not in left_out}
