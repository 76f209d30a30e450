"""Keeps placeholders out of the real files that a `live` rule lets a replay write, such as a cache of tokens."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from softprobe_otel._util import real_os
from softprobe_otel._util.audit import listen_to_audit_events
from softprobe_otel._util.real_os import open_file
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.filesystem.edited_since import read_small
from softprobe_otel.filesystem.records import SIZE_LIMIT
from softprobe_otel.redaction.stand_ins import placeholders_behind

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

_CHECKED_EACH_TIME = 1 << 14  # a larger file, such as a growing log, is checked only at the end
_LONGEST_STAND_IN = 1 << 12
_running: set[LiveWrites] = set()


class LiveWrites:
    """Stops a write or a rename that would put a placeholder in a real file, and fails the run.

    What native code writes is seen only afterwards, and the file is then put back.
    """

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self._clean: dict[str, bytes | None] = {}  # None: there was no such file
        episode.at_end.callback(self.check)
        episode.at_end.callback(functools.partial(_running.discard, self))

    def about_to_write(self, path: str) -> None:
        """Keep the content of a file, to put back."""
        _running.add(self)
        _listen_for_renames()
        with unobserved():
            path = os.path.realpath(path)
            if path not in self._clean:
                self._clean[path] = read_small(path)
            elif not os.path.isfile(path) or os.path.getsize(path) <= _CHECKED_EACH_TIME:
                self._check(path)

    def check(self) -> None:
        """Check every file that was written."""
        with unobserved():
            for path in self._clean:
                self._check(path)

    def write_check(self, path: str, *, appends: bool) -> WriteCheck | None:
        """Return the check for the writes through one opening of a file, if `about_to_write` was told of it."""
        with unobserved():
            path = os.path.realpath(path)
        return WriteCheck(self, path, appends=appends) if path in self._clean else None

    def new_placeholders(self, path: str, data: bytes | None) -> set[str]:
        """Return the placeholders in `data` that the file did not hold already."""
        found = _placeholders(data)
        return found and found - _placeholders(self._clean[path])

    def refuse_move(self, source: str, target: str) -> None:
        """Raise if a rename would bring a placeholder to a real file."""
        with unobserved():
            if (target := os.path.realpath(target)) not in self._clean:
                return
            found = self.new_placeholders(target, read_small(source))
        if found:
            raise SoftprobeError(self.fail(target, found, "the file was left as it was"))

    def _check(self, path: str) -> None:
        if found := self.new_placeholders(path, now := read_small(path)):
            self.fail(path, found, self.put_back(path))
        else:
            self._clean[path] = now

    def put_back(self, path: str) -> str:
        """Give a file the content that it had before it was opened, and return a phrase on how that went."""
        try:
            if (before := self._clean[path]) is None:
                os.remove(path)
            elif len(before) > SIZE_LIMIT:
                return "the file is too large to put back"
            else:
                with open_file(path, "wb") as file:
                    file.write(before)
        except OSError as error:
            return f"the file could not be put back: {error}"
        return "the file was put back as it was"

    def fail(self, path: str, found: set[str], outcome: str) -> str:
        """Fail the run, and return the message."""
        self.episode.fail(
            message := f"the program tried to write {min(found)}, which only stands for a credential, to the real file "
            f"{path}; {outcome}. "
            "Take the file out of the --live rule, or let the call that gives this credential run for real too"
        )
        return message


class WriteCheck:
    """Judges each write through one opening of a real file. After the first that it refuses, it refuses all."""

    def __init__(self, writes: LiveWrites, path: str, *, appends: bool) -> None:
        self.episode = writes.episode
        self._writes, self._path, self._appends = writes, path, appends
        self._tail = b""  # a placeholder may be split between two writes
        self._has_refused = False

    def is_open_as(self, descriptor: int) -> bool:
        """Return whether the descriptor is open on the checked file."""
        try:
            return os.path.samestat(real_os.os.fstat(descriptor), real_os.os.stat(self._path))
        except OSError:
            return False

    def allows(self, data: bytes) -> bool:
        """Return whether the data may be written. If not, the run fails, and an overwritten file is put back."""
        if self._has_refused:
            return False
        with unobserved():
            if found := self._writes.new_placeholders(self._path, data := self._tail + data):
                self._has_refused = True
                outcome = "the write was dropped" if self._appends else self._writes.put_back(self._path)
                self._writes.fail(self._path, found, outcome)
        self._tail = data[-_LONGEST_STAND_IN:]
        return not found


@functools.cache
def _listen_for_renames() -> None:
    listen_to_audit_events({"os.rename": _renaming})


def _renaming(source: Any, target: Any, *_: object) -> None:
    for writes in list(_running):
        writes.refuse_move(os.fsdecode(source), os.fsdecode(target))


def _placeholders(data: bytes | None) -> set[str]:
    return set(placeholders_behind((data or b"").decode("latin-1")))
