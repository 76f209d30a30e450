"""Tapes what native code opens in a recording, as it was when the recording began."""

from __future__ import annotations

import _thread
import contextlib
from typing import TYPE_CHECKING, cast

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.real_os import os, read_file, write_file
from softprobe_otel._util.text import first_of
from softprobe_otel._util.unobserved import is_unobserved
from softprobe_otel.episodes.context import open_scope
from softprobe_otel.episodes.turns import Live
from softprobe_otel.filesystem.native import python_calls
from softprobe_otel.filesystem.native.activity import NativeActivity
from softprobe_otel.filesystem.native.follower import NativeFiles
from softprobe_otel.filesystem.native.scope import is_source
from softprobe_otel.filesystem.native.start_state import open_files
from softprobe_otel.filesystem.native.watch import IS_FOLDER, OVERFLOWED, Event
from softprobe_otel.filesystem.native.workers import WorkerPaths
from softprobe_otel.tape.format import READINGS, Category

if TYPE_CHECKING:
    from softprobe_otel.episodes.calls import Answer
    from softprobe_otel.filesystem.episode_files import EpisodeFiles
    from softprobe_otel.filesystem.native.taping import NativeEntries
    from softprobe_otel.filesystem.recording import RecordingView

_WATCHER = "native-watcher"  # in the run's folder


