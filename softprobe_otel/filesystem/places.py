"""The folders that differ between two machines, and how a path of this run is matched with one of the recording."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from urllib.parse import quote, unquote

_UNSPELLABLE = re.compile("[%\udc80-\udcff]")
_PYTEST_BASE = re.compile(r".*[/\\]pytest-of-[^/\\]+[/\\]pytest-\d+(?:[/\\]popen-gw\d+)?")


def is_within(path: str, folder: str) -> bool:
    return path.startswith(folder) and (len(path) == len(folder) or os.sep in (path[len(folder)], folder[-1]))


def ancestors(path: str) -> Iterator[str]:
    """From the parent up to the root."""
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def normal(path: str) -> str:
    path = os.path.normpath(path)
    return path[1:] if path.startswith("//") else path


def mirrored(root: str, name: str) -> str:
    """Where an absolute path lies in a folder that mirrors a whole disk."""
    drive, rest = os.path.splitdrive(name)
    return (root + (drive and os.sep + drive.rstrip(":")) + rest).rstrip(os.sep)


def spell(name: str) -> str:
    """A file's name as JSON can hold it, though it may not be UTF-8."""
    return _UNSPELLABLE.sub(lambda found: quote(found[0], errors="surrogateescape"), name)


def unspell(spelled: str) -> str:
    return unquote(spelled, errors="surrogateescape")


def _moved(path: str, old: str, new: str) -> str:
    return os.path.join(new, rest) if (rest := path[len(old) :].lstrip(os.sep)) else new


class Places:
    """`here` and `recorded` give a folder for each stand-in. A file's *name* is its path in the recording."""

    def __init__(self, here: Mapping[str, str], recorded: Mapping[str, str]) -> None:
        self.here = dict(here)
        self.recorded = {
            stand_in: normal(os.path.join(os.sep, recorded.get(stand_in, path))) for stand_in, path in here.items()
        }
        pairs = [(path, self.recorded[stand_in]) for stand_in, path in here.items()]
        self._forward = sorted(pairs, key=lambda pair: -len(pair[0]))
        self._backward = sorted(pairs, key=lambda pair: -len(pair[1]))
        self._stand_ins = sorted(self.recorded.items(), key=lambda pair: -len(pair[1]))
        # A search for .env walks upwards, and must find as many levels up what the recording found.
        self._upward: list[tuple[str, str]] = []
        for stand_in in ("<cwd>", "<project>"):
            above = [*ancestors(self.recorded[stand_in])] or [os.sep]
            folders = [*ancestors(self.here[stand_in])][:-1]
            self._upward += [(folder, above[min(level, len(above) - 1)]) for level, folder in enumerate(folders)]

    def portable(self, name: str) -> str:
        """As a tape spells it, such as `<cwd>/notes.txt`."""
        for stand_in, folder in self._stand_ins:
            if is_within(name, folder):
                return spell(_moved(name, folder, stand_in))
        return spell(name)

    def named(self, portable: str) -> str:
        first, _, rest = unspell(portable).partition(os.sep)
        return normal(os.path.join(os.sep, self.recorded.get(first, first), rest))

    def shown(self, name: str) -> str:
        """For people, and for a file: rule."""
        if is_within(name, cwd := self.recorded["<cwd>"]):
            return _moved(name, cwd, "") or "."
        return self.path_here(name)

    def path_here(self, name: str) -> str:
        return next((_moved(name, there, here) for here, there in self._backward if is_within(name, there)), name)

    def is_own(self, name: str) -> bool:
        return is_within(name, self.recorded["<cwd>"]) or is_within(name, self.recorded["<project>"])

    def follow_pytest(self, names: Collection[str], path: str) -> None:
        """pytest numbers the folder that holds tmp_path anew for each session."""
        if (base := _PYTEST_BASE.match(path)) and all(base[0] != here for here, _ in self._upward):
            recorded = {found[0] for found in map(_PYTEST_BASE.match, names) if found}
            self._upward += [(base[0], there) for there in sorted(recorded)] or [(base[0], base[0])]

    def name_for(self, path: str, known: Collection[str]) -> str:
        """Of the names that this run's path may stand for, the one that the recording came closest to."""
        self.follow_pytest(known, path)
        anchored = [_moved(path, here, there) for here, there in self._forward if is_within(path, here)]
        if anchored and anchored[0] in known:
            return anchored[0]
        further = [_moved(path, here, there) for here, there in self._upward if is_within(path, here)]
        if _PYTEST_BASE.match(path) is None:
            further = [name for name in further if name in known]

        def unknown_levels(name: str) -> int:
            return next((level for level, above in enumerate([name, *ancestors(name)]) if above in known), len(name))

        return min([*anchored, path, *further], key=unknown_levels)
