"""The owner's side of a run: it checks the tape before the program starts, and seals it and judges the run after."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from softprobe_otel import tracing
from softprobe_otel._util.clock import steady_ns, wall_ns
from softprobe_otel._util.real_os import os
from softprobe_otel.config.options import Options, PathLike
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.errors import RecordingError, TapeError, UsageError
from softprobe_otel.filesystem.outcome import RunFiles
from softprobe_otel.redaction.fingerprints import remember_redact
from softprobe_otel.redaction.older_tapes import RULES_VERSION
from softprobe_otel.runs import evaluation_tapes, journals, out_tape, unused_entries
from softprobe_otel.runs.interpreter import refuse_free_threading
from softprobe_otel.shared_state.closure import save_closure_report
from softprobe_otel.shared_state.plan import Mode, Plan
from softprobe_otel.shared_state.run_folder import remove_run_folder
from softprobe_otel.shared_state.run_state import Event, Failed, Missed, Noted, SharedRunState
from softprobe_otel.shared_state.temp_dirs import remove_stale, temporary_folder
from softprobe_otel.tape.files import partial_path, private_root, remove_file
from softprobe_otel.tape.format import Setup, is_call
from softprobe_otel.tape.reader import load_tape, read_tape_file
from softprobe_otel.tape.tape import Tape, empty_tape
from softprobe_otel.tape.work_folder import WorkFolder
from softprobe_otel.tape.writer import save_tape


class Run:
    """One recording or replay, as the process that begins and ends it sees it."""

    def __init__(
        self, source: PathLike | Tape | None, options: Options, instrument: Sequence[str] | None = None
    ) -> None:
        """Check the tape and start the run. Raises a SoftprobeError, and leaves nothing behind, if that fails."""
        refuse_free_threading()
        if "evaluation_tape" in options:
            source, options, instrument = evaluation_tapes.narrowed(source, options, instrument)
        if "workspace" in options and instrument is not None:
            instrument = [*instrument, "files"]  # which enters the copy, and guards the seed
        self._path = None if source is None or isinstance(source, Tape) else _tape_path(source)
        self._options = options
        self._unsettled = ""
        self._work: WorkFolder | None = None
        mode = self._choose_mode(source)
        self.tape = source if isinstance(source, Tape) else empty_tape()
        if self._path and mode == "replay":
            self.tape = load_tape(self._path)
            if "evaluation_tape" in options:
                evaluation_tapes.refuse_other_calls(self.tape)
        self._out = out_tape.out_path(options, self._path or self.tape.path, mode)
        out_tape.check_fork_point(options, self.tape, mode)
        with contextlib.ExitStack() as stack:
            try:
                temporary = os.path.abspath(tempfile.gettempdir())
                is_hidden = mode == "record" or self._out is not None  # commands run, and may list or empty TMPDIR
                folder = temporary_folder(private_root() if is_hidden else temporary)
                stack.callback(remove_stale, temporary)
                stack.callback(remove_run_folder, folder)
                self.run_state = stack.enter_context(contextlib.closing(SharedRunState.create(folder)))
            except OSError as error:
                raise RecordingError(
                    f"the run's temporary folder cannot be made: {error}. Set TMPDIR to a writable folder outside "
                    "the project; in a container with a read-only root, mount a tmpfs or a volume there"
                ) from None
            trace_id = os.urandom(16).hex()
            recorded_id = self.tape.setup.episode_id if mode == "replay" else ""
            self.plan = Plan(
                folder=folder,
                temporary_folder=temporary,
                mode=mode,
                tape=str(self._path) if self._path else None,
                episode_id=options.get("episode_id") or recorded_id or f"episode-{trace_id[:12]}",
                trace_id=trace_id,
                started_ns=steady_ns(),
                started_wall_ns=wall_ns(),
                given=dict(options),
                instrument=None if instrument is None else list(instrument),
            )
            self._files = RunFiles(self.plan, self.tape, self._path, stack)
            self.span = tracing.start_episode_span(self.plan)
            self._records = mode == "record" or (mode == "trace" and self.span is not None and self.span.wants_tape)
            if self._records:
                journal = self._start_journal(self._path, stack)
                self.tape.follow(functools.partial(read_tape_file, journal, trusted=True))
            elif self._out:
                self.plan.out = str(self._out)
                self._start_journal(self._out, stack)
            self._cleanup = stack.pop_all()

    def _choose_mode(self, source: PathLike | Tape | None) -> Mode:
        mode = self._options.get("mode", "auto")
        if source is None:
            if mode != "auto":
                raise UsageError(f"mode {mode} needs a tape")
            return "trace"
        if mode != "auto":
            return mode
        exists = not source.blank if isinstance(source, Tape) else os.path.lexists(source)
        return "replay" if exists else "record"

    def _start_journal(self, target: Path | None, stack: contextlib.ExitStack) -> Path:
        options = self._options
        setup = Setup(self.plan.episode_id, self.plan.started_wall_ns // 1000, ignore=list(options.get("ignore", ())))
        setup.has_order = True
        remember_redact(setup, options.get("redact", ()))
        setup.ordinary, setup.redaction_rules = list(options.get("ordinary", ())), RULES_VERSION
        if self.plan.mode == "replay":
            setup = out_tape.inherit(setup, self.tape.setup, options)
        self._work = journals.start(target, self.plan, setup, stack)
        return Path(self.plan.journal or "")

    def _keep_unsealed(self) -> str:
        """Save a journal that could not be sealed, and return the words that say where it is."""
        if self._work is None or not os.path.exists(self._work.journal):
            return ""
        self._work.release()
        is_stuck = os.path.exists(self._work.journal)
        return f", and stays in {self._work.journal if is_stuck else partial_path(self._work.tape)}"

    def abandon(self) -> None:
        """End a run whose program never started."""
        with self._cleanup:
            if self.plan.journal:
                remove_file(self.plan.journal)
            if self._records:
                self.tape.become(empty_tape())

    def finish(self, *, succeeded: bool, error_type: str = "") -> Outcome:
        """Seal what was recorded, clean up, and return the outcome. `error_type` is for a failed run's span."""
        with self._cleanup:
            events = self.run_state.events()
            failures = list(dict.fromkeys(event.cause for event in events if isinstance(event, Failed)))
            kept_at = None
            if self._records:
                try:
                    kept_at = self._keep(events, succeeded=succeeded and not failures, whole=not failures)
                except (OSError, TapeError) as error:
                    self.tape.become(empty_tape())
                    failures.append(f"the recording could not be sealed{self._keep_unsealed()}: {error}")
            missed = [event for event in events if isinstance(event, Missed)]
            misses_fail = any(event.always_fails or not self._options.get("allow_misses") for event in missed)
            out = None
            try:
                out = self._write_out(events, succeeded=succeeded and not (failures or misses_fail), whole=not failures)
            except (OSError, TapeError, RecordingError) as error:
                failures.append(f"{self._out} could not be written{self._keep_unsealed()}: {error}")
            closure = self.run_state.closure(self.plan, self.tape)
            about_tape = len(failures)
            if "closure" in self._options:
                try:
                    save_closure_report(self._options["closure"], closure())
                except OSError as error:
                    failures.append(f"the closure report could not be written: {error}")
            notes, unkept = self._files.finish()
            failures += unkept
            unused = (
                unused_entries.find(self.tape, self.run_state.used(), self._options)
                if self.plan.mode == "replay"
                else []
            )
            is_strict = self._options.get("strict")
            outcome = Outcome(
                mode=self.plan.mode,
                make_closure=closure,
                episode_id=self.plan.episode_id,
                input=self.tape.setup.input,
                replaced=self.tape.setup.replaced if self._records else [],
                entries=sum(map(is_call, self.tape.entries)),
                kept_at=kept_at,
                out=out,
                unsettled=self._unsettled,
                misses=[event.diagnostic for event in missed],
                misses_fail=misses_fail,
                unused=unused_entries.as_miss(unused, self.tape, self.plan) if unused and is_strict else None,
                left_over=unused_entries.named(unused) if unused else "",
                failures=failures,
                notes=[*notes, *dict.fromkeys(event.text for event in events if isinstance(event, Noted))],
            )
            if self._options.get("export_payloads") and self.span is None:
                outcome.notes.append("no payloads were exported: the environment names no OTLP endpoint")
            if self.span:
                self.span.end(outcome, self.tape, "" if succeeded else error_type or "_OTHER")
            if self._records and self.plan.mode == "trace":  # that tape was only for export, which fails no run
                self.tape.become(empty_tape())
                outcome.failures = failures[about_tape:]
            return outcome

    def _keep(self, events: list[Event], *, succeeded: bool, whole: bool) -> Path | None:
        recorded = read_tape_file(Path(self.plan.journal or ""), trusted=True)
        if self.plan.evaluations_only:
            self._unsettled = evaluation_tapes.why_unsettled(recorded.entries)
            succeeded = succeeded and not self._unsettled
        journals.tidy(recorded, events, succeeded=succeeded)
        self._files.settle(recorded)
        if self._path is None:
            self.tape.become(recorded.in_memory() if self.plan.mode == "record" else recorded)
            return None
        # A failed run is worth keeping, but not at the price of a good tape, nor where auto would replay it for ever.
        asked_for = self._options.get("mode") == "record" and not os.path.exists(self._path)
        journals.seal(recorded, self._path, takes_name=succeeded or (whole and asked_for))
        self.tape.become(recorded)
        self.tape.path = recorded.path
        return recorded.path

    def _write_out(self, events: list[Event], *, succeeded: bool, whole: bool) -> Path | None:
        if self._out is None:
            return None
        takes_name = succeeded or (whole and not os.path.exists(self._out))
        if self.plan.out is None:  # `auto` found nothing to replay
            if takes_name:
                save_tape(self._out, self.tape)
            return self._out if takes_name else None
        trajectory = read_tape_file(Path(self.plan.journal or ""), trusted=True)
        journals.tidy(trajectory, events, succeeded=succeeded)
        journals.seal(trajectory, self._out, takes_name=takes_name)
        return trajectory.path


def _tape_path(source: PathLike) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"a tape is a path or a Tape, not {source!r}")
    return Path(os.path.realpath(source))
