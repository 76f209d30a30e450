"""The files that the program itself has written. A command's answer depends on them, but they are no calls."""

from __future__ import annotations

import hashlib
import stat

import msgspec

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.real_os import open_file, os
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.divergence.effects import is_incidental
from softprobe_otel.redaction.placeholders import PLACEHOLDER
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.shared_state.run_state import SharedRunState

UNEDITED = ""
_REMOVED = "removed"
_MOST_READ = 1 << 20  # of a larger file, the size must tell the rest
_decode = msgspec.json.Decoder(tuple[str, bytes, str | None, bool]).decode


class FileState:
    """A digest for each edited file. Equal states have equal sums."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.sum = 0

    def set(self, name: str, digest: str) -> None:
        """Give a file a digest, or `UNEDITED`."""
        if before := self.files.pop(name, UNEDITED):
            self.sum -= hash((name, before))
        if digest:
            self.files[name] = digest
            self.sum += hash((name, digest))


class EditedFiles:
    """Tracks the files that any process of the run has written, with a digest of each."""

    def __init__(self, run_state: SharedRunState, secrets: Secrets) -> None:
        self._lock = ForkSafeLock(LockRank.EDITED_FILES)
        self._secrets = secrets
        self.state = FileState()
        self._log = run_state.log("edits")
        self._places: dict[str, tuple[bytes, bool]] = {}  # name: where it really is, and whether it existed at first
        self._signatures: dict[str, object] = {}
        self._told: dict[str, str] = {}

    def about_to_write(self, name: str, path: str) -> None:
        """Start tracking a file. `name` is the same on every machine, and `path` is where the file is in this run."""
        with self._lock:
            self._signatures.pop(name, None)  # within one tick of the file clock, an equal status proves nothing
            if self._told.get(name) != path and not is_incidental(name):
                self._told[name] = path
                self._add(self._secrets.scrub_text(name), os.fsencode(path), None, os.path.lexists(path))

    def _add(self, *record: object) -> None:
        self._log.add(msgspec.json.encode(record) + b"\n")

    def _catch_up(self) -> None:
        for name, path, digest, existed in map(_decode, self._log.new_lines()):
            self._places[name] = path, self._places.get(name, (path, existed))[1]
            if digest is not None:
                self.state.set(name, digest)

    def since_last_command(self) -> dict[str, str]:
        """Brings `state` up to date, and returns what is new in it."""
        news = {}
        with unobserved(), self._lock:
            self._catch_up()
            for name, (path, existed) in self._places.items():
                signature = _signature(path)
                if self._signatures.get(name, ()) != signature:
                    self._signatures[name] = signature
                    is_removed = existed and not os.path.lexists(path)
                    digest = self._digest(path) if signature else _REMOVED if is_removed else UNEDITED
                    if digest != self.state.files.get(name, UNEDITED):
                        news[name] = digest
                        self._add(name, path, digest, existed)
            if news:
                self._catch_up()
        return news

    def _digest(self, path: bytes) -> str:
        """Known secrets do not count: they differ on replay. None is learnt here, since a plain replay would not."""
        try:
            with open_file(path) as file:
                start, more = file.read(_MOST_READ), os.fstat(file.fileno()).st_size - file.tell()
        except OSError:
            return UNEDITED
        text = PLACEHOLDER.sub("", self._secrets.scrub_text(start.decode(errors="backslashreplace")))
        return hashlib.sha256(f"{more} {text}".encode()).hexdigest()[:16]


def _signature(path: bytes) -> object:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None
