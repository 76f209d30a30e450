"""Where a connection goes, and which `socket:` rules cover it."""

import os
import re
from typing import Any, NamedTuple

from softprobe_otel.config.rules import Rules

_THIS_MACHINE = re.compile(r"(::ffff:)?127\.\d+\.\d+\.\d+|::1?|0\.0\.0\.0|(.*\.)?localhost\.?|")
_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_NUMERIC = re.compile(r"\d+\.\d+\.\d+\.\d+|.*:.*|<broadcast>")


class Address(NamedTuple):
    """A host and port. A Unix socket has its path as the host; it has no port, and nor has a bare name."""

    host: str
    port: int | None = None
    is_datagram: bool = False

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_this_machine(self) -> bool:
        """Whether the host is a loopback address or this machine's name."""
        return bool(_THIS_MACHINE.fullmatch(self.host)) or self.host == _host_name()

    @property
    def is_number(self) -> bool:
        """Whether the host is an IP address, which needs no lookup."""
        return bool(_NUMERIC.fullmatch(self.host))

    @property
    def place(self) -> "Address":
        """The address with every name of this machine replaced by `localhost`."""
        return self._replace(host="localhost") if self.is_this_machine else self


def _host_name() -> str:
    import _socket

    return _socket.gethostname().lower()


def internet_address(host: Any, port: Any = None, *, is_datagram: bool = False) -> Address:
    """Return the address for a host and port as a program gave them: text, bytes, None or nonsense."""
    name = bytes(host).decode("latin-1") if isinstance(host, bytes | bytearray) else str(host or "")
    number = port.decode("latin-1") if isinstance(port, bytes) else str(port)
    return Address(name.lower(), int(number) or None if number.isdecimal() else None, is_datagram)


def unix_address(path: Any) -> Address:
    """Return the address of a Unix socket: its absolute path, or `@name` for an abstract one."""
    text = os.fsdecode(bytes(path) if isinstance(path, bytearray | memoryview) else path)
    return Address("@" + text[1:] if text.startswith("\0") else os.path.abspath(text))


def hosts_in(rules: Rules) -> list[str]:
    """Return the host pattern of each `socket:` rule."""
    globs = [rule.removeprefix("socket:").strip() for rule in rules.given if rule.startswith("socket:")]
    return [re.sub(r"^(\[.*\]|[^:]*):[^:]*$", r"\1", glob).lower() or "*" for glob in globs]


def names_in(rules: Rules) -> list[str]:
    """Return the hosts of `socket:` rules that can be looked up, which leaves out globs and paths."""
    return [host for host in hosts_in(rules) if re.fullmatch(r"[\w.-]+", host)]


def covers(rules: Rules, address: Address) -> bool:
    """Return whether a `socket:` rule applies to the address.

    A rule for one port also covers the lookup of its host, which may name no port.
    """
    if address.port is None:
        rules = Rules([*rules.given, *(f"socket:{host}" for host in hosts_in(rules))])
    hosts = _LOCALHOST if address.host in _LOCALHOST else [address.host]
    return any(rules.cover_target("socket", str(Address(host, address.port or 0))) for host in hosts)


def resolve_host(name: str) -> set[str]:
    """Look a name up, and return its IP addresses. A failed lookup gives none."""
    import socket

    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return set()
