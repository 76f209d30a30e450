"""A fork: a point in an episode to go back to, with the agent's own state, its files and its place on the tape."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.errors import UnsupportedForkError, UsageError
from softprobe_otel.filesystem.episode_files import EpisodeFiles, all_workspaces, files_of_episode
from softprobe_otel.filesystem.workspaces.snapshots import Snapshots
from softprobe_otel.tape.format import Category

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode


class Subject(Protocol):
    """Gives out and takes back the agent's own state, which no tape holds."""

    def export_state(self) -> Any:
        """Return the agent's state. The fork keeps a deep copy."""

    def import_state(self, state: Any, /) -> object:
        """Make `state` the agent's state again."""


class Fork:
    """A point in an episode to go back to, any number of times: with `restore()`, or by leaving `with fork:`."""

    def __init__(self, episode: Episode) -> None:
        if episode.subject is None:
            raise UnsupportedForkError(
                "the agent's own state cannot be forked: give episode() a subject= with export_state() and "
                "import_state(state). To go back in the files alone, use a workspace's checkpoint() and restore()"
            )
        self._episode, self._subject = episode, episode.subject
        self._check_open()
        self._state = _copied(self._subject.export_state())
        files = files_of_episode.get(episode)
        with unobserved():
            workspaces = (files.used_workspaces() if files else []) or _workspaces_nobody_uses()
            self._checkpoints = [(workspace, workspace.checkpoint()) for workspace in workspaces]
            replays = episode.mode == "replay"
            self._restore_shadow = _keep_shadow(files) if files and replays else None
            self._rewinds = [observer.forked() for observer in episode.gate.observers]
            self._held = episode.gate.picker.checkpoint()

    def restore(self) -> None:
        """Put back the agent's state, the workspaces and, on replay, the shadow tree and the place on the tape."""
        self._check_open()
        with unobserved():
            for workspace, checkpoint in self._checkpoints:
                workspace.restore(checkpoint)
            if not self._recording_went_back_too():
                self._episode.gate.picker.rewind(self._held)
                for rewind in filter(None, [self._restore_shadow, *self._rewinds]):
                    rewind()
        self._subject.import_state(_copied(self._state))

    def _recording_went_back_too(self) -> bool:
        """Record this restore, or return whether the recording restored here too.

        The tape then goes on with the next branch, whose equal calls may have had other answers.
        """
        gate = self._episode.gate
        call = Call(Category.TOOL_CALL, "softprobe.fork.restore", {}, read_only=True)
        if gate.replaying:
            return gate.serve(call, tied=True) is not None
        gate.record(call, Answer("NoneType", b"null"))
        return True

    def _check_open(self) -> None:
        if not self._episode.is_open:
            raise UsageError("the episode has ended, so there is nothing to fork or to go back to")

    def __enter__(self) -> Fork:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def _copied(state: Any) -> Any:
    """Return a deep copy, since `export_state` may well return its live list of messages."""
    try:
        return copy.deepcopy(state)
    except Exception as error:
        raise UnsupportedForkError(f"what export_state() gave cannot be copied: {error}") from error


def _workspaces_nobody_uses() -> list[Any]:
    """Return the newest unused workspace, for a program that made one before the episode."""
    used = {id(workspace) for files in files_of_episode.values() for workspace in files.used_workspaces()}
    return [workspace for workspace in all_workspaces.values() if id(workspace) not in used][-1:]


def _keep_shadow(files: EpisodeFiles) -> Callable[[], None]:
    from softprobe_otel.filesystem.replaying import ReplayingView

    with files.viewing() as view:
        assert isinstance(view, ReplayingView)
        snapshots = Snapshots(view.shadow.root, tempfile.mkdtemp(dir=os.path.dirname(view.shadow.root)))
        snapshot, mark = snapshots.take(), view.state.mark()

    def restore() -> None:
        with view.state:
            snapshots.restore(snapshot)
            view.state.rewind(mark)
            view.recorded.queue_records()

    return restore
