"""os.system, by way of Popen, which is where commands are taped."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator
from typing import Any


def system(command: Any) -> int:
    """Run a shell line as `os.system` does, and return its wait status."""
    line = os.fsdecode(command)
    shell = subprocess.Popen(["sh", "-c", line], executable="/bin/sh", close_fds=False, restore_signals=False)
    with _keyboard_ignored():
        returncode = shell.wait()
    return -returncode if returncode < 0 else returncode << 8


@contextlib.contextmanager
def _keyboard_ignored() -> Iterator[None]:
    """Ignore SIGINT and SIGQUIT for the length of the block, as system(3) does while it waits."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGQUIT):
            with contextlib.suppress(ValueError):  # only the main thread may set a handler
                if signal.getsignal(number) is not None:
                    stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
