"""Tells episodes that are open side by side in one context from those that are nested.

An episode opened by a `with` statement or a test fixture encloses the code that follows, so the innermost one takes
its calls. One that is opened by hand, or in a generator, stays open while unrelated code runs. Of two such, neither
encloses the other.
"""

from __future__ import annotations

import dis
import functools
import inspect
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import TYPE_CHECKING

from softprobe_otel._util.stack import callers, is_own_frame, module_of
from softprobe_otel.episodes import context

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

_ENTERING = {"__enter__", "__aenter__"}
_BEGINNING_WITH = ("BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL")  # the last, from Python 3.14 on
_CALLING = ("CALL", "GET_AWAITABLE", "LOAD_CONST", "SEND")
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
# These end what they have begun in the reverse order.
_FIXTURE_RUNNERS = ("_pytest.", "pytest_asyncio.", "anyio.pytest_plugin", "unittest.")

_probe: ContextVar[None] = ContextVar("softprobe_probe")
_latest: ContextVar[Opening | None] = ContextVar("softprobe_opening", default=None)


class Opening:
    """How an episode is being opened. Make it before the episode begins, in the call that the program made."""

    def __init__(self) -> None:
        self._is_detached, self._generator = _how_entered()
        self._token = _probe.set(None)
        self.episode: Episode | None = None
        self.outer_replay_id = context.owning_replay_id.get()  # to be restored when the episode ends
        self._others: list[Opening] = []
        earlier = _latest.get()
        if self._is_detached and earlier is not None and earlier._is_in_this_context():
            self._others = [one for one in (*earlier._others, earlier) if one.episode is not None]

    def join(self, episode: Episode) -> context.Scope:
        """Return the scope for the code that follows: the episode, or a group if others are open beside it."""
        if not self._is_detached or episode.mode == "trace" or episode.plan.evaluations_only:
            return episode
        self.episode = episode
        _latest.set(self)
        outer = episode.outer
        episode.on_stop(self._forget)
        self._others = [one for one in self._others if not one._encloses_caller()]
        others = [one.episode for one in self._others if one.episode is not None]
        if not others or (outer is not None and outer not in others and not outer.episode.holds_process):
            self._others = []
            return episode
        episode.outer, self.outer_replay_id = others[0].outer, self._others[0].outer_replay_id
        return context.SideBySide([*others, episode], episode.outer)

    def _forget(self) -> None:
        self.episode = self._generator = None

    def _is_in_this_context(self) -> bool:
        """A task or thread that was started inside an episode has a copy of its context, and may nest another."""
        try:
            _probe.reset(self._token)
        except ValueError:
            return False
        self._token = _probe.set(None)
        return True

    def _encloses_caller(self) -> bool:
        return any(frame is self._generator for frame in callers())


def _how_entered() -> tuple[bool, FrameType | None]:
    """Return whether the episode outlives the statement that opens it, and the generator that holds it, if any."""
    generator = None
    for frame in callers():
        if module_of(frame).startswith(_FIXTURE_RUNNERS):
            break
        code = frame.f_code
        if is_own_frame(frame):
            pass
        elif module_of(frame) == "contextlib" and code.co_name in _ENTERING:
            generator = None  # it is a context manager's, so its user decides
        elif not _ENTERING.isdisjoint(code.co_names) and not _is_with_statement(code, frame.f_lasti):
            # It is opened by hand, or by an ExitStack.
            return True, generator
        elif code.co_flags & _GENERATOR:
            generator = generator or frame
        else:
            return generator is not None, generator
    return False, None


@functools.lru_cache(maxsize=256)
def _is_with_statement(code: CodeType, offset: int) -> bool:
    """Return whether the instruction at `offset` is part of entering a `with` or `async with` statement."""
    names = [one.opname for one in dis.get_instructions(code) if one.offset <= offset]
    return next((name for name in reversed(names) if name not in _CALLING), "") in _BEGINNING_WITH
