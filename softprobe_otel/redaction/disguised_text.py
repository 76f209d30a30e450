"""Text in base64, hex or UTF-16 that has a credential's name in it, such as a file of settings that an API returns."""

import base64
import re
from collections.abc import Callable, Iterator

from softprobe_otel.redaction.encoded_variants import encoded_cores

Decoder = Callable[[bytes], Iterator[bytes]]  # is given the data around a mark, and yields what that may say

_WORDS = b"assword ASSWORD pi_key PI_KEY piKey SECRET ecret_ _secret _TOKEN _token _KEY= Bearer".split()
_RUN = re.compile(rb"(?:[\w+/-]++|\\/|(?<=[\w+/-]{8})(?:\\r|\r)?(?:\\n|\n))+")
_NOT_LETTERS = re.compile(rb"\\[rn]|[\\\r\n]")
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def _from_base64(window: bytes) -> Iterator[bytes]:
    for run in _RUN.findall(window):
        letters = _NOT_LETTERS.sub(b"", run).translate(_TO_STANDARD)
        for lead in range(4) if len(letters) >= 16 else ():  # the window may begin anywhere in a run
            usable = letters[lead : len(letters) - ((len(letters) - lead) % 4 == 1)]
            if any(map((plain := base64.b64decode(usable + b"==")).__contains__, _WORDS)):
                yield plain


def _from_hex(window: bytes) -> Iterator[bytes]:
    for run in re.findall(rb"[0-9a-fA-F]{24,}", window):
        for digits in (run, run[1:]):
            yield bytes.fromhex(digits[: len(digits) // 2 * 2].decode())


def _from_utf16(window: bytes) -> Iterator[bytes]:
    yield window.replace(b"\\u0000", b"").replace(b"\0", b"")


def marks() -> Iterator[tuple[bytes, Decoder]]:
    """Yield each encoded form of the telling words, with the way to decode what lies around it."""
    for word in _WORDS:
        in_hex = {word.hex().encode(), word.hex().upper().encode()}
        for core in encoded_cores(word):
            yield core, _from_hex if core in in_hex else _from_base64
        for zero in (b"\0", b"\\u0000"):
            yield zero.join(bytes([letter]) for letter in word), _from_utf16
