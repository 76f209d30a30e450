import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings, strategies as st

import softprobe_otel as sp

STORE = {"value": 0}
TICKS = itertools.count()


@sp.tool("read", read_only=True)
def read():
    return STORE["value"]


@sp.tool("poll", read_only=True)
def poll():
    return next(TICKS)


@sp.tool("write")
def write(value):
    STORE["value"] = value


@pytest.fixture(autouse=True)
def _fresh_store():
    STORE["value"] = 0


@pytest.fixture
def bank(client, tape):
    class Bank:
        def balance(self):
            return client.get("/balance").json()["cents"]

        def refund(self, cents=1200):
            return client.post("/refunds", json={"cents": cents}).json()

    bank = Bank()
    with sp.episode(tape, mode="record"):
        assert (bank.balance(), bank.refund(), bank.balance()) == (5000, {"refunded": 1200}, 3800)
    return bank


def test_a_run_that_refunds_first_sees_the_later_balance(bank, tape, world, out, marked):
    with world.unreached(), sp.episode(tape, live="model", out=out):
        bank.refund()
        assert [bank.balance(), bank.balance()] == [3800, 3800]
    assert marked() == []


def test_a_run_that_never_refunds_sees_the_earlier_balance_every_time(bank, tape, ask, desk, out, marked):
    reached = desk.reached_since()
    with sp.episode(tape, live="model", out=out):
        assert [(ask("model calls are no writes"), bank.balance())[1] for _ in range(3)] == [5000] * 3
    assert (reached(), marked()) == ({"POST /v1/chat/completions"}, [])


def test_a_write_is_never_served_twice(bank, tape, world):
    with world.unreached(), pytest.raises(sp.ReplayMissError, match="already used"), sp.episode(tape, live="model"):
        bank.refund()
        bank.refund()


def test_a_plain_replay_serves_a_read_once(bank, tape):
    with pytest.raises(sp.ReplayMissError, match="already used"), sp.episode(tape):
        assert [bank.balance(), bank.balance()] == [5000, 3800]
        bank.balance()


def test_a_live_write_counts_as_the_recorded_one_that_it_equals(bank, tape, desk, out, marked):
    with sp.episode(tape, live="http:*/refunds", out=out):
        bank.refund()
        assert bank.balance() == 3800
    assert (desk.balance, marked()) == (2600, [])


def test_fallback_runs_only_what_the_tape_lacks_and_later_reads_are_marked(bank, tape, desk, out, marked):
    before = len(desk.world.requests)
    with sp.episode(tape, fallback="http:127.0.0.1", out=out):
        bank.refund()
        assert bank.refund(1) == {"refunded": 1}
        assert bank.balance() == 3800
    assert desk.world.requests[before:] == ["POST /refunds"]
    assert marked() == [f"GET {desk.url}/balance"]


def test_fallback_leaves_other_misses_alone(bank, tape, world):
    with world.unreached(), pytest.raises(sp.ReplayMissError), sp.episode(tape, fallback=["tool:*", "model"]):
        bank.refund(9900)


def test_polling_goes_through_its_answers_and_stays_at_the_last(tape):
    with sp.episode(tape, mode="record"):
        write(1)
        seen = [poll() for _ in range(3)]
    for writes in ([1], []):
        with sp.episode(tape, live="model"):
            list(map(write, writes))
            assert [poll() for _ in range(5)] == [*seen, seen[-1], seen[-1]]


@given(st.lists(st.integers(0, 4), max_size=8), st.data())
@settings(max_examples=40)
def test_each_read_gets_the_answer_that_the_rule_names(script, data):
    """0 is a read, and another number a write."""
    STORE["value"] = 0
    tape, answers, writes = sp.empty_tape(), [], []
    with sp.episode(tape, mode="record", instrument=False):
        for step in [*dict.fromkeys(script[:2]), 0, *(s for s in script[2:] if s == 0 or script.count(s) == 1)]:
            if step:
                write(step)
                writes.append(step)
            else:
                answers.append((set(writes), read()))
    made = set()
    with sp.episode(tape, live="model", instrument=False):
        for step in [None, *data.draw(st.permutations(writes))]:
            if step:
                write(step)
                made.add(step)
            assert read() == next((value for before, value in reversed(answers) if before <= made), answers[0][1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("pool", [lambda: ThreadPoolExecutor(2), lambda: multiprocessing.get_context("fork").Pool(2)])
def test_threads_and_workers_share_one_history(pool, tape, out, marked):
    with sp.episode(tape, mode="record"):
        assert (read(), write(1), read(), write(2), read()) == (0, None, 1, None, 2)
    with sp.episode(tape, live="model", out=out), pool() as workers:
        list(workers.map(write, [1]))
        assert read() == 1
        write(2)
        assert list(workers.map(_read, range(4))) == [2] * 4
    assert marked() == []
    assert [entry.operation for entry in sp.load_tape(out).entries].count("read") == 5


def _read(_):
    return read()


def test_going_back_to_a_fork_undoes_the_writes(tape):
    class Stateless:
        export_state = import_state = lambda *_: None

    with sp.episode(tape, mode="record"):
        assert (read(), write(1), read()) == (0, None, 1)
    with sp.episode(tape, live="model", subject=Stateless()) as running:
        for _ in range(2):
            with running.fork():
                assert (read(), write(1), read()) == (0, None, 1)


def test_fallback_runs_a_tool_that_the_tape_lacks(tape):
    with sp.episode(tape, mode="record"):
        write(1)
    STORE["value"] = "untouched"
    with sp.episode(tape, fallback="tool:write"):
        write(1)
        assert STORE["value"] == "untouched"
        write(2)
    assert STORE["value"] == 2


def test_fallback_lets_a_socket_through(tape, world):
    import socket

    with sp.episode(tape, mode="record"):
        pass
    with sp.episode(tape, fallback="socket:127.0.0.1"), socket.create_connection(world.server_address) as connection:
        connection.sendall(b"GET /raw HTTP/1.0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"
