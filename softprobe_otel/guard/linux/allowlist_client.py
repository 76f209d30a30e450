"""How a Python of a launched replay tells the warden what the guard has let through.

A message is a write to a descriptor that cannot exist, which the kernel shows to the warden. So it needs no file or
variable, and it has been heard before the call that it speaks of is made.
"""

import _thread
import contextlib
import functools
import os
from typing import Literal

LINE = 0x7FFF5350

Subject = Literal["member", "socket", "name", "command", "rule", "live"]

filter_active = False


def register_process() -> None:
    """From here on, this process and its forks may do natively only what is vouched for or what a rule allows."""
    global filter_active  # noqa: PLW0603
    with contextlib.suppress(OSError, AttributeError):  # there is no warden
        os.pwrite(LINE, b"member ", 0)
        filter_active = True


def allow(subject: Subject, detail: object) -> None:
    if filter_active:
        try:  # noqa: SIM105
            os.pwrite(LINE, f"{subject} {detail}".encode(errors="surrogatepass"), 0)
        except OSError:  # the warden is gone, and the kernel refuses all that it would have asked
            pass


def allow_once(subject: Subject, detail: str) -> None:
    if filter_active:
        _vouch_as(_thread.get_native_id(), subject, detail)


@functools.lru_cache(256)
def _vouch_as(_: int, subject: Subject, detail: str) -> None:
    allow(subject, detail)


def is_filter_active() -> bool:
    """Return whether the kernel asks a supervisor before this process connects or starts a program."""
    return filter_active
