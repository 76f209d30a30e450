"""The parts of a call that are compared: all that a program can act on, less what no two runs share."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Hashable
from typing import Any

import msgspec

from softprobe_otel.conversation.exchanges import Exchange
from softprobe_otel.conversation.messages import Message, without_ids
from softprobe_otel.conversation.trajectory import Trajectory
from softprobe_otel.filesystem.episode_files import BEFORE_PREFIX, CHANGES, FILE_PREFIX, WORKSPACE
from softprobe_otel.matching.folders import Folders
from softprobe_otel.matching.prefix_cache import parse_json
from softprobe_otel.redaction.replacements import apply_edits, without_overlaps
from softprobe_otel.report.file_changes import FileChange, changes_by, own_changes
from softprobe_otel.serialization.exceptions import TRACE
from softprobe_otel.tape import codings
from softprobe_otel.tape.fields import IGNORE_KINDS, Fields
from softprobe_otel.tape.format import FILE_FACT, Category, Entry, Payload, digest_of, encode_sorted
from softprobe_otel.tape.inspection import SHOWN_LIMIT, plain_bytes
from softprobe_otel.wrappers.mutations import LAST_MUTATIONS, MUTATIONS

_HEADERS = ("content-type", "location")  # servers fill the others with dates, ids and counters
_HEAD_FACTS = ("returncode", "kind", "target", "digest", "errno", "problem")
_REQUEST_ID = re.compile(r"(x-?)?(request|trace|correlation)[-_]?id", re.IGNORECASE)
_MODEL_TIMES = ("created", "created_at", "total_duration", "load_duration", "usage", "system_fingerprint")
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-f]{6,}")
_HOST = re.compile(r"\w+://[^/]*")
_UNCOMPARED_ATTACHMENTS = ("steps", CHANGES, FILE_PREFIX, BEFORE_PREFIX)  # timing; files are compared below


class ComparedTape:
    """One of the two tapes of a comparison, with the keys that its calls are paired by."""

    def __init__(self, trajectory: Trajectory, ignore: Fields, ignore_in_model_answers: Fields) -> None:
        self.tape, self.calls, self.exchanges = trajectory.tape, trajectory.calls, trajectory.exchanges
        self._ignore, self._ignore_in_model_answers = ignore, ignore_in_model_answers
        self._folders = Folders(self.tape.setup.folders, *self.tape.setup.later_folders)
        for root in self.tape.setup.workspaces:
            self._folders.add(WORKSPACE, root)
        self._digests_hold = set(ignore.raw) == set(self.tape.setup.ignore)
        self._answers = {
            n: encode_sorted(_model_answer(exchange)) for n, exchange in self.exchanges.items() if exchange.is_turn
        }
        self._request_keys = [self._request_key(entry) for entry in self.calls]

    # The keys that calls are paired by, from the strictest to the loosest.

    def whole_key(self, at: int) -> Hashable:
        """Return a key that is equal for calls with the same request and the same answer."""
        entry = self.calls[at]
        if (said := self._answers.get(entry.sequence)) is not None:
            return self._request_keys[at], said
        body = entry.response.body
        return self._request_keys[at], body and (body.text or body.payload_ref or entry.response.decoded or body.base64)

    def request_key(self, at: int) -> Hashable:
        """Return a key that is equal for calls with the same request."""
        return self._request_keys[at]

    def reply_key(self, at: int) -> Hashable:
        """Return a key that is equal for model turns with the same answer, or None for another call."""
        return self._answers.get(self.calls[at].sequence)

    def operation_key(self, at: int) -> Hashable:
        """Return a key that is equal for the same operation on any host, or turns that ask for the same tools."""
        entry = self.calls[at]
        if self.is_turn(entry):
            return "turn", *(call.name for call in self.exchanges[entry.sequence].reply.messages[0].tool_calls)
        return entry.category, _HOST.sub("", self.operation(entry))

    def place_key(self, at: int) -> Hashable:
        """Return a key that is equal for any two turns, or for one method or program called from one line."""
        entry = self.calls[at]
        if self.is_turn(entry):
            return "turn"
        if entry.category in (Category.HTTP_CLIENT, Category.CHILD_PROCESS):
            return entry.category, entry.model_call, entry.operation.partition(" ")[0], entry.call_site
        return None

    def _request_key(self, entry: Entry) -> Hashable:
        exchange = self.exchanges.get(entry.sequence)
        if exchange is not None and exchange.prompt.field:
            return exchange.prompt.history
        digest = entry.request.canonical_digest if self._digests_hold else digest_of(encode_sorted(self.request(entry)))
        return entry.category, self.operation(entry), digest

    def is_turn(self, entry: Entry) -> bool:
        """Return whether the entry is a model's answer in a conversation."""
        return entry.sequence in self._answers

    def plainly_alike(self, entry: Entry, side: ComparedTape, other: Entry) -> bool:
        """Return whether two turns ended well and said the same, so that no closer look is needed."""
        said = self._answers.get(entry.sequence)
        ends = {entry.response.end, other.response.end}
        is_sound = not (entry.response.error or other.response.error) and ends <= {"complete", "closed"}
        return said is not None and is_sound and said == side._answers.get(other.sequence)

    def operation(self, entry: Entry) -> str:
        """Return the entry's operation, without the ignored patterns."""
        return self.kept({"operation": entry.operation})["operation"] if self._ignore.patterns else entry.operation

    def kept(self, value: dict[str, Any]) -> Any:
        """Return `value` without the ignored fields."""
        return _without(self._ignore, value)

    def whole_request(self, entry: Entry) -> Any:
        """Return the entry's request, ignored fields included."""
        return msgspec.json.decode(self.tape.canonical_request(entry))

    def request(self, entry: Entry) -> Any:
        """Return the entry's request, without the ignored fields."""
        request = self.whole_request(entry)
        return self.kept(request) if isinstance(request, dict) else request

    def response(self, entry: Entry) -> Any:
        """Return the parts of the entry's response that are compared."""
        response, head = entry.response, entry.response.facts()
        facts: dict[str, Any] = {name: head[name] for name in _HEAD_FACTS if name in head}
        if entry.category is Category.HTTP_CLIENT:
            facts |= _http_facts(head, with_headers=entry.sequence not in self._answers)
        if entry.sequence in self._answers:
            facts["json"] = {"answer": _model_answer(self.exchanges[entry.sequence])}
        elif response.runtime_type.startswith(FILE_FACT):
            facts |= self._file_facts(entry, head)
        elif response.body:
            facts |= self._body(entry, response.body)
        if response.error and "failure" not in facts:
            facts["error"] = _exception(self._content(response.error).get("json"), response.runtime_type)
        if response.end not in ("complete", "closed"):  # whether a stream ended or was closed at its end is a race
            facts["end"] = response.end
        if response.attachments:
            facts |= self._attachments(entry, response.attachments)
        return _without(self._ignore_in_model_answers if entry.model_call else self._ignore, facts)

    def own_files(self) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
        """Return what the program itself left in files, what it wrote to scratch files, and what the former held.

        A scratch file is temporary, or was made and removed again. Its name is chance.
        """
        left: dict[str, Any] = {}
        before: dict[str, Any] = {}
        scratch = []
        for path, changes in own_changes(self.tape).items():
            is_gone = changes[-1].action == "removed" and changes[0].action != "removed" and not changes[0].before
            if is_gone or path.startswith("<tmp>"):
                scratch += [self._written([change]) for change in changes if change.content]
            else:
                left[path] = self._written(changes)
                before |= {path: self._plain(changes[0].before)} if changes[0].before else {}
        return left, scratch, before

    def _written(self, changes: list[FileChange]) -> Any:
        text = ""
        for change in changes:
            part = self._plain(change.content) if change.content else change.digest or change.action
            text = text + part if change.action == "appended" else part
        return self.kept({"text": text}).get("text") if self._ignore.patterns else text

    def _attachments(self, entry: Entry, attachments: dict[str, Payload]) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for name, payload in attachments.items():
            if name in (MUTATIONS, LAST_MUTATIONS):
                facts[name] = _changes_in(self._content(payload))
            elif not name.startswith(_UNCOMPARED_ATTACHMENTS):
                facts[name] = without_ids(self._content(payload)) if name == "events" else self._plain(payload)
        changes = [change for change in changes_by(self.tape, entry) if not change.is_bookkeeping]
        files = {change.path: self._plain(change.content) if change.content else change.action for change in changes}
        return facts | ({"files": files} if files else {})

    def _body(self, entry: Entry, body: Payload) -> dict[str, Any]:
        if entry.category is Category.CHILD_PROCESS and "returncode" in entry.response.facts():
            return {"stdout": self._plain(body)}
        content = self._content(body, entry.response.coding)
        if isinstance(value := content.get("json"), dict):
            if entry.category is Category.EVALUATION and isinstance(outcome := value.get("outcome"), dict):
                return {"json": {name: part for name, part in outcome.items() if name != "receipt"}}
            if entry.category is Category.HTTP_CLIENT:
                _drop_request_ids(value)
            if entry.model_call:
                content["json"] = without_ids({name: value[name] for name in value.keys() - _MODEL_TIMES})
        return content

    def _file_facts(self, entry: Entry, head: dict[str, Any]) -> dict[str, Any]:
        if entry.response.body is None:
            return {}
        if head.get("content") == "listed" and isinstance(
            listing := self._content(entry.response.body).get("json"), dict
        ):
            return {"names": dict.fromkeys(map(str, listing.get("order", ())), "present")}  # the disk's order is chance
        return {"content": self._plain(entry.response.body)}

    def _plain(self, payload: Payload) -> Any:
        return next(iter(self._content(payload, parse=False).values()))

    def _content(self, payload: Payload, coding: str = "", *, parse: bool = True) -> dict[str, Any]:
        data = plain_bytes(self.tape, payload, coding)
        if len(data) <= SHOWN_LIMIT:
            if edits := self._folders.find(data):
                data = apply_edits(data, without_overlaps(edits))
            with contextlib.suppress(ValueError, RecursionError):
                if parse:
                    return {"json": _without_traces(parse_json(data)) if b'"$exception"' in data else parse_json(data)}
            with contextlib.suppress(UnicodeDecodeError):
                return {"text": data.decode()}
        digest, size = hashlib.sha256(), 0
        for block in codings.decode_leniently(self.tape.store.blocks(payload), coding):
            digest.update(block)
            size += len(block)
        return {"bytes": f"{size:,} bytes, sha256:{digest.hexdigest()}"}


