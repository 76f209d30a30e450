"""What a run knows of the disk. A recording keeps it too, to foresee what its replay will know.

The run's processes share it through a log of changes, which each applies to its own copy.
"""

from __future__ import annotations

import marshal
import sys
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, structs

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.real_os import os
from softprobe_otel.filesystem.layout import LOG_NAME
from softprobe_otel.filesystem.places import ancestors
from softprobe_otel.filesystem.records import FileRecord, Kind, Listing, Signature
from softprobe_otel.tape.files import SharedFile, append

if sys.platform != "win32":
    import fcntl


class Node(Struct):
    """What is known of one path."""

    kind: Kind
    known: bool = False  # a file's content, or all of a folder's names
    hole: int = 0  # how many bytes an unknown file had before the program appended to it
    held: str = ""  # a digest or "withheld": the content has to come from the real disk
    target: str = ""
    status: tuple[int, ...] | None = None
    signature: Signature | None = None
    order: list[str] | None = None
    written: bool = False  # by this run
    authored: bool = False  # all that it holds was written by the program, and none of it by the tape
    native: bool = False  # on replay, native code was the last to write or remove it
    made: bool = False  # where nothing was before the run
    open: bool = False  # the program may still be writing, so a new signature is expected
    appending: bool = False
    children: set[str] = set()


_MISSING = Node("missing")