class NativeRecording(NativeFiles):
    """Decides whose each of the kernel's events is, and has the program's taped. A run's first process watches."""

    def __init__(self, files: EpisodeFiles) -> None:
        self._files = files
        self._workers = WorkerPaths(files.episode.plan.folder)
        self._activity: NativeActivity | None = None
        self._entries: NativeEntries | None = None
        self._view: RecordingView | None = None
        self._pending: list[tuple[Event, bool]] = []  # each with whether it is surely the program's
        self._calls: dict[Live, set[str]] = {}  # the commands and wrapped calls that run, with what each has opened
        self._last_seen: Live | None = None  # the call that was running when events were last read
        self._began_in = 0  # the thread that began the latest call
        self._depth = 0

    def start(self) -> None:
        """Begin to watch, unless another process of the run does."""
        renew_in_forked_children(self)
        watcher, own_id = os.path.join(self._files.episode.plan.folder, _WATCHER), str(os.getpid()).encode()
        with contextlib.suppress(FileNotFoundError):
            if read_file(watcher) != own_id and os.path.exists(f"/proc/{int(read_file(watcher) or 0)}"):
                self._workers.join()
                return
        try:
            write_file(watcher, own_id)
            self._activity = NativeActivity(self._files)
        except OSError as error:
            self._files.episode.note(f"files that native code opens are not on the tape: {error}")
            return
        python_calls.listen(self._python_calls)
        if unwatched := self._activity.unwatched:
            names = first_of([*map(self._files.shown, unwatched)], 3)
            self._files.episode.note(f"files that native code opens in {names} are not on the tape: too much to watch")

    def renew_after_fork(self) -> None:
        """Leave the watching to the parent, and tell it that another process's events may be the program's."""
        self.close()
        if self._files.episode.is_open:
            self._workers.join()

    def _python_calls(self, event: str, paths: list[str]) -> None:
        if (
            (activity := self._activity)
            and paths[0] != self._workers.file
            and any(map(python_calls.may_be_watched, paths))
        ):
            if not self._depth:
                self._collect(self._call_of_thread())
            activity.python_will_use(event, paths)

    def _call_of_thread(self) -> Live | None:
        """Return the call that this thread works for: the one around it, or one that it began, if the work is ours."""
        if isinstance(scope := open_scope(), Live):
            return scope
        return self._last_seen if is_unobserved() and self._began_in == _thread.get_ident() else None

    def _is_modelled(self, path: str) -> bool:
        return self._view is not None and path in self._view.state.nodes

    def _collect(self, call: Live | None, *, after_python: bool = False) -> None:
        """Sort the new events. Those between two sightings of one call, with nothing else between, are that call's."""
        if self._activity is None:
            return
        owner, self._last_seen = call if call is self._last_seen else None, call
        if not (events := self._activity.read(self._is_modelled, after_python=after_python)):
            return
        own_id, workers = os.getpid(), self._workers.read()
        wrapped = any(one.call.category not in _IN_OTHER_PROCESSES for one in list(self._calls))
        crowded = bool(self._calls) or (any(event.process != own_id for event in events) and _has_children())
        for event in events:
            is_own = event.process == own_id
            if event.mask & OVERFLOWED:
                self._pending += [] if crowded else [(event, True)]
            elif not is_own and (event.process is not None if workers is None else event.path in workers):
                continue
            elif owner in self._calls and owner and not (is_own and owner.call.category in _IN_OTHER_PROCESSES):
                self._calls[owner].add(event.path)
            elif not (wrapped if is_own else crowded):
                self._pending.append((event, True))
            elif is_own or not (is_source(event.path) or event.mask & IS_FOLDER):
                self._pending.append((event, False))

    def python_begins(self) -> None:
        """Tape what native code has done so far, before Python's call changes what is known."""
        if self._activity is not None:
            self._depth += 1
            if self._depth == 1:
                self._view = cast("RecordingView", self._files.view)
                self._collect(self._call_of_thread())
                if self._pending:
                    self._tape_pending()

    def python_ends(self) -> None:
        """Set the events of Python's own call aside."""
        if self._activity is not None and self._depth:
            if self._depth == 1:
                self._collect(self._call_of_thread(), after_python=True)
            self._depth -= 1

    def _tape_pending(self) -> None:
        from softprobe_otel.filesystem.native.taping import NativeEntries

        if self._activity and self._view:
            self._entries = self._entries or NativeEntries(self._view, self._activity)
            pending, self._pending = self._pending, []
            try:
                self._entries.tape(pending)
            except Exception as error:  # the program must not notice
                self._files.episode.fail(f"the files that native code opened could not be taped: {error!r}")

    def _flush(self, call: Live | None) -> None:
        self._collect(call)
        if self._pending:
            with self._files.viewing():
                pass

    def began(self, live: Live) -> None:
        """Tape what came before a call, and note that the next events may be the call's."""
        if self._activity is not None and live.is_open and live.call.category not in READINGS:
            self._flush(None)
            if live.call.category is not Category.HTTP_CLIENT:
                self._calls[live], self._last_seen, self._began_in = set(), live, _thread.get_ident()

    def finishing(self, live: Live, answer: Answer | None) -> None:
        """Have what native code wrote beneath a wrapped call attached to the call."""
        if live not in self._calls:
            return
        self._flush(live)
        opened = self._calls.pop(live)
        if opened and live.call.category not in _IN_OTHER_PROCESSES and not live.call.read_only and not live.muted:
            with self._files.viewing() as view:
                # Reading a database that is still open would release its locks.
                for path in opened - open_files().keys():
                    cast("RecordingView", view).changes.opened_natively(live, path)

    def wound_up(self) -> None:
        """Tape the rest, and say what a replay will not be able to do."""
        if self._activity is None:
            return
        with contextlib.suppress(FileNotFoundError):  # the owner is removing the run's folder
            self._flush(None)
            if self._entries:
                with self._files.viewing():
                    self._entries.wind_up()
        if not self._activity.is_alive:
            self._files.episode.note("the program closed our watch, so files that native code opened may not be taped")

    def close(self) -> None:
        """Stop watching."""
        self._workers.leave()
        activity, self._activity = self._activity, None
        if activity is not None:
            with contextlib.suppress(ValueError):
                python_calls.listeners.remove(self._python_calls)
            activity.close()


_IN_OTHER_PROCESSES = (Category.CHILD_PROCESS, Category.MCP_CALL)


def _has_children() -> bool:
    """Return whether this process has a child, to which an event from an unnamed process may belong."""
    with contextlib.suppress(OSError):
        return any(read_file(f"/proc/self/task/{task}/children") for task in os.listdir("/proc/self/task"))
    return False
