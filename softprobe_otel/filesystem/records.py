"""What a tape says about one path at one moment."""

from __future__ import annotations

import enum
import os
import stat
import sys
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

Kind = Literal["file", "dir", "link", "other", "missing"]
Signature = tuple[int, int, int]

SIZE_LIMIT = 16 << 20  # a larger file is pinned by its digest

if TYPE_CHECKING:
    unpatched = os
else:
    unpatched = sys.modules[os.name]  # for our own many calls on absolute paths


class AccessKind(enum.StrEnum):
    """How much a call must know about a path."""

    PLACE = "write"  # whether it can be made; the tape need not know
    SIZE = "append"  # the same, and where it ends
    KIND = "find"
    STATUS = "stat"
    CONTENT = "read"
    LISTING = "list"


class Status(NamedTuple):
    """The fields of a `stat` result that a tape holds."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    uid: int
    gid: int
    links: int

    @classmethod
    def of(cls, found: os.stat_result) -> Status:
        """Return the recorded fields of a real status."""
        times = found.st_mtime_ns, found.st_ctime_ns
        return cls(found.st_mode, found.st_size, *times, found.st_uid, found.st_gid, found.st_nlink)

    def in_place_of(self, found: os.stat_result) -> os.stat_result:
        """Return `found` with the recorded fields. Inode and device stay: shutil compares them with a descriptor's."""
        named = {name: getattr(found, name) for name in ("st_blksize", "st_blocks", "st_rdev") if hasattr(found, name)}
        seconds = []
        for name, time in (("st_atime", self.mtime_ns), ("st_mtime", self.mtime_ns), ("st_ctime", self.ctime_ns)):
            whole, part = divmod(time, 10**9)
            named |= {name: whole + part * 1e-9, f"{name}_ns": time}
            seconds.append(whole)
        fields = (self.mode, found.st_ino, found.st_dev, self.links, self.uid, self.gid, self.size, *seconds)
        return os.stat_result(fields, named)


class Listing(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A folder's names in the disk's order, and how they differ from what was known."""

    order: list[str]
    appeared: list[tuple[str, Kind]] = []  # not by the program's doing, and not known before
    gone: list[str] = []


class FileRecord(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a tape says about one path at one moment.

    It is taped only where a replay could not work it out from earlier records and from the program's own writes.
    """

    at: str
    kind: Kind
    status: Status | None = None
    target: str = ""
    # "start" is what the file held before the program appended, and "end" what a wrapped call appended.
    content: Literal["", "whole", "start", "end", "pinned", "withheld", "listed"] = ""
    digest: str = ""
    afresh: bool = False  # what was known of the content no longer holds
    after_write: bool = False  # the run itself had changed this path
    errno: int = 0  # the call was refused; nothing else is said
    asked: str = ""  # the path that the program gave, if that is not `at`
    visit: int = 0  # which call on that path this was, counted from 1
    # Of a change that a call made:
    between_us: tuple[int, int] | None = None  # when, on the run's clock, which orders those of calls that overlapped
    after_input: int = 0  # it follows this many pieces of a command's input, counting their end as one
    version: int = 0  # how many records of this path precede it in the entry

    def __post_init__(self) -> None:
        """Reject a hand-made record. A file that passed for listed would be served as zeros, of any size."""
        if self.content == "listed" and self.kind != "dir":
            raise ValueError("only a folder has a listing")
        if not 0 <= self.errno < 1 << 16:
            raise ValueError("no system has this error number")


def kind_of(found: os.stat_result | None) -> Kind:
    """Return the kind of file that a status describes, or "missing" for None."""
    if found is None:
        return "missing"
    return _KINDS.get(stat.S_IFMT(found.st_mode), "other")


_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}


def signature_of(found: os.stat_result) -> Signature:
    """Return the inode, size and modification time, which survive a rename and a chmod."""
    return found.st_ino, found.st_size, found.st_mtime_ns


def status_or_none(path: str) -> os.stat_result | None:
    """Return the real `lstat` of a path, or None if it is missing."""
    try:
        return unpatched.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_open(descriptor: int, inode: int) -> bool:
    """Return whether a descriptor is still open on this inode."""
    try:
        return unpatched.fstat(descriptor).st_ino == inode
    except OSError:
        return False


def list_kinds(path: str) -> dict[str, Kind]:
    """Return a folder's names with their kinds, without following links."""
    with os.scandir(path) as entries:
        return {entry.name: _kind_of_entry(entry) for entry in entries}


def _kind_of_entry(entry: os.DirEntry[str]) -> Kind:
    if entry.is_symlink():
        return "link"
    return "dir" if entry.is_dir() else "file" if entry.is_file() else "other"
