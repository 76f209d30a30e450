"""The application's readings of the wall clock, the monotonic clocks and the CPU clocks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from softprobe_instrumentors.clock import deadlines
from softprobe_instrumentors.clock.functions import stores
from softprobe_instrumentors.clock.patches import ClockPatches
from softprobe_instrumentors.clock.sequences import ClockSequences
from softprobe_otel._util import is_travelling
from softprobe_otel.instrumentor import Episode, Instrumentor
from softprobe_otel.readings import restore_zone

_patches = functools.cache(ClockPatches)


class ClockInstrumentor(Instrumentor):
    """Records and replays the readings of `time` and `datetime`."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for each module that reads or sets a clock."""
        return {
            "time": self._patch,
            "asyncio": self._patch_asyncio,
            "_time_machine": self._make_way_for,
        }

    @contextlib.contextmanager
    def attached_to(self, episode: Episode) -> Iterator[None]:
        """Give an episode its clock sequences, and put a replay in the recorded time zone."""
        if not episode.has_tape:
            yield
            return
        store = ClockSequences(episode)
        with stores.including(store), store.recorded_zone():
            yield

    def _patch(self, time: Any) -> None:
        if hasattr(time, "tzset"):
            self.wrap_in_place(time.tzset, "tzset", restore_zone)
        patches = _patches()
        patches.switch(wall=not is_travelling(), others=True)
        self.on_removal(lambda: patches.switch(wall=False, others=False))

    def _patch_asyncio(self, asyncio: Any) -> None:
        self.wrap_in_place(asyncio.timeout_at, "timeout_at", deadlines.timeout_at)
        self.replace_method(asyncio.Timeout, "reschedule", deadlines.method)
        self.replace_method(asyncio.BaseEventLoop, "call_at", deadlines.method)

    def _make_way_for(self, time_machine: Any) -> None:
        """time-machine writes into the same C structures, so the wall clock is its alone while it travels."""

        def patch(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            _patches().switch(wall=False, others=self._active)
            return wrapped(*args, **kwargs)

        def unpatch(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            wrapped(*args, **kwargs)
            _patches().switch(wall=self._active, others=self._active)

        self.wrap(time_machine, "patch", patch)
        self.wrap(time_machine, "unpatch", unpatch)
