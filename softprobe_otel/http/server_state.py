"""Keeps a replay's live model calls apart from the recording's conversations, responses and files at the provider.

State that a live call made belongs to this run, so later requests for it run for real too. State that the tape names
belongs to the recording, so a live model call that would use it is refused.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.config.rules import rule_for
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.observer import Observer
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.http.recording import HttpRecording
from softprobe_otel.matching.state_ids import StateId, creates_state, ids_in_answer, ids_in_path, ids_in_request
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import READINGS, Category, Entry
from softprobe_otel.tape.spool import Spool

_LARGEST_READ = 64 << 20
_NOT_ISSUERS = (*READINGS, Category.FILESYSTEM)  # an id in a file is configuration, as one in the source is


class ServerState(Observer):
    """Tells the ids that this run's live calls were issued, in any of its processes, from those on the tape."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._lock = ForkSafeLock(LockRank.WRITE_HISTORY)
        self._log = episode.run_state.log("server-state")
        self._fresh: set[bytes] = set()  # digests, since an id may be a credential
        self._open: dict[Live, HttpRecording] = {}
        self._searched: dict[str, set[int]] = {}  # for each id, the served entries that did not issue it
        self._unrecorded: set[str] = set()

    def follows_live_call(self, call: Call) -> bool:
        """Return whether a request polls, cancels or fetches something that a live call of this run made there."""
        if call.model_call:
            return False
        return any(self._is_fresh(call.scope, value) for value in ids_in_path(call.request["url"])[:1])

    def refuse_taped_ids(self, call: Call) -> None:
        """Raise a miss if a model call that is about to run for real names state from the tape."""
        named = " ".join(self._episode.policy.live_and_fallback)
        for state in dict.fromkeys(ids_in_request(call.request)) if call.model_call else ():
            if self._is_fresh(call.scope, state.value) or _occurs(state.value, named.encode(errors="replace")):
                continue
            with unobserved():
                issuer = self._issuer(state.value)
                if not (issuer or self._in_input(state.value) or (state.holds_history and self._was_sent(state.value))):
                    continue
            detail, remedies = _explained(call, state, issuer)
            raise self._episode.gate.refuse(call, "unsupported", detail, remedies, always_fails=True)

    def watch(self, recording: HttpRecording, *, follows_live: bool) -> None:
        """Learn the ids in a live request's answer, if it is one that can issue any."""
        live, request = recording.live, recording.live.call.request
        if live.call.model_call or follows_live or (request["method"] == "POST" and creates_state(request["url"])):
            live.watched = True
            with self._lock:
                if self not in (observers := self._episode.gate.observers):
                    observers.append(self)
            self._open[live] = recording

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """Learn the ids in a watched answer."""
        if live in self._open:
            if answer is not None and isinstance(answer.body, Spool) and answer.body.size <= _LARGEST_READ:
                self._learn(live, answer.body.blocks(), answer.coding)
            del self._open[live]

    def _learn(self, live: Live, blocks: Iterable[bytes], coding: str) -> None:
        with unobserved():
            body = b"".join(codings.decode_leniently(blocks, coding))
            issued = {value for document in _documents(body) for value in ids_in_answer(document)}
            # An answer also repeats what it was sent.
            issued -= {state.value for state in ids_in_request(live.call.request)}
            issued -= set(ids_in_path(live.call.request["url"]))
            with self._lock:
                if new := {_digest(live.call.scope, value) for value in issued} - self._fresh:
                    self._fresh |= new
                    self._log.add(b"\n".join(new) + b"\n")

    def _is_fresh(self, host: str, value: str) -> bool:
        if (digest := _digest(host, value)) not in self._fresh:
            for live, recording in self._open.copy().items():  # a stream names its id long before it ends
                self._learn(live, *recording.received_so_far())
            with self._lock, unobserved():
                self._fresh.update(self._log.new_lines())
        return digest in self._fresh

    def _issuer(self, value: str) -> Entry | None:
        """Return the first served entry whose answer has the id, and whose request does not."""
        episode, searched = self._episode, self._searched.setdefault(value, set())
        for index in sorted(episode.run_state.used() - searched):
            entry = episode.tape.entries[index]
            if entry.category not in _NOT_ISSUERS:
                served, response = Served(episode, entry), entry.response
                parts = [b"".join(codings.decode_leniently(served.blocks(response.body), response.coding))]
                parts += [bytes(response.head), *map(served.read, (response.attachments or {}).values())]
                if any(_occurs(value, part) for part in parts) and not self._is_in_request(value, entry):
                    return entry
            searched.add(index)
        return None

    def _is_in_request(self, value: str, entry: Entry) -> bool:
        request = self._episode.tape.canonical_request(entry)
        return _occurs(value, request) or _occurs(self._episode.redactor.scrub_text(value), request)

    def _in_input(self, value: str) -> bool:
        return _occurs(value, msgspec.json.encode(self._episode.tape.setup.input))

    def _was_sent(self, value: str) -> bool:
        """Return whether a recorded model call used the id, wherever the program had it from."""
        if value in self._unrecorded:
            return False
        tape, forms = self._episode.tape, {value, self._episode.redactor.scrub_text(value)}
        for entry in tape.entries:
            if entry.model_call and entry.category is Category.HTTP_CLIENT and self._is_in_request(value, entry):
                request = msgspec.json.decode(tape.canonical_request(entry))
                if any(state.value in forms for state in ids_in_request(request)):
                    return True
        self._unrecorded.add(value)
        return False


def _explained(call: Call, state: StateId, issuer: Entry | None) -> tuple[str, list[str]]:
    source = f"came from entry {issuer.sequence} of the tape" if issuer else "is the one that was recorded"
    risk = "read or add to the recording's history" if state.holds_history else "use what the recording left"
    detail = f"its {state.field} {state.value} {source}, so a live call would {risk} at the provider"
    rule = issuer and rule_for(issuer.category, issuer.operation, issuer.model_call)
    if rule == "model":
        remedy = "run the earlier model calls for real too, with --live model and no --fork-at"
    elif issuer and rule:
        remedy = f"have {issuer.operation} make a new one, with --live {shlex.quote(rule)}"
    else:
        remedy = f"give the program a new {state.field}"
    return detail, [remedy, f"to use this one all the same, name it in a live rule: http:{call.scope}/*{state.value}"]


def _digest(host: str, value: str) -> bytes:
    return hashlib.sha256(f"{host} {value}".encode(errors="replace")).hexdigest().encode()


def _occurs(value: str, data: bytes) -> bool:
    """Return whether an id stands in `data` as a whole word. JSON may have its slashes escaped."""
    word, data = value.encode(errors="replace"), data.replace(b"\\/", b"/")
    return word in data and bool(re.search(rb"(?:(?<![\w-])|(?<=\\[nt]))%b(?![\w-])" % re.escape(word), data))


def _documents(body: bytes) -> Iterator[Any]:
    """Yield the JSON of a whole body, or else of each of its lines or server-sent events that is complete."""
    try:
        yield msgspec.json.decode(body)
    except (ValueError, RecursionError):
        for line in body.splitlines():
            with contextlib.suppress(ValueError, RecursionError):
                yield msgspec.json.decode(line.removeprefix(b"data:"))
