"""What `import` needs of a source that holds several episodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from softprobe_otel.errors import UsageError
from softprobe_otel.tape.tape import Tape


class Candidate(NamedTuple):
    """One episode in a source."""

    ids: tuple[str, ...]  # each selects it; the first is its own name
    description: str
    refusal: str  # why no whole tape can be made of it; empty if one can
    load: Callable[[], Tape]
    caveat: str = ""  # what its replay will lack


def candidates_in(source: Path, scratch: Path) -> list[Candidate]:
    """Return the episodes in a Collector's files. A tape that is loaded may keep its files in `scratch`."""
    from softprobe_otel.importing.traces import episodes_in

    return episodes_in(source, scratch)


def choose(candidates: Sequence[Candidate], wanted: str | None, source: Path) -> Candidate:
    """Return the episode that was asked for, or the only one. Raises UsageError with a list to choose from."""
    matching = [candidate for candidate in candidates if wanted is None or wanted in candidate.ids]
    whole = [candidate for candidate in matching if not candidate.refusal]
    if len(matching) == 1:
        return matching[0]
    if wanted is not None and len(whole) == 1:  # the replays of an episode share its name
        return whole[0]
    if not matching:
        problem = f"has no episode {wanted}"
    else:
        problem = f"has {len(matching):,} episodes" + (f" known as {wanted}" if wanted else "")
    lines = [
        f"{'  '.join(c.ids)}  {c.description}" + (f"  [cannot be imported: {c.refusal}]" if c.refusal else "")
        for c in matching or candidates
    ]
    heading = f"{source} {problem}; give --episode one name, trace id or span id from this list:"
    raise UsageError("\n  ".join([heading, *lines]))
