"""The folders that differ between two machines, and how a path of this run is matched with one of the recording."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from urllib.parse import quote, unquote

CACHE = "<cache>"
_NEEDS_ENCODING = re.compile("[%\udc80-\udcff]")
_PYTEST_BASE = re.compile(r".*[/\\]pytest-of-[^/\\]+[/\\]pytest-\d+(?:[/\\]popen-gw\d+)?")


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies below it. Both must be normalised."""
    return path.startswith(folder) and (len(path) == len(folder) or os.sep in (path[len(folder)], folder[-1]))


def ancestors(path: str) -> Iterator[str]:
    """Yield the folders above a path, from its parent up to the root."""
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def normal(path: str) -> str:
    """Return `os.path.normpath` of the path, with a leading `//` reduced to one slash."""
    path = os.path.normpath(path)
    return path[1:] if path.startswith("//") else path


def mirrored(root: str, name: str) -> str:
    """Return where an absolute path lies in a folder that mirrors a whole disk."""
    drive, rest = os.path.splitdrive(name)
    return (root + (drive and os.sep + drive.rstrip(":")) + rest).rstrip(os.sep)


def encode_name(name: str) -> str:
    """Return a file's name with `%` and undecodable bytes percent-encoded, so that JSON can hold it."""
    return _NEEDS_ENCODING.sub(lambda found: quote(found[0], errors="surrogateescape"), name)


def decode_name(encoded: str) -> str:
    """Reverse `encode_name`."""
    return unquote(encoded, errors="surrogateescape")


def _moved(path: str, old: str, new: str) -> str:
    return os.path.join(new, rest) if (rest := path[len(old) :].lstrip(os.sep)) else new


def _with_cache(places: Mapping[str, str]) -> Mapping[str, str]:
    if CACHE in places or "<home>" not in places:
        return places
    return {**places, CACHE: os.path.join(places["<home>"], ".cache")}


class Places:
    """Maps paths between this run and the recording. A file's *name* is its path in the recording.

    `here` and `recorded` give a folder for each token, such as `<cwd>`.
    """

    def __init__(self, here: Mapping[str, str], recorded: Mapping[str, str]) -> None:
        if CACHE in here or CACHE in recorded:  # only a run that has moved the cache folder names it
            here, recorded = _with_cache(here), _with_cache(recorded)
        self.here = dict(here)
        self.recorded = {token: normal(os.path.join(os.sep, recorded.get(token, path))) for token, path in here.items()}
        pairs = [(path, self.recorded[token]) for token, path in here.items()]
        self._forward = sorted(pairs, key=lambda pair: -len(pair[0]))
        self._backward = sorted(pairs, key=lambda pair: -len(pair[1]))
        self._tokens = sorted(self.recorded.items(), key=lambda pair: -len(pair[1]))
        # A search for .env walks upwards, and must find as many levels up what the recording found.
        self._upward: list[tuple[str, str]] = []
        for token in ("<cwd>", "<project>"):
            above = [*ancestors(self.recorded[token])] or [os.sep]
            folders = [*ancestors(self.here[token])][:-1]
            self._upward += [(folder, above[min(level, len(above) - 1)]) for level, folder in enumerate(folders)]

    def portable(self, name: str) -> str:
        """Return a name as a tape holds it, such as `<cwd>/notes.txt`."""
        for token, folder in self._tokens:
            if is_within(name, folder):
                return encode_name(_moved(name, folder, token))
        return encode_name(name)

    def named(self, portable: str) -> str:
        """Reverse `portable`."""
        first, _, rest = decode_name(portable).partition(os.sep)
        return normal(os.path.join(os.sep, self.recorded.get(first, first), rest))

    def shown(self, name: str) -> str:
        """Return a name as messages and `file:` rules have it: relative, if it is in the working folder."""
        if is_within(name, cwd := self.recorded["<cwd>"]):
            return _moved(name, cwd, "") or "."
        return self.path_here(name)

    def path_here(self, name: str) -> str:
        """Return the path that a name has in this run."""
        return next((_moved(name, there, here) for here, there in self._backward if is_within(name, there)), name)

    def is_own(self, name: str) -> bool:
        """Return whether a name is in the recording's working or project folder."""
        return is_within(name, self.recorded["<cwd>"]) or is_within(name, self.recorded["<project>"])

    def follow_pytest(self, names: Collection[str], path: str) -> None:
        """Map this session's base folder for tmp_path to the recording's, since pytest numbers each anew."""
        if (base := _PYTEST_BASE.match(path)) and all(base[0] != here for here, _ in self._upward):
            recorded = {found[0] for found in map(_PYTEST_BASE.match, names) if found}
            self._upward += [(base[0], there) for there in sorted(recorded)] or [(base[0], base[0])]

    def name_for(self, path: str, known: Collection[str]) -> str:
        """Return the name that this run's path stands for: of the possible ones, the closest to a `known` name."""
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
