"""Stand-ins that work where a placeholder would not: keys that decode or parse, and tokens that keep their claims.

A tape holds the placeholder, and its shape in `Setup.credentials`. A replay gives the program a value of that shape,
and turns it back into the placeholder wherever the program sends it.
"""

from __future__ import annotations

import functools
import hashlib
import re
import string
from typing import TYPE_CHECKING, Any

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction import jwts, private_keys
from softprobe_otel.redaction.placeholders import MARK, PLACEHOLDER, for_literal
from softprobe_otel.redaction.replacements import Literals
from softprobe_otel.redaction.secret_names import Secrecy, secrecy
from softprobe_otel.tape.format import Setup

if TYPE_CHECKING:
    from softprobe_otel.redaction.known import KnownSecrets

# Each alphabet's characters, how its stand-ins begin, and its zero. Letters and digits are valid in any base64.
_ALPHABETS = {
    "digits": (string.digits, "", "0"),
    "hex": ("0123456789abcdef", "", "0"),
    "HEX": ("0123456789ABCDEF", "", "0"),
    "base32": (string.ascii_uppercase + "234567", "STANDIN", "A"),
    "base64": (string.ascii_letters + string.digits, "StandIn", "A"),
}
_SLOT = "shape "
_WORD_SHAPE = lazy_pattern(rf"({'|'.join(_ALPHABETS)}) ([1-9]\d{{1,3}}) ([0-6])")
_QUERY = r"\??[\w%:.,=&/+-]{1,2048}"
_SAS = lazy_pattern(r"(?=(?:.*[?&])?sv=)(\??s.*)&sig=[^&]+(.*)")
_OTHER_SHAPE = lazy_pattern(rf"bytes [1-9]\d{{1,3}}|jwt {jwts.UNSIGNED}|sas {_QUERY}", re.ASCII)
_WORD = lazy_pattern(r"([\w+/-]{12,4096})(={0,6})", re.ASCII)
_PADDED = lazy_pattern(r"[\w+/-]{22,4096}={1,2}", re.ASCII)
# A program decodes what such a variable holds. An API key it only passes on.
_KEY_MATERIAL = lazy_pattern(r"(?i)crypt|aes|fernet|sign(ing|er)|private|hmac|otp|account_key|storage_key")
_IN_DATA = lazy_pattern(rf"(?:(?<![\w-])({jwts.UNSIGNED})\.)?({PLACEHOLDER.pattern})".encode())
_LOOK_BACK = 4096
_SHORTEST = 10  # a shorter stand-in could occur by chance

_made = Literals()  # every stand-in that this process has made, with its placeholder


def shapes_of(setup: Setup) -> dict[str, str]:
    """Return the shape of each placeholder that has one. One that is malformed is left out."""
    shapes = ((slot.removeprefix(_SLOT), names) for slot, names in setup.credentials.items() if slot.startswith(_SLOT))
    return {
        name: shape
        for shape, names in shapes
        if shape in private_keys.KINDS or _WORD_SHAPE.fullmatch(shape) or _OTHER_SHAPE.fullmatch(shape)
        for name in filter(PLACEHOLDER.fullmatch, names)
    }


def word_shape(value: str) -> str | None:
    """Return the alphabet, length and padding of a key that is one word."""
    if not (word := _WORD.fullmatch(value)):
        return None
    fitting = (name for name, (characters, *_) in _ALPHABETS.items() if not word[1].strip(characters))
    return f"{next(fitting, 'base64')} {len(word[1])} {len(word[2])}"


def note_secret(known: KnownSecrets, value: str, placeholder: str) -> None:
    """Put a secret's shape on the tape, if it has a form that a program may parse."""
    if not known.sink or MARK in value or re.fullmatch(rf"{MARK}(basic_\w*|literal_...)__", placeholder):
        return
    if token := jwts.JWT.fullmatch(value):
        claims = jwts.part_of(value, 1)
        clean = _without_credentials(claims, "", known)
        note_shape(known, placeholder, f"jwt {token[1] if clean == claims else jwts.with_claims(value, clean)}")
    elif re.fullmatch(_QUERY, value) and (sas := _SAS.fullmatch(value)):
        note_shape(known, placeholder, f"sas {sas[1]}{sas[2]}")
    elif private_keys.PEM_KEY.fullmatch(re.sub(r"(\\+[nr]|\s)+\Z", "", value[:16384])):
        note_shape(known, placeholder, private_keys.kind_of(value))
    elif (_PADDED.fullmatch(value) and len(value) % 4 == 0) or (
        placeholder.startswith(f"{MARK}env_") and _KEY_MATERIAL.search(placeholder)
    ):
        note_shape(known, placeholder, word_shape(value))


