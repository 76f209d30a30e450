"""os.listdir and os.scandir. A real DirEntry would answer `stat()` behind our back, and with the shadow tree's path."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, Self

from softprobe_instrumentors.files.routing import Operation, Route, outside_shadow, route
from softprobe_otel.filesystem import AccessKind, Kind, list_kinds
from softprobe_otel.instrumentor import Wrapper

_REAL_ENTRY = os.DirEntry


class DirEntry:
    """An `os.DirEntry` whose `stat` goes through the episode."""

    __slots__ = ("_absolute", "_kind", "_statuses", "name", "path")

    def __init__(self, name: Any, path: Any, absolute: str, kind: Kind) -> None:
        self.name = name
        self.path = path
        self._absolute = absolute
        self._kind = kind
        self._statuses: dict[bool, os.stat_result] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _REAL_ENTRY

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Return the entry's status, cached as the real class does."""
        follow = follow_symlinks and self._kind == "link"
        if follow not in self._statuses:
            try:
                self._statuses[follow] = os.stat(self._absolute, follow_symlinks=follow)
            except OSError as error:
                error.filename = self.path
                raise
        return self._statuses[follow]

    def _is(self, kind: Kind, test: Callable[[int], bool], follow: bool) -> bool:
        if self._kind != "link" or not follow:
            return self._kind == kind
        try:
            return test(os.stat(self._absolute).st_mode)
        except FileNotFoundError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        """Return whether the entry is a folder."""
        return self._is("dir", stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        """Return whether the entry is a regular file."""
        return self._is("file", stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        """Return whether the entry is a symbolic link."""
        return self._kind == "link"

    def is_junction(self) -> bool:
        """Return False: junctions are not told apart."""
        return False

    def inode(self) -> int:
        """Return the entry's inode number."""
        return os.lstat(self._absolute).st_ino

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


class ScandirIterator:
    """The iterator and context manager that `os.scandir` returns."""

    def __init__(self, entries: list[DirEntry]) -> None:
        self._entries: Iterator[DirEntry] = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def close(self) -> None:
        """End the iteration."""
        self._entries = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(routed: Route) -> dict[str, Kind]:
    operation = Operation(routed)
    with operation.running() as view:
        resolved = operation.resolved = routed.prepare(view, AccessKind.LISTING)
        return view.as_listed(resolved, list_kinds(view.path_to_use(resolved) or routed.path))


def _listing(give: Callable[[Route, Callable[[str], Any]], Any]) -> Wrapper:
    def wrapper(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) + len(kwargs) > 1 or kwargs.keys() - {"path"}:
            return wrapped(*args, **kwargs)
        path = args[0] if args else kwargs.get("path")
        path = "." if path is None else path
        if (routed := route(path, reads=True)) is None:
            return wrapped(outside_shadow(path))
        return give(routed, os.fsencode if isinstance(routed.given, bytes) else str)

    return wrapper


def _names(routed: Route, convert: Callable[[str], Any]) -> list[Any]:
    return [*map(convert, _listed(routed))]


def _entries(routed: Route, convert: Callable[[str], Any]) -> ScandirIterator:
    start = "" if isinstance(routed.given, int) else routed.given
    return ScandirIterator(
        [
            DirEntry(convert(name), os.path.join(start, convert(name)), os.path.join(routed.path, name), kind)
            for name, kind in _listed(routed).items()
        ]
    )


WRAPPERS = {"listdir": _listing(_names), "scandir": _listing(_entries)}
