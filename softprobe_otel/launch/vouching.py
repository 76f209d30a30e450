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

is_heard = False


def enlist() -> None:
    """From here on, this process and its forks may do natively only what is vouched for or what a rule allows."""
    global is_heard  # noqa: PLW0603
    with contextlib.suppress(OSError, AttributeError):  # there is no warden
        os.pwrite(LINE, b"member ", 0)
        is_heard = True


def vouch(subject: Subject, detail: object) -> None:
    if is_heard:
        try:  # noqa: SIM105
            os.pwrite(LINE, f"{subject} {detail}".encode(errors="surrogatepass"), 0)
        except OSError:  # the warden is gone, and the kernel refuses all that it would have asked
            pass


def vouch_once(subject: Subject, detail: str) -> None:
    if is_heard:
        _vouch_as(_thread.get_native_id(), subject, detail)


@functools.lru_cache(256)
def _vouch_as(_: int, subject: Subject, detail: str) -> None:
    vouch(subject, detail)
