"""The entries that a replay should have used and did not."""

from softprobe_otel._util.text import first_of
from softprobe_otel.config.options import Options
from softprobe_otel.config.rules import Rules
from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.filesystem.outcome import may_go_unused
from softprobe_otel.shared_state.plan import Plan
from softprobe_otel.tape.format import Entry, holds_readings
from softprobe_otel.tape.tape import Tape

_NAMED = 5


def find(tape: Tape, used: set[int], options: Options) -> list[Entry]:
    """Return the entries that were not used, less readings, optional file entries and those under a `live` rule."""
    live = Rules(options.get("live", ()))
    return [
        entry
        for index, entry in enumerate(tape.entries)
        if index not in used
        and not holds_readings(entry)
        and not may_go_unused(entry)
        and not live.cover(entry.category, entry.operation, entry.model_call)
    ]


def named(entries: list[Entry]) -> str:
    """Return the first few entries' numbers and operations, for a message."""
    names = [f"{entry.sequence} ({entry.operation})" for entry in entries]
    return f"{'entry' if len(entries) == 1 else 'entries'} {first_of(names, _NAMED)}"


def as_miss(entries: list[Entry], tape: Tape, plan: Plan) -> MissDiagnostic:
    """Return the diagnostic with which a strict run fails for these entries."""
    from softprobe_otel.episodes.misses import RECORD_AGAIN, about_entry  # a supervisor has no other use for the keys

    detail = f"this run did not use {named(entries)}"
    if plan.evaluations_only:
        return about_entry(entries[0], tape, "unused", f"evaluations are left over: {detail}", [RECORD_AGAIN])
    remedies = [RECORD_AGAIN, "run without --strict"]
    return about_entry(entries[0], tape, "unused", f"strict is on, and {detail}", remedies)
