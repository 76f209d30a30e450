"""Ends every process that this one has started, however far down and in whichever session."""

import contextlib
import ctypes
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep a daemon whose parent has exited as a descendant of this process. Only Linux can do that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_descendants() -> None:
    """Kill every descendant. None is waited for, since its status belongs to whoever started it."""
    ended: set[psutil.Process] = set()
    # One may start another between the listing and its own end.
    while found := set(psutil.Process().children(recursive=True)) - ended:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        ended |= found
