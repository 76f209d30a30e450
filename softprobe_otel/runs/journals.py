"""How the owner of a run starts a journal, and makes a tape of it afterwards."""

import contextlib
from pathlib import Path

from softprobe_otel.errors import RecordingError, UsageError
from softprobe_otel.readings.stored import gather_readings
from softprobe_otel.runs.cleanup_watchdog import watchdog
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.shared_state.run_state import Event, Joined, LateSecret
from softprobe_otel.tape.files import PARTIAL_SUFFIX, partial_path, private_root, remove_file, store_path
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape
from softprobe_otel.tape.work_folder import WorkFolder, replacing_partial
from softprobe_otel.tape.writer import (
    Journal,
    check_replaceable,
    copy_payloads,
    remove_orphans,
    sole_writer,
    write_sealed,
)


def start(target: Path | None, plan: Plan, setup: Setup, stack: contextlib.ExitStack) -> WorkFolder | None:
    """Start the plan's journal, and return the work folder of `target`, which stays locked until `stack` closes.

    A tape in memory has no `target` and no work folder.
    """
    work, journal = None, Path(plan.folder, "memory.partial")
    if target is not None:
        if target.name.endswith(PARTIAL_SUFFIX):
            raise UsageError(f"{target} is the name of an unfinished recording; record under another name")
        stack.enter_context(watchdog.recovering(private_root()))
        work = stack.enter_context(sole_writer(target))
        journal = work.journal
    try:
        Journal.start(journal, setup)
    except OSError as error:
        raise RecordingError(f"{journal} cannot be written: {error.strerror}") from None
    plan.journal = str(journal)
    return work


def tidy(journal: Tape, events: list[Event], *, succeeded: bool) -> None:
    """Prepare a finished journal for sealing: scrub the secrets that were learnt late, and merge the readings."""
    journal.setup.failed = not succeeded
    late = [event for event in events if isinstance(event, LateSecret)]
    one_process = sum(isinstance(event, Joined) for event in events) <= 1
    folder = store_path(journal.path or Path())
    if late:
        from softprobe_otel.episodes.late_secrets.entries import scrub_late_secrets
        from softprobe_otel.episodes.late_secrets.journal import put_back

        put_back(journal)
        scrub_late_secrets(journal, late, FolderStore(folder), one_process=one_process)
    gather_readings(journal, FolderStore(folder))


def seal(journal: Tape, path: Path, *, takes_name: bool) -> None:
    """Move a journal from its work folder to `path`, sealed. Unless it `takes_name`, it becomes the `.partial`."""
    working_file = journal.path or Path()
    if takes_name:
        check_replaceable(path)  # the program may have put a file of its own there
    journal.store = copy_payloads(journal, path)
    if takes_name:
        write_sealed(path, journal)
        if not journal.setup.failed:
            remove_file(partial_path(path))
    else:
        with replacing_partial(path) as partial:
            write_sealed(partial, journal)
    remove_file(working_file)
    journal.path = path if takes_name else partial_path(path)
    remove_orphans(path, journal)
