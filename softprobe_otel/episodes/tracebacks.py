"""Makes a traceback that the program formats the same text when recording and on replay.

Agents send tracebacks to their model. Our own frames are left out, and a replayed exception has the frames in which it
was raised. Between those and the program, a library may still take another path on replay: a future is done already,
or a transport is never opened. So the recording also keeps the frames of each traceback that is formatted.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.tracebacks import chain_of, hide_own_frames, without_own_frames
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes import context
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.serialization.exceptions import message_of
from softprobe_otel.serialization.frames import encode_frames, rebuild_traceback
from softprobe_otel.shared_state.run_state import Missed
from softprobe_otel.tape.format import Setup, digest_of, encode_sorted

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

_VARYING = re.compile(r"0x[0-9a-f]+|\d+")  # addresses, ports and times in a message
_CANCELLATIONS = ("CancelledError", "Cancelled")  # asyncio's and trio's

_lock = ForkSafeLock(LockRank.PATCHES)
_users: list[object] = []
_undo = contextlib.ExitStack()
_head_of_chain: ContextVar[str] = ContextVar("softprobe_traceback", default="")


class FormattedTracebacks:
    """The tracebacks that one episode has formatted, known by their exception and their frames in the application."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._recorded = episode.tape.setup.tracebacks if episode.mode == "replay" else {}
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, list[list[Any]]] = {}

    def as_recorded(self, trace: TracebackType, error: BaseException | None) -> tuple[TracebackType | None, str]:
        """Return the traceback to format in place of this one, and its key."""
        episode, frames = self._episode, encode_frames(trace, with_library_paths=True)
        key = self._key(frames, error)
        self._counts[key] += 1
        place = f"{key}:{self._counts[key]}"  # the tape has only those that differ from the one before
        known = self._recorded.get(place) or self._latest.get(key)
        if episode.mode == "replay" and known is not None:
            self._latest[key] = known
            with contextlib.suppress(
                TypeError, ValueError, LookupError, AttributeError, OverflowError
            ):  # a forged tape
                return trace if known == frames else rebuild_traceback(known), key
        elif episode.recorder is not None and known != frames:
            self._latest[key] = frames
            episode.recorder.remember(Setup(tracebacks={place: episode.keys.scrubbed_value(frames)}))
        return trace, key

    def _key(self, frames: list[list[Any]], error: BaseException | None) -> str:
        head = _head_of_chain.get()
        # A cancellation comes from outside, and a replay is not waiting where the recording was.
        in_application = [] if type(error).__name__ in _CANCELLATIONS else [f[:4] for f in frames if len(f) == 7]
        message = _VARYING.sub("", self._episode.keys.name(message_of(error))) if error is not None else ""
        caught_in = head or [frame[:2] for frame in frames[:1]]
        return digest_of(encode_sorted([caught_in, type(error).__qualname__, message, in_application]))[-16:]


def _shown(trace: TracebackType | None, error: BaseException | None = None) -> tuple[TracebackType | None, str]:
    trace = without_own_frames(trace, error)
    episodes = context.candidate_episodes()
    if trace is None or len(episodes) != 1 or not episodes[0].has_tape or not episodes[0].accepts(None):
        return trace, ""
    with unobserved():
        return episodes[0].state(FormattedTracebacks).as_recorded(trace, error)


def _describe(real: Any, self: Any, exc_type: Any, exc_value: Any, exc_traceback: Any, **options: Any) -> None:
    """Wrap `TracebackException.__init__`, which calls itself with `_seen` for each other exception of the chain."""
    error = exc_value if isinstance(exc_value, BaseException) else None
    if error is not None and options.get("_seen") is None:
        hide_own_frames(error)
    trace, key = _shown(exc_traceback, error)
    token = _head_of_chain.set(key)
    try:
        real(self, exc_type, exc_value, trace, **options)
    finally:
        _head_of_chain.reset(token)


def _print_uncaught(real: Any, kind: Any, error: Any, trace: Any) -> None:
    with _ready_to_print(error):
        real(kind, error, without_own_frames(trace, error))


def _print_uncaught_in_thread(real: Any, args: Any) -> None:
    with _ready_to_print(error := args.exc_value):
        real(
            threading.ExceptHookArgs([args.exc_type, error, without_own_frames(args.exc_traceback, error), args.thread])
        )


@contextlib.contextmanager
def _ready_to_print(error: BaseException | None) -> Iterator[None]:
    """Remove our frames, and meanwhile shorten a miss that the end of the run explains."""
    with contextlib.ExitStack() as stack:
        if error is not None:
            hide_own_frames(error)
            for one in chain_of(error):
                if isinstance(one, ReplayMissError) and not isinstance(one.args[0], str) and _is_explained_later(one):
                    stack.callback(setattr, one, "args", one.args)
                    one.args = (f"{one.diagnostic.headline()} (explained below)",)
        yield


def _is_explained_later(miss: ReplayMissError) -> bool:
    """A run reports its first miss in full."""
    for episode in list(context.running):
        if miss in episode.report.raised_misses:
            with unobserved():
                first = next((event for event in episode.run_state.events() if isinstance(event, Missed)), None)
            return first is not None and str(first.diagnostic) == str(miss.diagnostic)
    return False


@contextlib.contextmanager
def formatting_patched() -> Iterator[None]:
    """Patch the `traceback` module and the hooks that print an uncaught exception, while any episode needs it."""
    with _lock:
        if not _users:
            _patch()
        _users.append(user := object())
    try:
        yield
    finally:
        with _lock:
            _users.remove(user)
            if not _users:
                _undo.close()


def _patch() -> None:
    from softprobe_otel._util.in_place_patches import patch_for  # which needs ctypes

    _wrap(traceback.TracebackException, "__init__", _describe)
    _wrap(traceback, "walk_tb", lambda real, tb: real(_shown(tb)[0]))
    _wrap(sys, "excepthook", _print_uncaught)
    _wrap(threading, "excepthook", _print_uncaught_in_thread)
    if patch := patch_for(traceback.extract_tb, "extract_tb", _extracting):
        patch.switch(True)
        _undo.callback(patch.switch, False)


def _extracting(real: Callable[..., Any]) -> Callable[..., Any]:
    # With a limit of 1, a tool that follows `tb_next` itself, as pytest does, is asking about that very entry.
    return lambda tb, limit=None: real(tb if limit == 1 else _shown(tb)[0] or tb, limit)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    real = getattr(owner, name)
    ours = functools.wraps(real)(lambda *args, **kwargs: wrapper(real, *args, **kwargs))

    def unwrap() -> None:
        if getattr(owner, name) is ours:  # under the program's own patch it cannot be taken out, and does no harm
            setattr(owner, name, real)

    setattr(owner, name, ours)
    _undo.callback(unwrap)
