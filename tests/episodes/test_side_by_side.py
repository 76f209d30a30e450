"""Episodes that are open at once in one context."""

import asyncio
import contextlib
import contextvars
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given, settings, strategies as st

import softprobe_otel as sp


def status(answer=None):
    return sp.wrap_tool_call(operation="status", fn=lambda: answer or pytest.fail("it ran live"))


def recorded(*answers):
    tapes = [sp.empty_tape() for _ in answers]
    for tape, answer in zip(tapes, answers, strict=True):
        with sp.episode(tape, instrument=False):
            status(answer)
    return tapes


def in_generator(tape):
    with sp.episode(tape) as episode:
        yield episode


class Environment:
    def __init__(self, tape):
        self.scope = sp.episode(tape)

    def __enter__(self):
        return self.scope.__enter__()

    def __exit__(self, *error):
        self.scope.__exit__(*error)


def by_generator(stack, tape):
    stack.callback(list, generator := in_generator(tape))
    return next(generator)


OPENERS = {
    "exit stack": lambda stack, tape: stack.enter_context(sp.episode(tape)),
    "own class": lambda stack, tape: stack.enter_context(Environment(tape)),
    "contextmanager": lambda stack, tape: stack.enter_context(contextlib.contextmanager(in_generator)(tape)),
    "generator": by_generator,
}


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_a_call_goes_to_the_activated_episode_and_is_otherwise_refused(opener):
    tapes = recorded("lost", "delivered")
    with contextlib.ExitStack() as stack:
        episodes, seen = [opener(stack, tape) for tape in tapes], []
        time.time()  # the code that steps them may read the clock
        for episode in episodes:
            with episode.activate():
                seen.append(status())
    assert seen == ["lost", "delivered"]
    with pytest.raises(sp.ReplayMissError, match="side by side"), contextlib.ExitStack() as stack:
        for tape in tapes:
            opener(stack, tape)
        with contextlib.suppress(sp.ReplayMissError):
            seen.append(status())
    assert len(seen) == 2


def test_an_ambiguous_call_runs_and_fails_the_recordings():
    with pytest.raises(sp.RecordingError, match="activate"), contextlib.ExitStack() as stack:
        for _ in "ab":
            stack.enter_context(sp.episode(sp.empty_tape()))
        answer = status("live")
    assert answer == "live"


@settings(max_examples=20)
@given(st.permutations(range(3)), st.permutations(range(3)), st.booleans())
def test_any_order_of_stepping_and_closing_leaves_the_context_as_it_was(stepping, closing, is_enclosed):
    *tapes, around = recorded("0", "1", "2", "around")
    with sp.episode(around, instrument=False) if is_enclosed else contextlib.nullcontext():
        scopes = [sp.episode(tape, instrument=False) for tape in tapes]
        episodes = list(map(type(scopes[0]).__enter__, scopes))
        for number in stepping:
            with episodes[number].activate():
                assert status() == str(number)
        for number in closing:
            if number == closing[-1]:
                assert sp.get_episode_context() is episodes[number]
            scopes[number].__exit__(None, None, None)
        assert status("live") == ("around" if is_enclosed else "live")
    assert status("live") == "live"


def test_requests_awaits_and_threads_follow_the_activated_episode(world):
    tapes = [sp.empty_tape(), sp.empty_tape()]

    async def step_both():
        async with contextlib.AsyncExitStack() as stack, httpx.AsyncClient(verify=False) as client:
            seen = []
            for episode in [await stack.enter_async_context(sp.episode(tape)) for tape in tapes]:
                with episode.activate(), ThreadPoolExecutor(1) as pool:
                    seen += [
                        (await client.get(world.url)).text,
                        pool.submit(httpx.get, world.url, verify=False).result().text,
                    ]
            return seen

    first = asyncio.run(step_both())
    with world.unreached():
        assert asyncio.run(step_both()) == first
    assert len(set(first)) == 4


def test_nesting_is_not_ambiguous():
    outer, inner, deeper = recorded("outer", "inner", "deeper")
    managed = contextlib.contextmanager(in_generator)
    with managed(outer):
        with managed(inner):
            assert status() == "inner"
        assert status() == "outer"

    def per_request():
        with contextlib.ExitStack() as stack:
            stack.enter_context(sp.episode(deeper))
            return status()

    with contextlib.ExitStack() as stack:
        stack.enter_context(sp.episode(outer))
        with sp.episode(inner):
            assert status() == "inner"
        assert contextvars.copy_context().run(per_request) == "deeper"
        assert status() == "outer"


@pytest.fixture
def two_fixtures(one_fixture):
    yield from in_generator(recorded("inner")[0])


@pytest.fixture
def one_fixture():
    yield from in_generator(recorded("outer")[0])


def test_fixtures_nest(two_fixtures):
    assert status() == "inner"


def test_an_episode_that_has_ended_cannot_be_activated():
    with sp.episode(sp.empty_tape(), instrument=False) as episode:
        pass
    with pytest.raises(sp.UsageError, match="has ended"), episode.activate():
        pass
