"""When a replayed command stops waiting for a program that has left the recording."""

from __future__ import annotations

import select
import signal
import threading

from softprobe_instrumentors.subprocess.descriptors import ready
from softprobe_instrumentors.subprocess.registry import Wait, by_pid
from softprobe_instrumentors.subprocess.running import now
from softprobe_instrumentors.subprocess.script import CommandStep
from softprobe_otel._util import DEBUGGERS, module_of, thread_stacks
from softprobe_otel.instrumentor import Answer, Category, Episode, Live, Observer

GRACE_S = 5.0
STUCK_S = 1.0
QUIET_S = 0.3
_AWAITED = {
    "input": "sent more input",
    "end_input": "closed its input",
    "hang_up": "stopped reading",
    "signal": "sent a signal",
    "unfinished": "ended while the command was still running",
}


def timeout_for(awaited_event: CommandStep) -> float:
    """Return how many seconds a replayed command waits for the program to do `awaited_event`."""
    return 2 * awaited_event.after_ms / 1000 + GRACE_S


def describe_expected(awaited_event: CommandStep) -> str:
    """Return what the recording did at this step, for a miss's message."""
    return f"the recording {_AWAITED[awaited_event.kind]} here" + (
        f" ({signal_name(awaited_event.signal)})" if awaited_event.signal else ""
    )


def signal_name(number: int) -> str:
    """Return a name such as SIGTERM, or "signal N" for an unknown number."""
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def is_stuck(waits: list[Wait]) -> bool:
    """Return whether the program is blocked on the command, with no thread, command or alarm that could act."""
    blocked = any(wait.blocks and (wait.pipe is None or not ready({wait.pipe: select.POLLIN})) for wait in waits)
    return (
        blocked and threading.active_count() == 1 and len(by_pid) <= 1 and not signal.getitimer(signal.ITIMER_REAL)[0]
    )


class Delays(Observer):
    """Tracks why a replay may be slower than its recording: live calls, and a debugger."""

    def __init__(self, episode: Episode) -> None:
        self._live: dict[Live, float] = {}
        self._last_live = 0.0
        episode.gate.observers.append(self)

    def began(self, live: Live) -> None:
        """Note when a live call began."""
        self._live[live] = now()

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """Note that a live call has ended."""
        self._live.pop(live, None)
        self._last_live = now()

    def explain_wait(self, since: float) -> bool:
        """Return whether a live call or a debugger may account for the time that has passed `since`."""
        # A live server that was started earlier may run for ever.
        calls = self._live.copy().items()
        live = any(began >= since or live.call.category is not Category.CHILD_PROCESS for live, began in calls)
        return live or self._last_live > since or _is_debugged()


def _is_debugged() -> bool:
    return any(module_of(frame) in DEBUGGERS for stack in thread_stacks().values() for frame in stack)
