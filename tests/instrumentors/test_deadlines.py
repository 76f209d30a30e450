"""asyncio's clock stays real on replay, so a deadline from `time.monotonic()` must be moved to it."""

import asyncio
import time

import pytest

import softprobe_otel as sp
from softprobe_instrumentors.clock import sequences

pytestmark = pytest.mark.interpreter

HOUR = 3600


def by_time():
    return time.monotonic()


def by_loop():
    return asyncio.get_running_loop().time()


async def time_left(now):
    loop, left = asyncio.get_running_loop(), []
    async with asyncio.timeout_at(now() + HOUR) as timeout:
        await asyncio.sleep(0)
        left.append(timeout.when() - loop.time())
        timeout.reschedule(now() + HOUR)
        left.append(timeout.when() - loop.time())
    timer = loop.call_at(now() + HOUR, print)
    timer.cancel()
    return [round(seconds / 600) for seconds in (*left, timer.when() - loop.time())]


@pytest.mark.parametrize("days", [-9, 9])
@pytest.mark.parametrize("now", [by_time, by_loop])
def test_a_deadline_is_as_far_off_on_a_machine_with_another_uptime(days, now, tape, monkeypatch):
    with sp.episode(tape):
        assert asyncio.run(time_left(now)) == [6, 6, 6]
    recorded, shift = sequences.ClockSequences.recorded, days * 24 * HOUR * 10**9
    monkeypatch.setattr(
        sequences.ClockSequences, "recorded", lambda *args: [value + shift for value in recorded(*args)]
    )
    with sp.episode(tape):
        assert asyncio.run(time_left(now)) == [6, 6, 6]
