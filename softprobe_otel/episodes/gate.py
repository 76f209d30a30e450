"""The one place that decides whether a call is served, runs for real, or is a miss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.config.rules import Rules
from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.divergence.edited_files import EditedFiles
from softprobe_otel.episodes.index import Index
from softprobe_otel.episodes.misses import before_the_fork, explain
from softprobe_otel.episodes.reporter import Reporter
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.errors import ReplayMissError, TapeError
from softprobe_otel.redaction import outgoing
from softprobe_otel.tape.format import FILE_FACT, READINGS, READINGS_TYPE, Category, Entry, Payload, Request, Response

if TYPE_CHECKING:
    from softprobe_otel.episodes.divergence.fork_point import ForkPoint
    from softprobe_otel.episodes.divergence.out_tape_writer import OutTapeWriter
    from softprobe_otel.episodes.divergence.write_aware import WriteAwareMatcher
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.episodes.recorder import Recorder

Placeholders = Callable[[], Iterable[str]]

_COMMAND = Category.CHILD_PROCESS
_MOST_TRACED = 10_000


class Gate(Reporter):
    def __init__(self, episode: Episode) -> None:
        plan, options = episode.plan, episode.plan.options
        self.replaying = plan.mode == "replay"
        self.live = Rules(options.get("live", ()))
        self.fallback = Rules(options.get("fallback", ()))
        self.mute = Rules(options.get("mute", ()))
        self.unfinished: set[Live] = set()
        self.recorder: Recorder | None = None
        if journal := plan.out if self.replaying else plan.tape:  # in mode `trace` too, when payloads are exported
            from softprobe_otel.episodes.recorder import Recorder  # a plain replay need not import the SDK

            self.recorder = Recorder(plan, Path(journal), episode.run_state)
        super().__init__(episode, self.recorder)
        try:
            self.index = Index(episode.tape.entries if self.replaying else [], self.key_of, episode.run_state)
        except RecursionError:
            raise TapeError(f"{episode.tape.path or 'the tape'} holds a request that is nested too deeply") from None
        self.edits = EditedFiles(episode.run_state, self.secrets)
        self.world: WriteAwareMatcher | None = None
        self.fork_point: ForkPoint | None = None
        self._trajectory: OutTapeWriter | None = None
        self.needs_sites = not self.replaying or bool(self.live or self.fallback or self.recorder)  # of every call
        if self.replaying and self.needs_sites:
            self._prepare_another_route()
        renew_in_forked_children(self)

    def _prepare_another_route(self) -> None:
        from softprobe_otel.episodes.divergence.fork_point import ForkPoint
        from softprobe_otel.episodes.divergence.out_tape_writer import OutTapeWriter
        from softprobe_otel.episodes.divergence.write_aware import WriteAwareMatcher

        episode = self._episode
        if self.live or self.fallback:
            self.world = WriteAwareMatcher(episode.tape, self.index, episode.run_state, self.edits.state)
            self.observers.append(self.world)
        if last := episode.plan.options.get("fork_at"):
            self.fork_point = ForkPoint(last, self.live, episode.tape, self.index, self.keys, episode.run_state)
        if self.recorder:
            self._trajectory = OutTapeWriter(episode, self.recorder)

    def renew_after_fork(self) -> None:
        self.unfinished = set()  # the parent finishes its own calls

    def open(self, call: Call, placeholders: Placeholders | None = None) -> Served | Live:
        """Decide a call. A miss is latched and raised.

        `placeholders` finds those that the call would send if it ran. By default, they are those among its `args`.
        """
        if (call.telemetry or self.mute.spelled) and self.mutes(call):
            return self._muted(call)
        canonical = self.canonicalise(call, with_site=self.needs_sites)
        if not self.replaying:
            return self.begin(call, canonical)
        if call.category is _COMMAND:
            self.take_stock(call)
        if self.live.spelled and self.live.cover(call.category, call.operation, call.model_call):
            if served := self._before_the_fork(call, canonical):
                return served
        elif served := self.answer(call, canonical) or self.serve_otherwise_read(call, canonical):
            return served
        elif not self.fallback.cover(call.category, call.operation, call.model_call):
            raise self.miss(call, canonical)
        self.refuse(call, placeholders() if placeholders else outgoing.in_value(call.request.get("args")))
        return self.begin(call, canonical)

    def is_live(self, call: Call) -> bool:
        """Whether a `live` rule covers the call, and has taken effect."""
        covered = self.live.cover(call.category, call.operation, call.model_call)
        return covered and (self.fork_point is None or self.fork_point.due(call) is None)

    def _before_the_fork(self, call: Call, canonical: bytes) -> Served | None:
        if (fork := self.fork_point) is None:
            return None
        key = self.key(call, canonical)
        if entry := fork.take(key, call, canonical):
            return self.answer_with(entry, call, canonical)
        if (due := fork.due(call)) and not fork.lets_through(key, call, canonical):
            raise self.latch(before_the_fork(self._explained(call, canonical), due), always_fails=True)
        return None

    def take_stock(self, call: Call) -> None:
        """Before a command: note the files that the program has edited, on which its answer depends."""
        if self.recorder or self.world:
            with unobserved():
                call.edits = (call.edits or {}) | self.edits.since_last_command() or None

    def mutes(self, call: Call) -> bool:
        """A `mute` rule outranks a `live` one, which outranks the default for well-known telemetry."""
        subject = call.category, call.operation, call.model_call
        return self.mute.cover(*subject) or (call.telemetry and not (self.replaying and self.live.cover(*subject)))

    def _muted(self, call: Call) -> Served | Live:
        """The call is not canonicalised and no observer hears of it, so it cannot affect how another is matched."""
        if self._episode.is_open:
            self.touch(call.category.value, call.operation, "simulated", "")
        if not self.replaying:
            return Live(self._episode, call, b"", muted=True)
        entry = Entry(
            category=call.category,
            operation=call.operation,
            call_site="",
            causal_parent=None,
            request=Request(""),
            response=Response("NoneType", body=Payload("null")),
        )
        return Served(self._episode, entry, muted=True)

    def begin(self, call: Call, canonical: bytes) -> Live:
        """Let a canonicalised call run for real. On replay, only a rule may ask for this."""
        if call.category is _COMMAND:
            self.take_stock(call)
        if self.world:
            self.world.ran_live(self.key(call, canonical), call)
        live = Live(self._episode, call, canonical)
        for observer in self.observers:
            observer.began(live)
        return live

    def serve(self, call: Call, canonical: bytes) -> Served | None:
        """Take the next unused entry for a canonicalised call, whatever the rules say."""
        places = self.index.places(self.key(call, canonical))
        entry = self.index.take_among(places, self.site_of(call) if len(places) > 1 else "", call.causal_parent)
        return None if entry is None else self.answer_with(entry, call, canonical)

    def answer(self, call: Call, canonical: bytes) -> Served | None:
        """As `serve`, but on another route the entry is the one that agrees with the writes so far."""
        if self.world is None:
            return self.serve(call, canonical)
        entry = self.world.take(self.key(call, canonical), call)
        return None if entry is None else self.answer_with(entry, call, canonical, chosen=True)

    def offered(self, entries: list[Entry], call: Call) -> set[int]:
        """The numbers of those that may answer a call whose request is not yet known in full."""
        held = self._episode.run_state.held() if entries else set()
        places = {entry.sequence - 1 for entry in entries}
        if self.fork_point and self.live.cover(call.category, call.operation):
            places = {place for place in places if place < self.fork_point.last}
        elif self.world:
            places = set()
            for key in set(map(self.key_of, entries)):
                agreeing, again = self.world.offers(key, call)
                places.update(agreeing)
                held.difference_update(agreeing[-1:] if again else ())
        return {place + 1 for place in places - held}

    def claim(self, entry: Entry) -> bool:
        """Take an entry that was offered. It fails if another call was quicker, unless it may be served again."""
        return self._episode.run_state.claim(entry.sequence - 1) or bool(self.world and self.world.is_read(entry))

    def answer_with(self, entry: Entry, call: Call, canonical: bytes | None = None, *, chosen: bool = False) -> Served:
        """`chosen` says that the entry was picked for the writes made so far, with which it may not agree."""
        if world := self.world:
            if chosen and world.disagrees(entry):
                entry = msgspec.structs.replace(entry, under_other_writes=True)
                self._note_once(f"recorded under other writes: entry {entry.sequence}, {entry.operation}")
            world.happened(entry)
        served = Served(self._episode, entry)
        if self._trajectory:
            self._trajectory.served(call, canonical, served)
        for observer in self.observers:
            observer.served(call, served)
        return served

    def serve_otherwise_read(self, call: Call, canonical: bytes) -> Served | None:
        """Before a miss: the request may be a recorded one that was cleaned with other knowledge."""
        scope = call.scope or call.operation
        # Text that happens to equal this run's folder, such as /app, was no path in the recording.
        if served := self.answer(call, self.keys.canonical(call.request, scope, self._recorded_folders)):
            return served
        recognised = self.secrets.recognise(canonical)
        for word, placeholder in recognised.items():
            canonical = canonical.replace(word.encode(), placeholder.encode())
        served = self.answer(call, canonical) if recognised else None
        for word, placeholder in recognised.items() if served else ():
            self.secrets.adopt(word, placeholder)
        return served

    def miss(self, call: Call, canonical: bytes) -> ReplayMissError:
        """Explain and latch the miss of a canonicalised call. The caller raises it."""
        # Looking for its entry may have shown that it holds a secret.
        canonical, call.operation = self.secrets.scrub_text(canonical.decode()).encode(), self._name(call.operation)
        self.site_of(call)
        allowed = bool(self._episode.plan.options.get("allow_misses"))
        if entry := self.index.take_miss(self.key(call, canonical)):
            from softprobe_otel.episodes.divergence.out_tape_writer import recorded_miss

            diagnostic, was_allowed = recorded_miss(Served(self._episode, entry))
            if was_allowed and not self.world:  # a run on another route has its own say about misses
                self._note_once(
                    f"a miss, as in the run that wrote this tape: entry {entry.sequence}, {entry.operation}"
                )
                error, allowed = ReplayMissError(diagnostic), True
            else:
                error = self.latch(diagnostic)
        else:
            error = self.latch(self._explained(call, canonical))
        if self._trajectory:
            self._trajectory.missed(call, canonical, error, allowed=allowed)
        return error

    def _explained(self, call: Call, canonical: bytes) -> MissDiagnostic:
        miss, equal = self.unexplained_miss(call, canonical), self.index.recorded(self.key(call, canonical))
        try:
            return explain(miss, canonical, equal, self._episode.tape, self._episode.run_state.used(), self.keys)
        except (TapeError, ValueError, RecursionError):  # a hand-made entry must not keep the miss from being latched
            return miss

    def finish(self, live: Live, answer: Answer | None) -> None:
        if live.on_abandon:
            self.unfinished.discard(live)
            live.on_abandon = None
        call = live.call
        if live.muted or not self._episode.is_open:
            return
        for observer in self.observers:
            observer.finishing(live, answer)
        if self.replaying and not _is_reading(call, answer):
            self.touch(
                call.category.value, call.operation, "live", call.call_site or "", self.keys.digest(live.canonical)
            )
        elif self.recorder is None and len(self._touched) < _MOST_TRACED:
            # With no tape, a server may run for months: the report names kinds of call, and only so many.
            self.touch(call.category.value, call.operation, "live", call.call_site or "")
        if self.recorder is not None and answer is not None:
            try:
                self.secrets.refresh()
                self.recorder.record(call, live.canonical, self.keys.digest(live.canonical), answer, live.started_ns)
            except Exception as error:  # the program must not notice; the run fails at its end
                self._episode.fail(f"{call.operation} could not be written to the tape: {error!r}")

    def close(self) -> None:
        """Tape the streams that the program has left open."""
        for live in sorted(self.unfinished.copy(), key=lambda live: live.started_ns):
            if live.on_abandon:
                live.on_abandon()
        for observer in self.observers:
            observer.wound_up()


def _is_reading(call: Call, answer: Answer | None) -> bool:
    """What a replay reads from the clock or finds on the disk goes to the `out` tape as a live call's answer does."""
    kind = answer.runtime_type if answer else ""
    return kind == READINGS_TYPE if call.category in READINGS else kind.startswith(FILE_FACT)
