"""What a tool does to its arguments and to `self` is replayed, or the recording fails."""

import array
import asyncio
import collections
import contextlib
import copy
import functools
import heapq
import io
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pydantic
import pytest
from hypothesis import given, strategies as st

import softprobe_otel as sp
from support.programs import tape_bytes

ran = []


def agree(program, **options):
    """Runs `program()` plainly, recorded and replayed. All three must give the same, and no tool run on replay."""
    plain, tape = program(), sp.empty_tape()
    with sp.episode(tape, instrument=False, **options):
        assert program() == plain
    ran.clear()
    with sp.episode(tape, instrument=False, strict=True):
        assert program() == plain
    assert not ran
    return plain


def changed_by(change, *values):
    return sp.wrap_tool_call(operation="change", args=values, fn=lambda: (ran.append(1), change(*values))[1])


@dataclass
class Order:
    lines: list = field(default_factory=list)
    tier: str = ""


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Model(pydantic.BaseModel):
    name: str = ""
    tags: set[str] = set()
    _note: str = ""


def rename(model):
    model.name, model._note = "new", "seen"
    model.tags.add("x")


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ({"id": 1, "old": 2}, lambda order: (order.pop("old"), order.update(tier="gold", id=True))),
        ({"a": 1, "b": 2}, lambda table: table.update(a=table.pop("a"))),
        ({(1, 2): [], "$x": {}}, lambda table: (table[1, 2].append(b"x"), table["$x"].update({"$y": 1}))),
        ([3, 1, 2], list.sort),
        ([1, 5], lambda heap: heapq.heappush(heap, 0)),
        (([], "x"), lambda pair: pair[0].append(Order())),
        ({1, 2}, lambda members: members.symmetric_difference_update({2, (3, 4)})),
        (bytearray(b"abc"), lambda data: data.extend(b"\xff")),
        (collections.deque([1, 2], 2), lambda recent: recent.append(3)),
        (collections.OrderedDict(a=1, b=2), lambda cache: cache.move_to_end("a")),
        (collections.defaultdict(list), lambda groups: groups["new"].append(1)),
        (collections.Counter("aab"), lambda counts: counts.update("bc")),
        (Order(), lambda order: (order.lines.append({"sku": 1}), setattr(order, "tier", "gold"))),
        (Slotted(), lambda slotted: setattr(slotted, "count", 2)),
        (Model(), rename),
    ],
)
def test_an_argument(value, change):
    def program():
        changed_by(lambda one: change(one) and None, argument := copy.deepcopy(value))
        return argument, argument.model_dump(exclude_unset=True) if isinstance(argument, Model) else repr(argument)

    assert agree(program)[1] != repr(value)


def test_objects_stay_the_objects_that_they_were():
    def change(lines, state):
        lines.reverse()
        lines[0]["seen"] = True
        state["last"] = new = {"first": lines[0]}
        state["all"].append(new)
        return new

    def program():
        first, second, state = {"n": 1}, {"n": 2}, {"all": []}
        result = changed_by(change, lines := [first, second], state)
        same = changed_by(lambda given: given, lines)
        return (
            second,
            lines[0] is second,
            result is state["last"] is state["all"][0],
            result["first"] is second,
            same is lines,
        )

    assert agree(program) == ({"n": 2, "seen": True}, True, True, True, True)


trees = st.recursive(
    st.integers(0, 3), lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner)
)


def containers(tree):
    inner = tree.values() if isinstance(tree, dict) else tree
    return [tree, *(one for item in inner if not isinstance(item, int) for one in containers(item))]


@pytest.mark.slow
@given(
    st.lists(trees, max_size=4),
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from("abc"), st.none() | trees), max_size=5),
)
def test_any_edits_to_any_tree(tree, edits):
    def change(root):
        for number, key, new in copy.deepcopy(edits):
            target = (found := containers(root))[number % len(found)]
            if isinstance(target, dict):
                target.pop(key, None) if new is None else target.update({key: new})
            else:
                target.reverse() if new is None else target.insert("abc".index(key), new)

    def program():
        held = containers(root := copy.deepcopy(tree))
        changed_by(change, root)
        return repr(root), [repr(one) for one in held if any(one is kept for kept in containers(root))]

    agree(program)


