"""Tells whether every thread of the program is blocked, so that nothing more happens until something wakes one."""

from __future__ import annotations

import _thread
import sys

from softprobe_otel._util.clock import real_time
from softprobe_otel._util.real_os import os

_BUSY = b"RD"  # running or runnable, and waiting for the disk
_QUIET_S = 0.003


def cpu_of_other_threads_s() -> float:
    """Return the CPU time that this process has used outside the calling thread."""
    return float(real_time.process_time() - real_time.thread_time())


def others_are_blocked(root: int | None = None) -> bool:
    """Return whether no other thread of this process can run, nor any process in the tree of `root`.

    One that waits for the GIL looks asleep. But each read here gives up the GIL, so it is then either seen to be
    runnable, or has run and blocked again, which the count of context switches shows.
    """
    if sys.platform == "linux":
        before, own = _switches_of_other_threads(), str(_thread.get_native_id())
        if threads := _listed("/proc/self/task"):
            # Threads come last: a child that has just gone to sleep may have woken one.
            is_busy = root is not None and not _processes_are_blocked(root)
            is_busy = is_busy or any(_is_busy(f"/proc/self/task/{thread}") for thread in threads if thread != own)
            return not is_busy and _switches_of_other_threads() == before
    used = cpu_of_other_threads_s()
    real_time.sleep(_QUIET_S)
    return cpu_of_other_threads_s() - used < _QUIET_S / 100


def _processes_are_blocked(root: int) -> bool:
    processes = [str(root)]
    for process in processes:
        for thread in _listed(f"/proc/{process}/task"):
            folder = f"/proc/{process}/task/{thread}"
            if int(process) != os.getpid() and _is_busy(folder):
                return False
            processes += _read(f"{folder}/children").decode().split()
    return True


def _switches_of_other_threads() -> int:
    import resource

    while True:
        own = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        total = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        if resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw == own:
            return total - own


def _is_busy(thread_folder: str) -> bool:
    state = _read(f"{thread_folder}/stat").rpartition(b") ")[2][:1]
    return bool(state) and state in _BUSY


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 16)
        finally:
            os.close(descriptor)
    except OSError:  # the thread has ended
        return b""
