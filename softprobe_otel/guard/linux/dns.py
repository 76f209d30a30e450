"""The name in a DNS query, as the program gave it to its resolver."""

import contextlib
import re

PORT = 53
LONGEST = 12 + 255  # a header and a name


def name_in(query: bytes) -> str:
    """Return the name that a DNS query asks for, without a service's labels such as `_http._tcp`."""
    labels, at = [], 12
    while length := int.from_bytes(query[at : at + 1]):
        labels.append(query[at + 1 : at + 1 + length])
        at += 1 + length
    return re.sub(r"^(_[^.]*\.)+", "", b".".join(labels).decode("ascii", "replace").lower())


def without_search_domains(name: str) -> list[str]:
    """Return the name, and each name that it could have been before a resolver added a search domain."""
    domains: list[str] = []
    with contextlib.suppress(OSError), open("/etc/resolv.conf", encoding="latin-1") as settings:
        domains = " ".join(re.findall(r"^(?:search|domain)\s(.*)", settings.read().lower(), re.MULTILINE)).split()
    return list(dict.fromkeys([name, *(name.removesuffix("." + domain.strip(".")) for domain in domains)]))


def as_sent(name: str) -> str:
    """Return a name as a resolver sends it: in IDNA, with no final dot."""
    with contextlib.suppress(UnicodeError):
        name = name if name.isascii() else name.encode("idna").decode()
    return name.rstrip(".")
