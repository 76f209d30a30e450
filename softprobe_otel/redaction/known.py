"""The values that one process knows to be secrets, in every form that is searched for."""

from __future__ import annotations

import re
from typing import Protocol

from softprobe_otel.redaction import placeholders, stand_ins
from softprobe_otel.redaction.encoded import LONGEST_CORE, EncodedSecrets, Fit, hints_at
from softprobe_otel.redaction.encoded_variants import (
    encoded_cores,
    encoded_variants,
    raw_bytes,
    same_length_placeholder,
    utf16_variants,
)
from softprobe_otel.redaction.older_tapes import RULES_VERSION, OlderTape
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.replacements import Edit, Literals, apply_edits, without_overlaps
from softprobe_otel.redaction.values import is_distinctive
from softprobe_otel.tape.format import KEY_VERSION, Setup

_SAME_LENGTH_SLOT = re.compile(r"fitted (\d{1,4})")
_SHORT = 10
_AROUND = 64


class SecretSink(Protocol):
    """Receives the secrets that a recording learns."""

    def remember(self, more: Setup) -> None:
        """Put this on the tape."""

    def shared_placeholder(self, value: str, *, issued_as: str | None) -> str | None:
        """The placeholder that any process has issued for `value`. With `issued_as`, issue one if none has."""

    def scrub_earlier(self, value: str, placeholder: str) -> None:
        """Entries that are already written may hold this secret."""


def same_length_setup(placeholder: str, length: int) -> Setup:
    """Return the setup line which says that a placeholder also has a stand-in of this length."""
    return Setup(credentials={f"fitted {length}": [placeholder]})


class KnownSecrets:
    """The secrets that a process has met, and their placeholders.

    `recorded` is the setup of the tape being replayed; `sink` is given while recording.
    """

    def __init__(self, recorded: Setup, sink: SecretSink | None, older: OlderTape | None = None) -> None:
        self.literals = Literals(_SHORT)
        self._hints = Literals()  # pieces of their encoded forms
        self._cores = Literals()
        self.encoded = EncodedSecrets(self.literals, self._cores)
        self.recorded = recorded
        self.on_tape = {*recorded.environment.values()}.union(*recorded.credentials.values())
        self.sink = sink
        self.shapes = stand_ins.shapes_of(recorded)
        self.key_version = KEY_VERSION if recorded == Setup() else recorded.key_version
        self.older = older  # the tape being replayed, if it was recorded under other rules
        self.rules_version = recorded.redaction_rules if older else RULES_VERSION
        self.names: dict[str, list[str]] = {}  # value: its placeholders; two variables may hold one value
        self._everywhere: set[str] = set()
        if self.on_tape:
            # A program that is given a placeholder encodes that instead, and its request must come out the same.
            self._expect_encoded(MARK.encode(), min(map(len, self.on_tape)))
        for slot, names in recorded.credentials.items():
            for name in names if (length := _SAME_LENGTH_SLOT.fullmatch(slot)) else ():
                stand_in = same_length_placeholder(name, int(length[1] if length else 0))
                self.adopt(stand_ins.register(stand_in, name), name)

    def learn(self, value: str, placeholder: str, *, everywhere: bool, late: bool = False) -> None:
        """Give a value a placeholder.

        With `everywhere` it is replaced wherever it appears, and with `late` in earlier entries too.
        """
        names = self.names.setdefault(value, [])
        if placeholder not in names:
            names.append(placeholder)
            stand_ins.note_secret(self, value, placeholder)
        if self.older and value.isalpha() and len(value) < 16:  # which earlier rules took for a plain word
            everywhere = everywhere and not self.older.holds(value)
        elif self.older and not everywhere and len(value) >= 8 and not value.isdigit():
            everywhere = not self.older.holds(value)
        if not everywhere or value in self._everywhere:
            return
        partly = self.scrub_text(value)  # a shorter secret within it is gone from earlier entries already
        for variant in encoded_variants(value):
            self.literals.add(variant, names[0].encode())
        for variant, replacement in utf16_variants(value, names[0]):
            self.literals.add(variant, replacement)
        self._expect_encoded(raw := raw_bytes(value), len(raw))
        self._everywhere.add(value)
        if late and self.sink:
            for form in {value} if placeholders.PLACEHOLDER.fullmatch(partly) else {value, partly}:
                self.sink.scrub_earlier(form, names[0])

    def _expect_encoded(self, part: bytes, whole_length: int) -> None:
        for core in encoded_cores(part):
            self._cores.add(core[:LONGEST_CORE], b"")
            for hint in hints_at(core):
                self._hints.add(hint, b"")
        self.encoded.expect_length(whole_length)

    def find(self, data: bytes, fit: Fit | None, settled: list[Edit]) -> list[Edit]:
        """Return the edits for the known secrets in any form. Base64 and hex within `settled` are passed over."""
        edits = self.literals.find(data)
        if hints := self._hints.find(data):
            near = without_overlaps([(max(start - _AROUND, 0), end + _AROUND, b"") for start, end, _ in hints])
            suspects = b" ".join(data[start:end] for start, end, _ in near)
            edits += self.encoded.find(data, suspects, fit, settled + edits)
        return edits

    def is_open(self, value: str) -> bool:
        """Return whether an older tape holds the value as it is, so that a replay must not replace it."""
        return self.older is not None and self.older.as_recorded(value) == value

    def fit(self, replacement: bytes, length: int) -> bytes:
        """Return a stand-in of this length. Sent on replay, it matches as its placeholder."""
        name = replacement.decode(errors="replace")
        if self.sink:
            self.sink.remember(same_length_setup(name, length))
        return same_length_placeholder(name, length).encode()

    def around_known(self, value: str) -> str:
        """Return the placeholders for a credential that contains a known one, so that replay builds the same."""

        def hide(part: re.Match[str]) -> str:
            is_secret = not part[0].startswith(MARK) and is_distinctive(part[0])
            return placeholders.for_literal(part[0], guessable=len(part[0]) < _SHORT) if is_secret else part[0]

        return re.sub(rf"{placeholders.PLACEHOLDER.pattern}|(?:(?!{MARK})[\w+/-])+", hide, self.scrub_text(value))

    def adopt(self, value: str, placeholder: str) -> None:
        """Replace `value` with `placeholder` wherever it appears from now on."""
        self.learn(value, placeholder, everywhere=True)

    def scrub_text(self, text: str) -> str:
        """Replace the secrets that are already known."""
        data = text.encode(errors="surrogatepass")
        edits = self.literals.find(data)
        return apply_edits(data, without_overlaps(edits)).decode(errors="surrogatepass") if edits else text
