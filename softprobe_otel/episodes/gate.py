"""The one place that decides whether a call is served, runs for real, or is a miss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.waiting import running_loop, trio_task
from softprobe_otel.config.policy import Policy
from softprobe_otel.diagnostics import NearEntry, Reason
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.canonicaliser import Canonicaliser
from softprobe_otel.episodes.divergence.edited_files import EditedFiles
from softprobe_otel.episodes.divergence.fork_point import ForkPoint
from softprobe_otel.episodes.divergence.out_tape_writer import OutTapeWriter, recorded_miss
from softprobe_otel.episodes.entry_picker import EntryPicker
from softprobe_otel.episodes.live_calls import LiveCalls
from softprobe_otel.episodes.miss_explainer import MissExplainer
from softprobe_otel.episodes.misses import before_the_fork
from softprobe_otel.episodes.observer import Observers
from softprobe_otel.episodes.order.clock import RunClock
from softprobe_otel.episodes.order.held_answer import HeldAnswer
from softprobe_otel.episodes.order.overlaps import Overlaps
from softprobe_otel.episodes.order.schedule import Schedule
from softprobe_otel.episodes.run_report import RunReport
from softprobe_otel.episodes.strands import strand_of
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.redaction import outgoing
from softprobe_otel.shared_state.closure import Provider
from softprobe_otel.tape.format import Category, Entry, Payload, Request, Response

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

Placeholders = Callable[[], Iterable[str]]


@dataclass(kw_only=True, eq=False, repr=False)
class Gate:
    """Decides each call of one episode. `runs/assembly.py` gives it its collaborators.

    Every answer from a tape leaves through `_served`, every made-up one through `_muted`, every real call through
    `_live`, and every miss through `report.record_miss`.
    """

    episode: Episode
    replaying: bool
    policy: Policy
    canonicaliser: Canonicaliser
    picker: EntryPicker
    explainer: MissExplainer
    live_calls: LiveCalls
    report: RunReport
    observers: Observers
    edited_files: EditedFiles | None  # None where nothing depends on them
    fork_point: ForkPoint | None
    out_tape: OutTapeWriter | None
    schedule: Schedule
    clock: RunClock
    overlaps: Overlaps
    needs_sites: bool  # whether every call's site is wanted; a plain replay looks for one only on demand

    def open(
        self,
        call: Call,
        placeholders: Placeholders | None = None,
        *,
        follows_live: bool = False,
        before_live: Callable[[], None] | None = None,
    ) -> Served | Live:
        """Decide a call: return its recorded answer, or leave to make it. A miss is reported and raised.

        `placeholders` finds those that the call would send if it ran. By default, they are those among its `args`.
        A call that `follows_live` continues one that ran for real, and so does too. `before_live` may raise a miss
        for any other call that a replay is about to make.
        """
        is_muted = self.mutes(call)
        if is_muted and not call.needs_answer:
            return self._muted(call)
        canonical = self.canonicaliser.canonicalise(call, with_site=self.needs_sites)
        self._snapshot_edited_files(call)
        if not self.replaying:
            return self._live(call, canonical)
        is_live = self.policy.live.cover(call.category, call.operation, call.model_call)
        look_up = self._before_the_fork if is_live else self._from_tape
        if not follows_live and (served := look_up(call, canonical)):
            return served
        if is_muted:
            return self._muted(call)
        if not (is_live or follows_live or self.policy.fallback.cover(call.category, call.operation, call.model_call)):
            raise self._miss(call, canonical)
        if before_live and not follows_live:
            before_live()
        self.check_credentials(
            call, placeholders() if placeholders else outgoing.placeholders_in_value(call.request.get("args"))
        )
        return self._live(call, canonical)

    def record(self, call: Call, answer: Answer, *, started_ns: int | None = None) -> None:
        """Tape something that has been observed already, such as a file's content. No rule applies to it."""
        live = self.live_calls.begin(call, self.canonicaliser.canonicalise(call))
        live.started_ns = started_ns or live.started_ns
        live.finish(answer)

    def serve(self, call: Call, *, tied: bool = False) -> Served | None:
        """Return the next recorded answer to a call, or None where `open` would go live or miss.

        A `tied` call is part of one that was served, so no rule can make it live.
        """
        if not self.replaying or (not tied and self.is_live(call)):
            return None
        return self._from_tape(call, self.canonicaliser.canonicalise(call), in_order=True)

    def recorded(self, call: Call) -> Sequence[Entry]:
        """Return every entry with this very request, used or not. Nothing is claimed."""
        return self.picker.recorded(call, self.canonicaliser.canonicalise(call)) if self.replaying else ()

    def candidates(self, call: Call, among: Sequence[Entry] | None = None) -> list[Entry]:
        """Return the entries that may answer a call now, in recorded order, for `serve_entry`. Nothing is claimed.

        By default they have this very request. For one that is not yet known in full, give those that fit so far.
        """
        if not self.uses_tape(call):
            return []
        self._snapshot_edited_files(call)
        entries = self.recorded(call) if among is None else among
        if self.fork_point and self.policy.live.cover(call.category, call.operation):
            return self.picker.unused_before(entries, self.fork_point.last)
        return self.picker.available(entries, call)

    def serve_entry(self, entry: Entry, call: Call) -> Served | None:
        """Claim one of the `candidates`, and return it as the call's answer, or None if another call was quicker."""
        claimed = self.picker.claim(entry)
        self.canonicaliser.clean_names(call)
        return self._served(self._marked(claimed, call), call) if claimed else None

    def serve_shared(self, entry: Entry, call: Call) -> Served:
        """Return an entry that may answer any number of calls, such as a file's content, and mark it as used."""
        self.picker.mark_used(entry)
        return self._served(entry, call)

    def uses_tape(self, call: Call) -> bool:
        """Return whether `open` would look for the call's answer on the tape."""
        return self.replaying and not self.is_live(call) and (call.needs_answer or not self.mutes(call))

    def is_live(self, call: Call) -> bool:
        """Return whether a `live` rule covers the call, and has taken effect."""
        covered = self.policy.live.cover(call.category, call.operation, call.model_call)
        return covered and (self.fork_point is None or self.fork_point.due(call) is None)

    def may_go_live(self, call: Call) -> bool:
        """Return whether a `live` or `fallback` rule lets the call run for real."""
        return self.is_live(call) or self.policy.fallback.cover(call.category, call.operation, call.model_call)

    def mutes(self, call: Call) -> bool:
        """Return whether the call is muted: `mute` outranks `live`, which outranks the default for telemetry."""
        subject = call.category, call.operation, call.model_call
        if self.policy.mute.cover(*subject):
            return True
        return call.telemetry and not (self.replaying and self.policy.live.cover(*subject))

    def check_credentials(self, call: Call, placeholders: Iterable[str]) -> None:
        """Raise a miss if a call that is about to run for real would send placeholders as its credentials."""
        if diagnostic := self.explainer.for_missing_credentials(call, placeholders):
            raise self.report.record_miss(diagnostic, always_fails=True)

    def miss(self, call: Call) -> ReplayMissError:
        """Report a call that `serve` or `candidates` had nothing for, and return the error to raise."""
        return self._miss(call, self.canonicaliser.canonicalise(call))

    def refuse(
        self,
        call: Call,
        reason: Reason,
        detail: str,
        remedies: Sequence[str],
        *,
        nearest: Sequence[NearEntry] = (),
        always_fails: bool = False,
    ) -> ReplayMissError:
        """Report a miss whose cause the caller knows, and return the error to raise.

        `always_fails` holds even under `allow_misses`.
        """
        miss = self.explainer.unexplained(call, self.canonicaliser.canonicalise(call))
        scrub = self.episode.redactor.scrub_text
        miss.reason, miss.detail, miss.remedies = reason, scrub(detail), [*map(scrub, remedies)]
        miss.nearest = list(nearest)
        return self.report.record_miss(miss, always_fails=always_fails)

    def canonical(self, call: Call) -> bytes:
        """Return a call's request as a tape holds it, and clean the call's names. Nothing is decided."""
        return self.canonicaliser.canonicalise(call)

    def touch(
        self, category: str, operation: str, provider: Provider, site: str, digest: str = "", *capabilities: str
    ) -> None:
        """Name in the closure report a dependency that is not on the tape."""
        self.report.add_untaped(category, operation, provider, site, digest, *capabilities)

    def site_of(self, call: Call) -> str:
        """Return where a call was made. Ask during the call: a plain replay searches the stack only on demand."""
        return self.canonicaliser.site_of(call)

    def _snapshot_edited_files(self, call: Call) -> None:
        """A command's answer depends on the files that the program has edited."""
        if self.edited_files and call.category is Category.CHILD_PROCESS:
            call.edits = (call.edits or {}) | self.edited_files.since_last_command() or None

    def _from_tape(self, call: Call, canonical: bytes, *, in_order: bool = False) -> Served | None:
        found = self.picker.take(call, canonical, in_order=in_order)
        return found and self._served(self._marked(found[0], call, found[1]), call, found[1], may_block=not in_order)

    def _before_the_fork(self, call: Call, canonical: bytes) -> Served | None:
        if (fork := self.fork_point) is None:
            return None
        key = self.canonicaliser.key(call, canonical)
        if entry := fork.take(key, call, canonical):
            return self._served(self._marked(entry, call, canonical), call, canonical, may_block=True)
        if (due := fork.due(call)) and not fork.lets_through(key, call, canonical):
            miss = before_the_fork(self.explainer.explained(call, canonical), due)
            raise self.report.record_miss(miss, always_fails=True)
        return None

    def _marked(self, entry: Entry, call: Call, canonical: bytes | None = None) -> Entry:
        """Return the entry, flagged and noted if it answers this call only because of `ignore`."""
        fields = self.canonicaliser.ignored_differences(entry, call, canonical) or entry.other_values
        if not fields:
            return entry
        self.report.note(f"recorded for another value of {', '.join(fields)}: {call.operation}")
        return msgspec.structs.replace(entry, other_values=fields)

    def _served(self, entry: Entry, call: Call, canonical: bytes | None = None, *, may_block: bool = False) -> Served:
        self.picker.note_served(entry)
        served = Served(self.episode, entry, held=HeldAnswer.of(entry, self.schedule, self.clock))
        if self.out_tape and not call.piecewise:
            strand_of(call, self.episode)
            self.out_tape.served(call, canonical, served)
        self.observers.notify("served", call, served)
        if not call.waits_for_turn:
            if may_block and not running_loop() and not trio_task():  # blocking would stop the task that is due
                served.wait_for_turn()
            served.give_up_turn()
        return served

    def _live(self, call: Call, canonical: bytes) -> Live:
        live = self.live_calls.begin(call, canonical)
        if self.episode.recorder:
            strand_of(call, self.episode)
            live.ticket, live.times = self.overlaps.call_began(), [self.clock.now_us()]
        return live

    def _muted(self, call: Call) -> Served | Live:
        """No observer hears of a muted call, so it cannot affect how another is matched."""
        if self.episode.is_open:
            self.report.add_untaped(call.category.value, call.operation, "simulated", "")
        if not self.replaying:
            return Live(self.episode, call, b"", muted=True)
        entry = Entry(
            category=call.category,
            operation=call.operation,
            call_site="",
            causal_parent=None,
            request=Request(""),
            response=Response("NoneType", body=Payload("null")),
        )
        return Served(self.episode, entry, muted=True)

    def _miss(self, call: Call, canonical: bytes) -> ReplayMissError:
        canonical = self.canonicaliser.scrub_again(call, canonical)  # looking for its entry may have shown a secret
        self.site_of(call)
        repeats, message = False, None
        if entry := self.picker.take_miss(call, canonical):
            diagnostic, message, was_allowed = recorded_miss(Served(self.episode, entry))
            # A run that may go live takes another route, and has its own say about misses.
            if repeats := was_allowed and not self.policy.live_and_fallback:
                self.report.note(
                    f"a miss, as in the run that wrote this tape: entry {entry.sequence}, {entry.operation}"
                )
        else:
            diagnostic = self.explainer.explained(call, canonical)
        error = (
            ReplayMissError(diagnostic, message) if repeats else self.report.record_miss(diagnostic, message=message)
        )
        if self.out_tape:
            allowed = repeats or self.report.allows_misses
            self.out_tape.missed(call, canonical, error, allowed=allowed)
        return error
