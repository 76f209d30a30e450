"""Applies a tape's native entries to the shadow tree, and takes in what native code writes there."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from msgspec import structs

from softprobe_otel._util.real_os import open_file, os, write_file
from softprobe_otel._util.text import first_of
from softprobe_otel.episodes.damage import as_tape_error
from softprobe_otel.episodes.misses import RECORD_AGAIN
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.filesystem import edited_since
from softprobe_otel.filesystem.entries import call_for, listing_of, record_of
from softprobe_otel.filesystem.native.entries import Use, needs_shadow_tree, real_file_remedies, use_of
from softprobe_otel.filesystem.observing import digest_of_file
from softprobe_otel.filesystem.records import AccessKind, FileRecord, Signature, kind_of, signature_of, status_or_none
from softprobe_otel.filesystem.view import PathRequest
from softprobe_otel.redaction import stand_ins
from softprobe_otel.tape.format import Entry

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView

_PLACED = "native-placed"  # in the run's folder


class NativeRecords:
    """A tape's native entries, by the path that each is about. Call it with the view locked."""

    def __init__(self, view: ReplayingView) -> None:
        self._view, self._episode = view, view.episode
        self._entries: list[tuple[Entry, FileRecord]] = []
        self._uses: dict[str, set[Use]] = {}
        self._at_start: dict[str, tuple[Entry, FileRecord]] = {}
        for entry in self._episode.tape.entries:
            if use := use_of(entry):
                with as_tape_error(self._episode, entry):
                    record = record_of(view.places, entry)
                self._entries.append((entry, record))
                self._uses.setdefault(record.at, set()).add(use)
                if not record.after_write:
                    self._at_start[record.at] = entry, record

    def _is_live(self, name: str) -> bool:
        return self._view.is_live(self._view.places.path_here(name))

    def _is_needed(self, name: str) -> bool:
        """Return whether native code opened the path as it was at the start."""
        entry, _ = self._at_start[name]
        opened = {Use.READ, Use.WRITE} & self._uses[name]
        return bool(opened) and use_of(entry) is not Use.NEARBY and not self._is_live(name)

    def _serve_all(self) -> None:
        """Mark the entries as used, which also copies them to an `out` tape."""
        for entry, record in self._entries:
            if not self._is_live(record.at):
                self._episode.gate.serve_shared(entry, call_for(self._view.places, record.at, AccessKind.CONTENT))

    def _refuse(self, name: str, detail: str, remedies: list[str]) -> ReplayMissError:
        call = call_for(self._view.places, name, AccessKind.CONTENT)
        return self._episode.gate.refuse(call, "unsupported", detail, remedies, always_fails=True)

    def place_once(self) -> bool:
        """Put each path in the shadow tree as it was at the start. Returns False if another process has done so."""
        if os.path.exists(placed := os.path.join(self._episode.plan.folder, _PLACED)):
            return False
        write_file(placed, b"")
        self._serve_all()
        for name, (entry, record) in sorted(self._at_start.items()):
            if not self._is_live(name):
                with as_tape_error(self._episode, entry):
                    self._place(entry, structs.replace(record))
        return True

    def _place(self, entry: Entry, record: FileRecord) -> None:
        view, name = self._view, record.at
        path, shown = view.places.path_here(name), view.places.shown(name)
        body = self._episode.tape.store.read(entry.response.body) if entry.response.body else b""
        if record.content == "listed":
            view.shadow.apply(record, (), listing_of(body))
        elif record.content == "whole":
            if self._uses[name] >= {Use.READ} and Use.WRITE not in self._uses[name]:
                with contextlib.suppress(ReplayMissError):  # it fails the run at its end
                    body = view.recorded.checked(name, path, body, PathRequest(path, AccessKind.CONTENT))
            view.shadow.apply(record, (stand_ins.expand(self._episode.redactor.secrets.known, body),))
        elif record.content == "withheld":
            view.shadow.apply(record)
            view.state.set(name, "file", held="withheld")
            view.recorded.fetch_held(PathRequest(path, AccessKind.CONTENT), name, view.state.nodes[name])
        elif record.content == "pinned" and self._is_as_recorded(name):
            record.content = "whole"
            with open_file(path) as file:
                view.shadow.apply(record, iter(lambda: file.read(1 << 20), b""))
        else:
            view.shadow.apply(record)
            if record.kind == "file" and self._is_needed(name):
                lack = f"the file with the digest {record.digest} is not there"
                remedies = ["put the recorded file back"] if record.digest else []
                self._refuse(
                    name,
                    f"native code used {shown}, and {lack if record.digest else 'its earlier bytes were not kept'}",
                    [*remedies, *real_file_remedies(shown)[1:]],
                )

    def _is_as_recorded(self, name: str) -> bool:
        """Return whether the real file holds what it did when the recording began."""
        if name not in self._at_start:
            return False
        (entry, record), path = self._at_start[name], self._view.places.path_here(name)
        if record.kind != "file" or not os.path.isfile(path) or record.content in ("", "withheld"):
            return record.content == "withheld" and os.path.isfile(path)
        if record.content == "pinned":
            is_alike = record.status is not None and record.status.size == os.path.getsize(path)
            return is_alike and digest_of_file(path) == record.digest
        taped = self._episode.tape.store.read(entry.response.body) if entry.response.body else b""
        return edited_since.is_as_taped(path, taped, edited_since.read_small(path) or b"", self._episode)

    def unlike_real_files(self) -> list[str]:
        """Return the files that native code read, and would find different or missing on the real disk."""
        return [
            name
            for name, (_, record) in self._at_start.items()
            if record.kind == "file" and self._is_needed(name) and not self._is_as_recorded(name)
        ]

    def check_real_files(self) -> None:
        """Raise a miss unless native code can do on the real disk what it did then, and change nothing there."""
        self._serve_all()
        changed = [record.at for entry, record in self._entries if needs_shadow_tree(record, use_of(entry) or Use.READ)]
        changed = [name for name in dict.fromkeys(changed) if not self._is_live(name) and not self._is_scratch(name)]
        if refused := changed or self.unlike_real_files():
            shown = [*map(self._view.places.shown, refused)]
            how = "the run changes it" if changed else "that is missing, or was edited since the recording"
            more = f" The same goes for {first_of(shown[1:], 3)}." if shown[1:] else ""
            remedies = [*([] if changed else [RECORD_AGAIN]), *real_file_remedies(*shown)]
            raise self._refuse(refused[0], f"native code would use the real {shown[0]}, and {how}.{more}", remedies)

    def real_signatures(self) -> dict[str, Signature | None]:
        """Return the signature of each real file that native code used, and of a database's log beside it."""
        names = [name for name, (_, one) in self._at_start.items() if one.kind == "file" and self._is_needed(name)]
        paths = [self._view.places.path_here(name) + log for name in names for log in ("", ".wal")]
        return {path: (found := status_or_none(path)) and signature_of(found) for path in paths}

    def _is_scratch(self, name: str) -> bool:
        return self._view.files.is_in_test_folder(self._view.places.path_here(name))

    def notice_write(self, name: str) -> bool:
        """Bring the state of a path up to date, and return whether its content is now native code's doing."""
        state = self._view.state
        node, found = state.find(name), status_or_none(self._view.shadow.real(name))
        kind = kind_of(found)
        if node is None or kind not in ("file", "dir", "missing"):
            is_written = kind in ("file", "dir")
        elif node.kind != kind:
            is_written = True
        elif found is None or kind == "dir" or not node.known:
            return node.native
        elif node.open:  # Python has written it too, so the status proves nothing
            return node.native or (node.written and name in self._uses)
        else:
            is_written = node.signature not in (None, signature_of(found))
        if is_written:
            made = node is None or node.made or (node.kind == "missing" and not node.written)
            signature = found and signature_of(found)
            state.set(name, kind, known=True, written=True, made=made, native=True, status=None, signature=signature)
            for child in os.listdir(self._view.shadow.real(name)) if kind == "dir" else ():
                self.notice_write(os.path.join(name, child))
        return is_written or bool(node and node.native)

    def notice_all_writes(self) -> None:
        """Bring the state of the whole project up to date."""
        view = self._view
        names = {name for name in view.state.nodes if view.places.is_own(name)}
        for token in ("<cwd>", "<project>"):
            for folder, inner, files in os.walk(view.shadow.real(view.places.recorded[token])):
                names.update(os.path.join(folder.removeprefix(view.shadow.root), one) for one in (*inner, *files))
        for name in sorted(names):
            self.notice_write(name)

    def supersedes(self, record: FileRecord) -> bool:
        """Return whether one of Python's records would undo what native code has written, or was given."""
        if record.content == "listed":
            with contextlib.suppress(OSError):  # so that no name of native code's is taken for a stub
                for child in os.listdir(self._view.shadow.real(record.at)):
                    self.notice_write(os.path.join(record.at, child))
            return False
        if self.notice_write(record.at):
            return True
        _, start = self._at_start.get(record.at, (None, None))
        is_same_file = start is not None and start.content in ("whole", "pinned") and start.status == record.status
        return is_same_file and not record.content and self._view.state.nodes[record.at].known
