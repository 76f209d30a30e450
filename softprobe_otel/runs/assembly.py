"""Builds one process's episode from the features of the layers below. No other module wires them together."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from softprobe_otel import tracing
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.config.policy import Policy
from softprobe_otel.episodes import context
from softprobe_otel.episodes.canonicaliser import Canonicaliser
from softprobe_otel.episodes.divergence.edited_files import EditedFiles
from softprobe_otel.episodes.divergence.fork_point import ForkPoint
from softprobe_otel.episodes.divergence.out_tape_writer import OutTapeWriter
from softprobe_otel.episodes.divergence.write_aware import WriteAwareMatcher
from softprobe_otel.episodes.entry_picker import EntryPicker
from softprobe_otel.episodes.episode import Episode, Fork
from softprobe_otel.episodes.gate import Gate
from softprobe_otel.episodes.index import Index
from softprobe_otel.episodes.journal_writer import JournalWriter
from softprobe_otel.episodes.live_calls import LiveCalls
from softprobe_otel.episodes.miss_explainer import MissExplainer
from softprobe_otel.episodes.observer import Observers
from softprobe_otel.episodes.order.clock import RunClock
from softprobe_otel.episodes.order.overlaps import Overlaps
from softprobe_otel.episodes.order.schedule import Schedule
from softprobe_otel.episodes.order.timeline import is_call
from softprobe_otel.episodes.recorder import Recorder
from softprobe_otel.episodes.run_report import RunReport
from softprobe_otel.episodes.strands import strand_of
from softprobe_otel.errors import TapeError
from softprobe_otel.matching.folders import Folders, current_folders
from softprobe_otel.matching.keys import RequestKeys
from softprobe_otel.readings.timers import recorded_expiries
from softprobe_otel.redaction.redactor import Redactor
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import Failed, Noted, SharedRunState
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.tape import Tape, empty_tape


def start_episode(
    plan: Plan,
    tape: Tape,
    run_state: SharedRunState,
    *,
    holds_process: bool = False,
    subject: Any = None,
    policy: Policy | None = None,
) -> Episode:
    """Build and start this process's episode of a run. By default, `policy` is that of the plan's options."""
    with unobserved():
        episode = _build_episode(plan, tape, run_state, policy or Policy.of(plan.options))
        episode.subject = subject
        _remember_start(episode)
        episode.start(holds_process=holds_process)
        tracing.follow(episode)
    return episode


def _build_episode(plan: Plan, tape: Tape, run_state: SharedRunState, policy: Policy) -> Episode:
    options, replayed = plan.options, tape if plan.mode == "replay" else empty_tape()
    recorded = replayed.setup
    writer = JournalWriter(plan, Path(plan.journal), run_state) if plan.journal else None
    redact, ordinary = Fields([*recorded.redact, *options.get("redact", ())]), Fields(options.get("ordinary", ()))
    redactor = Redactor(redact, ordinary, replayed, writer)
    folders = plan.folders or current_folders(plan.workspace.get("root")) | plan.more_folders
    if writer:
        is_elsewhere = recorded.folders not in ({}, folders)
        writer.remember(Setup(later_folders=[folders]) if is_elsewhere else Setup(folders=folders))
        writer.remember(Setup(key_version=redactor.secrets.known.key_version))
    redactor.secrets.refresh()
    keys = RequestKeys(
        redactor.scrubber,
        Folders(recorded.folders or folders, *recorded.later_folders, folders),
        Fields([*recorded.ignore, *options.get("ignore", ())]),
    )
    canonicaliser = Canonicaliser(keys, redactor.secrets, replayed)
    observers = Observers()
    if writer:
        redactor.secrets.on_unsearched = lambda what: run_state.post(Noted(f"not searched for secrets: {what}"))
    for fields in (redact, ordinary, keys.ignore):
        fields.budget.on_spent = lambda problem: run_state.post(Failed(problem))
    return Episode(
        plan,
        tape,
        run_state,
        folders=folders,
        policy=policy,
        redactor=redactor,
        keys=keys,
        recorder=Recorder(plan, writer, redactor.scrubber) if writer else None,
        report=RunReport(
            run_state,
            observers,
            redactor.scrub_text,
            canonicaliser.clean,
            allows_misses=bool(options.get("allow_misses")),
        ),
        make_gate=functools.partial(_build_gate, replayed, canonicaliser, observers),
        make_fork=_make_fork,
    )


def _build_gate(replayed: Tape, canonicaliser: Canonicaliser, observers: Observers, episode: Episode) -> Gate:
    run_state, policy, recorder = episode.run_state, episode.policy, episode.recorder
    replaying = episode.mode == "replay"
    try:
        index = Index(
            replayed.entries,
            canonicaliser.key_of,
            run_state,
            lambda call: (canonicaliser.site_of(call), strand_of(call, episode)),
        )
    except RecursionError:
        raise TapeError(f"{replayed.path or 'the tape'} holds a request that is nested too deeply") from None
    may_diverge = replaying and bool(policy.live_and_fallback)
    edited_files = EditedFiles(run_state, episode.redactor.secrets) if recorder or may_diverge else None
    write_aware = None
    if may_diverge and edited_files:
        write_aware = WriteAwareMatcher(replayed, index, run_state, edited_files.state, episode.note)
        observers.append(write_aware)
    picker = EntryPicker(index, canonicaliser, run_state, write_aware)
    clock = RunClock(episode.plan.started_ns, replayed.setup.started_us)
    last = episode.plan.options.get("fork_at") if replaying else None
    return Gate(
        episode=episode,
        replaying=replaying,
        policy=policy,
        canonicaliser=canonicaliser,
        picker=picker,
        explainer=MissExplainer(replayed, canonicaliser, picker, run_state),
        live_calls=LiveCalls(episode, picker, observers),
        report=episode.report,
        observers=observers,
        edited_files=edited_files,
        fork_point=ForkPoint(last, policy.live, replayed, index, episode.keys, run_state) if last else None,
        out_tape=OutTapeWriter(recorder, canonicaliser, episode) if replaying and recorder else None,
        schedule=_build_schedule(replayed, episode),
        clock=clock,
        overlaps=Overlaps(clock),
        needs_sites=not replaying or may_diverge or recorder is not None,
    )


def _build_schedule(replayed: Tape, episode: Episode) -> Schedule:
    live, last_served = episode.policy.live, episode.plan.options.get("fork_at", 0)
    calls = [
        entry
        for entry in replayed.entries
        if is_call(entry)
        and (entry.sequence <= last_served or not live.cover(entry.category, entry.operation, entry.model_call))
    ]
    timers = {key: (expiry.start_us, expiry.end_us) for key, expiry in recorded_expiries(replayed).items()}
    return Schedule(calls, timers, episode.run_state, episode.report, episode.plan.owner)


def _remember_start(episode: Episode) -> None:
    for around in context.running:
        if around.holds_process and around.recorder and not around.plan.evaluations_only:
            around.recorder.remember(Setup(writes_anywhere=True))
    if episode.recorder and episode.input is not None:
        episode.recorder.remember(Setup(input=episode.keys.scrubbed_value(episode.input)))


def _make_fork(episode: Episode) -> Fork:
    from softprobe_otel.filesystem.workspaces import forking  # few runs fork

    return forking.Fork(episode)
