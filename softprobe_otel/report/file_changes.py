"""What a tape says that its calls did to files."""

from __future__ import annotations

import re
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from softprobe_otel.filesystem.edited_since import MADE
from softprobe_otel.filesystem.episode_files import BEFORE_PREFIX, CHANGES, content_name
from softprobe_otel.filesystem.file_versions import BOOKKEEPING
from softprobe_otel.filesystem.records import AccessKind
from softprobe_otel.tape.format import FILE_FACT, OWN_WRITES, Entry, Payload
from softprobe_otel.tape.inspection import plain_bytes
from softprobe_otel.tape.tape import Tape

_ACTIONS = {"missing": "removed", "dir": "folder made", "link": "linked"}


class FileChange(Struct):
    """One change to one path, made or found by the entry numbered `sequence`."""

    sequence: int
    path: str
    action: str
    content: Payload | None = None  # all of it, or what was appended
    before: Payload | None = None  # if the tape knows
    digest: str = ""  # of a file that is too large for a tape

    @property
    def is_bookkeeping(self) -> bool:
        """Whether the path is in a version control or cache folder."""
        return bool(BOOKKEEPING.search(self.path))


class _Fact(Struct):
    at: str
    kind: str
    content: str = ""
    version: int = 0
    digest: str = ""


def shown_path(portable: str) -> str:
    """Return a tape's path as reports show it: relative, if it is in the working folder."""
    return re.sub(r"^<cwd>[/\\]", "", portable)


def changes_by(tape: Tape, entry: Entry) -> Iterator[FileChange]:
    """Yield the changes to files that an entry holds: a command's, a wrapped call's or the program's own."""
    attachments = entry.response.attachments or {}
    try:
        facts = msgspec.json.decode(plain_bytes(tape, attachments[CHANGES]), type=list[_Fact])
    except (KeyError, ValueError):
        return
    for fact in facts:
        action = _ACTIONS.get(fact.kind, "appended" if fact.content == "end" else "written")
        content, before = attachments.get(content_name(fact.at, fact.version)), attachments.get(BEFORE_PREFIX + fact.at)
        digest = fact.digest if fact.content == "pinned" else ""
        yield FileChange(entry.sequence, shown_path(fact.at), action, content, None if fact.version else before, digest)


def own_writes(tape: Tape) -> dict[str, str]:
    """Return the paths that the program itself wrote, each with how. Older tapes tell no more of them."""
    found = {shown_path(path): "made" if state == MADE else "changed" for path, state in tape.setup.files_left.items()}
    for entry in tape.entries:
        for path, digest in (entry.edits or {}).items():
            found.setdefault(shown_path(path), "written" if digest and digest != "removed" else "removed")
        if entry.response.runtime_type.startswith(FILE_FACT) and not entry.request.stored:
            request = msgspec.json.decode(entry.request.canonical)
            if isinstance(request, dict) and request.get("to") in (AccessKind.PLACE, AccessKind.SIZE):
                how = {"missing": "made", "file": "appended to" if request["to"] == AccessKind.SIZE else "changed"}
                if action := how.get(str(entry.response.facts().get("kind"))):
                    found.setdefault(shown_path(str(request.get("path"))), action)
    return found


def file_changes(tape: Tape) -> Iterator[FileChange]:
    """Yield all of a tape's file changes in order, each with what the file held before."""
    known: dict[str, Payload | None] = {}
    for entry in tape.entries:
        if entry.response.runtime_type.startswith(FILE_FACT) and entry.response.runtime_type != OWN_WRITES:
            head, body = entry.response.facts(), entry.response.body
            path = shown_path(str(head.get("at")))
            if head.get("content") == "whole":
                if known.get(path) not in (None, body):
                    yield FileChange(entry.sequence, path, "found changed", body, known[path])
                known[path] = body
        elif entry.response.attachments:
            for change in changes_by(tape, entry):
                change.before = None if change.action == "appended" else known.get(change.path) or change.before
                known[change.path] = change.content if change.action == "written" else None
                yield change


def own_changes(tape: Tape) -> dict[str, list[FileChange]]:
    """Return the program's own changes to each file, in order."""
    by_path: dict[str, list[FileChange]] = {}
    for change in file_changes(tape):
        if tape.entries[change.sequence - 1].response.runtime_type == OWN_WRITES:
            by_path.setdefault(change.path, []).append(change)
    return by_path
