"""How the owner of a run starts a journal, and makes a tape of it afterwards."""

import contextlib
from pathlib import Path

from softprobe_otel.errors import RecordingError, UsageError
from softprobe_otel.readings.stored import gather_readings
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import Event, Joined, LateSecret
from softprobe_otel.tape.files import PARTIAL_SUFFIX, partial_path, store_path
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tape.writer import Journal, remove_orphans, sole_writer, write_sealed


def start(target: Path, setup: Setup, stack: contextlib.ExitStack, *, shared: bool) -> Path:
    """Start the journal for `target`. A `shared` one, which other runs may aim at, is locked until `stack` closes."""
    if target.name.endswith(PARTIAL_SUFFIX):
        raise UsageError(f"{target} is the name of an unfinished recording; record under another name")
    if shared:
        stack.enter_context(sole_writer(target))
    journal = partial_path(target)
    try:
        Journal.start(journal, setup)
    except OSError as error:
        raise RecordingError(f"{journal} cannot be written: {error.strerror}") from None
    return journal


def tidy(journal: Tape, plan: Plan, events: list[Event], *, succeeded: bool) -> None:
    """Prepare a finished journal for sealing: scrub the secrets that were learnt late, and merge the readings."""
    journal.setup.failed = not succeeded
    late = [event for event in events if isinstance(event, LateSecret)]
    one_process = sum(isinstance(event, Joined) for event in events) <= 1
    folder = store_path(journal.path or Path())
    if late:
        from softprobe_otel.episodes.late_secrets.entries import scrub_late_secrets
        from softprobe_otel.episodes.late_secrets.journal import put_back

        put_back(journal, plan)
        scrub_late_secrets(journal, late, FolderStore(folder), one_process=one_process)
    gather_readings(journal, FolderStore(folder))


def seal(journal: Tape, path: Path, *, takes_name: bool) -> None:
    """Write the sealed tape. Unless it `takes_name`, it stays `.partial`, and a tape at `path` is left as it was."""
    journal.path = path if takes_name else partial_path(path)
    write_sealed(journal.path, journal)
    if takes_name:
        partial_path(path).unlink()
    remove_orphans(path, journal)
