"""Refuses a replay's writes through an SQLite connection to a real file, as one that is older than the episode has.

SQLite is asked which databases a statement would write to, so the connection's own settings are never touched.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, MethodType
from typing import Any

from softprobe_instrumentors.files import real_writes
from softprobe_otel._util import Unlocked, patch_in_place
from softprobe_otel.instrumentor import Function

# Given the connection and a method's arguments. It may return other arguments.
Check = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]

_HANDLE = "an SQLite connection"
# These change nothing by themselves. A transaction that was begun before the episode may be committed.
_HARMLESS = re.compile(
    r"(?is)(?:\s|;|--[^\n]*|/\*.*?\*/)*+(?:\Z|(?:select|values|explain|begin|commit|end|rollback|savepoint|release)\b)"
)
_execute = sqlite3.Cursor.execute
_serial = itertools.count()


@functools.cache
def guard_connections() -> None:
    """Guard every connection from now on, since work that outlives the replay may use one too."""
    checks: dict[str, Check] = {"execute": _check_one, "executemany": _check_many, "executescript": _check_script}
    by_class = {sqlite3.Cursor: checks, sqlite3.Connection: checks | {"blobopen": _check_blob, "backup": _check_backup}}
    for kind, methods in by_class.items():
        for name, check in methods.items():
            setattr(Unlocked(kind), name, _guarded(getattr(kind, name), check))
    # A method that the program has stored, as in `TOOLS = {"sql": connection.execute}`, is not looked up again.
    for method in [one for one in gc.get_objects() if type(one) is BuiltinFunctionType]:
        for kind, methods in by_class.items():
            if issubclass(type(method.__self__), kind) and method.__name__ in methods:
                bound = MethodType(getattr(kind, method.__name__), method.__self__)
                patch_in_place(method, functools.partial(lambda bound, _: bound, bound)).switch(True)


def _guarded(original: Function, check: Check) -> Function:
    @functools.wraps(original)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if real_writes.calling_replays():
            with contextlib.suppress(sqlite3.ProgrammingError):  # closed, or in another thread: the method says so
                args = check(self.connection if isinstance(self, sqlite3.Cursor) else self, args, kwargs) or args
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:  # an agent may send the traceback to its model, so this frame is left out
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    return guarded


def _check_one(connection: Any, args: tuple[Any, ...], _: object) -> None:
    if args and isinstance(args[0], str):
        _check_statement(connection, args[0], args[1:2])


def _check_many(connection: Any, args: tuple[Any, ...], _: object) -> tuple[Any, ...] | None:
    if len(args) != 2 or not isinstance(args[0], str):
        return None
    first = tuple(itertools.islice(rows := iter(args[1]), 1))
    if first:
        _check_statement(connection, args[0], first)
    return args[0], itertools.chain(first, rows)


def _check_script(connection: Any, args: tuple[Any, ...], _: object) -> None:
    for index, statement in enumerate(_statements(args[0]) if args and isinstance(args[0], str) else ()):
        _check_statement(connection, statement, (), may_depend_on_earlier=index > 0)


def _check_blob(connection: Any, _: object, kwargs: dict[str, Any]) -> None:
    if not kwargs.get("readonly"):
        _check_files(connection, lambda _, name: name == kwargs.get("name", "main"))


def _check_backup(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if isinstance(target := args[0] if args else kwargs.get("target"), sqlite3.Connection):
        _check_files(target, lambda _, name: name == "main")


def _statements(script: str) -> Iterator[str]:
    statement = ""
    for piece in script.split(";"):
        if sqlite3.complete_statement(statement := f"{statement}{piece};"):
            yield statement
            statement = ""
    yield statement


def _check_statement(connection: Any, sql: str, parameters: Any, *, may_depend_on_earlier: bool = False) -> None:
    if _HARMLESS.match(sql):
        return
    try:
        # The comment keeps a plan for an older schema from being taken from the statement cache.
        plan = [*_execute(sqlite3.Cursor(connection), f"EXPLAIN /* {next(_serial)} */ {sql}", *parameters)]
    except sqlite3.Error as error:  # the statement itself is about to fail in the same way, unless things change
        if may_depend_on_earlier or getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            _check_files(connection, lambda *_: True)
        return
    steps = [(os.fsdecode(opcode), database, writes) for _, opcode, database, writes, *_ in plan]
    written = {number for opcode, number, writes in steps if opcode == "Vacuum" or (opcode == "Transaction" and writes)}
    if written:
        _check_files(connection, lambda number, _: number in written)


def _check_files(connection: Any, is_written: Callable[[int, str], bool]) -> None:
    for number, name, path in [*_execute(sqlite3.Cursor(connection), "PRAGMA database_list")]:
        if path and is_written(number, os.fsdecode(name)):
            real_writes.check(os.fsdecode(path), _HANDLE)
