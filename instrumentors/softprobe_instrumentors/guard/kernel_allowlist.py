"""Tells the seccomp supervisor when native code is unrestricted: while the program's own code runs for real."""

import contextlib
from collections.abc import Iterator

from softprobe_otel._util import renew_in_forked_children
from softprobe_otel.episodes import open_scope
from softprobe_otel.guard import allow, is_filter_active, register_process
from softprobe_otel.instrumentor import Answer, Category, Episode, Live, Observer


class _LiveCalls(Observer):
    """Counts the live tools, MCP calls and evaluations. A taped client or command needs no count: the guard sees it."""

    def __init__(self) -> None:
        self._open: set[object] = set()
        renew_in_forked_children(self)

    def open(self, scope: object) -> None:
        self._open.add(scope)
        allow("live", 1)

    def close(self) -> None:
        allow("live", -len(self._open))
        self._open.clear()

    def began(self, live: Live) -> None:
        if "args" in live.call.request or live.call.category in (Category.EVALUATION, Category.MCP_CALL):
            self.open(live)

    def finishing(self, live: Live, answer: Answer | None) -> None:
        if live in self._open:
            self._open.discard(live)
            allow("live", -1)

    def renew_after_fork(self) -> None:
        self._open &= {open_scope()}
        if self._open:
            allow("live", 1)


@contextlib.contextmanager
def registered_with_supervisor(episode: Episode) -> Iterator[None]:
    """Keep the seccomp supervisor, if there is one, informed of an episode's rules and live calls."""
    gate = episode.gate
    if episode.holds_process and episode.plan.is_isolated:
        register_process()
    if not is_filter_active():
        yield
        return
    with contextlib.closing(_LiveCalls()) as calls:
        if not gate.replaying:  # a recording that the replayed program makes
            calls.open(episode)
        if not episode.holds_process:
            for rule in episode.policy.live_and_fallback:
                allow("rule", rule)
        if episode.policy.live_and_fallback:
            gate.observers.append(calls)
        yield
