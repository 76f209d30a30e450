"""The values that one process knows to be secrets, in every form that is searched for."""

from __future__ import annotations

import re
from typing import Protocol

from softprobe_otel.redaction import placeholders
from softprobe_otel.redaction.encoded import Encoded
from softprobe_otel.redaction.encoded_variants import (
    encoded_variants,
    raw_bytes,
    same_length_placeholder,
    utf16_variants,
)
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.replacements import Literals, apply_edits, without_overlaps
from softprobe_otel.redaction.secret_names import is_distinctive
from softprobe_otel.tape.format import Setup

_FITTED = re.compile(r"fitted (\d{1,4})")
_SHORT = 10


class SecretSink(Protocol):
    """What a recording does with news about secrets."""

    def remember(self, more: Setup) -> None:
        """Put this on the tape."""

    def shared_placeholder(self, value: str, *, issued_as: str | None) -> str | None:
        """The placeholder that any process has issued for `value`. With `issued_as`, issue one if none has."""

    def scrub_earlier(self, value: str, placeholder: str) -> None:
        """Entries that are already written may hold this secret."""


def fitted_setup(placeholder: str, length: int) -> Setup:
    return Setup(credentials={f"fitted {length}": [placeholder]})


class KnownSecrets:
    """`recorded` is the setup of the tape being replayed; `notary` is given while recording."""

    def __init__(self, recorded: Setup, notary: SecretSink | None) -> None:
        self.literals = Literals(_SHORT)
        self.wide = Literals()  # in UTF-16
        self.encoded = Encoded(self.literals)
        self.recorded = recorded
        self.on_tape = {*recorded.environment.values()}.union(*recorded.credentials.values())
        self.notary = notary
        self.names: dict[str, list[str]] = {}  # value: its placeholders; two variables may hold one value
        self._everywhere: set[str] = set()
        if self.on_tape:
            self.encoded.expect_placeholders(min(map(len, self.on_tape)))
        for slot, names in recorded.credentials.items():
            for name in names if (length := _FITTED.fullmatch(slot)) else ():
                self.adopt(same_length_placeholder(name, int(length[1] if length else 0)), name)

    def learn(self, value: str, placeholder: str, *, everywhere: bool, late: bool = False) -> None:
        names = self.names.setdefault(value, [])
        if placeholder not in names:
            names.append(placeholder)
        if not everywhere or value in self._everywhere:
            return
        partly = self.scrub_text(value)  # a shorter secret within it is gone from earlier entries already
        for spelling in encoded_variants(value):
            self.literals.add(spelling, names[0].encode())
        for spelling, replacement in utf16_variants(value, names[0]):
            self.wide.add(spelling, replacement)
        self.encoded.add(raw_bytes(value))
        self._everywhere.add(value)
        if late and self.notary:
            for form in {value} if placeholders.PLACEHOLDER.fullmatch(partly) else {value, partly}:
                self.notary.scrub_earlier(form, names[0])

    def fit(self, replacement: bytes, length: int) -> bytes:
        """A stand-in of this length. On replay it is a secret like any other, and so matches as its placeholder."""
        name = replacement.decode(errors="replace")
        if self.notary:
            self.notary.remember(fitted_setup(name, length))
        return same_length_placeholder(name, length).encode()

    def around_known(self, value: str) -> str:
        """For a credential that is built around a known one, as it will be around its placeholder on replay."""

        def hide(part: re.Match[str]) -> str:
            is_secret = not part[0].startswith(MARK) and is_distinctive(part[0])
            return placeholders.for_literal(part[0], guessable=len(part[0]) < _SHORT) if is_secret else part[0]

        return re.sub(rf"{placeholders.PLACEHOLDER.pattern}|(?:(?!{MARK})[\w+/-])+", hide, self.scrub_text(value))

    def adopt(self, value: str, placeholder: str) -> None:
        self.learn(value, placeholder, everywhere=True)

    def scrub_text(self, text: str) -> str:
        """Replace the secrets that are already known."""
        data = text.encode(errors="surrogatepass")
        edits = self.literals.find(data)
        return apply_edits(data, without_overlaps(edits)).decode(errors="surrogatepass") if edits else text
