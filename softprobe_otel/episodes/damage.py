"""An entry that passes the tape's checks may still make no sense, if it was made by hand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from softprobe_otel.errors import ReplayMissError, TapeError

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.tape.format import Entry


def corrupt_entry(episode: Episode, entry: Entry | None, cause: Exception) -> TapeError:
    """Fail the run, whatever the program does with the error that this returns."""
    what = f"entry {entry.sequence} ({entry.operation})" if entry else "an entry"
    problem = f"{what} of {episode.tape.path or 'the tape'} cannot be replayed: {str(cause) or repr(cause)}"
    episode.fail(problem)
    return TapeError(problem)


@contextmanager
def as_tape_error(episode: Episode, entry: Entry | None) -> Iterator[None]:
    """Around code that only interprets the tape, so that whatever goes wrong in it is the tape's fault."""
    try:
        yield
    except ReplayMissError:
        raise
    except Exception as error:
        raise corrupt_entry(episode, entry, error) from None
