import asyncio
import contextlib
import inspect
import itertools
import pickle
import threading
import typing

import httpx
import pydantic
import pytest

import softprobe_otel as sp
from support.world import token


@sp.tool("crm.search", read_only=True)
def search(query: str, limit: int = 10, *more: str, exact: bool = False, **filters: str) -> str:
    """Find accounts."""
    return token()


def test_every_spelling_of_one_call_matches(tape):
    with sp.episode(tape):
        answer = search("zoe", a="1", b="2")
    for call in (lambda: search(query="zoe", b="2", a="1"), lambda: search("zoe", 10, exact=False, a="1", b="2")):
        with sp.episode(tape):
            assert call() == answer
    with pytest.raises(sp.ReplayMissError, match="json:limit"), sp.episode(tape):
        search("zoe", 11, a="1", b="2")
    assert sp.load_tape(tape).entries[0].read_only


def test_the_decorator_keeps_what_frameworks_read():
    original = search.__wrapped__
    assert (search.__name__, search.__doc__) == ("search", "Find accounts.")
    assert inspect.signature(search) == inspect.signature(original)
    assert typing.get_type_hints(search) == typing.get_type_hints(original)
    assert pickle.loads(pickle.dumps(search)) is search

    async def waits(account: str): ...

    def counts():
        yield

    async def streams():
        yield

    assert inspect.iscoroutinefunction(sp.tool(waits))
    assert inspect.isgeneratorfunction(sp.tool(counts))
    assert inspect.isasyncgenfunction(sp.tool(streams))
    assert pydantic.TypeAdapter(sp.tool(waits)).json_schema() == pydantic.TypeAdapter(waits).json_schema()


def test_a_wrong_call_raises_pythons_own_error_and_is_not_taped(tape):
    with sp.episode(tape), pytest.raises(TypeError, match=r"search\(\) missing 1 required"):
        search()
    assert sp.load_tape(tape).entries == []


def test_methods_are_matched_by_which_object_they_belong_to(tape):
    class Crm:
        def __init__(self, region):
            self.region, self.calls, self.lock = region, 0, threading.Lock()

        @sp.tool
        def balance(self):
            self.calls += 1
            return token()

        @sp.tool
        @classmethod
        def version(cls):
            return token()

        @staticmethod
        @sp.tool
        def ping():
            return token()

    with sp.episode(tape):
        eu, us = Crm("eu"), Crm("us")
        recorded = [eu.balance(), eu.balance(), us.balance(), Crm.version(), eu.ping()]
    with sp.episode(tape, strict=True):
        eu, us = Crm("eu"), Crm("us")
        last = us.balance()
        assert [eu.balance(), eu.balance(), last, eu.version(), Crm.ping()] == recorded
    assert (eu.calls, us.calls, sp.load_tape(tape).entries[0].operation) == (2, 1, "Crm.balance")


def test_the_outermost_wrapper_owns_the_call(world, round_trip, tape):
    @sp.tool
    def outer():
        worker = threading.Thread(target=httpx.get, args=[world.url])
        worker.start()
        worker.join()
        return search("inner"), httpx.get(world.url).text, sp.get_episode_context().mode

    recorded, replayed = round_trip(outer)
    assert replayed == recorded
    assert [entry.operation for entry in sp.load_tape(tape).entries] == ["outer"]


@pytest.mark.parametrize(
    ("wrap", "more", "category"),
    [
        (sp.wrap_tool_call, {}, "TOOL_CALL"),
        (sp.wrap_http_client, {}, "HTTP_CLIENT"),
        (sp.wrap_mcp_call, {}, "MCP_CALL"),
        (sp.wrap_child_process, {}, "CHILD_PROCESS"),
        (sp.wrap_fs, {"path": "notes.txt"}, "FILESYSTEM"),
    ],
)
def test_wrap_functions_take_plain_and_async_functions(wrap, more, category, round_trip, tape):
    async def later():
        return token()

    async def agent():
        return [
            wrap(operation="plain", args=[1], fn=token, **more),
            await wrap(operation="coroutine function", fn=later, **more),
            await wrap(operation="lambda", args={"n": 1}, fn=lambda: later(), **more),  # noqa: PLW0108
        ]

    assert len(set(asyncio.run(agent()))) == 3
    recorded, replayed = round_trip(lambda: asyncio.run(agent()))
    assert replayed == recorded
    assert [entry.category for entry in sp.load_tape(tape).entries] == [category] * 3


