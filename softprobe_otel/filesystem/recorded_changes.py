"""Makes the changes to files that a recorded call made, in the shadow tree or in a workspace."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.real_os import open_file
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import TapeError
from softprobe_otel.filesystem import databases
from softprobe_otel.filesystem.episode_files import CHANGES, MOVED_TO, WORKSPACE, content_name
from softprobe_otel.filesystem.places import decode_name, is_within, normal
from softprobe_otel.filesystem.records import FileRecord
from softprobe_otel.filesystem.tree import Tree

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


def apply_changes(view: ReplayingView, call: Call, served: Served, inputs: range = range(1)) -> None:
    """Make the file changes that follow these pieces of input, or by default those that follow none.

    Raises TapeError if they cannot be made.
    """
    attachments = served.response.attachments or {}
    try:
        for record in _records_in(served.read(attachments[CHANGES])):
            if record.after_input not in inputs or _is_overtaken(view, record):
                continue
            record = msgspec.structs.replace(record)  # noqa: PLW2901
            blocks = served.blocks(attachments.get(content_name(record.at, record.version)))
            record.target = decode_name(record.target)
            if record.at.startswith(WORKSPACE):
                _in_workspace(view, call, served, record, blocks)
            else:
                _in_shadow(view, served, record, blocks)
    except (ValueError, OSError, OverflowError) as error:
        problem = f"the changes that entry {served.entry.sequence} made to files cannot be made again: {error}"
        view.episode.fail(problem)
        raise TapeError(problem) from None


@functools.lru_cache(maxsize=4)
def _records_in(attachment: bytes) -> list[FileRecord]:
    return msgspec.json.decode(attachment, type=list[FileRecord])


def _is_overtaken(view: ReplayingView, record: FileRecord) -> bool:
    """Return whether a call that overlapped this one made a later change to the path, and has been served already."""
    if record.between_us is None:
        return False
    start, end = view.state.last_changes.get(record.at, (0, 0))
    if start < record.between_us[1] < end:
        return True
    if record.content != "end":  # an append replaces nothing
        view.state.note_change(record.at, *record.between_us)
    return False


def apply_chdir(view: ReplayingView, served: Served) -> None:
    """Repeat a wrapped call's `os.chdir`.

    It never leads to the real disk, or a tape could choose where native code writes.
    """
    try:
        at = served.read((served.response.attachments or {})[MOVED_TO]).decode()
        if not at.startswith(WORKSPACE):
            if view.kind_at(name := view.places.named(at)) != "dir":
                view.shadow.apply(FileRecord(name, "dir"))
            view.files.enter(view.shadow.real(name))
            return
        root = os.fspath((view.files.used_workspaces() or view.files.workspaces())[-1].root)
        path = os.path.realpath(root + decode_name(at.removeprefix(WORKSPACE)))
        os.chdir(path if is_within(path, root) else root)
    except (ValueError, OSError, IndexError) as error:
        raise served.miss(f"it left the process in a folder that cannot be entered: {error}", "differs") from None


def _in_shadow(view: ReplayingView, served: Served, record: FileRecord, blocks: Iterable[bytes]) -> None:
    name = record.at = view.places.named(record.at)
    view.recorded.outdate(name, served.entry.sequence)
    if record.kind == "file" and record.content and view.is_live(path := view.places.path_here(name)):
        view.recorded.name_as_live(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open_file(path, "ab" if record.content == "end" else "wb") as file:
            file.writelines(blocks)
        view.shadow.apply(FileRecord(name, "file"))
    elif name in view.databases and record.content == "whole":
        image = b"".join(blocks)
        if databases.put_image(view.shadow.real(name), image, view.episode.plan.folder):
            view.state.learn(name, record, written=True)
        else:
            view.shadow.apply(record, (image,), written=True)
    else:
        view.shadow.apply(record, blocks, written=True)


def _in_workspace(view: ReplayingView, call: Call, served: Served, record: FileRecord, blocks: Iterable[bytes]) -> None:
    workspace = view.files.workspace_for(call, record.digest)
    if workspace is None:
        raise served.miss("it changed files in a workspace, and this run has none from the same seed", "differs")
    root = os.fspath(workspace.root)
    path = (root + normal(os.sep + decode_name(record.at.removeprefix(WORKSPACE)))).rstrip(os.sep)
    tree = Tree(root)
    tree.place(path, record.kind, record.target)
    if record.kind == "file" and record.content:
        blocks = [b"".join(blocks)] if path in view.databases else blocks
        if not (path in view.databases and databases.put_image(path, b"".join(blocks), view.episode.plan.folder)):
            tree.write(path, blocks, append=record.content == "end")
    if record.status:
        tree.stamp(path, record.status)
