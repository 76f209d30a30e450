"""A response's headers as a tape holds them: lines of `Name: value`, less the credentials that a server hands out."""

import re

from softprobe_otel.http.request import Headers
from softprobe_otel.redaction.secret_names import Secrecy, secrecy
from softprobe_otel.redaction.secrets import Secrets

_COOKIE = re.compile(r'([^=;]*)=("?)([^;"]*)')


def last_header(headers: Headers, lowercase_name: bytes) -> bytes:
    """Return the value of the last header with this name, or nothing."""
    for name, value in reversed(headers):
        if name.lower() == lowercase_name:
            return value.strip()
    return b""


def is_chunked(headers: Headers) -> bool:
    """Return whether the body has chunked transfer encoding."""
    return b"chunked" in last_header(headers, b"transfer-encoding").lower()


def declared_length(headers: Headers) -> int | None:
    """Return the body's Content-Length, or None if there is no valid one."""
    declared = last_header(headers, b"content-length")
    return int(declared) if declared.isdigit() and len(declared) < 100 else None


def taped_lines(headers: Headers, secrets: Secrets) -> list[str]:
    """Return a response's headers as a tape holds them."""
    lines = b"\n".join(map(b": ".join, headers)).decode("latin-1").split("\n") if headers else []
    return without_credentials(lines, secrets)


def without_credentials(lines: list[str], secrets: Secrets) -> list[str]:
    """Return header lines with placeholders for the cookies and tokens that they hand out."""
    cleaned = []
    for line in lines:
        name, _, value = line.partition(": ")
        if secrecy(name) is Secrecy.CERTAIN:
            cleaned.append(f"{name}: {_issued(name, value, secrets)}")
        elif secrets.redact.has_header(name.lower()):
            cleaned.append(f"{name}: {secrets.for_pattern_match(value)}")
        else:
            cleaned.append(line)
    return cleaned


def _issued(name: str, value: str, secrets: Secrets) -> str:
    if name.lower() != "set-cookie":
        scheme, space, token = value.rpartition(" ")
        return scheme + space + secrets.for_response_credential(name, token)
    cookie = _COOKIE.match(value)
    if cookie is None:
        return value
    shown = secrets.for_response_credential(cookie[1], cookie[3], cookie=True)
    return f"{cookie[1]}={cookie[2]}{shown}{value[cookie.end() :]}"
