"""Makes the changes to files that a recorded call made, in the shadow tree or in a workspace."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.turns import Served
from softprobe_otel.errors import TapeError
from softprobe_otel.filesystem import databases
from softprobe_otel.filesystem.episode_files import CHANGES, MOVED_TO, WORKSPACE
from softprobe_otel.filesystem.facts import FileRecord
from softprobe_otel.filesystem.places import is_within, normal, unspell
from softprobe_otel.filesystem.tree import Tree

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


def redo_changes(view: ReplayingView, call: Call, served: Served) -> None:
    attachments = served.response.attachments or {}
    try:
        for fact in msgspec.json.decode(served.read(attachments[CHANGES]), type=list[FileRecord]):
            blocks = served.blocks(attachments.get(f"file:{fact.at}"))
            fact.target = unspell(fact.target)
            if fact.at.startswith(WORKSPACE):
                _in_workspace(view, call, served, fact, blocks)
            else:
                _in_shadow(view, served, fact, blocks)
    except (ValueError, OSError, OverflowError) as error:
        problem = f"the changes that entry {served.entry.sequence} made to files cannot be made again: {error}"
        view.episode.fail(problem)
        raise TapeError(problem) from None


def redo_move(view: ReplayingView, served: Served) -> None:
    """A wrapped call's `os.chdir`. It never leads to the real disk, or a tape could choose where native code writes."""
    try:
        at = served.read((served.response.attachments or {})[MOVED_TO]).decode()
        if not at.startswith(WORKSPACE):
            if view.kind_at(name := view.places.named(at)) != "dir":
                view.shadow.apply(FileRecord(name, "dir"))
            view.around.enter(view.shadow.real(name))
            return
        root = os.fspath((view.around.used_workspaces() or view.around.workspaces())[-1].root)
        path = os.path.realpath(root + unspell(at.removeprefix(WORKSPACE)))
        os.chdir(path if is_within(path, root) else root)
    except (ValueError, OSError, IndexError) as error:
        raise served.miss(f"it left the process in a folder that cannot be entered: {error}", "differs") from None


def _in_shadow(view: ReplayingView, served: Served, fact: FileRecord, blocks: Iterable[bytes]) -> None:
    name = fact.at = view.places.named(fact.at)
    view.taped.outdate(name, served.entry.sequence)
    if fact.kind == "file" and fact.content and view.is_live(path := view.places.path_here(name)):
        view.taped.name_as_live(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab" if fact.content == "end" else "wb") as file:
            file.writelines(blocks)
        view.shadow.apply(FileRecord(name, "file"))
    elif name in view.databases and fact.content == "whole":
        image = b"".join(blocks)
        if databases.put_image(view.shadow.real(name), image, view.episode.plan.folder):
            view.model.learn(name, fact, written=True)
        else:
            view.shadow.apply(fact, (image,), written=True)
    else:
        view.shadow.apply(fact, blocks, written=True)


def _in_workspace(view: ReplayingView, call: Call, served: Served, fact: FileRecord, blocks: Iterable[bytes]) -> None:
    workspace = view.around.workspace_for(call, fact.digest)
    if workspace is None:
        raise served.miss("it changed files in a workspace, and this run has none from the same seed", "differs")
    root = os.fspath(workspace.root)
    path = (root + normal(os.sep + unspell(fact.at.removeprefix(WORKSPACE)))).rstrip(os.sep)
    tree = Tree(root)
    tree.place(path, fact.kind, fact.target)
    if fact.kind == "file" and fact.content:
        blocks = [b"".join(blocks)] if path in view.databases else blocks
        if not (path in view.databases and databases.put_image(path, b"".join(blocks), view.episode.plan.folder)):
            tree.write(path, blocks, append=fact.content == "end")
    if fact.status:
        tree.stamp(path, fact.status)
