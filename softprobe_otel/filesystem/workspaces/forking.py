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

    def export_state(self) -> Any: ...

    def import_state(self, state: Any, /) -> object: ...


class Fork:
    """`restore()` goes back to this point, any number of times. So does leaving `with fork:`."""

    def __init__(self, episode: Episode) -> None:
        if episode.subject is None:
            raise UnsupportedForkError(
                "the agent's own state cannot be forked: give episode() a subject= with export_state() and "
                "import_state(state). To go back in the files alone, use a workspace's checkpoint() and restore()"
            )
        self._episode, self._subject = episode, episode.subject
        self._check_open()
        self._state = _copied(self._subject.export_state())
        around = files_of_episode.get(episode)
        with unobserved():
            workspaces = (around.used_workspaces() if around else []) or _workspaces_nobody_uses()
            self._checkpoints = [(workspace, workspace.checkpoint()) for workspace in workspaces]
            replays = episode.mode == "replay"
            self._restore_shadow = _keep_shadow(around) if around and replays else None
            self._rewinds = [observer.forked() for observer in episode.gate.observers]
            self._held = episode.gate.picker.checkpoint()

    def restore(self) -> None:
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
        """Then the tape goes on with the next branch, whose equal calls may have had other answers."""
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
    """An adapter may well give out its live list of messages."""
    try:
        return copy.deepcopy(state)
    except Exception as error:
        raise UnsupportedForkError(f"what export_state() gave cannot be copied: {error}") from error


def _workspaces_nobody_uses() -> list[Any]:
    """The newest, for a program that has made its workspace before the episode and not yet touched it."""
    used = {id(workspace) for around in files_of_episode.values() for workspace in around.used_workspaces()}
    return [workspace for workspace in all_workspaces.values() if id(workspace) not in used][-1:]


def _keep_shadow(around: EpisodeFiles) -> Callable[[], None]:
    from softprobe_otel.filesystem.replaying import ReplayingView

    with around.viewing() as view:
        assert isinstance(view, ReplayingView)
        snapshots = Snapshots(view.shadow.root, tempfile.mkdtemp(dir=os.path.dirname(view.shadow.root)))
        state, mark = snapshots.take(), view.model.mark()

    def restore() -> None:
        with view.model:
            snapshots.restore(state)
            view.model.rewind(mark)
            view.taped.line_up()

    return restore