def spares_answer(field: str) -> bool:
    """Return whether an ignored field leaves anything of a model's answer.

    `json:answer` may well mean a tool's argument, and nobody compares two runs to see nothing of what the models said.
    """
    return bool(
        _without(Fields([field], IGNORE_KINDS), {"json": {"answer": {"text": "", "tool_calls": []}}})
        .get("json", {})
        .get("answer")
    )


def _without(ignore: Fields, value: dict[str, Any]) -> Any:
    return ignore.remove_from(msgspec.json.decode(msgspec.json.encode(value))) if ignore else value


def _http_facts(head: dict[str, Any], *, with_headers: bool) -> dict[str, Any]:
    facts = {"status": head["status"]} if "status" in head else {}
    if isinstance(failure := head.get("failure"), dict):
        facts["failure"] = failure.get("kind")
    if with_headers and isinstance(lines := head.get("headers"), list):
        named = (str(line).partition(": ") for line in lines)
        facts["headers"] = {name.lower(): value for name, _, value in named if name.lower() in _HEADERS}
    return facts


def _drop_request_ids(value: dict[str, Any], depth: int = 2) -> None:
    """Remove request ids, which APIs put at the top of an answer, or in its `meta` or `error`."""
    for name in list(value):
        if _REQUEST_ID.fullmatch(name):
            del value[name]
        elif depth > 1 and isinstance(value[name], dict):
            _drop_request_ids(value[name], depth - 1)


