"""Keeps placeholders out of the real files that a `live` rule lets a replay write, such as a cache of tokens."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from softprobe_otel._util.real_os import open_file
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.filesystem.edited_since import read_small
from softprobe_otel.filesystem.records import SIZE_LIMIT
from softprobe_otel.redaction.stand_ins import placeholders_behind

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

_CHECKED_EACH_TIME = 1 << 14  # a larger file, such as a growing log, is checked only at the end


class LiveWrites:
    """Puts back each real file that the program has written a placeholder to, and fails the run."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._clean: dict[str, bytes | None] = {}  # None: there was no such file
        episode.at_end.callback(self.check)

    def about_to_write(self, path: str) -> None:
        """Keep the content of a file, to put back."""
        with unobserved():
            path = os.path.realpath(path)
            if path not in self._clean:
                self._clean[path] = read_small(path)
            elif not os.path.isfile(path) or os.path.getsize(path) <= _CHECKED_EACH_TIME:
                self._check(path)

    def check(self) -> None:
        """Check every file that was written."""
        with unobserved():
            for path in self._clean:
                self._check(path)

    def _check(self, path: str) -> None:
        before, now = self._clean[path], read_small(path)
        if not (found := _placeholders(now) - _placeholders(before)):
            self._clean[path] = now
            return
        outcome = "the file was put back as it was"
        try:
            if before is None:
                os.remove(path)
            elif len(before) > SIZE_LIMIT:
                outcome = "the file is too large to put back"
            else:
                with open_file(path, "wb") as file:
                    file.write(before)
        except OSError as error:
            outcome = f"the file could not be put back: {error}"
        self._episode.fail(
            f"the program wrote {min(found)}, which only stands for a credential, to the real file {path}; {outcome}. "
            "Take the file out of the --live rule, or let the call that gives this credential run for real too"
        )


def _placeholders(data: bytes | None) -> set[str]:
    return set(placeholders_behind((data or b"").decode("latin-1")))
