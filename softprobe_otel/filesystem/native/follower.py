"""Starts the part of an episode that follows native code's files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from softprobe_otel.episodes.observer import Observer
from softprobe_otel.tape.format import Category

if TYPE_CHECKING:
    from softprobe_otel.filesystem.episode_files import EpisodeFiles


class NativeFiles(Observer):
    """Follows native code's files in one process. By itself it does nothing."""

    def python_begins(self) -> None:
        """Note that this thread has locked the view, for a file call of Python's or for work of our own."""

    def python_ends(self) -> None:
        """Note that this thread is about to unlock the view."""

    def close(self) -> None:
        """Stop following."""


@contextlib.contextmanager
def following_native_code(files: EpisodeFiles, *, in_shadow: bool) -> Iterator[None]:
    """Tape or serve native code's files during the block. `in_shadow` says that the working folder will be there.

    Raises ReplayMissError if a replay would have native code read the wrong bytes, or change a real file.
    """
    episode = files.episode
    if not episode.has_tape or not episode.accepts(Category.FILESYSTEM) or episode.plan.workspace:
        yield
        return
    with contextlib.ExitStack() as stack:
        if episode.mode == "replay":
            from softprobe_otel.filesystem.native.replaying import NativeReplay

            native: NativeReplay | NativeRecording = NativeReplay(files, in_shadow=in_shadow)
        else:
            from softprobe_otel.filesystem.native.recording import NativeRecording

            native = NativeRecording(files)
        files.native = stack.enter_context(contextlib.closing(native))
        native.start()
        episode.gate.observers.insert(0, native)
        yield
