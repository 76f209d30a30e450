"""What the kernel guards need to know of a run."""

from typing import Protocol

from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.tape import Tape


class GuardedRun(Protocol):
    """A launched run, as its supervisor holds it."""

    plan: Plan
    tape: Tape
    run_state: SharedRunState
