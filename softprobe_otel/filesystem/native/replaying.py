"""Gives a replay's native code the files that it had in the recording, or fails the run and names the file."""

from __future__ import annotations

import _thread
import contextlib
from typing import TYPE_CHECKING, cast

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.real_os import os, write_file
from softprobe_otel.filesystem.native import python_calls, thread_marks
from softprobe_otel.filesystem.native.entries import real_file_remedies, use_of
from softprobe_otel.filesystem.native.follower import NativeFiles
from softprobe_otel.filesystem.records import Signature, signature_of, status_or_none
from softprobe_otel.tape.format import Category

if TYPE_CHECKING:
    import mmap

    from softprobe_otel.episodes.calls import Answer
    from softprobe_otel.episodes.turns import Live
    from softprobe_otel.filesystem.episode_files import EpisodeFiles
    from softprobe_otel.filesystem.native.serving import NativeRecords
    from softprobe_otel.filesystem.native.stubs import Stubs
    from softprobe_otel.filesystem.replaying import ReplayingView


class NativeReplay(NativeFiles):
    """Follows native code in one process of a replay. `in_shadow` says that relative paths lead to the shadow tree."""

    def __init__(self, files: EpisodeFiles, *, in_shadow: bool) -> None:
        self._files, self._in_shadow = files, in_shadow
        self._records: NativeRecords | None = None
        self._stubs: Stubs | None = None
        self._marks: mmap.mmap | None = None
        self._commands: set[Live] = set()
        self._real_files: dict[str, Signature | None] = {}  # those that native code is left to read, as they were
        self._depth = 0

    def start(self) -> None:
        """Put native code's files in the shadow tree. If it cannot be led there, check the real ones instead."""
        episode = self._files.episode
        renew_in_forked_children(self)
        if not any(map(use_of, episode.tape.entries)):
            return
        from softprobe_otel.filesystem.native.serving import NativeRecords

        if os.access(os.path.join(episode.plan.folder, thread_marks.PROBE), os.F_OK):
            self._marks = thread_marks.open_marks(episode.plan.folder)
            write_file(thread_marks.membership_file(episode.plan.folder, "self"), b"")
            python_calls.listen(self._python_calls)
        with self._files.viewing() as view:
            records = NativeRecords(cast("ReplayingView", view))
            if self._marks is None and not self._in_shadow:
                records.check_real_files()
                self._real_files = records.real_signatures()
                return
            self._records = cast("ReplayingView", view).native = records
            if records.place_once() and self._marks is None and self._stubs:
                self._stubs.expect_opens(records.unlike_real_files())

    def renew_after_fork(self) -> None:
        """Leave the watch on the stubs so far to the parent."""
        self._depth = 0
        if self._stubs:
            self._stubs.close()

    def _python_calls(self, event: str, paths: list[str]) -> None:
        if self._marks is not None and event not in (python_calls.CONNECT, "socket.bind"):
            thread = _thread.get_native_id()
            self._marks[thread] = self._marks[thread] or thread_marks.NEXT_CALL

    def python_begins(self) -> None:
        """Have this thread's calls left alone, and report the stubs that native code has opened."""
        self._depth += 1
        if self._depth > 1:
            return
        if self._marks is not None:
            self._marks[_thread.get_native_id()] = thread_marks.ALL_CALLS
        if self._stubs is None and (self._in_shadow or self._marks is not None):
            from softprobe_otel.filesystem.native.stubs import Stubs

            self._stubs = Stubs(cast("ReplayingView", self._files.view))
        if self._stubs:
            self._stubs.check(excused=bool(self._commands))

    def python_ends(self) -> None:
        """Have this thread's calls redirected again."""
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            if self._stubs:
                self._stubs.watch_new()
            if self._marks is not None:
                self._marks[_thread.get_native_id()] = thread_marks.NATIVE

    def began(self, live: Live) -> None:
        """Note a command that runs for real, whose opens are not native code's."""
        if self._stubs and live.is_open and live.call.category is Category.CHILD_PROCESS:
            with self._files.viewing():
                self._commands.add(live)

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """Note the end of such a command."""
        if live in self._commands:
            with self._files.viewing():
                self._commands.discard(live)

    def wound_up(self) -> None:
        """Report changed real files and opened stubs, and note what native code has written."""
        for path, before in self._real_files.items():
            if before != ((found := status_or_none(path)) and signature_of(found)):
                shown = self._files.shown(path)
                remedies = ", or ".join(real_file_remedies(shown))
                self._files.episode.fail(f"the real {shown}, which native code uses, changed in the replay; {remedies}")
        if self._stubs:
            with contextlib.suppress(FileNotFoundError), self._files.viewing():
                self._stubs.report_unopened()
                if self._records:
                    self._records.notice_all_writes()

    def close(self) -> None:
        """Stop following."""
        with contextlib.suppress(ValueError):
            python_calls.listeners.remove(self._python_calls)
        if self._stubs:
            self._stubs.close()
