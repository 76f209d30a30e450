"""Makes this whole process part of a run that another process owns."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from softprobe_otel._util.io_patchers import exempt_our_io
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.bootstrap.ancestry import mark_as_joined
from softprobe_otel.bootstrap.environment import ASKED_LIVE, become, without_run
from softprobe_otel.bootstrap.roles import is_python
from softprobe_otel.episodes import context
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.errors import UsageError
from softprobe_otel.guard.linux import landlock_policy
from softprobe_otel.runs.assembly import start_episode
from softprobe_otel.runs.children import is_part_of_program, joining_environment
from softprobe_otel.runs.interpreter import refuse_free_threading
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import CleanExit, Failed, Joined, SharedRunState
from softprobe_otel.tape.reader import read_tape, read_tape_file
from softprobe_otel.tape.tape import Tape, empty_tape

_joined: dict[int, Episode] = {}  # by process id, so that a forked child finds none


def join(folder: str, tape: Tape | None = None) -> Episode:
    """Put this whole process in the run, until it exits. A child that was forked from the owner has `tape` already."""
    plan = plan_in(folder)
    if plan.evaluations_only:  # every command runs for real, so any Python beneath one must find the tape
        os.environ[ASKED_LIVE] = "1"
    else:  # from here on, each child is either handed the episode or kept out of it
        become(without_run(os.environ))
        mark_as_joined(folder)
    episode = _joined[os.getpid()] = admit(plan, tape, holds_process=True)
    with unobserved():
        landlock_policy.confine(episode)
    # The first handler to be registered is the last to run, so the program's own handlers are still in the episode.
    atexit.register(_leave, episode)
    _watch_for_reraised_signal(episode)
    return episode


def plan_in(folder: str) -> Plan:
    """Read the plan in a run's folder. Raises UsageError if the run is over."""
    try:
        with unobserved():
            return Plan.read(folder)
    except FileNotFoundError:
        raise UsageError("the run that started this process is over, so its calls cannot be taped or served") from None


def admit(plan: Plan, tape: Tape | None = None, *, holds_process: bool) -> Episode:
    """Start this process's episode in the run."""
    with unobserved():
        exempt_our_io()
        run_state = SharedRunState(plan.folder)
        run_state.used()  # opened now, so that a miss is still a miss if this process outlives the run's folder
        run_state.post(Joined())
        try:
            refuse_free_threading()
            landlock_policy.prepare(plan)
            episode = start_episode(plan, tape or _tape_of(plan), run_state, holds_process=holds_process)
            landlock_policy.redirect_tmpdir(plan)
        except Exception as error:
            run_state.post(Failed(f"process {os.getpid()} could not join the run: {error}"))
            raise
    return episode


def exec_within_run(path: Any, argv: Any, env: Any = None) -> None:
    """Make an exec with the run handed on, if the program goes on in the new image. Otherwise return."""
    episode = _joined.get(os.getpid())
    if episode is None or context.current_episode() is not episode or isinstance(path, int):
        return
    words = [os.fsdecode(word) for word in argv]
    with unobserved():
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):
            return  # execvp tries each folder of PATH
        if _is_python(path) or is_part_of_program(episode, words, shlex.join(words)):
            environment = joining_environment(episode, env, shlex.join(words))
            episode.wind_up()
            os.execve(path, argv, environment)


def _is_python(path: Any) -> bool:
    """Whether the file is an interpreter, or a script that names one."""
    words = [os.fsencode(path)]
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!":
            words += file.readline(4096).split()
    return any(is_python(os.fsdecode(word)) for word in words)


def _tape_of(plan: Plan) -> Tape:
    if plan.mode == "replay":
        return read_tape(Path(plan.tape or ""))  # the owner has checked the payloads
    tape = empty_tape()
    if plan.journal:
        tape.follow(functools.partial(read_tape_file, Path(plan.journal), trusted=True))
    return tape


def _leave(episode: Episode) -> None:
    """Finish this process's part in the run. The patches stay on, so that no daemon thread or finalizer goes live."""
    with unobserved():
        landlock_policy.note_if_tested(episode)
    episode.wind_up()
    if not hasattr(sys, "last_value"):  # which an uncaught exception sets
        episode.run_state.post(CleanExit())
    elif type(sys.last_value) is KeyboardInterrupt:
        # CPython dies by SIGINT only if the last string that it executed ended so, and an import may execute one.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _watch_for_reraised_signal(episode: Episode) -> None:
    """Count it as a clean exit when a server such as uvicorn shuts down and then re-raises its signal."""
    raise_signal = signal.raise_signal

    @functools.wraps(raise_signal)
    def raise_after_leaving(number: Any, /) -> None:
        with contextlib.suppress(ValueError, TypeError):
            if number in (signal.SIGINT, signal.SIGTERM) and signal.getsignal(number) == signal.SIG_DFL:
                _leave(episode)
        raise_signal(number)

    signal.raise_signal = raise_after_leaving
