"""Which of a tape's writes have happened in this run, in any thread or process."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from softprobe_otel.shared_state.run_state import SharedRunState

_FOREIGN = -1  # a live write that the tape does not hold


class WriteHistory:
    """The writes that have happened in this run.

    `writes` are the indexes of the entries that are writes. The caller keeps threads apart.
    """

    def __init__(self, writes: list[int], run_state: SharedRunState) -> None:
        self._writes = writes
        self._log = run_state.log("writes")
        self._order: list[int] = []
        self._happened: set[int] = set()
        self._unbroken = 0  # so many of the tape's writes have happened, from the first on

    def add(self, index: int | None) -> None:
        """Tell all processes of a write. None stands for one that is not on the tape."""
        self._log.add(b"%d\n" % (_FOREIGN if index is None else index))

    def catch_up(self) -> None:
        """Read the writes that were added since the last call."""
        for line in self._log.new_lines():
            if line.startswith(b"back to "):
                del self._order[int(line.split()[-1]) :]
                self._happened, self._unbroken = set(self._order), 0
            else:
                self._order.append(int(line))
                self._happened.add(int(line))
        while self._unbroken < len(self._writes) and self._writes[self._unbroken] in self._happened:
            self._unbroken += 1

    def has_happened(self, index: int) -> bool:
        """Return whether the write with this index has happened."""
        return index in self._happened

    def writes_before(self, index: int) -> int:
        """Return how many of the tape's writes come before this index."""
        return bisect.bisect_left(self._writes, index)

    @property
    def unbroken(self) -> int:
        """An entry with at most this many writes before it has had them all."""
        return self._unbroken

    @property
    def is_as_recorded(self) -> bool:
        """Whether the recording once stood exactly here."""
        return len(self._happened) == self._unbroken

    def mark(self) -> Callable[[], None]:
        """Return a function that forgets the writes that follow."""
        self.catch_up()
        length = len(self._order)
        return lambda: self._log.add(b"back to %d\n" % length)
