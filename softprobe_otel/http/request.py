"""An HTTP request in the form that it is matched by, whichever client made it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from softprobe_otel._util.ports import DEFAULT_PORTS
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.http.content import describe_content, parameters
from softprobe_otel.matching import volatile
from softprobe_otel.matching.model_calls import fields_of_model_call, is_model_call
from softprobe_otel.redaction.secret_names import Secrecy, is_opaque, secrecy
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.format import Category
from softprobe_otel.tape.spool import Spool

Headers = Sequence[tuple[bytes, bytes]]

_ESCAPE = re.compile(r"%([0-9a-fA-F]{2})")


class HttpRequest(Struct, gc=False):
    """The head of a request, in a form that is the same for every client."""

    method: str
    scheme: str
    host: str
    port: int | None
    target: str  # the path and the query, as sent
    headers: Headers
    unix_socket: str | None = None  # not matched, since a route is not; it tells equal requests apart
    editable: bool = False  # `headers` is the client's own list, so a change to it is what gets sent

    def header(self, lowercase_name: bytes) -> str:
        """Return the values of a header, joined by commas, or an empty string."""
        return ", ".join(value.decode("latin-1") for name, value in self.headers if name.lower() == lowercase_name)


def _authority(request: HttpRequest) -> str:
    host = request.host.lower()
    authority = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return authority if request.port in (None, DEFAULT_PORTS.get(request.scheme)) else f"{authority}:{request.port}"


def _normalised_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if character.isascii() and (character.isalnum() or character in "-._~") else escape[0].upper()


def describe_request(episode: Episode, request: HttpRequest, body: bytes | Spool | None) -> Call:
    """Return the call that a request is matched as. `body` is None for an upload that has not been read to its end."""
    method = request.method
    path, _, query = request.target.partition("?")
    authority, path = _authority(request), _ESCAPE.sub(_normalised_escape, path) or "/"
    url = f"{request.scheme}://{authority}{path}"
    secrets = episode.redactor.secrets
    secrets.refresh()
    headers = _headers(request.headers, authority, secrets)
    canonical: dict[str, Any] = {"method": method, "url": url}
    if query:
        canonical["query"] = _query(query, authority, secrets)
    call = Call(
        Category.HTTP_CLIENT, f"{method} {url}", canonical, read_only=method in ("GET", "HEAD"), scope=authority
    )
    if request.unix_socket:
        call.causal_parent = f"unix:{request.unix_socket}"
    if body is None:
        canonical["unsent"] = True
        headers.pop("content-type", None)
    else:
        call.body = describe_content(canonical, headers, body, episode, authority)
    if method == "POST" and is_model_call(fields_of_model_call(path), canonical.get("json")):
        call.model_call = True
        for field in volatile.MODEL_BODY_FIELDS:
            canonical["json"].pop(field, None)
    if headers:
        canonical["headers"] = headers
    episode.keys.hide_fields(canonical, authority)
    return call


def _masked(secrets: Secrets, authority: str, name: str, value: str, label: str = "") -> str:
    """Return a header's or a query parameter's value, or its placeholder if it may be a credential."""
    level = secrecy(name)
    if level is Secrecy.NONE:
        return value
    if level is Secrecy.CERTAIN:
        return secrets.for_request_credential(authority, name, value)
    return secrets.mask_reversibly(value, after=label) if is_opaque(value) and len(value) >= 16 else value


def _headers(raw: Headers, authority: str, secrets: Secrets) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        if name in volatile.HEADERS or name.startswith(volatile.HEADER_PREFIXES):
            continue
        value = _masked(secrets, authority, name, value)
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    # Clients differ in whether they send these two defaults.
    if headers.get("accept") == "*/*":
        del headers["accept"]
    if headers.get("host", "").lower() == authority:
        del headers["host"]
    return headers


def _query(query: str, authority: str, secrets: Secrets) -> dict[str, Any]:
    def value_of(name: str, value: str) -> str:
        if name in volatile.DATED_CREDENTIALS:
            value = value.partition("/")[0]
        return _masked(secrets, authority, name, value, f"{name}=")

    found = parameters(query, value_of)
    left_out = volatile.QUERY_WITH_AWS_KEY if "AWSAccessKeyId" in found else volatile.QUERY
    return {name: value for name, value in found.items() if name not in left_out}
