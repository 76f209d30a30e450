"""Small helpers for what goes to a terminal."""

import itertools
import operator
import os
import re
from collections.abc import Sequence
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# The same in UTF-8. Each begins with a literal, to which the engine skips quickly.
_CONTROLS_IN_JSON = [*map(re.compile, (rb"\x7f", rb"\xc2[\x80-\x9f]", rb"\xe2(?:\x80[\xaa-\xae]|\x81[\xa6-\xa9])"))]


def inert(text: str) -> str:
    """Escape control characters, so that text cannot move the cursor, recolour the screen or reverse what follows."""
    return _CONTROL.sub(lambda control: control[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def inert_json(encoded: bytes) -> bytes:
    """Escape the control characters that JSON allows unescaped. The value stays the same."""
    for control in _CONTROLS_IN_JSON:
        encoded = control.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), encoded)
    return encoded


def counted(number: int, one: str, many: str = "") -> str:
    """Format a number with its noun, as in "1 entry" or "2,000 entries"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def first_of(names: Sequence[str], most: int) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def short_path(path: Path) -> str:
    """Return the path relative to the working directory, if it lies inside it."""
    return os.fspath(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def duration(seconds: float) -> str:
    """Format seconds as "250 ms" or "1.5 s"."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def around_difference(texts: Sequence[str], width: int) -> list[str]:
    """Cut each text down to `width` characters around the first place where the texts differ."""
    if max(map(len, texts)) <= width:
        return list(texts)
    equal = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, *texts))) if len(texts) == 2 else 0
    start = max(equal - width // 4, 0)
    return ["…" * bool(start) + text[start : start + width] + "…" * (len(text) > start + width) for text in texts]
