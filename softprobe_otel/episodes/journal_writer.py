"""One process's access to the journal and payload store of a tape that is being written."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.redaction import placeholders
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import SharedRunState
from softprobe_otel.tape.files import store_path
from softprobe_otel.tape.format import Payload, Setup, encode_sorted
from softprobe_otel.tape.spool import Spool
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.writer import Journal

if TYPE_CHECKING:
    from softprobe_otel.episodes.late_secrets.journal import JournalScrubber


class JournalWriter:
    """Stores payloads and setup lines. It is also the redactor's `SecretSink`."""

    def __init__(self, plan: Plan, path: Path, run_state: SharedRunState) -> None:
        self._plan, self._path, self._run_state = plan, path, run_state
        self.journal = Journal(path)
        self._store = FolderStore(store_path(path))
        self._late: JournalScrubber | None = None
        self._remembered: set[bytes] = set()

    def put(self, data: bytes | Spool) -> Payload:
        """Store scrubbed bytes, and return what an entry names them by."""
        with unobserved():
            return self._store.put(data)

    def remember(self, more: Setup) -> None:
        """Add to the tape's setup."""
        if (encoded := encode_sorted(more)) not in self._remembered:
            self._remembered.add(encoded)
            self.journal.add_setup(more)

    def shared_placeholder(self, value: str, *, issued_as: str | None) -> str | None:
        """Return the placeholder that any process has issued for `value`. With `issued_as`, issue one if none has."""
        # Not an HMAC, which would count among the program's signatures and have every answer searched for it.
        subject = hashlib.blake2b(value.encode(errors="surrogatepass"), key=self._plan.trace_id.encode()).digest()
        label = (issued_as and "".join(letter if letter.isalnum() else "_" for letter in issued_as[:40])) or issued_as
        if label and self._plan.out:  # the tape that is being replayed has numbered its own from 1
            label += f"_{self._plan.trace_id[:6]}"
        agreed = self._run_state.number(subject[:16].hex().encode(), label)
        return placeholders.placeholder("issued", agreed[1], agreed[0]) if agreed else None

    def scrub_earlier(self, value: str, placeholder: str) -> None:
        """Remove a secret from the entries that are written already."""
        if self._late is None:
            from softprobe_otel.episodes.late_secrets.journal import JournalScrubber  # few runs need it

            self._late = JournalScrubber(self._plan, self._path, self.journal, self._run_state)
        if self._late.learnt(value, placeholder):
            self._store = FolderStore(self._store.folder)
