"""Cookie jars go by the recording's date on replay. Otherwise a tape would stop matching when its cookies expired."""

from __future__ import annotations

import time
from types import BuiltinFunctionType
from typing import Any

from softprobe_instrumentors.clock.functions import keepers
from softprobe_instrumentors.clock.sequences import ClockSequences
from softprobe_otel._util import is_travelling, real_time

JARS = ("http.cookiejar", "aiohttp.cookiejar")


class JarTime:
    """Stands for the `time` module. Nothing is taped, since a jar looks at the clock on every request."""

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    def time(self) -> float:
        if type(time.time) is not BuiltinFunctionType or is_travelling():
            return time.time()  # the user's own test has set the clock
        keeper = keepers.here()
        now: float = real_time.time()
        return now + (keeper.progress.lead() if isinstance(keeper, ClockSequences) and keeper.replays else 0)