def note_shape(known: KnownSecrets, placeholder: str, shape: str | None) -> None:
    """Put a placeholder's shape on the tape that is being written."""
    if shape and known.sink and placeholder not in known.shapes and PLACEHOLDER.fullmatch(placeholder):
        known.sink.remember(Setup(credentials={_SLOT + shape: [placeholder]}))


def _without_credentials(claim: Any, name: str, known: KnownSecrets) -> Any:
    if isinstance(claim, dict):
        return {key: _without_credentials(value, key, known) for key, value in claim.items()}
    if isinstance(claim, list):
        return [_without_credentials(value, name, known) for value in claim]
    if not isinstance(claim, str):
        return claim
    if (scrubbed := known.scrub_text(claim)) != claim or (secrecy(name) is Secrecy.NONE and not jwts.JWT.search(claim)):
        return scrubbed
    return for_literal(claim, guessable=len(claim) < 16)


@functools.lru_cache(maxsize=1024)
def stand_in(placeholder: str, shape: str) -> str:
    """Return the value that a replay gives for a placeholder. That of a binary key is in Latin-1."""
    kind, _, details = shape.partition(" ")
    noise = hashlib.shake_128(f"{shape} {placeholder}".encode())
    if kind == "jwt":
        return f"{details}.{_signature(placeholder, details)}"
    if kind == "sas":
        return f"{details}&sig={stand_in(placeholder, 'base64 43 0')}"
    if kind == "bytes":
        register((raw := noise.digest(int(details))).hex(), placeholder)
        return register(raw.decode("latin-1"), placeholder)
    if word := _WORD_SHAPE.fullmatch(shape):
        (characters, start, zero), length = _ALPHABETS[kind], int(word[2])
        filler = "".join(characters[byte % len(characters)] for byte in noise.digest(length))
        # A last character of zero leaves no stray bits, which strict decoders refuse.
        return register((start * (length >= 20) + filler)[: length - 1] + zero, placeholder) + "=" * int(word[3])
    pem, secret = private_keys.make_key(shape, placeholder)
    lines = pem.split("\n")[1:-1]
    register(lines[len(lines) // 2] if len(lines) > 2 else lines[0], placeholder)
    register(f"{secret:x}", placeholder)
    return pem


def _signature(placeholder: str, unsigned: str) -> str:
    return register(jwts.encode(jwts.stand_in_signature(jwts.token_id(placeholder), unsigned)), placeholder)


def register(value: str, placeholder: str) -> str:
    """Have `placeholders_behind` recognise `value`, and return it."""
    if len(value) >= _SHORTEST:
        _made.add(value.encode(), placeholder.encode())
    return value


def placeholders_behind(text: str) -> list[str]:
    """Return the placeholders in `text`, and those of the stand-ins in it."""
    found = _made.find(text.encode(errors="replace"))
    return PLACEHOLDER.findall(text) + [placeholder.decode() for *_, placeholder in found]


def is_made_up(value: str) -> bool:
    """Return whether a variable's value is a placeholder or a stand-in, and so no real credential."""
    return bool(PLACEHOLDER.fullmatch(value) or _made.find(value.encode(errors="replace")))


def expand(known: KnownSecrets, data: bytes) -> bytes:
    """Return recorded data with a working stand-in for each placeholder that has a shape."""
    if not (known.shapes or b"eyJ" in data) or MARK.encode() not in data:
        return data

    def replace(found: re.Match[bytes]) -> bytes:
        placeholder = found[2].decode()
        if unsigned := found[1]:
            known.adopt(signature := _signature(placeholder, unsigned.decode()), placeholder)
            return unsigned + b"." + signature.encode()
        if (shape := known.shapes.get(placeholder)) is None:
            return found[0]
        known.adopt(value := stand_in(placeholder, shape), placeholder)
        if shape not in private_keys.KINDS:
            return value.encode("latin-1")
        line = data[max(found.start() - _LOOK_BACK, 0) : found.start()].rpartition(b"\n")[2]
        return value.encode().replace(b"\n", _line_break(line))

    return _IN_DATA.sub(replace, data)


def _line_break(line: bytes) -> bytes:
    """Return how a line break is written after the start of a line: escaped within a string, or else indented."""
    if quote := re.search(rb'(\\*)"\Z', line):
        return b"\\" * (len(quote[1]) + 1) + b"n"
    if len(re.findall(rb'(?<!\\)"', line)) % 2 or line.endswith((b"\\n", b"=")):
        return b"\\n"
    return b"\n" + (line if line.isspace() else b"")


def with_changed_claims(known: KnownSecrets, token: str, changes: dict[str, Any]) -> str:
    """Return a stand-in token with other values for some claims. Any other token is returned as it is."""
    names = known.names.get(token) or known.names.get(token.rpartition(".")[2])
    if not changes or not names:
        return token
    unsigned = jwts.with_claims(token, jwts.part_of(token, 1) | changes)
    known.adopt(changed := f"{unsigned}.{_signature(names[0], unsigned)}", names[0])
    return changed
