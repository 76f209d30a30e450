import asyncio
import copy
import dataclasses
import datetime as dt
import email.utils
import functools
import gzip
import inspect
import io
import json
import logging
import os
import pickle
import signal
import sys
import time
import zipfile
from datetime import UTC, date, datetime
from time import monotonic, time as early_time
from unittest import mock

import aiohttp
import fastapi
import freezegun
import httpx
import pydantic
import pytest
import requests
import time_machine

import softprobe_otel as sp
from softprobe_otel._util import clock
from support.closure import providers
from support.programs import run, tape_bytes

pytestmark = pytest.mark.interpreter


@dataclasses.dataclass
class Turn:
    made: datetime = dataclasses.field(default_factory=datetime.now)
    stamp: float = dataclasses.field(default_factory=time.time)


class Message(pydantic.BaseModel):
    made: datetime = pydantic.Field(default_factory=datetime.now)


class Order(pydantic.BaseModel):
    stamp: float = pydantic.Field(default_factory=time.time)


def built_by_a_library():
    app = fastapi.FastAPI()

    @app.post("/")
    async def place(order: Order):
        return order

    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.post("http://shop/", json={})).json()

    return asyncio.run(post())


class Moment(datetime):
    pass


READINGS = {
    "time": lambda: (time.time(), time.time_ns()),
    "monotonic": lambda: (time.monotonic(), time.monotonic_ns(), time.perf_counter(), time.perf_counter_ns()),
    "cpu": lambda: (time.process_time(), time.thread_time_ns()),
    "clock_gettime": lambda: (time.clock_gettime(time.CLOCK_REALTIME), time.clock_gettime_ns(time.CLOCK_MONOTONIC)),
    "now": lambda: (datetime.now(), datetime.now(UTC), datetime.now(tz=UTC), datetime.today(), Moment.now()),
    "imported early": lambda: (early_time(), monotonic()),
    "dataclass default": Turn,
    "pydantic default": Message,
    "default that a library fills in": built_by_a_library,
}


@pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)
def test_a_replay_reads_what_the_recording_read(round_trip, read):
    recorded, replayed = round_trip(read)
    assert replayed == recorded != read()


def test_a_recording_reads_the_real_clock(tape):
    def read():
        return time.time(), time.monotonic(), datetime.now(), time.clock_gettime(time.CLOCK_REALTIME), time.time_ns()

    before = read()
    with sp.episode(tape):
        during = read()
    assert all(a <= b <= c and type(a) is type(b) for a, b, c in zip(before, during, read(), strict=True))


def test_the_calendar_replays_on_another_day_in_another_zone(program):
    app = program("""
        import datetime, os, time
        now = time.time()
        print(datetime.datetime.now(), datetime.date.today(), time.strftime("%c %Z"), time.ctime(), time.asctime())
        print(tuple(time.localtime()), tuple(time.gmtime()), datetime.datetime.fromtimestamp(now).astimezone())
        print(datetime.datetime.fromtimestamp(now + 180 * 86400))
    """)
    recorded = app.record(env={"TZ": "Pacific/Kiritimati"})
    replayed = app.replay(env={"TZ": "<-11>11"})
    assert replayed.stdout == recorded.stdout != ""


def test_archives_and_mail_carry_the_recorded_time(tape):
    with sp.episode(tape) as episode, zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr("a", gzip.compress(email.utils.formatdate().encode(), mtime=None))
    (entry,) = [entry for entry in episode.tape.entries if entry.operation == "time.time"]
    assert len(json.loads(entry.response.body.text)[0]["values"].split()) == 3


