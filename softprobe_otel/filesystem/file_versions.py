"""Copies of files for people to read: what a changed file held before, and what the program wrote.

A replay never uses them, so they are scrubbed without teaching the run any secret that its replay would not learn.
"""

from __future__ import annotations

import contextlib
import functools
import re
from typing import TYPE_CHECKING

from softprobe_otel._util.real_os import open_file, os, read_file
from softprobe_otel.filesystem import dotenv_files, secret_files
from softprobe_otel.filesystem.episode_files import BEFORE_PREFIX
from softprobe_otel.filesystem.records import SIZE_LIMIT, kind_of, status_or_none, unpatched
from softprobe_otel.redaction.replacements import apply_edits, without_overlaps
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.format import Payload
from softprobe_otel.tape.spool import Spool

if TYPE_CHECKING:
    from softprobe_otel.filesystem.view import View

BOOKKEEPING = re.compile(r"(^|[/\\])(\.git|\.hg|\.svn|__pycache__|\.(pytest|mypy|ruff)_cache)([/\\]|$)")
_MOST_KEPT = 64 << 20
_TREE_FILES, _TREE_BYTES, _TREE_FILE_BYTES = 1000, 8 << 20, 256 << 10
_WORD = re.compile(r"[\w./@+-]*[./][\w./@+-]*\w|[A-Z]\w+")  # that may be a file's name
_MOST_WORDS = 64


class FileVersions:
    """Keeps files' contents until they have changed, and scrubs copies for the tape."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._kept: dict[str, bytes] = {}
        self._size = 0
        self._changed: set[str] = set()  # the tape tells their story from here on
        self._trees: set[str] = set()
        self._throwaway: Secrets | None = None

    def scrubbed(self, name: str, data: bytes) -> bytes | None:
        """Return a file's content without secrets, or None for a key file."""
        if secret_files.is_key_file(name, data):
            return None
        secrets = self._view.episode.redactor.secrets
        throwaway = self._throwaway = self._throwaway or Secrets(secrets.redact, ordinary=secrets.ordinary)
        data = apply_edits(data, without_overlaps(secrets.known.literals.find(data)))
        if secret_files.is_dotenv(name):
            data = dotenv_files.hide_dotenv(data, throwaway)
        return Scrubber(throwaway).scrub_body(Spool((data,))).body.read()

    def keep(self, name: str, real: str) -> None:
        """Keep a file of the project or of a workspace that may be about to change, unless the tape has it."""
        if self._is_wanted(name):
            self._keep(name, real, SIZE_LIMIT, HeldLocks())

    def keep_for_command(self, folder: str, line: str) -> None:
        """Keep the files that a command names, and once the first of the small files in its folder."""
        paths = (os.path.normpath(os.path.join(folder, word)) for word in _WORD.findall(line[:8192])[:_MOST_WORDS])
        for path in paths:
            if os.path.isfile(path) and not self._view.files.workspace_at(path):
                self.keep(path, path)
        files = self._view.files
        if folder not in self._trees and files.is_own(folder) and not files.workspace_at(folder):
            self._trees.add(folder)
            if files.is_watchable(folder):
                self._keep_tree(folder)

    def _keep_tree(self, root: str) -> None:
        folders, count, most, locked = [root], 0, self._size + _TREE_BYTES, HeldLocks()
        for folder in folders:
            with contextlib.suppress(OSError), unpatched.scandir(folder) as entries:
                for entry in entries:
                    if (count := count + 1) > _TREE_FILES or self._size > most:
                        return
                    if not entry.is_dir(follow_symlinks=False):
                        if self._is_wanted(entry.path):
                            self._keep(entry.path, entry.path, _TREE_FILE_BYTES, locked)
                    elif not entry.name.startswith((".", "__py", "node_m")) and not self._view.files.passes(entry.path):
                        folders.append(entry.path)

    def _is_wanted(self, name: str) -> bool:
        view = self._view
        if name in self._kept or name in self._changed or name in view.databases or BOOKKEEPING.search(name):
            return False
        if view.files.workspace_at(name):
            return True
        node = view.state.nodes.get(name)
        return node is None or not node.known if view.episode.mode != "replay" and view.files.is_own(name) else False

    def _keep(self, name: str, real: str, most: int, locked: HeldLocks) -> None:
        with contextlib.suppress(OSError):
            found = status_or_none(real)
            fits = found and found.st_size <= most and self._size + found.st_size <= _MOST_KEPT
            if found and fits and kind_of(found) == "file" and found.st_ino not in locked:
                with open_file(real) as file:
                    self._kept[name] = file.read()
                self._size += len(self._kept[name])

    def before(self, name: str, at: str, *, from_seed: bool = False) -> dict[str, bytes]:
        """Return the attachment with what a file held before its first change, if that is known. `at` is portable."""
        if name in self._changed or BOOKKEEPING.search(name):
            return {}
        self._changed.add(name)
        workspace = self._view.files.workspace_at(name)
        if from_seed and workspace and name not in self._kept and not self._view.episode.plan.workspace.get("edits"):
            self._keep(name, str(workspace.seed_root) + name[len(str(workspace.root)) :], SIZE_LIMIT, HeldLocks())
        if (data := self._kept.pop(name, None)) is not None:
            self._size -= len(data)
            data = self.scrubbed(name, data)
        elif self._view.episode.mode == "replay":
            data = self._on_replayed_tape(BEFORE_PREFIX + at)
        return {} if data is None else {BEFORE_PREFIX + at: data}

    def _on_replayed_tape(self, attachment: str) -> bytes | None:
        payload = self._replayed_attachments.get(attachment)
        return self._view.episode.tape.store.read(payload) if payload else None

    @functools.cached_property
    def _replayed_attachments(self) -> dict[str, Payload]:
        entries = reversed(self._view.episode.tape.entries)
        return {name: one for entry in entries for name, one in (entry.response.attachments or {}).items()}


class HeldLocks:
    """Tells on which files this process has a POSIX lock. Closing any descriptor of one would release it."""

    def __init__(self) -> None:
        self._descriptors: dict[int, list[str]] = {}  # by inode
        with contextlib.suppress(OSError):
            for number in unpatched.listdir("/dev/fd"):
                with contextlib.suppress(OSError):
                    self._descriptors.setdefault(unpatched.fstat(int(number)).st_ino, []).append(number)

    def __contains__(self, inode: int) -> bool:
        try:
            return any(b" POSIX " in read_file(f"/proc/self/fdinfo/{one}") for one in self._descriptors.get(inode, ()))
        except OSError:  # only Linux says, so any open file may be locked
            return True
