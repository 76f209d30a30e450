"""A command that runs for real during a replay must see what the replay has written, and the replay what it writes.

It runs in the real folder while the replay has changed nothing there. From then on it runs in the shadow tree, which
is first completed from the real folder.
"""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from softprobe_otel.episodes.turns import Live
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.filesystem.places import is_within
from softprobe_otel.filesystem.records import AccessKind, FileRecord, kind_of, list_kinds, signature_of, status_or_none
from softprobe_otel.filesystem.survey import Survey

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


class LiveCommands:
    """Keeps the shadow tree and the commands that run for real in step."""

    def __init__(self, view: ReplayingView) -> None:
        self._view = view
        self._completed: set[str] = set()

    def real_path(self, path: str) -> str:
        """Return where a live command must look for `path`, completing the shadow tree first if it is there."""
        view = self._view
        if view.files.passes(path) or view.files.workspace_at(path) or view.is_live(path):
            return path
        if view.native:
            view.native.notice_all_writes()
        top = cwd if is_within(path, cwd := view.places.here["<cwd>"]) and os.path.isdir(path) else path
        name = view.name_of(top)
        if name not in view.state.nodes or (os.path.lexists(path) and not self._was_changed(name)):
            return path
        if name not in self._completed and view.files.is_watchable(top):
            self._complete(top, name)
            self._completed.add(name)
        return view.shadow.real(view.name_of(path))

    def _was_changed(self, name: str) -> bool:
        state = self._view.state
        return any(state.nodes[inner].written or state.nodes[inner].open for inner in state.beneath(name))

    def _complete(self, path: str, name: str) -> None:
        view = self._view
        if view.files.passes(path):  # such as .venv, which the program's own calls never reach through the tree
            view.shadow.tree.place(view.shadow.real(name), "link", path)
            return
        node = view.state.nodes.get(name)
        with contextlib.suppress(OSError, ReplayMissError):
            if node is None and os.path.lexists(path):
                view.copy_from_disk(name, path, AccessKind.KIND)
                node = view.state.nodes[name]
            if node is not None and node.kind == "file" and not node.known and os.path.isfile(path):
                view.copy_from_disk(name, path, AccessKind.CONTENT)
            elif node is not None and node.kind == "dir" and os.path.isdir(path):
                for child in list_kinds(path):
                    if child != "__pycache__" and not view.files.is_ours(inner := os.path.join(path, child)):
                        self._complete(inner, os.path.join(name, child))

    def starts_process(self, live: Live, folder: str | None) -> None:
        """Start a survey of the folders in which the live command is likely to write."""
        view = self._view
        if view.files.watched.get(live) is None:
            roots = {
                self.real_path(root): False for root, whole in view.files.roots_for(live, folder).items() if not whole
            }
            skips = view.files.is_unwatched
            survey = Survey(roots, lambda path: skips(view.files.visible_path(path)), view.episode.plan.folder)
            view.files.watched[live] = survey

    def apply_changes(self, survey: Survey) -> None:
        """Bring what the live command changed into the shadow tree and its state."""
        view = self._view
        for path in survey.changes():
            name, found = view.name_of(view.files.visible_path(path)), status_or_none(path)
            node, kind = view.state.nodes.get(name), kind_of(found)
            if not is_within(path, view.shadow.root):
                view.shadow.apply(FileRecord(name, "missing" if kind == "link" else kind, afresh=True))
                with contextlib.suppress(OSError, ReplayMissError):
                    view.copy_from_disk(name, path, AccessKind.CONTENT)
            elif (
                node is None
                or node.kind != kind
                or (found and kind == "file" and node.signature != signature_of(found))
            ):
                target = os.readlink(path) if kind == "link" else ""
                view.state.set(
                    name, kind, known=node is None or kind == "file", written=True, status=None, target=target
                )
            if view.out_tape:
                view.out_tape.mark_untaped(name, changed=True)
            view.recorded.outdate(name, len(view.episode.tape.entries) + 1)
