"""Tells the launcher which of a replay's system calls are Python's own, and so mean the real disk."""

from __future__ import annotations

import hashlib
import mmap

from softprobe_otel._util.real_os import os, read_file

NATIVE, NEXT_CALL, ALL_CALLS = range(3)  # what a thread's mark says is Python's
PROBE = "is-redirected"  # a name in the run's folder that only the launcher's answer makes exist
_FILE, _THREAD_IDS = "thread-marks", (1 << 22) + 1


def open_marks(run_folder: str) -> mmap.mmap:
    """Return the run's shared table, which has a byte for each thread id. The file is sparse."""
    descriptor = os.open(os.path.join(run_folder, _FILE), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.ftruncate(descriptor, _THREAD_IDS)
        return mmap.mmap(descriptor, _THREAD_IDS)
    finally:
        os.close(descriptor)


def membership_file(run_folder: str, thread: int | str) -> str:
    """Return the file that exists if a thread's process keeps marks. Its forks share it, and a command has another."""
    return os.path.join(run_folder, f"marks-{hashlib.sha256(read_file(f'/proc/{thread}/auxv')).hexdigest()}")
