"""What one process tells the others of a secret: enough to find it in their data, and too little to learn it from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from softprobe_otel.redaction.encoded import Encoded, Fit
from softprobe_otel.redaction.encoded_variants import encoded_cores, encoded_variants, raw_bytes, utf16_variants
from softprobe_otel.redaction.replacements import Edit, Literals, without_overlaps
from softprobe_otel.shared_state.run_state import LateSecret

_ENDING = 3
_MOST_SEARCHED = 400  # beyond so many endings, one pass over the data is the quicker


def traces_of(value: str, placeholder: str, now_us: int) -> list[LateSecret]:
    """One for each of its forms. Those that only show where to decode have no placeholder."""
    forms = dict.fromkeys(encoded_cores(raw_bytes(value)), "") | dict.fromkeys(encoded_variants(value), placeholder)
    forms |= {spelling: replacement.decode() for spelling, replacement in utf16_variants(value, placeholder)}
    return [
        LateSecret(form[-_ENDING:], len(form), hashlib.sha256(form).hexdigest(), replacement, now_us)
        for form, replacement in forms.items()
    ]


class _Digests(Literals):
    """Its keys are the digests of what it finds."""

    def __init__(self, traces: Iterable[LateSecret]) -> None:
        super().__init__()
        self._lengths: dict[bytes, set[int]] = {}
        for trace in traces:
            self._lengths.setdefault(trace.ending, set()).add(trace.length)
            self.replacements[bytes.fromhex(trace.digest)] = trace.placeholder.encode()

    def find(self, data: bytes) -> list[Edit]:
        endings: Iterable[bytes] = self._lengths
        if len(self._lengths) > _MOST_SEARCHED:
            endings = self._lengths.keys() & (data[at : at + _ENDING] for at in range(len(data)))
        edits = []
        for ending in endings:
            at = data.find(ending)
            while at >= 0:
                end = at + len(ending)
                for start in (end - length for length in self._lengths[ending] if length <= end):
                    if (new := self.replacements.get(hashlib.sha256(data[start:end]).digest())) is not None:
                        edits.append((start, end, new))
                at = data.find(ending, at + 1)
        return edits


class DigestMatcher:
    """Finds secrets by their traces."""

    def __init__(self, traces: list[LateSecret]) -> None:
        self._plain = _Digests(trace for trace in traces if trace.placeholder)
        self._encoded = Encoded(self._plain, _Digests(trace for trace in traces if not trace.placeholder))
        for trace in traces:
            self._encoded.expect_length(trace.length)

    def find(self, data: bytes, fit: Fit | None = None) -> list[Edit]:
        edits = self._plain.find(data)
        if words := self._encoded.long_words(data):
            edits += list(self._encoded.find(data, words, fit, edits))
        return without_overlaps(edits)
