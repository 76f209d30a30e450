"""Reads from a tape when each call and timer began, delivered its parts and ended, and lists the turns to take."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence

from softprobe_otel.tape.format import FILE_FACT, MISSED, READINGS, Entry

END = sys.maxsize  # the part that stands for a call's end
Times = Sequence[int]  # microseconds into the recording: the start, the arrival of each part, and the end


class Turn:
    """A moment at which the program saw something end or arrive. It began at `since_us`."""

    __slots__ = (
        "at_us",
        "gone",
        "is_alone",
        "is_over",
        "is_timer",
        "number",
        "part",
        "runs_until_s",
        "since_us",
        "wake",
    )

    def __init__(self, since_us: int, at_us: int, part: int = END) -> None:
        self.since_us, self.at_us, self.part = since_us, at_us, part
        self.number = -1  # its place among the tape's turns, if it has one
        self.is_over = self.is_timer = False
        self.is_alone = False  # nothing else in the program can run while this waits
        self.wake: Callable[[], object] | None = None  # set while it waits
        self.runs_until_s = 0.0  # of a timer that has started: when it expires, on the steady clock
        self.gone: Callable[[], bool] | None = None  # of a timer: whether the program has cancelled it


def is_call(entry: Entry) -> bool:
    """Return whether an entry stands for a call that took time, and not for a reading, a file's state or a miss."""
    kind = entry.response.runtime_type
    return entry.category not in READINGS and kind != MISSED and not kind.startswith(FILE_FACT)


def times_of(entry: Entry) -> Times:
    """Return when an entry's call began, when each of its parts arrived, and when it ended."""
    if entry.timeline_us and len(entry.timeline_us) > 1:
        return list(itertools.accumulate(entry.timeline_us))
    return entry.start_us, entry.start_us + entry.duration_us


def as_steps(times: Times) -> list[int]:
    """Return times as a tape holds them: the first, and then the step to each next one."""
    return [times[0], *map(operator.sub, times[1:], times)]


def turns_of_overlapping(
    calls: Sequence[Entry], timers: Mapping[Hashable, Times]
) -> tuple[list[Turn], dict[Hashable, list[Turn]]]:
    """Return the turns in order, and the same by an entry's sequence or a timer's key.

    A call has none if it overlapped nothing, and its neighbours on the tape are of its own strand.
    Nor has the end of a call that the program itself closed or cancelled.
    """
    spans: list[tuple[Times, Hashable, bool]] = [
        (times_of(entry), entry.sequence, entry.response.end == "complete") for entry in calls
    ]
    spans += [(times, key, True) for key, times in timers.items()]
    spans.sort(key=lambda span: span[0][0])
    turns: dict[Hashable, list[Turn]] = {key: [] for key in timers}
    for one, following in itertools.pairwise(calls):
        if one.strand != following.strand:
            turns[one.sequence], turns[following.sequence] = [], []
    latest_end, latest = -END, None
    for times, key, _ in spans:
        if times[0] < latest_end:
            turns[key], turns[latest] = [], []
        if times[-1] > latest_end:
            latest_end, latest = times[-1], key
    moments = [
        (at_us, rank, END if part == len(times) - 2 else part, times[0], key)
        for rank, (times, key, has_end) in enumerate(spans)
        if key in turns
        for part, at_us in enumerate(itertools.accumulate(times[1 : None if has_end else -1], max))
    ]
    in_order: list[Turn] = []
    for key, run in itertools.groupby(sorted(moments), operator.itemgetter(4)):
        parts = list(run)  # nothing came between them, so they are one turn, which is taken before the first
        turn = Turn(since_us=parts[0][3], at_us=parts[-1][0], part=parts[0][2])
        turn.number, turn.is_timer = len(in_order), key in timers
        in_order.append(turn)
        turns[key].append(turn)
    return in_order, turns
