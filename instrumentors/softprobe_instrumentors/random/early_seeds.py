"""Finds the seed that a generator was given before the episode, where no patch could see it.

Python's generator is the Mersenne Twister, whose seeding and whose refill of its 624 words can both be undone.
"""

import _random
import functools
import itertools
import os
import random
import re
import sys

# A larger one comes from the time or from another draw, and so differs from run to run.
_LARGEST_CHOSEN = 10**8
_WORD, _TOP, _TWIST = 2**32, 2**31, 0x9908B0DF
_AT, _SHIFT = 230, 227  # the first word that one refill leaves readable, with the two before it; 624 - 397


def chosen_seed(generator: random.Random) -> int | None:
    """Return a generator's small whole seed, or None. It must have drawn, but at most some 300 floats."""
    words = _random.Random.getstate(generator)
    before = [_before_refill(words, at) for at in range(_AT - 2, _AT + 1)]
    first, second = (((before[n] + _AT - 2 + n) ^ _mixed(before[n - 1], 1566083941)) % _WORD for n in (1, 2))
    seed = (second - (_unseeded() ^ _mixed(first, 1664525))) % _WORD
    if seed >= _LARGEST_CHOSEN:
        return None
    (again := _random.Random(seed)).random()
    return seed if again.getstate()[:-1] == words[:-1] else None


def is_written_down(seed: int) -> bool:
    """Return whether someone wrote the seed down. A process id or the time's last digits are small too."""
    from softprobe_otel.redaction import is_hard_coded

    given = [*re.findall(r"\w+", " ".join(sys.argv[1:])), *os.environ.values()]
    return str(seed) in given or is_hard_coded(str(seed)) or is_hard_coded(f"{seed:_}")


def _mixed(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor % _WORD


@functools.cache
def _unseeded() -> int:
    *_, word = itertools.accumulate(
        range(1, _AT + 1), lambda last, at: _mixed(last % _WORD, 1812433253) + at, initial=19650218
    )
    return word % _WORD


def _before_refill(words: tuple[int, ...], at: int) -> int:
    def joined(at: int) -> int:
        """The top bit of the old word there, and the rest of the next."""
        twisted = words[at] ^ words[at - _SHIFT]
        return (twisted ^ _TWIST) << 1 | 1 if twisted & _TOP else twisted << 1

    return joined(at) & _TOP | joined(at - 1) & _TOP - 1
