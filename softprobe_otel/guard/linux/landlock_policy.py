"""Has the kernel refuse a launched replay's native writes to the real disk. docs/files.md says when it does not."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from softprobe_otel._util import real_os
from softprobe_otel.bootstrap.roles import invocation, program_name
from softprobe_otel.config.policy import Policy
from softprobe_otel.filesystem.layout import places_of_run
from softprobe_otel.filesystem.passthrough import passing_folders
from softprobe_otel.filesystem.places import Places, is_within
from softprobe_otel.guard.absence import DISK_UNGUARDED
from softprobe_otel.guard.linux import landlock, write_broker
from softprobe_otel.shared_state.run_state import Noted
from softprobe_otel.tape.format import Category, Setup

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.guard.linux.guarded_run import GuardedRun
    from softprobe_otel.shared_state.plan import Plan

_UNBOUNDED_RULE = re.compile(r"(process|mcp|tool):|file:\s*[*?\[]")
_TEST_TOOLS = ("pytest", "py.test", "coverage")
_TEST_VARIABLES = ("COVERAGE_FILE", "PYTEST_DEBUG_TEMPROOT")
_TESTED = "tested"  # in the run's folder, so that a test tool's workers know; it lists the paths chosen for its output
_SCRATCH = "scratch"
_OWN_TMPDIR = "_OTEL_PYTHON_SOFTPROBE_TMPDIR"
_TEMPORARY_NAME = re.compile(r"<tmp>/[^/]*[a-z0-9_]{8}[^/]*$")


def is_possible(run: GuardedRun) -> bool:
    """Return whether Landlock can confine this run, and note in the summary why not.

    The writable paths must be known beforehand, since a ruleset cannot be widened later.
    """
    plan, setup = run.plan, run.tape.setup
    if not plan.is_isolated:
        return False
    if sys.platform != "linux":
        obstacle = "only Linux has Landlock, which prevents it"
    elif setup.http_only:
        obstacle = "the tape was made from a cassette, so all files are real"
    elif rule := next(filter(_UNBOUNDED_RULE.match, Policy.of(plan.options).live_and_fallback), None):
        obstacle = f"the rule {rule} may write anywhere"
    elif setup.writes_anywhere:
        obstacle = "the recorded program began episodes of its own, or imported pytest or coverage"
    elif landlock.version() < 2:  # the first version refuses every move between two folders
        obstacle = "this kernel offers no Landlock, which needs Linux 5.19"
    elif not write_broker.can_listen_in(plan.folder):
        obstacle = "the launcher cannot make a socket in the temporary folder, or there is no /proc"
    else:
        return True
    run.run_state.post(Noted(f"{DISK_UNGUARDED}: {obstacle}"))
    return False


def _is_tested(plan: Plan) -> bool:
    return os.path.exists(os.path.join(plan.folder, _TESTED))


def note_if_tested(episode: Episode) -> None:
    """Mark a recording whose program started a test tool itself, since a replay could not foresee its writes."""
    if episode.recorder and any(tool in sys.modules for tool in _TEST_TOOLS) and not _is_tested(episode.plan):
        episode.recorder.remember(Setup(writes_anywhere=True))


def prepare(plan: Plan) -> None:
    """Set a process up before it joins a run: restore TMPDIR, note a test tool's paths, and find the write broker."""
    if (own := os.environ.pop(_OWN_TMPDIR, None)) is not None:  # a worker has inherited what is meant for native code
        os.environ["TMPDIR"] = own
        if not own:
            del os.environ["TMPDIR"]
    is_measured = "coverage" in sys.modules or any(name.startswith("COVERAGE_PROCESS_") for name in os.environ)
    if is_measured or program_name(*invocation()) in _TEST_TOOLS:
        words = " ".join([*sys.orig_argv, os.environ.get("PYTEST_ADDOPTS", "")])
        chosen = [*re.findall(r"--(?:basetemp|data-file)[= ](\S+)", words), *map(os.getenv, _TEST_VARIABLES)]
        with open(os.path.join(plan.folder, _TESTED), "ab") as paths:
            paths.writelines(os.fsencode(path) + b"\n" for path in chosen if path)
    if os.path.exists(os.path.join(plan.folder, write_broker.SOCKET_NAME)):
        if write_broker.run_folder is None:  # tapes and their working files are real
            for name in write_broker.BROKERED_CALLS:
                setattr(real_os.os, name, write_broker.with_broker_fallback(getattr(real_os.os, name)))
        write_broker.run_folder = plan.folder


