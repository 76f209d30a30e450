"""A response's headers as a tape holds them: lines of `Name: value`, less the credentials that a server hands out."""

import functools
import re
from typing import NamedTuple

from softprobe_otel.http.request import Headers
from softprobe_otel.redaction.secret_names import Secrecy, secrecy
from softprobe_otel.redaction.secrets import Secrets

_COOKIE = re.compile(r'([^=;]*)=("?)([^;"]*)')


class Layout(NamedTuple):
    """Where the headers that frame the body stand, or -1. Of one that is repeated, the last counts."""

    length: int
    coding: int
    transfer: int
    has_credential: bool

    def is_chunked(self, headers: Headers) -> bool:
        return self.transfer >= 0 and b"chunked" in headers[self.transfer][1].lower()

    def declared_length(self, headers: Headers) -> int | None:
        declared = headers[self.length][1].strip() if self.length >= 0 else b""
        return int(declared) if declared.isdigit() and len(declared) < 100 else None


@functools.lru_cache(maxsize=256)
def layout_of(*names: bytes) -> Layout:
    """A server sends few sets of names."""
    places = {name.lower(): position for position, name in enumerate(names)}
    return Layout(
        places.get(b"content-length", -1),
        places.get(b"content-encoding", -1),
        places.get(b"transfer-encoding", -1),
        any(secrecy(name.decode("latin-1")) is Secrecy.CERTAIN for name in names),
    )


def taped_lines(headers: Headers, layout: Layout, secrets: Secrets) -> list[str]:
    lines = b"\n".join(map(b": ".join, headers)).decode("latin-1").split("\n") if headers else []
    return without_credentials(lines, secrets) if layout.has_credential or secrets.redact.spelled else lines


def without_credentials(lines: list[str], secrets: Secrets) -> list[str]:
    cleaned = []
    for line in lines:
        name, _, value = line.partition(": ")
        if secrecy(name) is Secrecy.CERTAIN:
            cleaned.append(f"{name}: {_issued(name, value, secrets)}")
        elif secrets.redact.spelled and secrets.redact.has_header(name.lower()):
            cleaned.append(f"{name}: {secrets.spotted(value)}")
        else:
            cleaned.append(line)
    return cleaned


def _issued(name: str, value: str, secrets: Secrets) -> str:
    if name.lower() != "set-cookie":
        scheme, space, token = value.rpartition(" ")
        return scheme + space + secrets.issued(name, token)
    cookie = _COOKIE.match(value)
    if cookie is None:
        return value
    return f"{cookie[1]}={cookie[2]}{secrets.issued(cookie[1], cookie[3], cookie=True)}{value[cookie.end() :]}"
