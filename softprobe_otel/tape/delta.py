"""Encodes a payload as pieces of an earlier one plus new bytes, so that a resent history is stored once."""

from collections.abc import Callable, Sequence
from typing import Literal

Step = int | list[int]  # take this many new bytes, or copy [offset, length] from the base

_PROBE = 48
_SHORT = 128
_FIRST_STRIDE = 256
_MOST_KEPT = 4 << 20
_last_compared = [(b"", b"", 0, 0, 0)]


def _narrowed(limit: int, agree: Callable[[int, int], bool]) -> tuple[int, int]:
    """Return a short range that holds the first difference, if any. Bisection leaves the comparing to C."""
    low, high = 0, limit
    while high - low > _SHORT:
        middle = (low + high) // 2 if low else _SHORT  # most pairs part at once
        if agree(low, middle):
            low = middle
        else:
            high = middle
    return low, high


def _differing(left: bytes, right: bytes, order: Literal["big", "little"]) -> int:
    """How many bytes are left from the first difference on: reading forwards if "big", else backwards."""
    return ((int.from_bytes(left, order) ^ int.from_bytes(right, order)).bit_length() + 7) // 8


def common_prefix(left: bytes, right: bytes, left_at: int = 0, right_at: int = 0) -> int:
    """Return the length of the common prefix, from the given offsets.

    The last answer is kept, since the scrubber, the digest and the store each ask about the same two requests.
    """
    last = _last_compared[0]
    if last[0] is left and last[1] is right and last[2:4] == (left_at, right_at):
        return last[4]
    view = memoryview(right)[right_at:]
    low, high = _narrowed(min(len(left) - left_at, len(view)), lambda a, b: left.startswith(view[a:b], left_at + a))
    shared = high - _differing(left[left_at + low : left_at + high], right[right_at + low : right_at + high], "big")
    if len(left) + len(right) <= _MOST_KEPT:
        _last_compared[0] = left, right, left_at, right_at, shared
    return shared


def common_suffix(left: bytes, right: bytes, left_end: int, right_end: int, limit: int) -> int:
    """Return the length of the common suffix that ends at the given offsets, up to `limit`."""
    view = memoryview(right)
    low, high = _narrowed(limit, lambda a, b: left.endswith(view[right_end - b : right_end - a], 0, left_end - a))
    return high - _differing(
        left[left_end - high : left_end - low], right[right_end - high : right_end - low], "little"
    )


def resemblance(base: bytes, data: bytes, least: int = 0) -> int:
    """Estimate how many bytes `data` shares with `base`. An estimate under `least` may be given as 0."""
    middle, edge = len(data) // 3, min(least // 2, _FIRST_STRIDE)
    probe = data[middle : middle + _FIRST_STRIDE]
    if not (base.startswith(data[:edge]) or base.endswith(data[-edge:]) or probe in base):
        return 0
    shared = common_prefix(base, data)
    if shared * 2 < len(base) and probe in base:
        return max(shared, min(len(base), len(data)) // 2)
    return shared + common_suffix(base, data, len(base), len(data), min(len(base), len(data)) - shared)


def make_delta(base: bytes, data: bytes) -> tuple[list[Step], bytes]:
    """Return the steps and new bytes from which `apply_delta` rebuilds `data`."""
    steps: list[Step] = []
    fresh: list[bytes] = []
    done = probe_at = base_done = 0
    stride = _FIRST_STRIDE
    last_probe = len(data) - _PROBE
    while probe_at <= last_probe:
        probe = data[probe_at : probe_at + _PROBE]
        found = base.find(probe, base_done)
        if found < 0 and base_done - done > _FIRST_STRIDE:  # part of the base was skipped, and may have moved here
            found = base.find(probe, 0, base_done + _PROBE)
        length = back = 0
        if found >= 0:
            length = common_prefix(base, data, found, probe_at)
            back = common_suffix(base, data, found, probe_at, min(found, probe_at - done))
        if back + length < _FIRST_STRIDE:
            # Growing strides bound the searches; what a stride jumps over is won back by extending backwards.
            probe_at = last_probe + 1 if probe_at == last_probe else min(probe_at + stride, last_probe)
            stride *= 3
            continue
        if probe_at - back > done:
            fresh.append(data[done : probe_at - back])
            steps.append(len(fresh[-1]))
        steps.append([found - back, back + length])
        done = probe_at = probe_at + length
        base_done, stride = found + length, _FIRST_STRIDE
    if done < len(data):
        fresh.append(data[done:])
        steps.append(len(data) - done)
    return steps, b"".join(fresh)


def delta_size(steps: Sequence[Step]) -> int:
    """Return the size of the payload that these steps build."""
    return sum(step if isinstance(step, int) else step[1] for step in steps)


def apply_delta(base: bytes | bytearray, steps: Sequence[Step], fresh: bytes) -> bytes:
    """Rebuild a payload from its base, its steps and its new bytes."""
    pieces: list[bytes | memoryview] = []
    view, taken = memoryview(base), 0
    for step in steps:
        if isinstance(step, int):
            pieces.append(fresh[taken : taken + step])
            taken += step
        else:
            pieces.append(view[step[0] : step[0] + step[1]])
    return b"".join(pieces)