class Basket:
    def __init__(self):
        self.items = []


class Shop:
    visits = 0

    def __init__(self):
        self.calls, self.basket, self._log, self.results, self.stale = 0, Basket(), [], [], True

    def state(self):
        return self.calls, self.basket.items, self._log, self.results, hasattr(self, "stale")

    def _note(self, text):
        ran.append(1)
        self._log.append(text)

    @sp.tool
    def add(self, item):
        self.calls += 1
        self.basket.items.append(item)
        self._note(item)
        if item == "bad":
            del self.stale
            raise ValueError(item)

    @sp.tool
    async def fetch(self, item, seconds=0):
        self._note(f"begin {item}")
        await asyncio.sleep(seconds)
        self._note(f"end {item}")
        return item

    @sp.tool
    async def fetch_both(self):
        await asyncio.gather(self.fetch("a"), asyncio.to_thread(self._note, "b"))

    @sp.tool
    def pages(self):
        try:
            for page in range(3):
                self._note(page)
                yield page
        finally:
            self._note("closed")

    @sp.tool
    @classmethod
    def visit(cls):
        cls.visits += 1


def test_self_also_when_the_tool_raises():
    def program():
        shop, Shop.visits = Shop(), 0
        shop.add("tea")
        with pytest.raises(ValueError, match="bad"):
            shop.add("bad")
        Shop.visit()
        return shop.state(), Shop.visits

    assert agree(program) == ((2, ["tea", "bad"], ["tea", "bad"], [], False), 1)


@pytest.mark.parametrize("pages", [1, 9])
def test_a_generator_changes_things_step_by_step(pages):
    def program():
        shop, seen = Shop(), []
        with contextlib.closing(shop.pages()) as generator:
            for _ in zip(range(pages), generator, strict=False):
                seen.append(list(shop._log))
                shop._log.append("the program's")
        return seen, shop._log

    assert agree(program)[1][-1] == "closed"


def test_tasks_that_overlap_a_cancellation_and_a_tools_own_tasks():
    async def main():
        shop = Shop()

        async def work(item):
            shop.results.append(await shop.fetch(item))

        await asyncio.gather(work("a"), work("b"))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(shop.fetch("slow", 60), 0.01)
        await shop.fetch_both()
        return shop._log[:5], sorted(shop._log[5:]), shop.results

    assert agree(lambda: asyncio.run(main()))[0] == ["begin a", "begin b", "end a", "end b", "begin slow"]


def test_a_task_that_changes_the_same_list_meanwhile_fails_the_recording():
    async def main():
        shop = Shop()
        task = asyncio.create_task(shop.fetch("a", 0.01))
        await asyncio.sleep(0)
        shop._log.append("the program's")
        return await task

    with (
        pytest.raises(sp.RecordingError, match=r"Shop.fetch and another task both changed self._log"),
        sp.episode(sp.empty_tape()),
    ):
        assert asyncio.run(main()) == "a"


def test_what_another_thread_changes_meanwhile_is_not_the_tools():
    inside, leave = threading.Event(), threading.Event()

    class Slow(Shop):
        @sp.tool
        def wait(self):
            self._note("waited")
            inside.set()
            leave.wait(10)

    def program():
        shop = Slow()
        inside.clear(), leave.clear()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(shop.wait).add_done_callback(lambda _: inside.set())
            inside.wait(10)
            shop.results.append("the program's")
            shop.calls += 1
            leave.set()
        return shop.state()

    assert agree(program) == (1, [], ["waited"], ["the program's"], True)


def test_threads_that_change_one_object_do_so_once_each():
    barrier = threading.Barrier(4)

    class Together(Shop):
        @sp.tool
        def join(self, item):
            barrier.wait(10)
            self._note(item)

    def program():
        shop = Together()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(shop.join, range(4)))
        return sorted(shop._log)

    assert agree(program) == [0, 1, 2, 3]


