"""The file records of a tape, and when a replay applies each.

A record is due at the same call on its path as in the recording, so a file that changed meanwhile changes again. A
program that takes another route gets the next record of a path as soon as it needs more than is known.
"""

from __future__ import annotations

import os
from collections import deque
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.real_os import open_file
from softprobe_otel.config.rules import Rules
from softprobe_otel.diagnostics import Reason
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.damage import as_tape_error
from softprobe_otel.episodes.misses import RECORD_AGAIN
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.filesystem import dotenv_files, edited_since, key_files, secret_files
from softprobe_otel.filesystem.entries import call_for, holds_record, listing_of, record_of
from softprobe_otel.filesystem.observing import digest_of_file
from softprobe_otel.filesystem.places import ancestors, normal
from softprobe_otel.filesystem.records import AccessKind, FileRecord, Signature, signature_of
from softprobe_otel.filesystem.state_index import Node
from softprobe_otel.filesystem.view import PathRequest
from softprobe_otel.redaction import stand_ins
from softprobe_otel.tape.spool import Spool

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


class RecordedFiles:
    """Applies a tape's file records to the shadow tree, and checks the real files for edits."""

    def __init__(self, view: ReplayingView) -> None:
        self._view = view
        self._episode = episode = view.episode
        self._pinned = Rules(episode.plan.options.get("pin", ()))
        self._entries = episode.tape.entries
        with as_tape_error(episode, None):
            self._records = {i: record_of(view.places, e) for i, e in enumerate(self._entries) if holds_record(e)}
        self._at: dict[str, list[int]] = {}
        self._refusals: dict[str, dict[int, int]] = {}
        self._verified: dict[str, Signature] = {}
        self.folders: set[str] = set()
        for index, record in self._records.items():
            if record.errno:
                self._refusals.setdefault(record.asked, {})[record.visit] = index
            else:
                self._at.setdefault(record.at, []).append(index)
            self._add_folders(record.at)
        for name in view.places.recorded.values():
            self._add_folders(os.path.join(name, "-"))
        self.names = {*self.folders, *self._at, *(record.asked for record in self._records.values())}
        self._written = {*map(view.places.named, episode.tape.setup.files_left)}
        self._moved_links = any(one.kind == "link" and one.at in self._written for one in self._records.values())
        self.queue_records()

    def _add_folders(self, name: str) -> None:
        for folder in ancestors(name):
            if folder in self.folders:
                return
            self.folders.add(folder)

    def queue_records(self) -> None:
        """Queue every record under the path that the program gave, from the start of the tape."""
        self._due: dict[str, deque[int]] = {}
        for index, record in self._records.items():
            if not record.errno:
                self._due.setdefault(record.asked, deque()).append(index)

    def apply_due(self, request: PathRequest, asked: str, visit: int) -> None:
        """Apply the records that are due at this call on the path, and raise the error that was recorded for it."""
        queue = self._due.get(asked)
        while queue and self._records[queue[0]].visit <= visit:
            if (index := queue.popleft()) not in self._view.state.spent:
                self._apply(index, request, asked)
        if (refusal := self._refusals.get(asked, {}).get(visit)) is not None:
            raise self._refusal(refusal, request)

    def apply_next(self, request: PathRequest, asked: str, name: str) -> bool:
        """Apply the next unused record of `name`, and return whether there was one."""
        index = next((index for index in self._at.get(name, ()) if index not in self._view.state.spent), None)
        if index is not None:
            self._apply(index, request, asked)
        return index is not None

    def is_before_the_fork(self, name: str) -> bool:
        """Return whether `fork_at` has the tape answer for a path once more, though a `live` rule covers it."""
        last = self._episode.plan.options.get("fork_at", 0)
        return any(index < last and index not in self._view.state.spent for index in self._at.get(name, ()))

    def outdate(self, name: str, sequence: int) -> None:
        """Discard a path's records from before entry `sequence`, which has changed the path."""
        for index in self._at.get(name, ()):
            if self._entries[index].sequence < sequence and index not in self._view.state.spent:
                self._view.state.spend(index)

    def _serve(self, index: int, request: PathRequest) -> Served:
        call = call_for(self._view.places, self._records[index].at, request.need)
        call.call_site = call_site()
        return self._episode.gate.serve_shared(self._entries[index], call)

    def _refusal(self, index: int, request: PathRequest) -> OSError:
        self._serve(index, request)
        return OSError(self._records[index].errno, os.strerror(self._records[index].errno))

    def _apply(self, index: int, request: PathRequest, asked: str) -> None:
        view, record = self._view, msgspec.structs.replace(self._records[index])
        node = view.state.nodes.get(record.at)
        overtaken = node is not None and node.written and not record.after_write and record.content != "listed"
        if overtaken and node is not None and record.content == "whole" and node.kind == "file" and not node.known:
            overtaken, record.content, record.afresh = False, "start" if node.appending else "whole", False
        if overtaken:  # this run has written where the recording had not yet
            view.state.spend(index)
            return
        served = self._serve(index, request)
        if view.native and view.native.supersedes(record):
            if record.status and view.kind_at(record.at) == record.kind:
                view.state.set(record.at, record.kind, status=tuple(record.status))
            view.state.spend(index)
            return
        body = served.read(served.response.body) if record.content != "withheld" else b""
        if not record.after_write and record.content == "whole":
            body = self.checked(record.at, self._path_to_compare(record, request, asked), body, request)
        elif not record.after_write and record.kind == "missing" and not request.writes and record.at == asked:
            self._check_still_missing(record.at, normal(request.path), request)
        if record.content == "whole":
            body = stand_ins.expand(self._episode.redactor.secrets.known, body)
        with as_tape_error(self._episode, served.entry):
            listing = listing_of(body) if record.content == "listed" else None
        if listing is not None and not record.after_write:
            written = {
                c
                for c, _ in listing.appeared
                if getattr(view.state.nodes.get(os.path.join(record.at, c)), "written", 0)
            }
            listing.appeared = [
                (child, kind) for child, kind in listing.appeared if child not in written or (node and node.known)
            ]
        with as_tape_error(self._episode, served.entry):
            view.shadow.apply(record, (body,), listing)
        if record.content == "withheld":
            view.state.set(record.at, "file", held=f"withheld {index}")
        view.state.spend(index)

    def checked(self, name: str, path: str, taped: bytes, request: PathRequest) -> bytes:
        """Return the content to serve, and report an edit. A file that differs only in secrets keeps the real ones."""
        episode, real = self._episode, edited_since.read_small(path)
        if real is None or real == taped:
            return taped
        # First, or its secrets would be given names of their own.
        if not secret_files.is_dotenv(path) and secret_files.adopt_real_secrets(real, taped, episode.redactor.secrets):
            return real
        if edited_since.is_as_taped(path, taped, real, episode):
            if not secret_files.is_dotenv(path):
                # An encoded secret that this run does not know would not match as its placeholder in a request.
                is_known = episode.redactor.scrubber.scrub_body(Spool((real,))).body.read() == taped
                return real if is_known or episode.policy.live_and_fallback else taped
        elif not self._was_recorded(name, path, real):
            self._edited(name, path, request, "was edited since the recording")
        return (
            dotenv_files.with_real_secrets(taped, real, episode.redactor.secrets)
            if secret_files.is_dotenv(path)
            else taped
        )

    def _was_recorded(self, name: str, path: str, real: bytes) -> bool:
        tape, episode = self._episode.tape, self._episode
        if name in self._written:
            return True
        bodies = (self._entries[i].response.body for i in self._at.get(name, ()) if self._records[i].content == "whole")
        return any(body and edited_since.is_as_taped(path, tape.store.read(body), real, episode) for body in bodies)

    def _check_still_missing(self, name: str, path: str, request: PathRequest) -> None:
        only_missing = all(self._records[index].kind == "missing" for index in self._at[name])
        if only_missing and self._is_in_project(name) and name not in self._written:
            real = edited_since.read_small(path)
            if real is None or secret_files.is_key_file(path, real):
                return
            if not (
                secret_files.is_dotenv(path) and dotenv_files.same_settings(b"", real, self._episode.redactor.secrets)
            ):
                self._edited(name, path, request, "was added since the recording")

    def _edited(self, name: str, path: str, request: PathRequest, how: str) -> None:
        if self._view.files.covered(self._pinned, path) or self._view.is_live(path):
            return
        shown = self._view.files.shown(path)
        if self._is_in_project(name) or self._is_in_project(self._view.name_of(path)):
            raise self._refuse(
                request, name, "differs", f"{shown} {how}", edited_since.remedies_for(shown), always_fails=True
            )
        self._episode.note(f"{shown} is outside the project and differs from the tape, which the replay kept to")

    def _is_in_project(self, name: str) -> bool:
        """A program that runs in the home folder does not make libraries' dot-folders there its own."""
        places = self._view.places
        top, _, below = name.removeprefix(os.path.join(places.recorded["<home>"], "")).partition(os.sep)
        in_dot_folder = top.startswith(".") and below and places.is_own(places.recorded["<home>"])
        return places.is_own(name) and not in_dot_folder

    def _path_to_compare(self, record: FileRecord, request: PathRequest, asked: str) -> str:
        """Return the real file that stands for a record. A link counts, unless the recording itself moved it."""
        view, path = self._view, normal(request.path)
        if record.kind != "file" or asked not in (record.at, record.asked):
            return view.places.path_here(record.at)
        if asked != record.at and (self._moved_links or view.name_of(os.path.realpath(path)) in self._written):
            return view.places.path_here(record.at)
        return path

    def fetch_held(self, request: PathRequest, name: str, node: Node) -> str:
        """Return where to open a file whose content is not on the tape, because it is secret or too large."""
        view, path = self._view, normal(request.path)
        real, shown = view.shadow.real(name), view.files.shown(path)
        if node.held.startswith("withheld"):
            data = edited_since.read_small(path)
            if data is not None:
                key_files.stand_in_for_key(path, data, self._episode.redactor.secrets)
            else:
                index = node.held.partition(" ")[2]
                body = self._entries[int(index)].response.body if index else None
                data = self._episode.tape.store.read(body) if body else b""
                data = stand_ins.expand(self._episode.redactor.secrets.known, data)
                self._episode.note(f"{shown} holds credentials, so it is not on the tape; placeholders stood in for it")
            view.shadow.apply(FileRecord(name, "file", content="whole"), (data,))
            return real
        if not os.path.isfile(path) or not self._has_digest(path, node.held):
            detail = f"{shown} is too large for a tape, and the file with the digest {node.held} is not there"
            remedies = ["put the recorded file back", edited_since.remedies_for(shown)[0], RECORD_AGAIN]
            raise self._refuse(request, name, "differs", detail, remedies)
        if not request.writes:
            return path
        with open_file(path) as file:
            view.shadow.apply(FileRecord(name, "file", content="whole"), iter(lambda: file.read(1 << 20), b""))
        return real

    def _has_digest(self, path: str, digest: str) -> bool:
        signature = signature_of(os.stat(path))
        if self._verified.get(path + digest) != signature:
            if digest_of_file(path) != digest:
                return False
            self._verified[path + digest] = signature
        return True

    def miss(self, request: PathRequest, asked: str, name: str, node: Node | None) -> Exception:
        """Return the error for a call that the tape cannot answer: a recorded OSError, or a miss."""
        if refusals := self._refusals.get(asked):
            return self._refusal(next(iter(refusals.values())), request)
        shown = self._view.files.shown(normal(request.path))
        detail = "the tape knows nothing of this path"
        if node is not None:
            detail = f"the recording saw that it exists, but did not {request.need.value} it"
        return self._refuse(
            request, name, "never recorded", detail, [RECORD_AGAIN, edited_since.remedies_for(shown)[0]]
        )

    def _refuse(
        self,
        request: PathRequest,
        name: str,
        reason: Reason,
        detail: str,
        remedies: list[str],
        *,
        always_fails: bool = False,
    ) -> ReplayMissError:
        call = call_for(self._view.places, name, request.need)
        return self._episode.gate.refuse(call, reason, detail, remedies, always_fails=always_fails)

    def name_as_live(self, name: str) -> None:
        """List the path as live in the closure report, and discard its records."""
        call = call_for(self._view.places, name, AccessKind.KIND)
        self._episode.gate.touch(call.category.value, call.operation, "live", call_site())
        for index in self._at.get(name, ()):
            if index not in self._view.state.spent:
                self._view.state.spend(index)
