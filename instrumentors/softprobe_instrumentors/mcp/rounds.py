"""Ties the later requests of one MCP call to the first: rounds that answer a server's questions, and a task's polls.

They carry a `requestState` or a `taskId`, which means something only to whoever issued it: the server or the tape.
"""

from __future__ import annotations

import shlex
from collections import Counter

import msgspec

from softprobe_instrumentors.mcp.calls import Message
from softprobe_otel.instrumentor import Call, Episode

_PER_ROUND = ("requestState", "inputResponses", "_meta")

_Key = tuple[str, str, bytes]  # the server, the field, and what identifies the call


class Rounds:
    """The request states and task ids that one episode has been given, and by whom."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._live: Counter[_Key] = Counter()  # equal calls may be given equal states
        self._taped: dict[_Key, str] = {}  # with the operation that began each

    def learn(self, server: str, request: Message, answer: Message, *, is_live: bool) -> None:
        """Note the state or task that an answer issues, if it issues one."""
        content = answer.content
        task = content.get("task") if isinstance(content.get("task"), dict) else None
        task = content if content.get("resultType") == "task" else task
        if answer.failed or request.method.startswith("tasks/"):
            return
        if task and "taskId" in task:
            key = _task_key(server, task["taskId"])
        elif content.get("resultType") == "input_required":
            key = _round_key(server, request, content.get("requestState"))
        else:
            return
        if is_live:
            self._live[key] += 1
        else:
            self._taped[key] = f"{server} {request.method}{request.target}"

    def follows_live_call(self, server: str, request: Message) -> bool:
        """Return whether a request continues a call that began on the real server. Each state is used once."""
        key = _key_of(server, request)
        if key is None or not self._live[key]:
            return False
        if key[1] != "taskId":
            self._live[key] -= 1
        return True

    def refuse_taped_state(self, call: Call, request: Message) -> None:
        """Raise a miss if a request that is about to run for real carries a state or task id from the tape."""
        key = _key_of(call.scope, request)
        if key in self._taped and request.content.get(key[1]) is not None:
            detail = f"its {key[1]} came from the tape, so the real server cannot go on from this round of the call"
            remedy = f"run the whole call for real with --live {shlex.quote('mcp:' + self._taped[key])}"
            raise self._episode.gate.refuse(call, "unsupported", detail, [remedy])


def _key_of(server: str, request: Message) -> _Key | None:
    content = request.content
    if request.method.startswith("tasks/") and "taskId" in content:
        return _task_key(server, content["taskId"])
    if "requestState" in content or "inputResponses" in content:
        return _round_key(server, request, content.get("requestState"))
    return None


def _task_key(server: str, task_id: object) -> _Key:
    return server, "taskId", msgspec.json.encode(task_id)


def _round_key(server: str, request: Message, state: object) -> _Key:
    params = {name: value for name, value in request.content.items() if name not in _PER_ROUND}
    return server, "requestState", msgspec.json.encode([request.method, params, state], order="sorted")
