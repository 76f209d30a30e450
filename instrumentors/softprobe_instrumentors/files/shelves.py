"""`dbm.dumb`, which is beneath `shelve` on many systems. It keeps its index in memory and opens its files anew.

So one that crosses the edge of a replay would write the replay's index to the real disk.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from softprobe_instrumentors.files import real_writes
from softprobe_instrumentors.files.routing import route

_FILES = ("_datfile", "_dirfile", "_bakfile")
_IS_REPLAYS = "_softprobe_opened_in_replay"


def initialise(wrapped: Any, database: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Wrap `__init__`, so that a database which a replay opens ends with the shadow tree."""
    wrapped(*args, **kwargs)
    if (routed := route(database._datfile)) and (episode := routed.files.episode).plan.is_isolated:
        setattr(database, _IS_REPLAYS, True)
        if not routed.files.stays_real(routed.path):
            episode.at_end.callback(functools.partial(_detach, database, episode.plan.folder))


def _detach(database: Any, run_folder: str) -> None:
    database._modified = False
    for name in _FILES:
        setattr(database, name, os.fsencode(os.path.join(run_folder, "shelf-of-an-ended-replay", name)))


def change(wrapped: Any, database: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wrap `__setitem__` and `__delitem__`, to refuse a replay's change to a database that was opened before it."""
    if not hasattr(database, _IS_REPLAYS):
        real_writes.check(os.path.abspath(os.fsdecode(database._datfile)), "a shelf")
    return wrapped(*args, **kwargs)
