"""What a command reads of the program's own stdin. It is not tapped, since most commands never read it.

The input that waits there is looked at before and after. A replay that is given input must be given the same.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import select
import stat
import threading
from typing import Any, NamedTuple

from softprobe_instrumentors.subprocess.descriptors import ready
from softprobe_instrumentors.subprocess.script import CommandScript
from softprobe_otel.redaction import for_literal

_MOST = 1 << 16
_LONGEST_PASSWORD = 64
_UNSEEN = "unseen"  # in place of a digest: the command may have read input that had yet to arrive


@functools.cache
def system_tee() -> Any:
    """Return Linux's tee(2), which copies from a pipe without emptying it, or None."""
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        tee = ctypes.CDLL(None).tee
        tee.argtypes, tee.restype = (ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.c_uint), ctypes.c_ssize_t
        return tee if hasattr(os, "splice") else None
    return None


class WaitingInput(NamedTuple):
    """The input that waits on stdin."""

    start: bytes
    is_whole: bool  # `start` is all that there will be
    offset: int | None = None  # for a file


def is_only_thread() -> bool:
    """Return whether the program has no other thread, which could be reading stdin too."""
    return sum(not thread.name.startswith("softprobe") for thread in threading.enumerate()) == 1


def waiting() -> WaitingInput | None:
    """Return the input that waits on stdin without consuming it, or None if there is none that can be seen."""
    with contextlib.suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            start = os.pread(0, _MOST, offset := os.lseek(0, 0, os.SEEK_CUR))
            return WaitingInput(start, status.st_size - offset <= _MOST, offset) if start else None
        if stat.S_ISFIFO(status.st_mode) and (events := ready({0: select.POLLIN})) and (tee := system_tee()):
            reader, writer = os.pipe()
            try:
                if tee(0, writer, _MOST, os.SPLICE_F_NONBLOCK) > 0:
                    start = os.read(reader, _MOST)
                    return WaitingInput(start, bool(events[0][1] & select.POLLHUP) and len(start) < _MOST)
            finally:
                os.close(reader)
                os.close(writer)
    return None


def _fingerprint(data: bytes) -> str:
    return for_literal(data.decode("latin-1"), guessable=len(data) <= _LONGEST_PASSWORD)


def _digest_from(offset: int) -> str:
    digest = hashlib.sha256()
    while block := os.pread(0, 1 << 20, offset):
        digest.update(block)
        offset += len(block)
    return f"sha256:{digest.hexdigest()}"


def note_read(before: WaitingInput, script: CommandScript, *, is_only_reader: bool) -> None:
    """Store a fingerprint of the input in `script`, if some was consumed while the command ran.

    Unless the command `is_only_reader`, the program may have consumed it, so a replay checks it and leaves it there.
    """
    with contextlib.suppress(OSError):
        if before.offset is not None:
            if (count := os.lseek(0, 0, os.SEEK_CUR) - before.offset) <= 0:
                return
            script.stdin_digest = "" if before.is_whole else _digest_from(before.offset)
        else:
            left = after.start if (after := waiting()) else b""
            # How much of a pipe that is still being filled the program has taken by now depends on timing.
            if left.startswith(before.start) or not (is_only_reader or before.is_whole):
                return
            count = len(before.start) - len(left) if before.start.endswith(left) else len(before.start)
            script.stdin_digest = _UNSEEN if count == len(before.start) and not before.is_whole else ""
        script.stdin_was = _fingerprint(before.start)
        script.read_of_stdin = count if is_only_reader else 0


def read_again(script: CommandScript) -> str | None:
    """Consume the input that the recorded command read. Return why not, if this run was given input that may differ."""
    if (given := waiting() if script.stdin_was else None) is None:
        return None
    if _fingerprint(given.start) != script.stdin_was:
        return "it read the program's own stdin, and this run was given other input"
    if script.stdin_digest == _UNSEEN or (script.stdin_digest and given.offset is None):
        return "it read more of the program's own stdin than can be checked; give this run no input, or use input="
    if given.offset is None:
        os.read(0, min(script.read_of_stdin, len(given.start)))
    elif script.stdin_digest and script.stdin_digest != _digest_from(given.offset):
        return "it read the program's own stdin, and this run was given other input"
    else:
        os.lseek(0, script.read_of_stdin, os.SEEK_CUR)
    return None
