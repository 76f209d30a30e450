"""Refuses an interpreter that cannot take part in a run."""

import sys

from softprobe_otel.errors import UsageError


def refuse_free_threading() -> None:
    """Raise UsageError on a free-threaded build. Our in-place patches of built-ins are safe only under the GIL."""
    if "t" in getattr(sys, "abiflags", "") or "free-threading" in sys.version:  # Windows has no abiflags
        raise UsageError(
            f"{sys.executable} is a free-threaded build of Python, which softprobe-otel cannot patch safely, "
            "even with the GIL switched on; use the standard build"
        )
