"""The real clock, for our own timings. Neither a replay, freezegun nor time-machine moves it."""

import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, ModuleSpec
from importlib.util import module_from_spec

# A second instance of the built-in module: whoever replaces or diverts the functions of `time` does not reach these.
# It has no struct_time, so it is good only for the functions that return a number.
real_time = module_from_spec(ModuleSpec("time", BuiltinImporter()))

# This counter is shared by all processes of a machine, so workers' calls can be put in one order.
steady_ns: Callable[[], int] = real_time.perf_counter_ns


def is_travelling() -> bool:
    """Return whether time-machine is on. It changes the C code behind every instance of `time`."""
    return "time_machine" in sys.modules and bool(getattr(sys.modules["time_machine"], "traveller_stack", None))


def wall_ns() -> int:
    """Return the real time since 1970, in nanoseconds."""
    return int(sys.modules["_time_machine"].original_time_ns() if is_travelling() else real_time.time_ns())
