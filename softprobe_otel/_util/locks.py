"""The package's lock, and the one order in which its locks are taken."""

import enum
import operator
import threading
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.forks import renew_in_forked_children


class LockRank(enum.IntEnum):
    """The lock order. A thread that holds a lock may take that one again, or one that is further down this list.

    Two locks are outside the order. The lock on a tape's path is never waited for, and an MCP link's lock on sending
    only suspends tasks, which hold no other lock meanwhile.
    """

    # Observers run under this lock alone, and never take it: no thread may see a command end before it is taped.
    COMMAND = enum.auto()
    WATCHED_OBJECTS = enum.auto()
    TRACING = enum.auto()
    INSTRUMENTOR_USERS = enum.auto()
    STORED_FUNCTIONS = enum.auto()
    PLACEHOLDER_VARIABLES = enum.auto()
    EVALUATION_CACHE = enum.auto()
    EVALUATION_BUDGET = enum.auto()  # then the flock on the run's spending
    FILE_VIEW = enum.auto()
    FILE_STATE = enum.auto()  # then the flock on the log of file states
    REPLAYED_READINGS = enum.auto()
    OWN_ENTRIES = enum.auto()
    EDITED_FILES = enum.auto()
    WRITE_HISTORY = enum.auto()
    PATCHES = enum.auto()  # an import under any lock above may patch a library
    CLOCK_PATCHES = enum.auto()
    HANDING_ON = enum.auto()  # then the flock on the journal while a late secret is scrubbed
    RUN_STATE = enum.auto()


class ForkSafeLock:
    """A re-entrant lock with a rank in the lock order. A forked child does not inherit another thread's hold on it."""

    def __init__(self, rank: LockRank) -> None:
        self.rank = rank
        self._lock: Any = threading.RLock()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Replace the lock, unless the thread that forked holds it and will release it."""
        if not self._lock._is_owned():
            self._lock = threading.RLock()

    if TYPE_CHECKING:

        def __enter__(self) -> bool: ...

        def __exit__(self, *_: object) -> None: ...

    else:
        # The lock's own methods: in one written in Python, a KeyboardInterrupt could leave the lock held.
        __enter__ = property(operator.attrgetter("_lock.__enter__"))
        __exit__ = property(operator.attrgetter("_lock.__exit__"))
