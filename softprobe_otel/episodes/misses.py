"""Explains a miss: the reason, the nearest entries, and what would mend it."""

from __future__ import annotations

import difflib
import heapq
import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from softprobe_otel.config.rules import rule_for
from softprobe_otel.diagnostics import Difference, MissDiagnostic, NearEntry, Reason
from softprobe_otel.matching.difference import differences
from softprobe_otel.matching.keys import RequestKeys
from softprobe_otel.tape.delta import resemblance
from softprobe_otel.tape.format import Category, Entry
from softprobe_otel.tape.tape import Tape

RECORD_AGAIN = "record the tape again"
_NEAREST = 3
_COMPARED_IN_FULL = 12
_MOST_CANDIDATES = 2000
_MOST_BYTES = 128 << 20
_MOST_DIFFERENCES = 50


def live_remedy(category: Category, operation: str, model_call: bool = False) -> list[str]:
    """Return the advice to run a call live, or nothing if no rule can cover it."""
    rule = rule_for(category, operation, model_call)
    return [f"run the call for real with --live {shlex.quote(rule)}"] if rule else []


def before_the_fork(miss: MissDiagnostic, due: Entry) -> MissDiagnostic:
    """Reword a miss for a run that has left the tape while `due` was still to be replayed."""
    miss.detail = f"this run has left the tape before the fork, with entry {due.sequence} still to be replayed"
    ignoring = [remedy for remedy in miss.remedies if "--ignore" in remedy]
    miss.remedies = [f"go live earlier with --fork-at {due.sequence - 1}", *ignoring]
    return miss


def explain(
    miss: MissDiagnostic, canonical: bytes, equal: Sequence[Entry], tape: Tape, used: set[int], keys: RequestKeys
) -> MissDiagnostic:
    """Fill in `miss`. `equal` are the entries with its key, all of them used."""
    if equal:
        times = "once" if len(equal) == 1 else f"{len(equal)} times"
        miss.reason, miss.detail = (
            "already used",
            f"the recording made this call {times}, and this run made it more often",
        )
        miss.nearest = [_near(entry, used, []) for entry in equal[-_NEAREST:]]
        return miss
    of_category = [entry for entry in tape.entries if entry.category == miss.category]
    same = [entry for entry in of_category if entry.operation == miss.operation]
    miss.nearest = _nearest(same or _similarly_named(of_category, miss.operation), canonical, tape, used, keys)
    reason: Reason = "differs" if same else "never recorded"
    miss.reason = reason
    if not same:
        for near in miss.nearest:
            near.differences.insert(0, Difference("operation", near.operation, miss.operation))
    elif 0 < len(found := miss.nearest[0].differences) <= _NEAREST and all(one.ignorable for one in found):
        options = " ".join(f"--ignore {shlex.quote(difference.field)}" for difference in found)
        miss.remedies.insert(0, f"if the difference cannot change the answer, add {options}")
    return miss


def _similarly_named(entries: list[Entry], operation: str) -> list[Entry]:
    names = list(dict.fromkeys(entry.operation for entry in entries))[:_MOST_CANDIDATES]
    closest = difflib.get_close_matches(operation[:200], names, n=1)
    return [entry for entry in entries if entry.operation in closest]


def _nearest(
    candidates: list[Entry], canonical: bytes, tape: Tape, used: set[int], keys: RequestKeys
) -> list[NearEntry]:
    candidates = sorted(candidates, key=lambda entry: entry.index in used)[:_MOST_CANDIDATES]
    if not candidates:
        return []
    actual = keys.matched_part(canonical)

    def sized_up() -> Iterator[tuple[int, int, Entry]]:
        budget = _MOST_BYTES
        for order, entry in enumerate(candidates):
            recorded = keys.matched_part(tape.canonical_request(entry))
            yield len(recorded) + len(actual) - 2 * resemblance(recorded, actual), order, entry
            if (budget := budget - len(recorded)) < 0:
                return

    # The entry that was due next is the likeliest, however much it differs.
    shortlist = {entry.sequence: entry for *_, entry in heapq.nsmallest(_COMPARED_IN_FULL, sized_up())}
    shortlist[candidates[0].sequence] = candidates[0]
    wanted = msgspec.json.decode(actual)

    def compared(entry: Entry) -> NearEntry:
        recorded: Any = msgspec.json.decode(keys.matched_part(tape.canonical_request(entry)))
        return _near(entry, used, list(itertools.islice(differences(recorded, wanted), _MOST_DIFFERENCES)))

    def distance(near: NearEntry) -> tuple[int, bool, int]:
        return len(near.differences) + near.used, near.used, near.sequence

    return sorted(map(compared, shortlist.values()), key=distance)[:_NEAREST]


def _near(entry: Entry, used: set[int], found: list[Difference]) -> NearEntry:
    return NearEntry(entry.sequence, entry.operation, entry.call_site, entry.index in used, found)


def about_entry(entry: Entry, tape: Tape, reason: Reason, detail: str, remedies: list[str]) -> MissDiagnostic:
    """Return a diagnostic whose call is that of an entry."""
    return MissDiagnostic(
        category=entry.category.value,
        operation=entry.operation,
        call_site=entry.call_site,
        canonical_request_digest=entry.request.canonical_digest,
        canonical_request=msgspec.json.decode(tape.canonical_request(entry)),
        reason=reason,
        detail=detail,
        remedies=remedies,
    )
