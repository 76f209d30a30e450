"""What a run has spent and reserved, shared by its threads, tasks and processes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from softprobe_otel._util.locks import ForkSafeLock, LockRank

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode


class Budget:
    """The dollars that one process has spent or reserved. Evaluations outside any episode share one."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock(LockRank.EVALUATION_BUDGET)
        self._committed = Decimal(0)

    def reserve(self, amount: Decimal, limit: Decimal | None) -> Decimal | None:
        """Add `amount`, which may be negative, and return None. If that would pass `limit`, return what is left."""
        with self._lock, self._current():
            if limit is not None and self._committed + amount > limit:
                return max(limit - self._committed, Decimal(0))
            self._committed += amount
            return None

    def _current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class SharedBudget(Budget):
    """A budget that a run's processes share through a locked file in the run's folder."""

    def __init__(self, episode: Episode) -> None:
        super().__init__()
        self._file = Path(episode.plan.folder, "evaluation-spend")

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        if not self._file.parent.exists():  # an evaluation has outlived its run
            yield
            return
        import filelock

        with filelock.FileLock(f"{self._file}.lock").acquire(poll_interval=0.001):
            if self._file.exists():
                self._committed = Decimal(self._file.read_text(encoding="ascii"))
            yield
            scratch = self._file.with_suffix(".new")  # a process may be killed while it writes
            scratch.write_text(str(self._committed), encoding="ascii")
            scratch.replace(self._file)


process_budget = Budget()
