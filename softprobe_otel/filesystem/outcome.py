"""The owner's part: the workspace that a run starts in, and the files that a replay leaves."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.fs import remove
from softprobe_otel._util.real_os import os
from softprobe_otel._util.text import first_of
from softprobe_otel.errors import UsageError
from softprobe_otel.filesystem.layout import LOG_NAME, PLACES_NAME, own_files
from softprobe_otel.filesystem.places import Places, mirrored
from softprobe_otel.shared_state.temp_dirs import temporary_folder
from softprobe_otel.tape.format import FILE_FACT, Entry

if TYPE_CHECKING:
    from softprobe_otel.filesystem.workspaces.seeded import Workspace
    from softprobe_otel.shared_state.plan import Plan
    from softprobe_otel.tape.tape import Tape

_NAMED = 8
_OUTSIDE = "_outside"  # under keep_files, for what was not written below the working folder

# As it is shown; where it is, unless it was removed; for a log, where this run's part starts.
Written = tuple[str, str | None, int | None]


def may_go_unused(entry: Entry) -> bool:
    """Return whether `strict` lets the entry go unused. Only a file's content must be read.

    Libraries look for files once in a process, so perhaps only in the recording.
    """
    kind = entry.response.runtime_type
    return kind.startswith(FILE_FACT) and kind.removeprefix(FILE_FACT) not in ("content", "pinned")


class RunFiles:
    """Prepares a run's workspace, and reports and keeps the files that the run wrote."""

    def __init__(self, plan: Plan, tape: Tape, tape_path: Path | None, cleanup: contextlib.ExitStack) -> None:
        """Copy the seed, if one was given. Raises UsageError for options that do not fit the tape."""
        self._plan, self._tape = plan, tape
        self._workspace: Workspace | None = None
        self._notes: list[str] = []
        keep = plan.given.get("keep_files")
        if keep and os.path.lexists(keep) and not os.path.isdir(keep):
            raise UsageError(f"keep_files is {keep}, which is not a folder")
        if seed := plan.given.get("workspace"):
            from softprobe_otel.filesystem.workspaces.seeded import Workspace, copy_seed

            if isinstance(workspace := seed, Workspace):
                seed = plan.given["workspace"] = os.fspath(workspace.seed_root)
            else:
                ours = own_files(plan, tape_path) | ({os.path.realpath(keep)} if keep else set())
                cleanup.callback(remove, parent := temporary_folder())
                workspace = copy_seed(seed, parent, ours.__contains__)
            self._workspace = workspace
            recorded = tape.setup.workspaces.values()
            if plan.mode == "replay" and (mismatch := workspace.mismatch(tape.setup)):
                raise UsageError(f"{mismatch}; put it back, or record the tape again")
            digest = workspace.digest_on(tape.setup) if plan.mode == "replay" else None
            plan.workspace = workspace.described(digest) | {"edits": workspace.digest_of_edits()}
            if plan.mode == "replay" and recorded and plan.workspace["edits"] != tape.setup.workspace_edits:
                raise UsageError(
                    f"the files in {workspace.root} are not as they were when the recording began; "
                    "call reset_environment on it, and prepare it as you did then"
                )
        elif plan.mode == "replay" and tape.setup.started_in_workspace:
            raise UsageError("the tape was recorded in a workspace; give the same seed with --workspace")

    def settle(self, recorded: Tape) -> None:
        """Add to a finished recording what is known of its files only at the end."""
        if recorded.setup.places:
            from softprobe_otel.filesystem.end_state import settle

            self._notes = settle(self._plan, recorded)

    def finish(self) -> tuple[list[str], list[str]]:
        """Keep the written files if that was asked for, and return the summary's notes and failures."""
        notes, failures = self._keep_written()
        return [*notes, *self._notes], failures

    def _keep_written(self) -> tuple[list[str], list[str]]:
        if self._plan.under_pytest and "keep_files" not in self._plan.given:
            return [], []  # most tests write some
        written = sorted([*self._in_shadow(), *self._in_workspace()], key=lambda one: one[0])
        who = "the replay" if self._plan.mode == "replay" else "the run"
        notes = [
            f"{who} {verb} {_listed(names)}"
            for verb, there in (("wrote", True), ("removed", False))
            if (names := [shown for shown, path, _ in written if (path is not None) == there])
        ]
        keep = self._plan.given.get("keep_files")
        if not any(path for _, path, _ in written):
            return notes, []
        notes[0] += f"; kept in {keep}" if keep else "; none is kept without --keep-files DIR"
        try:
            for shown, path, start in written if keep else ():
                if path is not None:
                    _keep(path, start, _place_in(str(keep), shown))
        except OSError as error:
            return notes, [f"the files that {who} wrote could not be kept: {error}"]
        return notes, []

    def _in_shadow(self) -> Iterator[Written]:
        folder = self._plan.folder
        if self._plan.mode != "replay" or not os.path.exists(os.path.join(folder, LOG_NAME)):
            return
        from softprobe_otel.filesystem.records import signature_of, status_or_none
        from softprobe_otel.filesystem.shadow import Shadow
        from softprobe_otel.filesystem.state_index import FileStateIndex

        places = Places(msgspec.json.decode(Path(folder, PLACES_NAME).read_bytes()), self._tape.setup.places)
        with contextlib.closing(FileStateIndex(folder)) as state, state:
            shadow = Shadow(folder, state)
            for name, node in state.nodes.items():
                path = shadow.real(name)
                if node.kind == "missing" and node.written and not node.made:
                    yield places.shown(name), None, None
                elif node.kind == "file" and (node.known or node.appending) and (found := status_or_none(path)):
                    is_changed_database = node.open and node.signature != signature_of(found)
                    if node.written or is_changed_database:
                        yield places.shown(name), path, None if node.known else node.hole

    def _in_workspace(self) -> Iterator[Written]:
        if self._workspace is not None:
            for name, is_there in self._workspace.changes():
                yield name, os.path.join(self._workspace.root, name) if is_there else None, None


def _listed(names: list[str]) -> str:
    return first_of(names, _NAMED).encode(errors="replace").decode()


def _place_in(keep: str, shown: str) -> str:
    inside = mirrored(_OUTSIDE, shown) if os.path.isabs(shown) else shown
    return os.path.join(keep, inside)


def _keep(path: str, start: int | None, target: str) -> None:
    """Copy a written file to `target`. A log is appended, since the one that is there may be the user's own."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.islink(target) or (start is None and os.path.lexists(target)):
        os.unlink(target)  # it may be a link to elsewhere
    with open(path, "rb") as source, open(target, "ab") as kept:
        source.seek(start or 0)
        shutil.copyfileobj(source, kept)
    shutil.copymode(path, target)
