"""Where a connection goes, and which `socket:` rules cover it."""

import os
import re
from typing import Any, NamedTuple

from softprobe_otel.config.rules import Rules

_THIS_MACHINE = re.compile(r"(::ffff:)?127\.\d+\.\d+\.\d+|::1?|0\.0\.0\.0|(.*\.)?localhost\.?|")
_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_NUMERIC = re.compile(r"\d+\.\d+\.\d+\.\d+|.*:.*|<broadcast>")


class Address(NamedTuple):
    """A Unix socket has its path for a host, and no port. Nor has a bare name."""

    host: str
    port: int | None = None
    is_datagram: bool = False

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_this_machine(self) -> bool:
        return bool(_THIS_MACHINE.fullmatch(self.host)) or self.host == _host_name()

    @property
    def is_number(self) -> bool:
        return bool(_NUMERIC.fullmatch(self.host))

    @property
    def place(self) -> "Address":
        """The same for all the names of this machine."""
        return self._replace(host="localhost") if self.is_this_machine else self


def _host_name() -> str:
    import _socket

    return _socket.gethostname().lower()


def internet_address(host: Any, port: Any = None, *, is_datagram: bool = False) -> Address:
    """From what a program gave, which may be bytes, None, a service's name or nonsense."""
    name = bytes(host).decode("latin-1") if isinstance(host, bytes | bytearray) else str(host or "")
    number = port.decode("latin-1") if isinstance(port, bytes) else str(port)
    return Address(name.lower(), int(number) or None if number.isdecimal() else None, is_datagram)


def unix_address(path: Any) -> Address:
    text = os.fsdecode(bytes(path) if isinstance(path, bytearray | memoryview) else path)
    return Address("@" + text[1:] if text.startswith("\0") else os.path.abspath(text))


def hosts_in(rules: Rules) -> list[str]:
    globs = [rule.removeprefix("socket:").strip() for rule in rules.spelled if rule.startswith("socket:")]
    return [re.sub(r"^(\[.*\]|[^:]*):[^:]*$", r"\1", glob).lower() or "*" for glob in globs]


def names_in(rules: Rules) -> list[str]:
    """The hosts that can be looked up, as a glob or a path cannot."""
    return [host for host in hosts_in(rules) if re.fullmatch(r"[\w.-]+", host)]


def covers(rules: Rules, address: Address) -> bool:
    """A rule for one port also covers the lookup of its host, which may name no port."""
    if address.port is None:
        rules = Rules([*rules.spelled, *(f"socket:{host}" for host in hosts_in(rules))])
    hosts = _LOCALHOST if address.host in _LOCALHOST else [address.host]
    return any(rules.cover_target("socket", str(Address(host, address.port or 0))) for host in hosts)


def numbers_of(name: str) -> set[str]:
    """Looks the name up."""
    import socket

    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return set()
