"""Tells the launcher's seccomp supervisor what the guard in this process has allowed.

A message is a write to a descriptor that cannot exist, which the kernel shows to the supervisor. So it needs no file or
variable, and it arrives before the call that it allows is made.
"""

import _thread
import contextlib
import functools
import os
from typing import Literal

MESSAGE_FD = 0x7FFF5350

Subject = Literal["joined", "socket", "name", "command", "rule", "live"]

filter_active = False


def register_process() -> None:
    """Have the supervisor restrict this process and its forks to what is allowlisted or covered by a rule."""
    global filter_active  # noqa: PLW0603
    with contextlib.suppress(OSError, AttributeError):  # there is no supervisor
        os.pwrite(MESSAGE_FD, b"joined ", 0)
        filter_active = True


def allow(subject: Subject, detail: object) -> None:
    """Add an item to the supervisor's allowlist. Does nothing if there is no supervisor."""
    if filter_active:
        try:  # noqa: SIM105
            os.pwrite(MESSAGE_FD, f"{subject} {detail}".encode(errors="surrogatepass"), 0)
        except OSError:  # the supervisor is gone, and the kernel refuses all that it would have asked
            pass


def allow_once(subject: Subject, detail: str) -> None:
    """Call `allow`, unless this thread has recently sent the same item."""
    if filter_active:
        _allow_for_thread(_thread.get_native_id(), subject, detail)


@functools.lru_cache(256)
def _allow_for_thread(_: int, subject: Subject, detail: str) -> None:
    allow(subject, detail)


def is_filter_active() -> bool:
    """Return whether the kernel asks a supervisor before this process connects or starts a program."""
    return filter_active
