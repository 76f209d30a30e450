"""Tells a child process that is part of the program from an ordinary command, and gives each its environment.

    if is_part_of_program(episode, argv, operation):
        with unobserved():  # so that the guard lets it start
            start(argv, env=joining_environment(episode, env, operation))
    else:
        ...  # a command: taped or served, and when it runs, with env=command_environment(env)

A process takes our variables out of os.environ as it joins, so a child that nobody hands the episode stays outside.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.packages import PROCESS_PLUMBING, WORKER_STARTERS
from softprobe_otel._util.stack import callers, module_of
from softprobe_otel.bootstrap.environment import ASKED_LIVE, as_text, joining_variables, without_run
from softprobe_otel.tape.format import Category

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode


def is_part_of_program(episode: Episode, argv: Sequence[str], operation: str) -> bool:
    """Return whether a child that is being started here must join the episode, and not be taped or served.

    `operation` is the command line as a `process:` rule sees it.
    """
    return is_worker(argv) or _asked_live(episode, operation)


def is_worker(argv: Sequence[str]) -> bool:
    """Return whether the child that is being started here belongs to a pool, a test runner or a reloader."""
    if list(argv[-2:]) == ["-m", "anyio.to_process"]:  # uvloop starts it from a callback, with no caller on the stack
        return True
    for module in map(module_of, callers()):
        if module in WORKER_STARTERS:  # execnet is pytest-xdist's
            return module != "execnet.gateway_io" or os.path.basename(argv[0]) not in ("ssh", "vagrant")
        if module not in PROCESS_PLUMBING:
            return False
    return False


def _asked_live(episode: Episode, operation: str) -> bool:
    return bool(operation) and episode.policy.live.cover(Category.CHILD_PROCESS, operation)


def joining_environment(episode: Episode, env: Mapping[Any, Any] | None, operation: str = "") -> dict[str, str]:
    """Return the environment for a child that joins the run. `env` is the program's; None means os.environ."""
    environment = without_run(as_text(env))
    environment.update(joining_variables(episode.hand_on(), environment))
    if _asked_live(episode, operation):
        environment[ASKED_LIVE] = "1"
    return environment


def command_environment(env: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """Return the environment for an ordinary command: `env` itself, less any variables that name a run."""
    given = as_text(env)
    clean = without_run(given)
    return env if clean == given else clean
