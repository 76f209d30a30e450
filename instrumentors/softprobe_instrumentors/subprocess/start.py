"""Starts the command that the program asked for, or a dummy process in its place."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from softprobe_instrumentors.subprocess.command import Command
from softprobe_instrumentors.subprocess.spawn import Spawn
from softprobe_instrumentors.subprocess.variables import remember_names
from softprobe_instrumentors.subprocess.waits import follow_reads
from softprobe_otel.filesystem import real_path, visible_path
from softprobe_otel.instrumentor import Answer, Episode, Live, Served, end_for, unobserved
from softprobe_otel.redaction import PLACEHOLDER, is_made_up, placeholders_in_text, placeholders_in_value
from softprobe_otel.runs import as_text, command_environment, is_part_of_program, is_worker, joining_environment
from softprobe_otel.tape import Response

_UNTAPEABLE = "the command talked to the program through a terminal or a passed descriptor, which is not taped"


@functools.cache
def _parameters() -> list[str]:
    return list(inspect.signature(subprocess.Popen._execute_child).parameters)[1:]  # type: ignore[attr-defined]


def start(episode: Episode, popen: Any, execute: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Ask the gate about a command, and start its recording or its replay."""
    arguments = dict(zip(_parameters(), args, strict=False)) | kwargs
    spawn = Spawn(popen, execute, arguments)
    try:
        _start(episode, spawn)
    finally:
        spawn.clean_up()


def _start(episode: Episode, spawn: Spawn) -> None:
    env = spawn.arguments["env"]
    if spawn.is_probe or is_worker(spawn.words()[0]):
        with unobserved():
            spawn.run(env=command_environment(env) if spawn.is_probe else joining_environment(episode, env))
        return
    with unobserved():
        command = Command(episode, spawn, _folder(spawn))
    gate = episode.gate
    joins = is_part_of_program(episode, spawn.words()[0], command.operation)
    if gate.uses_tape(command.call()):
        from softprobe_instrumentors.subprocess.command_index import CommandIndex

        index = episode.state(CommandIndex)
        index.reconcile_variables(command)
        candidates = index.candidates(command) if command.source == "stream" else []
        if candidates and candidates[0].is_playable:
            _play(command, spawn, candidates, None)
            return
    verdict = gate.open(command.call(), lambda: _placeholders(spawn))
    if isinstance(verdict, Served):
        _serve(command, spawn, verdict)
    else:
        _run(command, spawn, verdict, joins=joins)


def _placeholders(spawn: Spawn) -> Iterator[str]:
    """Yield the placeholders that the program put in the command. Inherited ones are removed when it runs."""
    given = as_text(spawn.arguments["env"])
    chosen = [value for name, value in given.items() if os.environ.get(name) != value]
    yield from placeholders_in_value([spawn.words()[0], chosen])
    yield from placeholders_in_text((spawn.given_input or b"").decode("latin-1"))
    for name in re.findall(r"\$\{?(\w+)", " ".join(spawn.words()[0])):
        yield from placeholders_in_value(given.get(name))


def _folder(spawn: Spawn) -> str:
    here = ""
    with contextlib.suppress(OSError):
        here = visible_path(os.getcwd())
    return os.path.normpath(os.path.join(here, os.fsdecode(spawn.arguments["cwd"] or ".")))


def _serve(command: Command, spawn: Spawn, served: Served) -> None:
    from softprobe_instrumentors.subprocess.candidates import RecordedCommand
    from softprobe_instrumentors.subprocess.inherited import read_again

    if served.muted:  # it succeeds, says nothing, and takes any input
        served.response = Response("subprocess.Popen")
        served.entry.request.canonical = Raw(b"{}")
        command.source = "given" if command.source == "stream" else command.source
    recording = RecordedCommand(served)
    if served.response.error and served.response.end == "complete":
        served.give_up_turn()
        raise served.error()
    if not recording.is_playable:
        raise served.miss(*((_UNTAPEABLE, "unsupported") if served.response.end == "untapeable" else ()))
    if problem := read_again(recording.script):
        raise served.miss(problem, "differs")
    _play(command, spawn, [recording], served)


def _play(command: Command, spawn: Spawn, recordings: list[Any], served: Served | None) -> None:
    from softprobe_instrumentors.subprocess.candidate_selector import CandidateSelector
    from softprobe_instrumentors.subprocess.player import CommandPlayer

    first = recordings[0]
    if not first.script.has_few_variables and not first.served.muted:  # a damaged script is refused here too
        chosen = env if isinstance(env := first.params.get("env"), dict) else {}
        if names := command.variables.taken_away_since(chosen, command.episode.tape.setup.variables):
            raise first.served.miss(
                f"the recorded command had {', '.join(names)}, which this run takes away", "differs"
            )
    with unobserved():
        player = CommandPlayer(command, spawn, CandidateSelector(command, recordings, served))
    spawn.clean_up()
    player.started(spawn.popen)
    follow_reads(spawn.popen, player)


def _run(command: Command, spawn: Spawn, live: Live, *, joins: bool) -> None:
    from softprobe_instrumentors.subprocess.capture import CommandRecorder

    episode, env = command.episode, spawn.arguments["env"]
    try:
        with unobserved():
            episode.state(remember_names)
            capture = CommandRecorder(command, spawn, live, taped=live.taped and (episode.gate.replaying or not joins))
            env = joining_environment(episode, env, command.operation) if joins else command_environment(env)
            if episode.gate.replaying:
                env = {
                    name: value
                    for name, value in as_text(env).items()
                    if not (PLACEHOLDER.search(value) or is_made_up(value))
                }
            moved = _in_real_places(episode, spawn) if episode.gate.replaying else {}
        with live:
            spawn.run(env=env, **moved)
    except BaseException as error:
        from softprobe_otel.instrumentor import dump_exception

        live.finish(Answer(type(error).__name__, error=dump_exception(error), end=end_for(error)))
        raise
    spawn.clean_up()
    capture.started(spawn.popen)
    follow_reads(spawn.popen, capture)
    if live.taped and (joins or command.is_untapeable):
        episode.gate.touch("CHILD_PROCESS", command.operation, "live" if joins else "unsupported", command.site)


def _in_real_places(episode: Episode, spawn: Spawn) -> dict[str, Any]:
    """Return Popen's arguments changed so that a live command finds the files that the replay wrote."""

    def moved(word: str) -> str:
        return real if os.path.isabs(word) and os.path.isfile(real := real_path(episode, word)) else word

    folder, (words, shell) = _folder(spawn), spawn.words()
    changes: dict[str, Any] = {"cwd": real} if (real := real_path(episode, folder)) != folder else {}
    return changes if shell else changes | {"args": list(map(moved, words))}
