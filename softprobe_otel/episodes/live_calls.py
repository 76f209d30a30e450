"""Follows the calls that run for real, from their start to their entry on the tape."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from softprobe_otel._util.clock import steady_ns
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.entry_picker import EntryPicker
from softprobe_otel.episodes.observer import Observers
from softprobe_otel.episodes.turns import Live
from softprobe_otel.tape.format import FILE_FACT, READINGS, READINGS_TYPE

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

_MOST_TRACED = 10_000


class LiveCalls:
    """Tells the observers, the closure report and the recorder of each real call. It decides nothing."""

    def __init__(self, episode: Episode, picker: EntryPicker, observers: Observers) -> None:
        self._episode, self._picker, self._observers = episode, picker, observers
        self.open_streams: set[Live] = set()
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget the open streams, which the parent finishes."""
        self.open_streams = set()

    def begin(self, call: Call, canonical: bytes) -> Live:
        """Return the handle of a canonicalised call that is about to run."""
        self._picker.note_live(call, canonical)
        live = Live(self._episode, call, canonical)
        self._observers.notify("began", live)
        return live

    def finish(self, live: Live, answer: Answer | None) -> None:
        """Tape a call that has ended. A failure to do so fails the run at its end, and is not raised."""
        if live.on_abandon:
            self.open_streams.discard(live)
            live.on_abandon = None
        if live.muted or not self._episode.is_open:
            return
        if live.times is None:
            self._write(live, answer, overlapped=False)
        else:
            overlaps = self._episode.gate.overlaps
            write = functools.partial(self._write, live, answer, overlapped=overlaps.call_ended(live.ticket))
            overlaps.end_in_turn(live.call.strand or "", write)

    def _write(self, live: Live, answer: Answer | None, *, overlapped: bool) -> None:
        episode, call = self._episode, live.call
        times = _times_to_tape(live, overlapped)
        ended_ns = steady_ns()
        self._observers.notify("finishing", live, answer)
        report, site = episode.report, call.call_site or ""
        if episode.mode == "replay" and not _is_observation(call, answer):
            report.add_untaped(call.category.value, call.operation, "live", site, episode.keys.digest(live.canonical))
        elif episode.recorder is None and len(report.untaped) < _MOST_TRACED:
            # With no tape, a server may run for months: the report names kinds of call, and only so many.
            report.add_untaped(call.category.value, call.operation, "live", site)
        if episode.recorder is not None and answer is not None:
            try:
                digest = episode.keys.digest(live.canonical)
                episode.recorder.record(call, live.canonical, digest, answer, (live.started_ns, ended_ns), times=times)
            except Exception as error:
                report.fail(f"{call.operation} could not be written to the tape: {error!r}")

    def finish_open_streams(self) -> None:
        """Tape the streams that the program has left open, as far as they have come."""
        for live in sorted(self.open_streams.copy(), key=lambda live: live.started_ns):
            if live.on_abandon:
                live.on_abandon()


def _times_to_tape(live: Live, overlapped: bool) -> list[int] | None:
    """None where the entry's start and duration tell all. On an `out` tape they do not show the order."""
    if (times := live.times) is None:
        return None
    gate = live.episode.gate
    if gate.replaying or (overlapped and len(times) > 1):
        return [*(times if overlapped else times[:1]), gate.clock.end_live_call()]
    return None


def _is_observation(call: Call, answer: Answer | None) -> bool:
    """What a replay reads from the clock or finds on the disk goes to the `out` tape as a live call's answer does."""
    kind = answer.runtime_type if answer else ""
    return kind == READINGS_TYPE if call.category in READINGS else kind.startswith(FILE_FACT)