def _was_confined(plan: Plan) -> bool:
    return os.path.exists(os.path.join(plan.folder, _SCRATCH))


def confine(episode: Episode) -> None:
    """Apply Landlock to a Python that has joined the run. Its workers inherit the restriction."""
    folder = episode.plan.folder
    if write_broker.run_folder == folder:
        os.makedirs(os.path.join(folder, _SCRATCH), exist_ok=True)
        if not landlock.write_only_to(_writable(episode)):
            episode.note(f"{DISK_UNGUARDED}: the kernel refused Landlock's rules")
    redirect_tmpdir(episode.plan)


def redirect_tmpdir(plan: Plan) -> None:
    """Give native code a writable TMPDIR, and send Python's writes of byte code through the broker."""
    if write_broker.run_folder == plan.folder and _was_confined(plan):
        os.putenv(_OWN_TMPDIR, os.environ.get("TMPDIR", ""))  # putenv leaves os.environ, and so tempfile, as they are
        os.putenv("TMPDIR", os.path.join(plan.folder, _SCRATCH))
        system = sys.modules[os.name]  # which imports use
        for name in ("open", "mkdir", "replace", "unlink"):
            if not hasattr(function := getattr(system, name), "__wrapped__"):
                setattr(system, name, write_broker.with_broker_fallback(function))


def _writable(episode: Episode) -> Iterator[str]:
    plan, here = episode.plan, places_of_run(episode)
    yield plan.folder
    yield from (f"/proc/self/fd/{stream}" for stream in (1, 2))  # as /dev/stdout, when that is a file
    if plan.workspace:
        yield plan.workspace["root"]
    for folder in passing_folders():
        yield from _around(os.path.realpath(folder), [here["<cwd>"], here["<project>"]])
    for rule in episode.policy.live_and_fallback:
        if rule.startswith("file:"):
            yield _folder_for(os.path.join(here["<cwd>"], os.path.expanduser(rule.removeprefix("file:").strip())))
    files = (entry.operation for entry in episode.tape.entries if entry.category == Category.FILESYSTEM)
    if any(map(_TEMPORARY_NAME.search, files)):  # the program may hand a name from tempfile to native code
        yield here["<tmp>"]
    setup = episode.tape.setup
    if len(setup.workspaces) > setup.started_in_workspace:  # those that the program makes itself
        places = Places(here, setup.places)
        yield from (_folder_for(os.path.dirname(places.path_here(root))) for root in setup.workspaces)
    if _is_tested(plan):  # for coverage's database, and for what is written to pytest's tmp_path
        yield from (here[place] for place in ("<cwd>", "<project>", "<tmp>"))
        with open(os.path.join(plan.folder, _TESTED), "rb") as paths:
            chosen = os.fsdecode(paths.read()).splitlines()
        yield from (_folder_for(os.path.dirname(os.path.join(here["<cwd>"], path))) for path in chosen)


def _around(folder: str, own: list[str]) -> Iterator[str]:
    """Yield paths that cover a folder except for the program's own folders, which may lie in /usr/src/app."""
    if not any(is_within(one, folder) for one in own):
        yield folder
    elif folder not in own:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(folder)):
                if not entry.is_symlink():
                    yield from _around(entry.path, own)


def _folder_for(glob: str) -> str:
    """Return the nearest existing folder that holds all that a glob can match.

    A file needs its folder too, for a journal or to be replaced.
    """
    literal, *wild = re.split(r"[*?\[]", glob, maxsplit=1)
    path = os.path.realpath(os.path.dirname(literal) if wild else literal)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