def test_a_cancelled_call_is_cancelled_again(round_trip):
    @sp.tool
    async def slow():
        await asyncio.Event().wait()

    async def agent():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow(), 0.02)
        return search("next")

    recorded, replayed = round_trip(lambda: asyncio.run(agent()))
    assert replayed == recorded


@sp.tool
def rows():
    while True:
        yield token(), search("inside")


@pytest.mark.slow
def test_a_generator_flows_lazily_and_may_be_left_early(round_trip, tape):
    recorded, replayed = round_trip(lambda: [(row, search("between")) for row in itertools.islice(rows(), 3)])
    assert replayed == recorded
    assert [entry.operation for entry in sp.load_tape(tape).entries] == ["rows", *["crm.search"] * 3]
    with pytest.raises(sp.ReplayMissError, match="stopped reading here"), sp.episode(tape):
        list(itertools.islice(rows(), 4))


def test_a_generator_still_open_at_the_end_is_taped(round_trip):
    generators = []
    recorded, replayed = round_trip(lambda: generators.append(rows()) or next(generators[-1]))
    assert replayed == recorded


def test_send_throw_return_and_errors(round_trip, tape):
    @sp.tool
    def dialogue(fail):
        heard = yield token()
        try:
            yield heard * 2
        except KeyError:
            yield "caught"
        if fail:
            raise OSError(5, "cut")
        return token()

    def talk(fail=False, say=21):
        generator = dialogue(fail)
        said = [next(generator), generator.send(say), generator.throw(KeyError())]
        with pytest.raises((StopIteration, OSError)) as raised:
            next(generator)
        return *said, repr(raised.value)

    recorded, replayed = round_trip(lambda: (talk(), talk(fail=True)))
    assert replayed == recorded
    assert recorded[1][1:] == (42, "caught", "OSError(5, 'cut')")
    with pytest.raises(sp.ReplayMissError, match="is now given"), sp.episode(tape):
        talk(say=1)


def test_a_context_manager_passes_on_the_programs_own_exception(round_trip):
    @contextlib.contextmanager
    @sp.tool
    def transaction():
        yield token()

    def agent():
        error = KeyError()
        with pytest.raises(KeyError) as raised, transaction() as name:
            raise error
        return name, raised.value is error

    recorded, replayed = round_trip(agent)
    assert replayed == recorded == (recorded[0], True)


def test_async_generators(round_trip):
    closed = []

    @sp.tool
    async def events(count):
        try:
            for _ in range(count):
                yield token()
        finally:
            closed.append(count)

    async def agent():
        async with contextlib.aclosing(events(99)) as endless:
            first = await anext(endless)
        wrapped = sp.wrap_tool_call(operation="wrapped", fn=lambda: events(1))
        return first, [event async for event in events(2)], [event async for event in wrapped]

    recorded, replayed = round_trip(lambda: asyncio.run(agent()))
    assert replayed == recorded
    assert closed == [99, 2, 1]


def test_an_answer_for_what_the_object_has_since_become_is_pointed_out(tape):
    class Crm:
        def __init__(self):
            self.name = "eu"

        @sp.tool
        def balance(self):
            return token()

    def notes_after_moving_to(name):
        with sp.episode(tape, instrument=False) as episode:
            (crm := Crm()).balance()
            crm.name = name
            crm.balance()
        return episode.notes

    assert notes_after_moving_to("us") == notes_after_moving_to("us") == []
    assert notes_after_moving_to("eu") == ["recorded for another value of self.name: Crm.balance"]
