"""The file of a Unix socket that Python binds during a replay. Clients must find it, so it is real while that lasts."""

import contextlib
import errno
import os
import weakref
from collections.abc import Callable
from typing import Any

from softprobe_instrumentors.guard.verdict import guarding_episode
from softprobe_otel.guard import bind_through_broker, with_broker_fallback
from softprobe_otel.instrumentor import unobserved


def bind_to_file(bind: Callable[..., None], sock: Any, *args: Any) -> None:
    """Bind a socket to the path in `args`, though Landlock refuses that, and remove the file when the replay ends."""
    path = os.fsdecode(bytes(args[0]) if isinstance(args[0], bytearray | memoryview) else args[0])
    try:
        bind(*args)
    except PermissionError as error:
        if not (error.errno == errno.EACCES and os.path.isabs(path) and bind_through_broker(sock.fileno(), path)):
            raise
    episode = None if "/pymp-" in path else guarding_episode()  # a fork server outlives it, and is cleaned up anyway
    if episode and episode.plan.is_isolated and not episode.policy.live.cover_target("file", path):
        with unobserved(), contextlib.suppress(OSError):
            real = os.path.realpath(path)
            episode.at_end.callback(
                _remove, real, os.lstat(real), os.getpid(), None if episode.holds_process else weakref.ref(sock)
            )


def _remove(path: str, made: os.stat_result, process: int, server: Callable[[], Any] | None) -> None:
    """A server that is still open when `sp.episode()` ends keeps its file, which the program can then really remove."""
    if server is not None and (sock := server()) is not None and sock.fileno() >= 0:
        return
    with unobserved(), contextlib.suppress(OSError):
        if process == os.getpid() and os.path.samestat(os.lstat(path), made):
            with_broker_fallback(os.unlink)(path)
