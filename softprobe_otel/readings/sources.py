"""The kinds of reading, and how a run of each is encoded on a tape."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct

from softprobe_otel.readings.callers import CallerKind
from softprobe_otel.readings.zone import Zone
from softprobe_otel.tape.format import Category

WALL = "wall"
_SHORT = 100_000_000


class Source(Struct, eq=False):
    """A function whose results are taped, such as `time.time`, and how its values are written."""

    operation: str
    needs: CallerKind

    category: ClassVar[Category] = Category.RANDOM

    def encode(self, values: Sequence[Any]) -> str:
        """Return the values as words with spaces between them. Two results can be joined with a space."""
        raise NotImplementedError

    def parse(self, words: list[str]) -> list[Any]:
        """Return the values of encoded words. Raises ValueError."""
        raise NotImplementedError

    def about(self, zone: Zone) -> dict[str, Any]:
        """Return what a reader of the tape must know besides the values."""
        return {}


class Clock(Source):
    """A clock whose values are whole ticks."""

    timeline: str  # clocks that tell the same time share one
    ticks_per_second: int = 10**9

    category: ClassVar[Category] = Category.CLOCK

    def encode(self, values: Sequence[int]) -> str:
        """Write the first value whole, and each other as the step from the one before."""
        steps = list(map(operator.sub, values[1:], values))
        # Digits are grouped so that no `redact` pattern for card or phone numbers takes them for one.
        encoded = map(str, steps) if max(map(abs, steps), default=0) < _SHORT else map("{:_}".format, steps)
        return " ".join([f"@{values[0]:_}", *encoded])

    def about(self, zone: Zone) -> dict[str, Any]:
        """Return the clock's rate, and for the wall clock the time zone."""
        return {"ticks_per_second": self.ticks_per_second} | ({"zone": zone} if self.timeline == WALL else {})

    def parse(self, words: list[str]) -> list[int]:
        """Return the ticks that encoded steps stand for."""
        values: list[int] = []
        for run in filter(None, " ".join(words).split("@")):
            values += itertools.accumulate(map(int, run.split()))
        return values


class Numbers(Source):
    """Whole numbers that are not negative, in hexadecimal: a decimal one may have 4,300 digits at most."""

    def encode(self, values: Sequence[int]) -> str:
        """Write each number in hexadecimal."""
        return " ".join(map("{:_x}".format, values))

    def parse(self, words: list[str]) -> list[int]:
        """Read hexadecimal numbers."""
        return [abs(int(word, 16)) for word in words]


class Names(Source):
    """Words of a known form. Nothing else is served, so a tape cannot put `../` in a temporary name."""

    form: str

    def encode(self, values: Sequence[str]) -> str:
        """Write the words as they are."""
        return " ".join(values)

    def parse(self, words: list[str]) -> list[str | None]:
        """Return the words, with None for one that does not have the form."""
        # None stands where redaction has replaced a word.
        has_form = re.compile(self.form).fullmatch
        return [word if has_form(word) else None for word in words]
