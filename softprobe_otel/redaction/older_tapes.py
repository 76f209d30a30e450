"""Lets a tape that was recorded under other rules say what a replay must take for a secret.

A request is matched after scrubbing. So whatever today's rules say, a value that the tape holds openly must stay, and
one whose fingerprint it holds must go.
"""

import functools

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.redaction import placeholders
from softprobe_otel.redaction.encoded_variants import encoded_variants
from softprobe_otel.tape.delta import common_prefix
from softprobe_otel.tape.format import Category
from softprobe_otel.tape.tape import Tape

RULES_VERSION = 1  # raise it in any release that changes what is found
_OVERLAP = 16 << 10
_LARGEST_PAYLOAD = 32 << 20


class OlderTape:
    """Answers from a tape's own content what its recording did with a value. The content is read at the first need."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._held: dict[str, bool] = {}

    def as_recorded(self, value: str) -> str | None:
        """Return the value's placeholder on the tape, the value if it stands there openly, or else None."""
        if (long := placeholders.for_literal(value, guessable=False)) in self.placeholders:
            return long
        short = placeholders.for_literal(value, guessable=True)
        if short in self.placeholders and not (len(value) >= 12 and self.holds(value)):  # 12 bits may be a coincidence
            return short
        return value if self.holds(value) else None

    def holds(self, value: str) -> bool:
        """Return whether the value stands openly in what is matched."""
        if value not in self._held:
            self._held[value] = any(variant in self._content for variant in encoded_variants(value))
        return self._held[value]

    def has_slot(self, slot: str) -> bool:
        """Return whether the recording took this place in a request for that of a credential."""
        return any(f"{name} ".startswith(f"{slot} ") for name in self._tape.setup.credentials)

    @functools.cached_property
    def placeholders(self) -> set[str]:
        """The placeholders in what is matched."""
        return {name.decode() for name in placeholders.PLACEHOLDER_BYTES.findall(self._content)}

    @functools.cached_property
    def _content(self) -> bytes:
        """The requests, less the history that each repeats, and the payloads that a replay compares with its own."""
        tape, parts = self._tape, []
        last: dict[str, bytes] = {}
        with unobserved():
            for entry in tape.entries:
                request = tape.canonical_request(entry)
                shared = common_prefix(last.get(entry.operation, b""), request)
                last[entry.operation] = request
                parts += [entry.operation.encode(errors="replace"), request[max(shared - _OVERLAP, 0) :]]
                is_compared = entry.category in (Category.FILESYSTEM, Category.CHILD_PROCESS)
                payloads = entry.payloads() if is_compared else filter(None, [entry.request.body])
                parts += [tape.store.read(payload) for payload in payloads if payload.size <= _LARGEST_PAYLOAD]
        return b"\0".join(parts)
