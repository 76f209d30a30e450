"""What one process tells the others of a secret: enough to find it in their data, and too little to learn it from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from softprobe_otel.redaction.encoded import EncodedSecrets, Fit
from softprobe_otel.redaction.encoded_variants import encoded_cores, encoded_variants, raw_bytes, utf16_variants
from softprobe_otel.redaction.replacements import Edit, without_overlaps
from softprobe_otel.shared_state.run_state import LateSecret

_ENDING = 3
_MOST_SEARCHED = 400  # beyond so many endings, one pass over the data is the quicker


def digests_of(value: str, placeholder: str, now_us: int) -> list[LateSecret]:
    """Return a digest for each form of a secret. Those that only show where to decode have no placeholder."""
    forms = dict.fromkeys(encoded_cores(raw_bytes(value)), "") | dict.fromkeys(encoded_variants(value), placeholder)
    forms |= {variant: replacement.decode() for variant, replacement in utf16_variants(value, placeholder)}
    return [
        LateSecret(form[-_ENDING:], len(form), hashlib.sha256(form).hexdigest(), replacement, now_us)
        for form, replacement in forms.items()
    ]


class _DigestTable:
    """Finds byte strings of which only the length, the last bytes and a digest are known."""

    def __init__(self, secrets: Iterable[LateSecret]) -> None:
        self.replacements: dict[bytes, bytes] = {}  # by digest
        self._lengths: dict[bytes, set[int]] = {}
        for secret in secrets:
            self._lengths.setdefault(secret.ending, set()).add(secret.length)
            self.replacements[bytes.fromhex(secret.digest)] = secret.placeholder.encode()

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
    """Finds secrets of which only digests are known."""

    def __init__(self, secrets: list[LateSecret]) -> None:
        self._plain = _DigestTable(secret for secret in secrets if secret.placeholder)
        self._encoded = EncodedSecrets(
            self._plain, _DigestTable(secret for secret in secrets if not secret.placeholder)
        )
        for secret in secrets:
            self._encoded.expect_length(secret.length)

    def find(self, data: bytes, fit: Fit | None = None) -> list[Edit]:
        """Return the edits that remove the secrets. `fit` keeps lengths inside base64 and hex."""
        edits = self._plain.find(data)
        if words := self._encoded.long_words(data):
            edits += list(self._encoded.find(data, words, fit, edits))
        return without_overlaps(edits)
