"""An HTTP request in the form that it is matched by, whichever client made it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from softprobe_otel._util.ports import DEFAULT_PORTS
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.http.client_certificates import holder_of
from softprobe_otel.http.content import describe_content, map_values, parameters
from softprobe_otel.http.logins import Logins
from softprobe_otel.http.signed import SignedRequest
from softprobe_otel.matching import volatile
from softprobe_otel.matching.model_calls import fields_of_model_call, is_model_call
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.secret_names import Secrecy, secrecy
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.redaction.values import is_opaque
from softprobe_otel.tape.format import Category
from softprobe_otel.tape.spool import Spool

Headers = Sequence[tuple[bytes, bytes]]

CLIENT_CERTIFICATE = "tls-client-certificate"  # matched as a header, so that `ignore` can name it
_ESCAPE = re.compile(r"%([0-9a-fA-F]{2})")


class HttpRequest(Struct):
    """The head of a request, in a form that is the same for every client."""

    method: str
    scheme: str
    host: str
    port: int | None
    target: str  # the path and the query, as sent
    headers: Headers
    unix_socket: str | None = None  # not matched, since a route is not; it tells equal requests apart
    editable: bool = False  # `headers` is the client's own list, so a change to it is what gets sent
    tls: Any = None  # the SSLContext, or the path of the client certificate
    nonces: dict[str, str] = {}  # `describe_request` fills in the `state` and `nonce` of a login that this starts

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
    secrets, is_now = episode.redactor.secrets, episode.state(Logins).is_now
    secrets.refresh()
    authority = _authority(request)
    if not secrets.known.key_version:
        return _describe(episode, request, body, None)
    signed = SignedRequest(secrets, authority, is_now, names_key=True)
    call = _describe(episode, request, body, signed)
    if signed.is_signed:
        # A time that is the present now may have been data then, and an imported tape does not know who signed.
        others = [SignedRequest(secrets, authority, lambda *_: False, names_key=True)]
        if secrets.known.recorded.http_only:
            others.append(SignedRequest(secrets, authority, is_now, names_key=False))
        call.alternatives = lambda: (_describe(episode, request, body, other).request for other in others)
    return call


def _describe(episode: Episode, request: HttpRequest, body: bytes | Spool | None, signed: SignedRequest | None) -> Call:
    """Describe a request. Without `signed`, logins are treated as on a tape of key version 0."""
    method, secrets = request.method, episode.redactor.secrets
    path, _, raw_query = request.target.partition("?")
    authority, path = _authority(request), _ESCAPE.sub(_normalised_escape, path) or "/"
    url = f"{request.scheme}://{authority}{path}"
    headers, query = _headers(request.headers, authority), _query(raw_query)
    for raw_name, raw_value in request.headers:
        if raw_name.lower() == b"proxy-authorization":  # no part of the key, but a proxy's error page may echo it
            token = raw_value.decode("latin-1").rpartition(" ")[2]
            if is_opaque(token) and MARK not in token:
                secrets.for_labelled_value(token, name="Proxy-Authorization", guessable=False)

    def mask_head(fields: dict[str, Any]) -> None:
        if signed:
            request.nonces = episode.state(Logins).nonces.normalise(headers, query, fields)
            signed.normalise(path, headers, query, fields)
        for name, value in headers.items():
            masked = map_values(value, functools.partial(_masked, secrets, authority, name, ""))
            headers[name] = ", ".join(masked) if isinstance(masked, list) else masked
        for name, value in query.items():
            query[name] = map_values(value, functools.partial(_masked, secrets, authority, name, f"{name}="))

    canonical: dict[str, Any] = {"method": method, "url": url}
    call = Call(
        Category.HTTP_CLIENT, f"{method} {url}", canonical, read_only=method in ("GET", "HEAD"), scope=authority
    )
    call.waits_for_turn = True
    if request.unix_socket:
        call.causal_parent = f"unix:{request.unix_socket}"
    if body is None:
        canonical["unsent"] = True
        headers.pop("content-type", None)
        mask_head({})
    else:
        call.body = describe_content(canonical, headers, body, episode, authority, mask_head)
    if method == "POST" and is_model_call(fields_of_model_call(path), canonical.get("json")):
        call.model_call = True
        for field in volatile.MODEL_BODY_FIELDS:
            canonical["json"].pop(field, None)
    if signed and request.scheme in ("https", "wss") and (holder := holder_of(episode, request.tls)):
        fingerprint, _, names = holder.partition(" ")
        shown = secrets.for_request_credential(authority, f"certificate of {names}", fingerprint)
        headers[CLIENT_CERTIFICATE] = f"{names} {shown}"
    if raw_query:
        canonical["query"] = query
    if headers:
        canonical["headers"] = headers
    episode.keys.hide_fields(canonical, authority)
    return call


def _masked(secrets: Secrets, authority: str, name: str, label: str, value: str) -> str:
    """Return a header's or a query parameter's value, or its placeholder if it may be a credential."""
    level = secrecy(name)
    if level is Secrecy.NONE:
        return value
    if level is Secrecy.CERTAIN:
        return secrets.for_request_credential(authority, name, value)
    is_suspect = is_opaque(value) and len(value) >= 16 and not secrets.is_ordinary(name, value)
    return secrets.mask_reversibly(value, after=label) if is_suspect else value


def _headers(raw: Headers, authority: str) -> dict[str, Any]:
    """Return the headers that count. The values of a repeated one are joined, or listed if each must be masked."""
    found: dict[str, list[str]] = {}
    for raw_name, value in raw:
        name = raw_name.decode("latin-1").lower()
        if name not in volatile.HEADERS and not name.startswith(volatile.HEADER_PREFIXES):
            found.setdefault(name, []).append(value.decode("latin-1"))
    # Clients differ in whether they send these two defaults.
    if found.get("accept") == ["*/*"]:
        del found["accept"]
    if ", ".join(found.get("host", ())).lower() == authority:
        del found["host"]
    return {
        name: values if len(values) > 1 and secrecy(name) is not Secrecy.NONE else ", ".join(values)
        for name, values in found.items()
    }


def _query(query: str) -> dict[str, Any]:
    found = parameters(query)
    for name in found.keys() & volatile.DATED_CREDENTIALS:
        found[name] = map_values(found[name], lambda value: value.partition("/")[0])
    left_out = volatile.QUERY_WITH_AWS_KEY if "AWSAccessKeyId" in found else volatile.QUERY
    return {name: value for name, value in found.items() if name not in left_out}