class FileStateIndex:
    """The known state of each path. Use it inside `with`, which shuts out other threads and processes."""

    def __init__(self, folder: str) -> None:
        self._file = SharedFile(os.path.join(folder, LOG_NAME))
        self._descriptor = -1
        self._read_to = 0
        self._unsent: list[tuple[Any, ...]] = []
        self._lock = ForkSafeLock(LockRank.FILE_STATE)
        self._depth = 0
        self._clear()
        renew_in_forked_children(self)

    def _clear(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.visits: dict[str, int] = {}
        self.seen_at: dict[str, int] = {}  # a folder's listing is under its name and a separator
        # Of calls' changes. Recording: when the last was collected, and the file's ctime. Replay: its `between_us`.
        self.last_changes: dict[str, tuple[int, int]] = {}
        self.spent: set[int] = set()  # the entries whose records are applied or out of date

    def renew_after_fork(self) -> None:
        """Start afresh in a forked child, which reads the shared log from its beginning."""
        self._depth, self._unsent = 0, []
        self.close()  # an inherited descriptor shares its lock with the parent's
        self._read_to = 0
        self._clear()

    def __enter__(self) -> None:
        self._lock.__enter__()
        self._depth += 1
        try:
            if self._depth == 1:
                self._descriptor = self._file.take()
                if sys.platform != "win32":
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                self._catch_up()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            if self._depth == 1 and self._descriptor >= 0:
                try:
                    self._send()
                finally:
                    descriptor, self._descriptor = self._descriptor, -1
                    if sys.platform != "win32":
                        fcntl.flock(descriptor, fcntl.LOCK_UN)
                    self._file.release(descriptor)
        finally:
            self._depth = max(self._depth - 1, 0)
            self._lock.__exit__(None, None, None)

    def _send(self) -> None:
        if self._unsent:
            data, self._unsent = marshal.dumps(self._unsent), []
            append(self._descriptor, len(data).to_bytes(4) + data)
            self._read_to += 4 + len(data)

    def _catch_up(self) -> None:
        end = os.lseek(self._descriptor, 0, os.SEEK_END)
        while self._read_to < end:
            os.lseek(self._descriptor, self._read_to, os.SEEK_SET)
            size = int.from_bytes(os.read(self._descriptor, 4))
            changes = marshal.loads(os.read(self._descriptor, size))
            self._read_to += 4 + size
            for method, *arguments in changes:
                getattr(self, method)(*arguments)

    def close(self) -> None:
        """Close the shared log."""
        descriptor, self._descriptor = self._descriptor, -1
        self._file.release(descriptor)
        self._file.close()

    def _do(self, method: str, *arguments: Any) -> None:
        getattr(self, method)(*arguments)
        self._unsent.append((method, *arguments))

    def find(self, name: str) -> Node | None:
        """Return a path's node, a missing one if its folder is known not to hold it, or None if nothing is known."""
        if (node := self.nodes.get(name)) is not None:
            return node
        for above in ancestors(name):
            if (node := self.nodes.get(above)) is not None:
                return None if node.kind == "dir" and not node.known else _MISSING
        return None

    def beneath(self, name: str) -> Iterator[str]:
        """Yield a known path and all known paths below it."""
        yield name
        for child in tuple(self.nodes[name].children):
            yield from self.beneath(os.path.join(name, child))

    def set(self, name: str, kind: Kind, **fields: Any) -> None:
        """Set a path's kind and the given fields. A change of kind resets the other fields."""
        self._do("_set", name, kind, fields)

    def _set(self, name: str, kind: Kind, fields: dict[str, Any]) -> None:
        node = self.nodes.get(name)
        if node is None or node.kind != kind:
            before = self._drop(name)
            node = self._attach(name, Node(kind, written=before.written, made=before.made) if before else Node(kind))
        for field, value in fields.items():
            setattr(node, field, value)

    def _attach(self, name: str, node: Node) -> Node:
        parent, base = os.path.split(name)
        if base:
            self._set(parent, "dir", {})
            self.nodes[parent].children.add(base)
        self.nodes[name] = node
        return node

    def _drop(self, name: str) -> Node | None:
        node = self.nodes.get(name)
        for inner in list(self.beneath(name)) if node else ():
            del self.nodes[inner]
        return node

    def copy(self, source: str, target: str) -> None:
        """Copy what is known of `source`, and of all below it, to `target`."""
        self._do("_copy", source, target)

    def _copy(self, source: str, target: str) -> None:
        nodes = [(name, self.nodes[name]) for name in self.beneath(source)]
        self._drop(target)
        for name, node in nodes:
            if node.kind != "missing":
                self._attach(target + name[len(source) :], structs.replace(node, children=set()))

    def visit(self, name: str, seen_as: str, now: int) -> int:
        """Count a call on the path, and return how many there have been."""
        self._do("_visit", name, seen_as, now)
        return self.visits[name]

    def _visit(self, name: str, seen_as: str, now: int) -> None:
        self.visits[name] = self.visits.get(name, 0) + 1
        self.seen_at[name] = self.seen_at[seen_as] = now

    def spend(self, index: int) -> None:
        """Mark the record at this index of the tape as applied or out of date."""
        self._do("_spend", index)

    def _spend(self, index: int) -> None:
        self.spent.add(index)

    def note_change(self, name: str, first: int, second: int) -> None:
        """Set a path's entry in `last_changes`."""
        self._do("_note_change", name, first, second)

    def _note_change(self, name: str, first: int, second: int) -> None:
        self.last_changes[name] = first, second

    def mark(self) -> bytes:
        """Return the present state, for `rewind`."""
        nodes = {name: structs.astuple(node) for name, node in self.nodes.items()}
        return marshal.dumps((nodes, self.visits, self.spent, self.last_changes))

    def rewind(self, mark: bytes) -> None:
        """Go back to what was known at a mark."""
        self._do("_rewind", mark)

    def _rewind(self, mark: bytes) -> None:
        nodes, self.visits, self.spent, self.last_changes = marshal.loads(mark)
        self.nodes = {name: Node(*fields) for name, fields in nodes.items()}

    def learn(self, name: str, record: FileRecord, listing: Listing | None = None, **fields: Any) -> None:
        """Update a path's node from a record."""
        if record.content or record.afresh:
            fields["authored"] = fields["native"] = False
        if record.afresh:
            size = record.status.size if record.status else 0
            fields = {"known": False, "held": "", "hole": size, "status": None, "signature": None} | fields
        if record.status:
            fields["status"] = tuple(record.status)
        if record.kind == "link":
            fields["target"] = record.target
        if record.content in ("pinned", "withheld"):
            fields["held"] = record.digest or "withheld"
        elif record.content == "end":
            fields |= {"appending": True, "status": None}
        elif record.content:
            fields |= {"known": True, "hole": 0, "held": ""}
        self.set(name, record.kind, **fields)
        if listing is not None:
            self.set(name, "dir", order=listing.order)
            for child, kind in [*listing.appeared, *((child, "missing") for child in listing.gone)]:
                self.set(os.path.join(name, child), kind)
