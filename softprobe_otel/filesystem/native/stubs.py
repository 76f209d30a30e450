"""Fails a replay in which native code opens a stub: a file of the shadow tree whose content the tape does not hold."""

from __future__ import annotations

import contextlib
import shlex
from typing import TYPE_CHECKING

from softprobe_otel.filesystem.native.entries import real_file_remedies
from softprobe_otel.filesystem.native.scope import may_be_data
from softprobe_otel.filesystem.native.watch import CLOSED_WRITER, OPENED, Inotify

if TYPE_CHECKING:
    from softprobe_otel.filesystem.replaying import ReplayingView


class Stubs:
    """Watches the stubs that this process makes. Call it with the view locked."""

    def __init__(self, view: ReplayingView) -> None:
        self._view = view
        self._watch: Inotify | None = None
        self._expected: set[str] = set()
        view.shadow.new_stubs = self._new = list[str]()

    def watch_new(self) -> None:
        """Watch the stubs that were just made."""
        if self._new:
            with contextlib.suppress(OSError):
                self._watch = self._watch or Inotify(OPENED | CLOSED_WRITER)
                for name in filter(may_be_data, self._new):  # a recording follows no others
                    self._watch.add(self._view.shadow.real(name))
            self._new.clear()

    def expect_opens(self, names: list[str]) -> None:
        """Have `report_unopened` fail the run unless these files of the shadow tree are opened."""
        self._expected.update(names)
        self._new += names

    def check(self, *, excused: bool) -> None:
        """Fail the run for each stub that has been opened, unless that is `excused`."""
        view = self._view
        events = self._watch.read() if self._watch else []
        for event in events:
            self._expected.discard(name := event.path.removeprefix(view.shadow.root))
            node = view.state.nodes.get(name)
            # A tape with no native entries has nothing of an earlier output, which native code just writes anew.
            if event.mask & CLOSED_WRITER and view.native is None and node and not (node.open or node.known):
                view.state.set(name, node.kind, known=True, written=True, status=None)
        for name in dict.fromkeys(event.path.removeprefix(view.shadow.root) for event in events if event.mask & OPENED):
            node = view.state.nodes.get(name)
            if not excused and node is not None and node.kind == "file" and not node.known and not node.open:
                shown = view.places.shown(name)
                view.episode.fail(
                    f"native code opened {shown}, whose content is not on the tape; record the tape again, or let it "
                    f"use the real file with --live {shlex.quote(f'file:{shown}')}"
                )

    def report_unopened(self) -> None:
        """Fail the run if native code has not opened an expected file: it may have used the real one's path."""
        if self._watch and self._expected:
            shown = self._view.places.shown(min(self._expected))
            self._view.episode.fail(
                f"native code did not open the replay's {shown}, and an absolute path leads to the real disk here; "
                f"give it a relative path, or {', or '.join(real_file_remedies(shown))}"
            )

    def close(self) -> None:
        """Stop watching."""
        watch, self._watch = self._watch, None
        if watch:
            watch.close()
