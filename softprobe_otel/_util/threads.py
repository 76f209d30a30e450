"""Starts the launcher's background threads."""

import _thread
import signal
from collections.abc import Callable


def start_thread_with_signals_blocked(work: Callable[[], object]) -> None:
    """Every signal must go to the main thread, or its wait for the program would not be interrupted."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # which the thread inherits
    try:
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