def test_the_zone_is_given_back(tape, monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    def read():
        return datetime.now().astimezone().isoformat()

    try:
        set_zone("ABC-5:30")
        with sp.episode(tape):
            recorded = read()
        set_zone("XYZ+3")
        with sp.episode(tape):
            assert (read(), os.environ["TZ"]) == (recorded, "XYZ+3")
        assert recorded.endswith("+05:30")
        assert read().endswith("-03:00")
    finally:
        monkeypatch.undo()
        time.tzset()


def test_utcnow_still_warns_its_caller(round_trip):
    def read():
        if sys.version_info < (3, 12):
            return datetime.utcnow()
        with pytest.warns(DeprecationWarning, match="utcnow") as caught:
            moment = datetime.utcnow()
        assert caught[0].filename == __file__
        return moment

    recorded, replayed = round_trip(read)
    assert replayed == recorded
    assert abs(datetime.now(UTC) - recorded.replace(tzinfo=UTC)) < dt.timedelta(minutes=5)


def test_the_functions_look_as_they_did(tape):
    def looks():
        functions = time.time, time.monotonic, datetime.now, date.today
        return [(f.__name__, f.__qualname__, f.__doc__, inspect.isbuiltin(f), copy.deepcopy(f) == f) for f in functions]

    before = looks()
    with sp.episode(tape):
        assert looks() == before
        assert type(datetime.now()) is datetime
        assert type(Moment.now()) is Moment
        assert pickle.loads(pickle.dumps((time.time, datetime.now))) == (time.time, datetime.now)
        assert time.strftime("%Y", time.gmtime(0)) == "1970"
        for wrong in (lambda: time.time(1), lambda: datetime.now(5), lambda: time.localtime("x"), time.strftime):
            with pytest.raises(TypeError):
                wrong()
    assert time.time.__self__ is time
    assert datetime.now.__self__ is datetime


def test_a_signal_handlers_exception_gets_through_a_clock_loop(tape):
    def interrupt(*_):
        raise InterruptedError

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with sp.episode(tape), pytest.raises(InterruptedError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            while True:
                time.time()
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_bookkeeping_stays_off_the_tape(world, tape):
    async def fetch():
        async with asyncio.timeout(60), httpx.AsyncClient() as client:
            await asyncio.sleep(0.001)
            await client.get(world.url)

    with sp.episode(tape) as episode:
        assert httpx.get(world.url).elapsed
        requests.get(world.url)
        asyncio.run(fetch())
        logging.getLogger("app").warning("done")
    assert [entry.category for entry in episode.tape.entries] == ["HTTP_CLIENT"] * 3


async def with_aiohttp(*urls):
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        return [await (await session.get(url)).text() for url in urls]


def with_session(make, *urls):
    with make() as session:
        return [session.get(url).text for url in urls]


@pytest.mark.parametrize(
    "visit",
    [
        functools.partial(with_session, httpx.Client),
        functools.partial(with_session, requests.Session),
        lambda *urls: asyncio.run(with_aiohttp(*urls)),
    ],
    ids=["httpx", "requests", "aiohttp"],
)
def test_a_cookie_that_has_expired_since_is_still_sent(world, visit):
    def record_long_ago(tape):
        # The jar is told the date of that day, as it would have been.
        with mock.patch("time.time", lambda: 1e9), sp.episode(tape):
            answers = visit(*urls)
        tape.setup.started_us = 10**15
        return answers

    cookie = "session=0f1e2d3c4b5a69788796a5b4; Expires=Tue, 01 Jan 2002 00:00:00 GMT"
    world.routes["/in"] = lambda exchange: exchange.reply("in", headers=[("Set-Cookie", cookie)])
    world.routes["/me"] = lambda exchange: exchange.reply(str("Cookie" in exchange.headers))
    urls, tape = (world.url + "/in", world.url + "/me"), sp.empty_tape()
    assert record_long_ago(tape) == ["in", "True"]
    with world.unreached(), sp.episode(tape):
        assert visit(*urls) == ["in", "True"]
    assert len(tape.entries) == 2


def test_a_tool_reads_the_real_clock_and_shifts_nothing(tape):
    def stamp():
        return time.time_ns()

    tool = sp.tool("stamp")(stamp)

    def act():
        return stamp(), tool(), stamp()

    with sp.episode(tape):
        recorded = act()
    with sp.episode(tape):
        assert act() == recorded
    with sp.episode(tape, live=["tool:stamp"]):
        first, fresh, last = act()
    assert (first, last) == recorded[::2]
    assert fresh > last


def test_a_clock_that_runs_out_goes_on_from_the_tape(tape, monkeypatch):
    def read(count):
        return [time.time() for _ in range(count)]

    with monkeypatch.context() as patch:
        patch.setattr("softprobe_instrumentors.clock.functions._FLOAT_TICKS", 2**21)  # a recording of half the age
        with sp.episode(tape):
            read(2)
    with sp.episode(tape, strict=True) as episode:
        values = read(5)
        while read(1)[0] < values[-1] + 0.01:
            pass
    assert values == sorted(values)
    assert values[-1] - values[0] < 100
    assert values[-1] < time.time() * 0.6
    assert providers(episode) == {("time.time", "recorded"), ("time.time", "simulated")}


def test_a_slow_replay_does_not_make_the_simulated_clock_jump(tape):
    def read():
        return time.monotonic()

    with sp.episode(tape):
        read(), read()
    with sp.episode(tape):
        read()
        time.sleep(0.05)
        before = clock.steady_ns()
        last, simulated = read(), read()
        assert 0 <= simulated - last <= (clock.steady_ns() - before) / 1e9 + 1e-6


def test_a_tape_with_no_readings_gives_the_date_of_its_recording():
    with sp.episode(tape := sp.empty_tape()):
        pass
    tape.setup.started_us -= 1000 * 86400 * 10**6
    with sp.episode(tape) as episode:
        simulated = datetime.now(UTC)
    assert round((datetime.now(UTC) - simulated) / dt.timedelta(days=1)) == 1000
    assert providers(episode) == {("datetime.now", "simulated")}
    assert sp.build_closure_report(episode).run_level == "hermetic"


def test_strict_allows_readings_to_be_left_over(tape):
    with sp.episode(tape) as recording:
        time.time()
    with sp.episode(tape, strict=True) as replay:
        pass
    assert (len(recording.tape.entries), providers(replay)) == (1, set())


def test_the_live_policy_reads_the_real_clock(tape):
    with sp.episode(tape):
        recorded = time.time_ns()
    with sp.episode(tape, time_policy="live", strict=True) as episode:
        assert time.time_ns() > recorded
    assert providers(episode) == {("time.time_ns", "live")}


def test_one_function_reading_more_does_not_shift_another(tape):
    def poll(times):
        for _ in range(times):
            time.time()

    with sp.episode(tape):
        poll(2)
        recorded = time.time()
    with sp.episode(tape):
        poll(9)
        assert time.time() == recorded


def test_a_busy_loop_replays_exactly_from_a_small_tape(round_trip, tape):
    def spin():
        return [time.time() for _ in range(120_000)]

    recorded, replayed = round_trip(spin)
    assert replayed == recorded
    assert len(sp.load_tape(tape).entries) == 1
    assert len(tape_bytes(tape)) < 150_000


def test_readings_between_calls_are_gathered_in_one_entry(world, round_trip, tape):
    def act():
        with httpx.Client() as client:
            return [client.post(world.url, content=str(time.time())).text for _ in range(5)]

    recorded, replayed = round_trip(act)
    assert replayed == recorded
    assert [entry.category for entry in sp.load_tape(tape).entries] == ["CLOCK", *["HTTP_CLIENT"] * 5]


def test_a_pattern_for_card_numbers_spares_the_readings(round_trip):
    recorded, replayed = round_trip(time.time_ns, redact=[r"text:\d{13,19}"])
    assert replayed == recorded


def test_a_killed_recording_replays_its_finished_calls(program, world):
    app = program(f"""
        import os, signal, time, urllib3, uuid
        for _ in range(2):
            print(urllib3.request("POST", "{world.url}", body=f"{{time.time()}} {{uuid.uuid4()}}").data, flush=True)
        if os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    recorded = app.record(env={"DIE": 1})
    with world.unreached():
        replayed = app.replay("--strict")
    assert (recorded.returncode, replayed.returncode, replayed.stdout) == (-signal.SIGKILL, 0, recorded.stdout)
    assert "replayed 2 calls (2 HTTP_CLIENT), with clock readings and random draws, from" in replayed.stderr


FREEZERS = {
    "freezegun": lambda year: freezegun.freeze_time(f"{year}-06-01"),
    "time-machine": lambda year: time_machine.travel(datetime(year, 6, 1, tzinfo=UTC), tick=False),
}


@pytest.mark.parametrize("freeze", FREEZERS.values(), ids=FREEZERS)
def test_a_frozen_clock_inside_an_episode_is_the_tests_own(tape, freeze):
    def act(year):
        before = time.time()
        with freeze(year):
            assert dt.datetime.now().year == time.gmtime(time.time()).tm_year == dt.date.today().year == year
            assert clock.wall_ns() / 1e9 >= before
        return before, time.time(), dt.datetime.now()

    with sp.episode(tape):
        recorded = act(2001)
    with sp.episode(tape):
        assert act(2002) == recorded


@pytest.mark.parametrize("freeze", FREEZERS.values(), ids=FREEZERS)
def test_an_episode_inside_a_frozen_clock_keeps_real_timings(tape, freeze, round_trip):
    started = time.time_ns()
    with freeze(2001), sp.episode(tape) as episode:
        assert dt.datetime.now().year == 2001
        sp.wrap_tool_call(operation="nap", args=[], fn=lambda: time.sleep(0.002))
    assert episode.plan.started_wall_ns >= started
    assert [entry.duration_us >= 2000 for entry in episode.tape.entries] == [True]
    recorded, replayed = round_trip(lambda: (time.time_ns(), dt.datetime.now()))
    assert replayed == recorded
    assert recorded[0] > started


@pytest.mark.parametrize("start", ["freezegun.freeze_time('2001-06-01')", "time_machine.travel('2001-06-01')"])
def test_a_process_whose_first_episode_is_frozen(tmp_path, start):
    source = f"""
import datetime, time, {start.partition(".")[0]}
with {start}:
    import softprobe_otel as sp
    with sp.episode(sp.empty_tape()) as episode:
        print(datetime.datetime.now().year, episode.plan.started_wall_ns > 1.7e18)
tape, seen = sp.empty_tape(), []
for _ in range(2):
    with sp.episode(tape):
        seen.append((time.time(), datetime.datetime.now(), time.monotonic()))
print(seen[0] == seen[1], seen[0][1].year > 2001)
"""
    result = run(sys.executable, "-c", source, cwd=tmp_path)
    assert result.stdout == "2001 True\nTrue True\n", result.stderr


def test_a_finalizer_reads_the_clock_as_python_shuts_down(program):
    app = program("""
        import datetime, os, random, time

        class Late:
            def __del__(self, reads=(time.time, datetime.datetime.now, random.random), write=os.write):
                write(1, b"%d" % [read() for read in reads].__len__())

        os.kept = Late()
    """)
    assert app.record().stdout == "3"


CACHE = """
import time

def cached(fetch, lifetime, clock, kept={}):
    now = getattr(time, clock)()
    if not kept or now > kept["until"]:
        kept.update(value=fetch(), until=now + lifetime)
    return kept["value"]
"""


@pytest.mark.parametrize("clock", ["time", "monotonic"])
def test_a_librarys_cache_expires_where_it_did(clock, round_trip):
    fetch = sp.tool("fetch")(lambda: os.urandom(4).hex())
    slow = sp.tool("slow")(lambda: time.sleep(0.5))

    def program():
        library = {"__name__": "cache", "__file__": (file := "/site-packages/cache.py")}
        exec(compile(CACHE, file, "exec"), library)
        read = functools.partial(library["cached"], fetch, 0.4, clock)
        return read(), read(), slow(), read()

    recorded, replayed = round_trip(program)
    assert replayed == recorded
    assert recorded[0] != recorded[3]


def test_a_program_that_changes_its_zone_replays_each_reading_in_the_zone_that_it_had(program):
    app = program("""
        import datetime, os, time
        first = os.environ["TZ"]
        for zone in (first, "<CCC>-8", first):
            os.environ["TZ"] = zone
            time.tzset()
            print(datetime.datetime.now().astimezone())
    """)
    recorded, replayed = app.record(env={"TZ": "<AAA>+3"}), app.replay(env={"TZ": "<BBB>-1"})
    assert [line[-6:] for line in recorded.stdout.splitlines()] == ["-03:00", "+08:00", "-03:00"]
    assert replayed.stdout == recorded.stdout
