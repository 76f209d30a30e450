"""Starts the launcher's background threads."""

import _thread
import signal
from collections.abc import Callable


def start_thread_with_signals_blocked(work: Callable[[], object]) -> None:
    """Start a thread that receives no signals, so that each one interrupts the main thread's wait."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # which the thread inherits
    try:
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
