"""Secrets of which a tape holds only a fingerprint, by which a replay can tell them in a request."""

import re
from collections.abc import Iterable

from softprobe_otel.redaction import placeholders
from softprobe_otel.redaction.known import KnownSecrets
from softprobe_otel.tape.format import Setup

_LITERAL_SLOT = re.compile(r"redact text \d{1,3}")
_PLAIN_ALTERNATIVES = re.compile(r"(?:[^\\^$*+?()\[\]{}]|\\[\Wb])+")


def remember_redact(setup: Setup, fields: Iterable[str]) -> None:
    """Put `redact` on a tape. A text:REGEX that spells out its secret leaves only a fingerprint."""
    for field in fields:
        pattern = field.removeprefix("text:")
        if field == pattern or not _PLAIN_ALTERNATIVES.fullmatch(pattern):
            setup.redact.append(field)
            continue
        for escaped in re.split(r"(?<!\\)\|", pattern.replace("\\b", "")):
            secret = re.sub(r"\\(\W)", r"\1", escaped)
            placeholder = placeholders.for_literal(secret, guessable=False)
            setup.absorb(Setup(credentials={f"redact text {len(secret)}": [placeholder]}))


def recognise(known: KnownSecrets, request: bytes) -> dict[str, str]:
    """Return the words of a request whose fingerprints are on the tape, each with its placeholder."""
    if not any("_literal_" in name for name in known.on_tape):
        return {}
    text = request.decode()
    words = {*re.findall(r"[\w.~+/=-]{6,}", text), *re.findall(r"[\w-]{6,}", text)}
    for slot in filter(_LITERAL_SLOT.fullmatch, known.recorded.credentials):
        length = int(slot.rpartition(" ")[2])
        words.update(text[at : at + length] for at in range(len(text) - length))
    words |= {word.strip(".,") for word in re.findall(r"""[^\s"'\\]{6,}""", text)}
    found = {
        word: name
        for word in words - known.names.keys()
        for name in (placeholders.for_literal(word, guessable=guessable) for guessable in (False, True))
        if name in known.on_tape
    }
    for word, name in found.items():
        if name == placeholders.for_literal(word, guessable=False):  # no coincidence, so a miss must not show it
            known.adopt(word, name)
    return found
