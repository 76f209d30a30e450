"""An evaluation tape is an ordinary run, narrowed: it sees only evaluations, and none may be missed or left over."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from softprobe_otel._util.real_os import os
from softprobe_otel.config.options import Options, PathLike
from softprobe_otel.episodes.instrumentation import CARRIERS
from softprobe_otel.errors import TapeError, UsageError
from softprobe_otel.tape.format import Category, Entry
from softprobe_otel.tape.tape import Tape

_TRANSIENT = ("unavailable", "rate_limited", "overloaded", "cancelled")


def narrowed(
    source: PathLike | Tape | None, options: Options, instrument: Sequence[str] | None
) -> tuple[PathLike, Options, list[str]]:
    """Return the tape, options and instrumentors of a run that was given `evaluation_tape`. Raises UsageError."""
    tape, mode = options["evaluation_tape"], options.get("mode", "auto")
    if source is not None:
        raise UsageError("give a tape or an evaluation tape, not both: an ordinary tape holds evaluations too")
    if options.get("evaluation_cache"):
        raise UsageError("give an evaluation tape or the evaluation cache, not both: each evaluation needs its record")
    if options.get("live") or options.get("fallback"):
        raise UsageError("live rules do not go with an evaluation tape: all else runs live, and no evaluation may")
    if mode == "record" and os.path.lexists(tape):
        raise UsageError(f"{tape} exists, and an evaluation tape that exists is always replayed; remove it to record")
    strict = options.copy()
    strict.update({"mode": "auto" if mode == "record" else mode, "strict": True, "allow_misses": False})
    return tape, strict, [name for name in sorted(CARRIERS) if instrument is None or name in instrument]


def refuse_other_calls(tape: Tape) -> None:
    """Raise TapeError if the tape holds anything but evaluations, since those calls would run for real."""
    for entry in tape.entries:
        if entry.category is not Category.EVALUATION:
            raise TapeError(
                f"{tape.path} is not an evaluation tape: entry {entry.sequence} is of category {entry.category}; "
                "replay it as an ordinary tape"
            )


def why_unsettled(entries: Iterable[Entry]) -> str:
    """Return why a recording must not be frozen: an evaluation's last attempt ended in a transient error."""
    last_attempts = {entry.request.canonical_digest: entry for entry in entries}
    for entry in last_attempts.values():
        if entry.response.runtime_type in _TRANSIENT:
            return f"evaluation {entry.sequence} ({entry.operation}) ended {entry.response.runtime_type}"
    return ""
