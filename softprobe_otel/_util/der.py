"""The little of ASN.1 DER and PEM that it takes to read a certificate's names and to write a key."""

import base64
import re
from collections.abc import Iterator

INTEGER, OCTETS, OID, SEQUENCE = 0x02, 0x04, 0x06, 0x30


def items(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the tag and content of each value at the top level of `data`."""
    at = 0
    while at + 2 <= len(data):
        tag, size, at = data[at], data[at + 1], at + 2
        if size & 0x80:
            size, at = int.from_bytes(data[at : at + (size & 0x7F)]), at + (size & 0x7F)
        yield tag, data[at : at + size]
        at += size


def contents(data: bytes) -> list[bytes]:
    """Return the content of each value at the top level of `data`."""
    return [content for _, content in items(data)]


def encode(tag: int, *parts: bytes) -> bytes:
    """Return one value, of less than 64 KiB."""
    content = b"".join(parts)
    size = len(content).to_bytes(1 if len(content) < 256 else 2)
    return bytes([tag] if len(content) < 128 else [tag, 0x80 | len(size)]) + size + content


def signed_bytes(number: int) -> bytes:
    """Return a number that is not negative in two's complement, as DER and SSH write it."""
    return number.to_bytes(number.bit_length() // 8 + 1)


def integer(number: int) -> bytes:
    """Return an INTEGER."""
    return encode(INTEGER, signed_bytes(number))


def from_pem(text: str, label: str) -> bytes | None:
    """Return the content of the first PEM block with this label. Its line breaks may be escaped."""
    block = re.search(rf"-----BEGIN {label}-----([\w\s+/=\\]+)-----END", text)
    try:
        return base64.b64decode(re.sub(r"\\+[nr]", "", block[1])) if block else None
    except ValueError:
        return None


def to_pem(content: bytes, label: str) -> str:
    """Return a PEM block, with no line break after it."""
    lines = re.findall(".{1,64}", base64.b64encode(content).decode())
    return "\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----"])
