"""What a command reads of the program's own stdin. It is not tapped, since most commands never read it.

The input that waits there is looked at before and after. A replay that is given input must be given the same.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import stat
import threading
from typing import Any

from softprobe_instrumentors.subprocess.descriptors import ready
from softprobe_instrumentors.subprocess.script import CommandScript
from softprobe_otel.redaction import for_literal

_MOST = 1 << 16
_LONGEST_PASSWORD = 64


@functools.cache
def system_tee() -> Any:
    """Return Linux's tee(2), which copies from a pipe without emptying it, or None."""
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        tee = ctypes.CDLL(None).tee
        tee.argtypes, tee.restype = (ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.c_uint), ctypes.c_ssize_t
        return tee if hasattr(os, "splice") else None
    return None


def waiting() -> bytes:
    """Return the start of the input that waits on stdin, without consuming it.

    With a second thread it returns nothing, since input that disappears need not have gone to the command.
    """
    with contextlib.suppress(OSError):
        if sum(not thread.name.startswith("softprobe") for thread in threading.enumerate()) > 1:
            return b""
        mode = os.fstat(0).st_mode
        if stat.S_ISREG(mode):
            return os.pread(0, _MOST, os.lseek(0, 0, os.SEEK_CUR))
        if stat.S_ISFIFO(mode) and ready({0: select.POLLIN}) and (tee := system_tee()):
            reader, writer = os.pipe()
            try:
                return os.read(reader, _MOST) if tee(0, writer, _MOST, os.SPLICE_F_NONBLOCK) > 0 else b""
            finally:
                os.close(reader)
                os.close(writer)
    return b""


def _fingerprint(data: bytes) -> str:
    return for_literal(data.decode("latin-1"), guessable=len(data) <= _LONGEST_PASSWORD)


def note_read(before: bytes, script: CommandScript) -> None:
    """Store in `script` how much of the waiting input the command read, and a fingerprint of it."""
    after = waiting() if before else b""
    if not after.startswith(before):
        script.read_of_stdin = len(before) - len(after) if before.endswith(after) else len(before)
        script.stdin_was = _fingerprint(before)


def read_again(script: CommandScript) -> bool:
    """Consume the input that the recorded command read. Return False if this run was given other input."""
    given = waiting() if script.stdin_was else b""
    if given and _fingerprint(given) != script.stdin_was:
        return False
    if given:
        os.read(0, min(script.read_of_stdin, len(given)))
    return True
