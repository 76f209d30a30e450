"""The facts of a tape, and when a replay applies each.

A fact is due at the same call on its path as in the recording, so a file that changed meanwhile changes again. A
program that takes another route gets the next fact on a path as soon as it needs more than is known.
"""

from __future__ import annotations

import os
from collections import deque
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.config.rules import Rules
from softprobe_otel.diagnostics import Reason
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.damage import as_tape_error
from softprobe_otel.episodes.misses import RECORD_AGAIN
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.filesystem import edited_since, secret_files
from softprobe_otel.filesystem.entries import call_for, fact_of, holds_fact, listing_of
from softprobe_otel.filesystem.facts import AccessKind, FileRecord, Signature, signature_of
from softprobe_otel.filesystem.observing import digest_of_file
from softprobe_otel.filesystem.places import ancestors, normal
from softprobe_otel.filesystem.state_index import Node
from softprobe_otel.filesystem.view import PathRequest

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


class RecordedFiles:
    def __init__(self, view: ReplayingView) -> None:
        self._view = view
        self._episode = episode = view.episode
        self._pinned = Rules(episode.plan.options.get("pin", ()))
        self._entries = episode.tape.entries
        with as_tape_error(episode, None):
            self._facts = {i: fact_of(view.places, e) for i, e in enumerate(self._entries) if holds_fact(e)}
        self._at: dict[str, list[int]] = {}
        self._refusals: dict[str, dict[int, int]] = {}
        self._verified: dict[str, Signature] = {}
        self.folders: set[str] = set()
        for index, fact in self._facts.items():
            if fact.errno:
                self._refusals.setdefault(fact.asked, {})[fact.visit] = index
            else:
                self._at.setdefault(fact.at, []).append(index)
            self._add_folders(fact.at)
        for name in view.places.recorded.values():
            self._add_folders(os.path.join(name, "-"))
        self.names = {*self.folders, *self._at, *(fact.asked for fact in self._facts.values())}
        self.line_up()

    def _add_folders(self, name: str) -> None:
        for folder in ancestors(name):
            if folder in self.folders:
                return
            self.folders.add(folder)

    def line_up(self) -> None:
        self._due: dict[str, deque[int]] = {}
        for index, fact in self._facts.items():
            if not fact.errno:
                self._due.setdefault(fact.asked, deque()).append(index)

    def apply_due(self, ask: PathRequest, asked: str, visit: int) -> None:
        queue = self._due.get(asked)
        while queue and self._facts[queue[0]].visit <= visit:
            if (index := queue.popleft()) not in self._view.model.spent:
                self._apply(index, ask, asked)
        if (refusal := self._refusals.get(asked, {}).get(visit)) is not None:
            raise self._refusal(refusal, ask)

    def apply_next(self, ask: PathRequest, asked: str, name: str) -> bool:
        index = next((index for index in self._at.get(name, ()) if index not in self._view.model.spent), None)
        if index is not None:
            self._apply(index, ask, asked)
        return index is not None

    def is_before_the_fork(self, name: str) -> bool:
        """Whether `fork_at` has the tape answer for a path once more, though a `live` rule covers it."""
        last = self._episode.plan.options.get("fork_at", 0)
        return any(index < last and index not in self._view.model.spent for index in self._at.get(name, ()))

    def outdate(self, name: str, sequence: int) -> None:
        """An entry has changed this path, so what was found there before it no longer holds."""
        for index in self._at.get(name, ()):
            if self._entries[index].sequence < sequence and index not in self._view.model.spent:
                self._view.model.spend(index)

    def _serve(self, index: int, ask: PathRequest) -> Served:
        call = call_for(self._view.places, self._facts[index].at, ask.need)
        call.call_site = call_site()
        return self._episode.gate.serve_shared(self._entries[index], call)

    def _refusal(self, index: int, ask: PathRequest) -> OSError:
        self._serve(index, ask)
        return OSError(self._facts[index].errno, os.strerror(self._facts[index].errno))

    def _apply(self, index: int, ask: PathRequest, asked: str) -> None:
        view, fact = self._view, msgspec.structs.replace(self._facts[index])
        node = view.model.nodes.get(fact.at)
        path = (
            normal(ask.path)
            if asked in (fact.at, fact.asked) and fact.kind == "file"
            else view.places.path_here(fact.at)
        )
        overtaken = node is not None and node.written and not fact.after_write and fact.content != "listed"
        if overtaken and node is not None and fact.content == "whole" and node.kind == "file" and not node.known:
            overtaken, fact.content, fact.afresh = False, "start" if node.appending else "whole", False
        if overtaken:  # this run has written where the recording had not yet
            view.model.spend(index)
            return
        served = self._serve(index, ask)
        body = served.read(served.response.body) if fact.content != "withheld" else b""
        if not fact.after_write and fact.content == "whole":
            body = self._checked(fact.at, path, body, ask)
        elif not fact.after_write and fact.kind == "missing" and not ask.writes and fact.at == asked:
            self._check_still_missing(fact.at, normal(ask.path), ask)
        with as_tape_error(self._episode, served.entry):
            listing = listing_of(body) if fact.content == "listed" else None
        if listing is not None and not fact.after_write:
            written = {
                c for c, _ in listing.appeared if getattr(view.model.nodes.get(os.path.join(fact.at, c)), "written", 0)
            }
            listing.appeared = [
                (child, kind) for child, kind in listing.appeared if child not in written or (node and node.known)
            ]
        with as_tape_error(self._episode, served.entry):
            view.shadow.apply(fact, (body,), listing)
        if fact.content == "withheld":
            view.model.set(fact.at, "file", held=f"withheld {index}")
        view.model.spend(index)

    def _checked(self, name: str, path: str, taped: bytes, ask: PathRequest) -> bytes:
        """What to serve. A file that differs only in its secrets is served with the real ones."""
        episode, real = self._episode, edited_since.read_small(path)
        if real is None or real == taped:
            return taped
        if edited_since.is_as_taped(path, taped, real, episode):
            if not secret_files.is_dotenv(path):
                return real if episode.policy.live_and_fallback else taped
        elif not self._was_recorded(name, path, real):
            self._edited(name, path, ask, "was edited since the recording")
        return (
            secret_files.with_real_secrets(taped, real, episode.redactor.secrets)
            if secret_files.is_dotenv(path)
            else taped
        )

    def _was_recorded(self, name: str, path: str, real: bytes) -> bool:
        tape, episode = self._episode.tape, self._episode
        left = tape.setup.files_left.get(self._view.places.portable(name))
        if left is not None and left in (edited_since.MADE, edited_since.fingerprint(path, real, episode)):
            return True
        bodies = (self._entries[i].response.body for i in self._at[name] if self._facts[i].content == "whole")
        return any(body and edited_since.is_as_taped(path, tape.store.read(body), real, episode) for body in bodies)

    def _check_still_missing(self, name: str, path: str, ask: PathRequest) -> None:
        places = self._view.places
        only_missing = all(self._facts[index].kind == "missing" for index in self._at[name])
        if only_missing and places.is_own(name) and places.portable(name) not in self._episode.tape.setup.files_left:
            real = edited_since.read_small(path)
            if real is None or secret_files.is_key_file(path, real):
                return
            if not (
                secret_files.is_dotenv(path) and secret_files.same_settings(b"", real, self._episode.redactor.secrets)
            ):
                self._edited(name, path, ask, "was added since the recording")

    def _edited(self, name: str, path: str, ask: PathRequest, how: str) -> None:
        if self._view.covered(self._pinned, path) or self._view.is_live(path):
            return
        shown = self._view.around.shown(path)
        if edited_since.tests_todays_agent(self._episode.plan):
            raise self._latch(
                ask, name, "differs", f"{shown} {how}", edited_since.remedies_for(shown), always_fails=True
            )
        self._episode.note(f"{shown} {how}; the replay kept to the recording")

    def fetch_held(self, ask: PathRequest, name: str, node: Node) -> str:
        """Where to open a file whose content is not on the tape."""
        view, path = self._view, normal(ask.path)
        real, shown = view.shadow.real(name), view.around.shown(path)
        if node.held.startswith("withheld"):
            data = edited_since.read_small(path)
            if data is not None:
                secret_files.stand_in_for_key(path, data, self._episode.redactor.secrets)
            else:
                index = node.held.partition(" ")[2]
                body = self._entries[int(index)].response.body if index else None
                data = self._episode.tape.store.read(body) if body else b""
                self._episode.note(f"{shown} holds credentials, so it is not on the tape; placeholders stood in for it")
            view.shadow.apply(FileRecord(name, "file", content="whole"), (data,))
            return real
        if not os.path.isfile(path) or not self._has_digest(path, node.held):
            detail = f"{shown} is too large for a tape, and the file with the digest {node.held} is not there"
            remedies = ["put the recorded file back", edited_since.remedies_for(shown)[0], RECORD_AGAIN]
            raise self._latch(ask, name, "differs", detail, remedies)
        if not ask.writes:
            return path
        with open(path, "rb") as file:
            view.shadow.apply(FileRecord(name, "file", content="whole"), iter(lambda: file.read(1 << 20), b""))
        return real

    def _has_digest(self, path: str, digest: str) -> bool:
        signature = signature_of(os.stat(path))
        if self._verified.get(path + digest) != signature:
            if digest_of_file(path) != digest:
                return False
            self._verified[path + digest] = signature
        return True

    def miss(self, ask: PathRequest, asked: str, name: str, node: Node | None) -> Exception:
        if refusals := self._refusals.get(asked):
            return self._refusal(next(iter(refusals.values())), ask)
        shown = self._view.around.shown(normal(ask.path))
        detail = "the tape knows nothing of this path"
        if node is not None:
            detail = f"the recording saw that it exists, but did not {ask.need.value} it"
        return self._latch(ask, name, "never recorded", detail, [RECORD_AGAIN, edited_since.remedies_for(shown)[0]])

    def _latch(
        self,
        ask: PathRequest,
        name: str,
        reason: Reason,
        detail: str,
        remedies: list[str],
        *,
        always_fails: bool = False,
    ) -> ReplayMissError:
        call = call_for(self._view.places, name, ask.need)
        return self._episode.gate.refuse(call, reason, detail, remedies, always_fails=always_fails)

    def name_as_live(self, name: str) -> None:
        call = call_for(self._view.places, name, AccessKind.KIND)
        self._episode.gate.touch(call.category.value, call.operation, "live", call_site())
        for index in self._at.get(name, ()):
            if index not in self._view.model.spent:
                self._view.model.spend(index)
