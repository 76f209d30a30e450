"""Secrets of which a tape holds only a fingerprint, by which a replay can tell them in a request."""

import re
from collections.abc import Iterable
from itertools import chain, combinations, islice

from softprobe_otel.redaction import placeholders
from softprobe_otel.redaction.known import KnownSecrets
from softprobe_otel.tape.format import Setup

_LITERAL_SLOT = re.compile(r"redact text \d{1,3}")
_MOST_COMBINED = 5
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


def text_slot(value: str) -> str:
    """Return the slot that lists the placeholders which stood for this value, or one in 4,096 others, in text."""
    return "in text " + placeholders.for_literal(value, guessable=True).strip("_")[-3:]


def recognise(known: KnownSecrets, request: bytes) -> list[dict[str, str]]:
    """Return each way to take words of a request for secrets whose fingerprints are on the tape, the likeliest first.

    Each way maps words to their placeholders.
    """
    on_tape = known.on_tape | (known.older.placeholders if known.older else set())
    slots = known.recorded.credentials
    if not any("_literal_" in name for name in on_tape) and not any(slot.startswith("in text ") for slot in slots):
        return []
    text = request.decode()
    plain = re.sub(r"\\[nrt]", " ", text)
    words = {*re.findall(r"[\w.~+/=-]{6,}", plain), *re.findall(r"[\w-]{6,}", plain)}
    for slot in filter(_LITERAL_SLOT.fullmatch, slots):
        length = int(slot.rpartition(" ")[2])
        words.update(text[at : at + length] for at in range(len(text) - length))
    for word in re.findall(r"""[^\s"'\\]{6,}""", plain):
        words |= {word, word.strip(".,"), word.strip(".,:;?!()[]`")}
    sure, likely = {}, {}
    for word in sorted(words - known.names.keys()):
        if (name := placeholders.for_literal(word, guessable=False)) in on_tape:
            sure[word] = name
        elif (name := placeholders.for_literal(word, guessable=True)) in on_tape:
            likely[word] = name
        elif names := slots.get(text_slot(word)):
            likely[word] = names[0]
    for word, name in sure.items():  # no coincidence, so a miss must not show it
        known.adopt(word, name)
    # A short fingerprint also fits other words by chance.
    subsets = (subset for size in range(len(likely), -1, -1) for subset in combinations(likely.items(), size))
    singly = ([pair] for pair in likely.items())
    chosen = subsets if len(likely) <= _MOST_COMBINED else chain([list(likely.items())], islice(singly, 32), [[]])
    return [way for pairs in chosen if (way := sure | dict(pairs))]
