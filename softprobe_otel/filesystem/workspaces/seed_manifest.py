"""What identifies a seed: the files that every clone of a commit has, each with a digest."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from softprobe_otel._util.real_os import read_file
from softprobe_otel._util.text import first_of
from softprobe_otel.filesystem import secret_files
from softprobe_otel.filesystem.edited_since import read_small
from softprobe_otel.filesystem.observing import digest_of_file
from softprobe_otel.filesystem.places import ancestors, decode_name, encode_name, is_within, normal
from softprobe_otel.filesystem.workspaces.snapshots import State
from softprobe_otel.tape.format import Setup

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_NEVER_CLONED = frozenset({".git", "__pycache__"})
_SHORT = 8  # hex digits for each file: enough to name it, and too few to confirm a guess at a secret in it
_NAMED = 8


class SeedManifest(Struct):
    """A seed's digest, and a short one for each file that counts in it, by relative path."""

    digest: str
    files: dict[str, str]

    @classmethod
    def of(cls, seed: str, state: State) -> SeedManifest:
        """Describe a seed by its files and links, less `.git`, byte code and what git ignores."""
        ignored, whole, files = _Ignored(seed), hashlib.sha256(), {}
        for name, item in state.items():
            if item.kind != "dir" and not ignored.covers(os.path.join(seed, name), is_folder=False):
                content = f"{item.mode & 0o100} {digest_of_file(item.source)}" if item.kind == "file" else item.source
                line = os.fsencode(f"{name.replace(os.sep, '/')}\0{item.kind}\0{content}\0")
                whole.update(line)
                files[encode_name(name)] = hashlib.sha256(line).hexdigest()[:_SHORT]
        return cls("sha256:" + whole.hexdigest(), files)

    def differences(self, setup: Setup) -> str:
        """Return words that name how this seed differs from the nearest recorded one, or "" if the tape cannot say."""
        return _listed(min((_compared(files, self.files) for files in setup.seed_files.values()), key=len, default=[]))


def digest_of_extra(seed: str, name: str) -> str | None:
    """Return a short digest of a seed's file that its manifest leaves out, or None if it must not count.

    Credentials differ between machines, and so does most of `.git`.
    """
    path = normal(os.path.join(seed, name))
    in_git = f"{os.sep}{name}".partition(f"{os.sep}.git{os.sep}")[2]
    if (in_git and not in_git.startswith(("HEAD", f"refs{os.sep}heads"))) or f"__pycache__{os.sep}" in name:
        return None
    if not is_within(path, seed) or (data := read_small(path)) is None:
        return None
    if secret_files.is_dotenv(path) or secret_files.is_key_file(path, data):
        return None
    return digest_of_file(path)[-_SHORT:]


def changed_extras(seed: str, recorded: Mapping[str, str]) -> str:
    """Return words that name the ignored files which the recording read, and which differ in this seed."""
    found = {name: digest for name in recorded if (digest := digest_of_extra(seed, decode_name(name)))}
    return _listed(_compared(recorded, found))


def _compared(recorded: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    return [
        f"{name} is {'new' if name not in recorded else 'changed' if name in found else 'missing'}"
        for name in sorted(recorded.keys() | found.keys())
        if recorded.get(name) != found.get(name)
    ]


def _listed(differences: list[str]) -> str:
    return first_of(differences, _NAMED) if differences else ""


class _Ignored:
    """Applies the `.gitignore` files of the checkout that a seed is, lies in or holds."""

    def __init__(self, seed: str) -> None:
        self._top = next((one for one in (seed, *ancestors(seed)) if os.path.lexists(os.path.join(one, ".git"))), seed)
        self._rules = functools.cache(self._rules_in)
        self._covers_folder = functools.cache(functools.partial(self.covers, is_folder=True))
        if self._covers_folder(seed):  # a seed that is itself ignored is no part of that checkout
            self._top = seed
            self._rules.cache_clear()
            self._covers_folder.cache_clear()

    def covers(self, path: str, *, is_folder: bool) -> bool:
        """Return whether a fresh clone would lack the path."""
        if path == self._top:
            return False
        folder, name = os.path.split(path)
        if name in _NEVER_CLONED or self._covers_folder(folder):
            return True
        for start, rules in self._rules(folder) or ():
            relative = path[len(start) :].lstrip(os.sep) + os.sep * is_folder
            if (is_ignored := rules.check_file(relative).include) is not None:
                return is_ignored
        return False

    def _rules_in(self, folder: str) -> list[tuple[str, GitIgnoreSpec]] | None:
        """Return the rules that hold in a folder, nearest first, or None outside a checkout."""
        if os.path.lexists(os.path.join(folder, ".git")):
            outer = _read_rules(folder, os.path.join(".git", "info", "exclude"))
        elif folder == self._top or (above := self._rules(os.path.dirname(folder))) is None:
            return None
        else:
            outer = above
        return [*_read_rules(folder, ".gitignore"), *outer]


def _read_rules(folder: str, name: str) -> list[tuple[str, GitIgnoreSpec]]:
    with contextlib.suppress(OSError, ValueError):  # without its rules more files count, which is the safe side
        lines = os.fsdecode(read_file(os.path.join(folder, name))).splitlines()
        from pathspec import GitIgnoreSpec

        return [(folder, GitIgnoreSpec.from_lines(lines))]
    return []
