import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import softprobe_otel as sp
from support.evaluations import request


def taped_states(tape):
    loaded = sp.load_tape(tape)
    return "".join(json.loads(loaded.canonical_request(entry))["params"]["state"] for entry in loaded.entries)


def run(tape, main):
    with sp.episode(evaluation_tape=tape):
        return asyncio.run(main())


async def value_for(state):
    return (await sp.evaluate_async(**request(state))).outcome.value


def test_evaluations_launched_together_stand_in_the_order_asked(tape, model):
    may_end = {state: threading.Event() for state in "abc"}
    model.before = lambda exchange: not may_end[exchange.state].wait(60)
    ended = []

    async def one(state, then):
        value = await value_for(state)
        ended.append(state)
        may_end[then].set()
        return value

    async def main():
        return await asyncio.gather(one("a", "a"), one("b", "a"), one("c", "b"))

    may_end["c"].set()
    recorded = run(tape, main)
    assert (ended, taped_states(tape)) == (["c", "b", "a"], "abc")
    with model.world.unreached():
        assert run(tape, main) == recorded


def test_the_request_and_its_place_are_taken_at_the_call(tape):
    async def main():
        first = sp.evaluate_async(**request(state := ["a"]))
        state[0] = "b"
        await sp.evaluate_async(**request(state))
        await first

    run(tape, main)
    loaded = sp.load_tape(tape)
    assert [json.loads(loaded.canonical_request(one))["params"]["state"] for one in loaded.entries] == [["a"], ["b"]]
    run(tape, main)


@pytest.mark.parametrize("launch", [lambda asked: asked, asyncio.ensure_future])
def test_launching_them_in_another_order_fails(tape, launch):
    async def main(states):
        await asyncio.gather(*[launch(sp.evaluate_async(**request(state))) for state in states], return_exceptions=True)

    run(tape, lambda: main("abc"))
    with pytest.raises(sp.ReplayMissError, match="out of order"):
        run(tape, lambda: main("acb"))


@pytest.mark.parametrize("chains", [("ab", "cd"), ("xab", "xcd")])
def test_tasks_that_ask_one_thing_after_another_replay(tape, chains):
    async def chain(states):
        return [await value_for(state) for state in states]

    async def main():
        return await asyncio.gather(*map(chain, chains))

    recorded = run(tape, main)
    assert taped_states(tape) != "".join(chains)  # which is the order that instant answers would give
    assert run(tape, main) == recorded


def in_threads(tape, states, together):
    with sp.episode(evaluation_tape=tape), ThreadPoolExecutor(len(states) if together else 1) as pool:
        return list(pool.map(lambda state: sp.evaluate(**request(state)).outcome.value, states))


def test_a_thread_that_comes_early_waits_for_its_turn(tape, world):
    recorded = in_threads(tape, "abcd", together=False)
    with world.unreached():
        assert in_threads(tape, "dcba", together=True) == recorded[::-1]


def test_a_turn_that_never_comes_is_a_miss(tape, monkeypatch):
    in_threads(tape, "ab", together=False)
    monkeypatch.setattr("softprobe_otel.evaluation.order.TURN_TIMEOUT_S", 0)
    with pytest.raises(sp.ReplayMissError, match="out of order: record 1 was due, which has a different state"):
        in_threads(tape, "ba", together=False)


def test_a_program_that_cannot_race_does_not_wait(tape, monkeypatch):
    async def main(states):
        return [await value_for(state) for state in states]

    run(tape, lambda: main("ab"))
    monkeypatch.setattr("softprobe_otel.evaluation.order.TURN_TIMEOUT_S", 1000)
    with pytest.raises(sp.ReplayMissError, match="out of order"):
        run(tape, lambda: main("ba"))


def test_nobody_waits_once_the_replay_has_failed(tape, monkeypatch):
    in_threads(tape, "ab", together=False)
    monkeypatch.setattr("softprobe_otel.evaluation.order.TURN_TIMEOUT_S", 1000)
    with pytest.raises(sp.ReplayMissError):
        in_threads(tape, "bx", together=True)
