"""Known secrets inside base64 and hex. What is left still decodes."""

import base64
import re
from collections.abc import Callable, Iterator

from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.replacements import Edit, Searcher, apply_edits, without_overlaps

Fit = Callable[[bytes, int], bytes]  # a replacement and a length, to a stand-in of that length

_SHORTEST_KEY = 26
LONGEST_CORE = 40  # characters that are searched for; less than a line, so at most one half is broken
_IN_WORD = bytes(b"a"[0] if re.match(rb"[\w+/\\\r\n-]", bytes([byte])) else b" "[0] for byte in range(256))
_LINE_BREAK = rb"(?:\\r|\r)?(?:\\n|\n)"
_LETTER = rb"(?:[\w+/-]|\\/)"
_RUN = re.compile(rb"((?:%b{56,}+%b)*%b++)(?:=|%%3D){0,2}" % (_LETTER, _LINE_BREAK, _LETTER))
_LETTERS = re.compile(rb"\\[rn]|([\w+/-]+)")
_HEX = re.compile(rb"[0-9a-fA-F]{8,}")
_TO_STANDARD, _TO_URL_SAFE = bytes.maketrans(b"-_", b"+/"), bytes.maketrans(b"+/", b"-_")
_MARK = MARK.encode()
_BACKSLASH = ord("\\")


def _letters(text: bytes) -> bytes:
    if _BACKSLASH in text:
        text = text.replace(b"\\n", b"").replace(b"\\r", b"")
    return text.translate(_TO_STANDARD, b"\\\r\n")


def hints_at(core: bytes) -> set[bytes]:
    """Return pieces of a secret's encoded form, of which one stands in the data in any alphabet and line width."""
    core = core[:LONGEST_CORE]
    halves = core[: len(core) // 2], core[len(core) // 2 :]
    return {form for half in halves for form in (half, half.translate(_TO_URL_SAFE), half.replace(b"/", b"\\/"))}


class EncodedSecrets:
    """Finds known secrets in base64 and hex.

    `cores` finds their encoded forms, and `literals` finds them once a run is decoded.
    """

    def __init__(self, literals: Searcher, cores: Searcher) -> None:
        self._literals = literals
        self._cores = cores
        self._long_word = b"a" * _SHORTEST_KEY  # the shortest that matters, as `_IN_WORD` writes it

    def expect_length(self, plain: int) -> None:
        """Note that a secret may be as short as `plain` bytes."""
        self._long_word = self._long_word[: max(plain * 4 // 3, 8)]

    def long_words(self, data: bytes) -> bytes:
        """Return the parts of the data that are long enough to be an encoded secret. Most data has few, or none."""
        # `find` skips a word's length at a time, where a pattern would look at every byte.
        shape = data.translate(_IN_WORD)
        if (start := shape.find(self._long_word)) < 0:
            return b""
        words = set()
        while start >= 0:
            end = found if (found := shape.find(b" ", start)) >= 0 else len(shape)
            words.add(data[start:end])
            start = shape.find(self._long_word, end)
        return b" ".join(words)

    def find(self, data: bytes, suspects: bytes, fit: Fit | None, settled: list[Edit]) -> Iterator[Edit]:
        """Yield the edits to encoded runs outside `settled`, if the `suspects` among the data have one.

        With `fit`, only the secret's own characters change. Without, its whole run is encoded in one fixed way.
        """
        if not self._cores.replacements or not self._cores.find(_letters(suspects)):
            return
        blanks = [(start, end, b" " * (end - start)) for start, end, _ in without_overlaps(settled)]
        for run in _RUN.finditer(apply_edits(data, blanks)):
            if len(run[1]) < len(self._long_word) or not self._cores.find(letters := _letters(run[1])):
                continue
            yield from self._in_hex(run, fit)
            for lead in range(4):  # the run may begin with other text, such as a path
                usable = letters[lead : len(letters) - ((len(letters) - lead) % 4 == 1)]
                plain = base64.b64decode(usable + b"==")
                edits = without_overlaps(self._literals.find(plain))
                if fit and edits:
                    yield from _in_place(run, lead, plain, [(at, end, fit(new, end - at)) for at, end, new in edits])
                elif not fit and (edits or _MARK in plain):
                    yield *run.span(), letters[:lead] + base64.b64encode(apply_edits(plain, edits))

    def _in_hex(self, run: re.Match[bytes], fit: Fit | None) -> Iterator[Edit]:
        for digits in _HEX.finditer(run.string, *run.span()):
            for start in (digits.start(), digits.start() + 1):  # what stands before may end in a digit
                raw = run.string[start : digits.end() - (digits.end() - start) % 2]
                for at, end, new in self._literals.find(bytes.fromhex(raw.decode())):
                    text = (fit(new, end - at) if fit else new).hex().encode()
                    if text != raw[2 * at : 2 * end].lower():  # a stand-in stands for itself
                        yield start + 2 * at, start + 2 * end, text.upper() if raw.isupper() else text


def _in_place(run: re.Match[bytes], lead: int, plain: bytes, edits: list[Edit]) -> Iterator[Edit]:
    letters = bytes(lead) + base64.b64encode(apply_edits(plain, edits))
    if re.search(rb"[-_]", run[1]):
        letters = letters.translate(_TO_URL_SAFE)
    changed = [(lead + start * 4 // 3, lead + (end * 4 + 2) // 3) for start, end, _ in edits]
    before = 0
    for line in _LETTERS.finditer(run.string, *run.span(1)):
        after, shift = before + len(line[1] or b""), line.start() - before
        for start, end in ((max(start, before), min(end, after)) for start, end in changed):
            if start < end and letters[start:end] != run.string[start + shift : end + shift]:
                yield start + shift, end + shift, letters[start:end]
        before = after
