"""Makes a served call's recorded changes to this run's objects."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.turns import Served
from softprobe_otel.serialization.values import checked_items, key_of
from softprobe_otel.wrappers.mutations.changes import ChangeDecoder, NotAsRecordedError, format_path
from softprobe_otel.wrappers.mutations.contents import Inputs
from softprobe_otel.wrappers.mutations.final_totals import FinalTotals

_LONGEST_WAIT_S = 1.0  # for a call that a changed program may never make


class _Made:
    """The numbered changes that an episode has made. Threads that changed one object do so in the recorded order."""

    def __init__(self, _: Episode) -> None:
        self.numbers: set[int] = set()
        self.changed = threading.Condition()


def replay_mutations(served: Served, inputs: Inputs, recorded: dict[str, Any], result: Any) -> Any:
    """Make the changes, and return the call's result: the input itself, where the tool returned a part of one.

    Raises NotAsRecordedError, and then changes nothing.
    """
    episode, made = served.episode, served.episode.state(_Made)

    def note(place: str) -> None:
        episode.note(f"recorded for another value of {place}, which it sets: {served.entry.operation}")

    if earlier := set(checked_items(recorded.get("after", []))):
        with made.changed:
            made.changed.wait_for(lambda: earlier <= made.numbers, _LONGEST_WAIT_S)
    decoder = ChangeDecoder(inputs)
    steps = [decoder.prepare(change, note) for change in recorded.get("changes", ())]
    for label, place, counters in recorded.get("in_doubt", ()):
        name = format_path(decoder.decode(place["$at"]))
        episode.state(FinalTotals).add(label, decoder.decode(place), inputs.package, name, counters)
    original = None
    with contextlib.suppress(NotAsRecordedError):
        original = decoder.decode(recorded.get("result"))
    for step in steps:
        step()
    if "number" in recorded:
        with made.changed:
            made.numbers.add(recorded["number"])
            made.changed.notify_all()
    return original if original is not None and key_of(original) == key_of(result) else result
