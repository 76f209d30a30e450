"""Runs a wrapped function through the gate. Its result may be a value, an awaitable or either kind of generator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import UntapeableValueError
from softprobe_otel.serialization.values import REMEDY, UNKEYABLE
from softprobe_otel.wrappers.arguments import changed_identity
from softprobe_otel.wrappers.generators import Shape, async_generator_over, generator_over
from softprobe_otel.wrappers.mutations.contents import Inputs
from softprobe_otel.wrappers.recording import CallRecorder
from softprobe_otel.wrappers.replaying import CallReplayer

_NEVER_LAZY = frozenset({dict, list, str, int, float, bool, bytes, tuple, type(None)})


def invoke(
    episode: Episode, call: Call, function: Callable[[], Any], inputs: Inputs, shape: Shape | None = None
) -> Any:
    """Serve a wrapped call from the tape, or run and record it. Returns or raises what the call does.

    `shape` is given where the function declares it. Otherwise the result, or the tape, tells.
    """
    call.waits_for_turn = True
    arguments = call.request["args"]
    for argument in arguments.values() if type(arguments) is dict else arguments:
        if type(argument) is dict and UNKEYABLE in argument:
            _refuse_unkeyable(episode, call)
            break
    turn = episode.gate.open(call)
    receiver = inputs.values.get("self")
    identity = changed_identity(episode, receiver) if receiver is not None and episode.has_tape else None
    if isinstance(turn, Served):
        if identity is not None:
            _note_other_identity(turn, identity)
        return CallReplayer(turn, inputs).result(shape)
    recording = CallRecorder(turn, inputs, identity)
    recording.watch_inputs()
    try:
        with turn:
            result = function()
    except BaseException as error:
        recording.raised(error)
        raise
    if type(result) not in _NEVER_LAZY:
        if inspect.isawaitable(result):
            return recording.awaited(result)
        if inspect.isgenerator(result):
            return generator_over(recording.steps("generator", result))
        if inspect.isasyncgen(result):
            return async_generator_over(recording.steps("async_generator", result))
    recording.returned(result)
    return result


def _note_other_identity(served: Served, identity: list[str]) -> None:
    if isinstance(recorded := served.head().get("self"), list):
        for name in sorted({field.partition(" ")[0] for field in set(map(str, recorded)) ^ set(identity)}):
            served.episode.note(f"recorded for another value of self.{name}: {served.entry.operation}")


def _refuse_unkeyable(episode: Episode, call: Call) -> None:
    gate = episode.gate
    may_run = gate.may_go_live(call)
    if not episode.has_tape or (may_run and episode.recorder is None):
        return
    matched = msgspec.json.decode(episode.keys.matched_part(msgspec.json.encode(call.request)))["args"]
    for name, argument in matched.items() if isinstance(matched, dict) else enumerate(matched):
        if isinstance(argument, dict) and UNKEYABLE in argument:
            problem = (
                f"{call.operation}: its argument {name} holds {argument[UNKEYABLE]}, which cannot be matched. "
                f"{REMEDY}; if the argument cannot change the answer, leave it out with --ignore json:{name}"
            )
            episode.fail(problem)
            if gate.replaying:
                raise UntapeableValueError(problem)
