"""psycopg and psycopg2, which connect through libpq and so raise no audit event."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_instrumentors.guard.addresses import check_connection
from softprobe_instrumentors.guard.verdict import Patcher, Wrap, before, guarding_episode
from softprobe_otel._util import Unlocked
from softprobe_otel.guard import internet_address, unix_address

_PORT = "5432"
_CURSOR_METHODS = ("execute", "executemany", "callproc", "copy_from", "copy_to", "copy_expert")


def _check(settings: Mapping[str, Any], library: str) -> None:
    """libpq takes lists of hosts and ports, falls back on its variables, and with no host connects on this machine."""

    def listed(name: str) -> list[str]:
        return str(settings.get(name) or os.environ.get(f"PG{name.upper()}", "")).split(",")

    hosts = listed("host") if any(listed("host")) else listed("hostaddr")
    for host, port in zip(hosts, itertools.cycle(listed("port"))):
        if host.startswith("/"):
            check_connection(unix_address(f"{host}/.s.PGSQL.{port or _PORT}"), library)
        else:
            check_connection(internet_address(host or "localhost", port or _PORT), library)


def _connecting(_: Any, conninfo: str = "", **settings: Any) -> None:
    if guarding_episode():
        _check(sys.modules["psycopg.conninfo"].conninfo_to_dict(conninfo, **settings), "psycopg")


def _exchanging(library: str, connection: Any) -> None:
    """A pooled connection may be older than the episode."""
    if guarding_episode() and not connection.closed:
        _check({"host": connection.info.host, "port": connection.info.port}, library)


def _patch_psycopg(wrap: Wrap, psycopg: Any) -> None:
    for connection in (psycopg.Connection, psycopg.AsyncConnection):
        wrap(connection, "_get_connection_params", before(_connecting))  # `connect` itself is bound to other names
        wrap(connection, "wait", before(lambda connection, *_, **__: _exchanging("psycopg", connection)))


def _patch_psycopg2(wrap: Wrap, psycopg2: Any) -> None:
    def connecting(_: Any, dsn: str, **__: Any) -> None:
        if guarding_episode():
            _check(psycopg2.extensions.parse_dsn(dsn), "psycopg2")

    wrap(psycopg2, "_connect", before(connecting))
    cursor, connection = Unlocked(psycopg2.extensions.cursor), Unlocked(psycopg2.extensions.connection)
    for name in _CURSOR_METHODS:
        wrap(cursor, name, functools.partial(_using_psycopg2, lambda cursor: cursor.connection))
    for name in ("commit", "tpc_commit", "lobject"):
        wrap(connection, name, functools.partial(_using_psycopg2, lambda connection: connection))


def _using_psycopg2(
    connection_of: Callable[[Any], Any], wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Called through its class, as by some subclasses, a C method is given its instance as an argument."""
    _exchanging("psycopg2", connection_of(args[0] if instance is None else instance))
    return wrapped(*args, **kwargs)


PATCHERS: dict[str, Patcher] = {"psycopg": _patch_psycopg, "psycopg2": _patch_psycopg2}
