"""The forms that one secret takes in data."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus


def raw_bytes(value: str) -> bytes:
    """Encode text as UTF-8, lone surrogates included."""
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return value.encode(errors="surrogatepass")


def encoded_variants(value: str) -> set[bytes]:
    """Return a value as it is, and escaped for JSON, JSON within JSON, Python, a URL, markup or a shell."""
    raw = raw_bytes(value)
    if uuid := re.fullmatch(r"(\w{8})(\w{4})(4\w{3})([89ab]\w{3})(\w{12})", value):  # its draw is taped with dashes
        return {raw, "-".join(uuid.groups()).encode()}
    if re.fullmatch(r"[A-Za-z0-9_.-]*", value):
        return {raw}
    in_json, in_url = json.dumps(value)[1:-1], quote(raw, safe="")
    texts = {value, in_json, json.dumps(value, ensure_ascii=False)[1:-1], repr(value)[1:-1], repr(raw)[2:-1]}
    texts |= {raw.decode("latin-1"), html.escape(value), html.escape(value, quote=False), value.replace("'", "'\"'\"'")}
    forms = texts | {json.dumps(text, ensure_ascii=only)[1:-1] for text in texts for only in (True, False)}
    forms |= {
        in_json.replace("/", "\\/"),
        re.sub("[<>&]", lambda sign: f"\\u{ord(sign[0]):04x}", in_json),  # as Go writes JSON
        re.sub("[<>&+'`]", lambda sign: f"\\u{ord(sign[0]):04X}", in_json),  # as .NET does
        quote(raw),
        quote_plus(raw),
        in_url,
        quote(in_url),
        quote(raw, safe="!*'()"),  # as JavaScript writes a URL
        re.sub("%..", lambda escape: escape[0].lower(), in_url),
    }
    return set(map(raw_bytes, forms))


def utf16_variants(value: str, placeholder: str) -> Iterator[tuple[bytes, bytes]]:
    """Yield a value and its placeholder in UTF-16. Without its outer zero, ASCII is the same in both byte orders."""
    if value.isascii():
        for zero in ("\0", "\\u0000"):
            yield zero.join(value).encode(), zero.join(placeholder).encode()
    else:
        for order in ("utf-16-le", "utf-16-be"):
            yield value.encode(order, "surrogatepass"), placeholder.encode(order)


def encoded_cores(raw: bytes) -> Iterator[bytes]:
    """Yield the characters that these bytes alone decide: in hex, and at each of their three offsets in base64."""
    yield from {raw.hex().encode(), raw.hex().upper().encode()}
    for offset in range(3):
        yield base64.b64encode(bytes(offset) + raw)[(offset * 4 + 2) // 3 : (offset + len(raw)) * 4 // 3]


def same_length_placeholder(placeholder: str, length: int) -> str:
    """Return the form that a placeholder takes where a secret's length must be kept."""
    prefix = "secret_" if length >= 16 else "s_"
    return (prefix + hashlib.shake_128(f"{length} {placeholder}".encode()).hexdigest(length // 2))[:length]