class Store:
    def __init__(self):
        self._connection, self.samples, self.text = None, array.array("i"), io.StringIO()

    @functools.cached_property
    def lock(self):
        return threading.Lock()

    @sp.tool
    def do(self, what):
        match what:
            case "connect":
                with self.lock:
                    self._connection = threading.local()
            case "public":
                self.lock_of_mine = threading.Lock()
            case "own class":
                self._basket = Basket()
            case "array":
                self.samples.append(1)
            case "file":
                self.text.write("x")
            case "log in":
                self._access_token = "q7Zp" + "w2Lx9Rt4Vb8N"
                self.headers = {"Authorization": "Bearer " + "m3Kd8Fj2Hs6Yq1Tc"}
        return "done"


@pytest.mark.parametrize("what", ["public", "own class", "array", "file"])
def test_a_change_that_cannot_be_taped_fails_the_recording(what):
    with pytest.raises(sp.RecordingError, match=r"Store\.do changed self\.\w+, and "), sp.episode(sp.empty_tape()):
        result = Store().do(what)
    assert result == "done"


def test_a_private_resource_is_left_out_and_named():
    with sp.episode(tape := sp.empty_tape()) as episode:
        Store().do("connect")
    assert len([note for note in episode.notes if "Store.do sets self." in note]) == 2
    with sp.episode(tape):
        assert Store().do("connect") == "done"


def test_a_credential_that_a_tool_keeps_stays_off_the_tape(tape):
    with sp.episode(tape):
        Store().do("log in")
    assert b"_access_token" in tape_bytes(tape)
    assert not [secret for secret in (b"w2Lx9Rt4Vb8N", b"m3Kd8Fj2Hs6Yq1Tc") if secret in tape_bytes(tape)]


@pytest.mark.usefixtures("busy_thread")
def test_an_argument_that_is_ignored_is_still_changed():
    def program():
        context = collections.UserDict(database=sqlite3.connect(":memory:"), seen=[])
        sp.wrap_tool_call(operation="look", args={"context": context}, fn=lambda: context["seen"].append(1))
        context["database"].close()
        return context["seen"]

    assert agree(program, ignore="json:context") == [1]


def test_a_run_whose_object_is_not_as_recorded_is_told():
    with sp.episode(tape := sp.empty_tape()):
        shop = Shop()
        shop.add("a"), shop.add("b")
    with sp.episode(tape) as episode:
        (shop := Shop()).add("b")
    assert shop.basket.items == ["b"]
    assert episode.notes == ["recorded for another value of self.calls, which it sets: Shop.add"]
    (shop := Shop()).basket = None
    with (
        pytest.raises(sp.ReplayMissError, match=r"self\.basket\.items, which this run does not have"),
        sp.episode(tape),
    ):
        shop.add("a")


@pytest.mark.parametrize(
    "change", [lambda shop: shop._log.append("x"), lambda shop: setattr(shop, "calls", shop.calls + 1)]
)
def test_a_change_that_another_thread_made_during_the_call_is_not_made_twice_unseen(change):
    inside, leave = threading.Event(), threading.Event()

    class Slow(Shop):
        @sp.tool
        def wait(self):
            self.calls += 1
            self._note("waited")
            inside.set()
            leave.wait(10)

    def program():
        shop = Slow()
        inside.clear(), leave.clear()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(shop.wait).add_done_callback(lambda _: inside.set())
            inside.wait(10)
            change(shop)
            leave.set()

    with sp.episode(tape := sp.empty_tape()):
        program()
    with pytest.raises(sp.RecordingError, match=r"self(\._log)? did not end as in the recording"), sp.episode(tape):
        program()


def test_an_object_that_cannot_be_read_fails_the_recording_and_not_the_call():
    class Lazy:
        @property
        def __dict__(self):
            raise OSError("not loaded")

    shop = Shop()
    shop.results.append(Lazy())
    with pytest.raises(sp.RecordingError, match=r"Shop\.add was given .*not loaded"), sp.episode(sp.empty_tape()):
        shop.add("tea")
    assert shop.basket.items == ["tea"]


def test_a_comparison_shows_another_change():
    tapes = [sp.empty_tape() for _ in range(3)]
    for tape, tier in zip(tapes, ("gold", "gold", "lead"), strict=True):
        with sp.episode(tape, instrument=False):
            changed_by(functools.partial(dict.update, tier=tier), {})
    assert [sp.compare_tapes(tapes[0], other).equal for other in tapes[1:]] == [True, False]