def _changes_in(content: dict[str, Any]) -> Any:
    """Return what a tool did to its inputs, without the notes on other threads."""
    if not isinstance(recorded := content.get("json"), list):
        return content
    return [one.get("changes", []) if isinstance(one, dict) else one for one in recorded]


def _without_traces(node: Any) -> Any:
    """Return a copy without the frames of exceptions, which move with every edit."""
    if not isinstance(node, dict):
        return [*map(_without_traces, node)] if isinstance(node, list) else node
    if isinstance(inner := node.get("$exception"), dict):
        node = {"$exception": {name: part for name, part in inner.items() if name != TRACE}}
    return {name: _without_traces(part) for name, part in node.items()}


def _exception(encoded: Any, kind: str) -> str:
    inner = encoded.get("$exception") if isinstance(encoded, dict) else None
    return _ADDRESS.sub("0x…", f"{kind}: {inner.get('message') if isinstance(inner, dict) else encoded}")


def _message(message: Message) -> dict[str, Any]:
    said: dict[str, Any] = {"text": message.text}
    said["tool_calls"] = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    if message.reasoning:
        said["reasoning"] = message.reasoning
    if results := [each.text for each in message.tool_results] + [c.result for c in message.tool_calls if c.result]:
        said["tool_results"] = results
    if message.other:
        said["other"] = without_ids(message.other)
    return said


def _model_answer(exchange: Exchange) -> dict[str, Any]:
    """Return a model's answer in one form for every API, streamed or not."""
    reply = exchange.reply
    said = _message(reply.messages[0])
    said["stop_reason"] = reply.stop_reason
    if len(reply.messages) > 1:
        said["alternatives"] = [*map(_message, reply.messages[1:])]
    if reply.error:
        said["model_error"] = reply.error
    return said
