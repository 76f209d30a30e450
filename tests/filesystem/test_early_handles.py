"""A replay changes no real file through a handle that is older than its episode."""

import asyncio
import contextlib
import csv
import dbm.dumb
import gzip
import json
import logging
import mmap
import os
import pickle
import shelve
import sqlite3
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import softprobe_otel as sp

pytestmark = pytest.mark.interpreter


@pytest.fixture(autouse=True)
def project(folder):
    return folder("project")


def replaying(**options):
    return sp.episode(sp.empty_tape(), mode="replay", **options)


def refused(name):
    return pytest.raises(sp.ReplayMissError, match=f"{name} is outside the shadow tree")


def bound_early(make):
    def prepare(file):
        write = make(file)
        return lambda: write(["replayed"])

    return prepare


WRITES = {
    "text": ("a", lambda file: lambda: file.write("replayed")),
    "print": ("a", lambda file: lambda: print("replayed", file=file, flush=True)),
    "lines": ("a", lambda file: lambda: file.writelines(["replayed"])),
    "json": ("r+", lambda file: lambda: json.dump(["replayed"], file)),
    "buffer": ("a", lambda file: lambda: file.buffer.write(b"replayed")),
    "truncate": ("r+", lambda file: lambda: file.truncate(0)),
    "descriptor": ("ab", lambda file: lambda: os.write(file.fileno(), b"replayed")),
    "csv": ("a", bound_early(lambda file: csv.writer(file).writerow)),
    "pickler": ("ab", bound_early(lambda file: pickle.Pickler(file).dump)),
}


@pytest.mark.parametrize("way", WRITES)
def test_a_write_is_refused_and_the_file_works_afterwards(way):
    mode, prepare = WRITES[way]
    as_content = str.encode if "b" in mode else str
    Path("orders.txt").touch()
    with open("orders.txt", mode) as file:
        write = prepare(file)
        file.write(as_content("before,"))
        with refused("orders.txt"), replaying(allow_misses=True), contextlib.suppress(sp.ReplayMissError):
            write()
        file.write(as_content("after"))
    assert Path("orders.txt").read_text() == "before,after"


def test_a_compressed_file():
    with gzip.open("orders.gz", "wb") as file:
        file.write(b"before,")
        with refused("orders.gz"), replaying():
            file.write(b"replayed")
        file.write(b"after")
    assert gzip.decompress(Path("orders.gz").read_bytes()) == b"before,after"


def test_a_bare_descriptor_whose_number_is_then_used_again():
    descriptor = os.open("orders.txt", os.O_WRONLY | os.O_CREAT)
    with refused("orders.txt"), replaying():
        os.pwrite(descriptor, b"replayed", 0)
    os.close(descriptor)
    with open("orders.txt", "w") as file, refused("orders.txt"), replaying():
        file.write("replayed")
    assert Path("orders.txt").read_text() == ""


def test_a_memory_map_cannot_be_stopped_but_fails_the_replay():
    Path("counter.bin").write_bytes(b"0")
    os.utime("counter.bin", (0, 0))
    with open("counter.bin", "r+b") as file, mmap.mmap(file.fileno(), 1) as memory, refused("counter.bin"), replaying():
        memory[0:1] = b"1"
        memory.flush()


SUITE = """
import pytest, sqlite3
orders = open("orders.txt", "a", buffering=1)

@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return sqlite3.connect(tmp_path_factory.mktemp("data") / "scratch.db")

@pytest.mark.softprobe
def test_order():
    print("order", file=orders)

@pytest.mark.softprobe
def test_scratch(scratch):
    scratch.execute("create table notes (text)")
"""
REPORTER = """
report = open("report.txt", "a")

def pytest_runtest_makereport(item, call):
    if call.when == "call":
        print(item.name, file=report, flush=True)
        with open("outcomes.txt", "a") as outcomes:
            print(item.name, file=outcomes)
"""


@pytest.mark.slow
def test_a_marked_test_fails_and_its_reports_stay_real():
    Path("test_shop.py").write_text(SUITE)
    Path("conftest.py").write_text(REPORTER)
    recorded, replayed = (
        subprocess.run(
            [sys.executable, "-m", "pytest", f"--softprobe-mode={mode}", "-v"],
            capture_output=True,
            text=True,
            check=False,
        ).stdout
        for mode in ("record", "replay")
    )
    assert "2 passed" in recorded
    assert "orders.txt was opened before the episode" in recorded
    assert "1 failed, 1 passed" in replayed
    assert "orders.txt is outside the shadow tree" in replayed
    assert Path("orders.txt").read_text() == "order\n"
    assert Path("report.txt").read_text() == Path("outcomes.txt").read_text() == "test_order\ntest_scratch\n" * 2


def test_a_wrapped_call_or_a_live_rule_is_the_remedy(tape):
    with open("orders.txt", "a") as file:
        for mode in ("record", "replay"):
            with sp.episode(tape, mode=mode):
                sp.wrap_tool_call(operation="order", args=[], fn=lambda: file.write("tool,"))
        with replaying(live="file:orders.txt"):
            file.write("live")
    assert Path("orders.txt").read_text() == "tool,live"


def test_logs_and_output_stay_real():
    logger, handler = logging.Logger("audit"), logging.FileHandler("audit.txt")
    logger.addHandler(handler)
    with contextlib.closing(handler), open("run.log", "a") as log, open("out.txt", "w") as out, replaying():
        logger.error("logged")
        log.write("noted")
        with contextlib.redirect_stdout(out):
            print("printed")
    assert [Path(name).read_text() for name in ("audit.txt", "run.log", "out.txt")] == [
        "logged\n",
        "noted",
        "printed\n",
    ]


def test_the_code_around_episodes_keeps_its_results():
    with open("results.csv", "w", newline="") as file:
        writer = csv.writer(file)
        for number in range(3):
            with replaying():
                pass
            writer.writerow([number])
    assert Path("results.csv").read_text().split() == ["0", "1", "2"]


def test_a_recording_beside_a_replay_still_writes(tape):
    async def record(file, started, written):
        await started.wait()
        async with sp.episode(tape):
            file.write("recorded")
        written.set()

    async def replay(started, written):
        async with replaying():
            started.set()
            await written.wait()

    async def main(file):
        events = asyncio.Event(), asyncio.Event()
        await asyncio.gather(record(file, *events), replay(*events))

    with open("orders.txt", "w") as file:
        asyncio.run(main(file))
    assert Path("orders.txt").read_text() == "recorded"


@pytest.fixture(params=["delete", "wal"])
def shop(request):
    with contextlib.closing(sqlite3.connect("shop.db", check_same_thread=False)) as connection:
        connection.executescript(f"pragma journal_mode = {request.param}; create table refunds (cents, scan)")
        with connection:
            connection.execute("insert into refunds values (1, x'00')")
        yield connection


def restore_into(target):
    with contextlib.closing(sqlite3.connect(":memory:")) as empty:
        empty.backup(target)


STATEMENTS = {
    "insert": lambda shop: shop.execute("insert into refunds values (?, null)", [2]),
    "cursor": lambda shop: shop.cursor().execute("/* why */ update refunds set cents = :cents", {"cents": 2}),
    "with": lambda shop: shop.execute("with two as (select 2, null) insert into refunds select * from two"),
    "many": lambda shop: shop.executemany("insert into refunds values (?, null)", ([cents] for cents in (2, 3))),
    "script": lambda shop: shop.executescript("select ';'; create table more (x); insert into more values (1)"),
    "drop": lambda shop: shop.execute("drop table refunds"),
    "version": lambda shop: shop.execute("pragma user_version = 2"),
    "blob": lambda shop: shop.blobopen("refunds", "scan", 1).write(b"x"),
    "backup": restore_into,
}


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_write_to_a_database_is_refused(statement, shop):
    before = list(shop.iterdump())
    with refused("shop.db"), replaying(), shop:
        STATEMENTS[statement](shop)
    assert (list(shop.iterdump()), shop.execute("pragma user_version").fetchone()) == (before, (0,))
    shop.execute("insert into refunds values (2, null)")


@pytest.mark.slow
def test_a_method_that_was_stored_before_the_first_episode():
    program = """if True:
        import sqlite3, softprobe_otel as sp
        TOOLS = {"sql": sqlite3.connect("shop.db", isolation_level=None).execute}
        TOOLS["sql"]("create table refunds (cents)")
        try:
            with sp.episode(sp.empty_tape(), mode="replay"):
                TOOLS["sql"]("insert into refunds values (1)")
        except sp.ReplayMissError:
            print(TOOLS["sql"]("select count(*) from refunds").fetchone())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(0,)\n"


def test_a_database_that_is_still_empty():
    with contextlib.closing(sqlite3.connect("new.db")) as connection, refused("new.db"), replaying():
        connection.execute("create table notes (text)")
    assert Path("new.db").read_bytes() == b""


def test_a_connection_that_an_older_thread_uses_for_the_replay(shop):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with refused("shop.db"), replaying():
            pool.submit(shop.execute, "delete from refunds").result()
    assert shop.execute("select count(*) from refunds").fetchone() == (1,)


def test_what_changes_no_real_database_goes_ahead(shop):
    with replaying():
        shop.executescript("create table if not exists refunds (cents); create table if not exists refunds (cents)")
        shop.execute("create temp table scratch (x)")
        shop.executemany("insert into scratch values (?)", iter([[1], [2]]))
        assert shop.execute("select sum(x) + cents from scratch, refunds").fetchone() == (4,)
        with pytest.raises(sqlite3.OperationalError, match="duplicate column") as raised:
            shop.execute("alter table refunds add column cents")
        assert len(traceback.extract_tb(raised.tb)) == 1
        with contextlib.closing(sqlite3.connect("inside.db")) as inside:
            inside.execute("create table notes (text)")
    assert not Path("inside.db").exists()


def test_a_shelf_from_before_and_one_from_inside(tape):
    with shelve.Shelf(dbm.dumb.open("early")) as early:
        early["kept"] = 1
        with refused("early.dat"), replaying():
            early["replayed"] = 2
    with shelve.Shelf(dbm.dumb.open("early")) as early:
        assert dict(early) == {"kept": 1}
    with sp.episode(tape), dbm.dumb.open("inside") as inside:
        inside["key"] = "value"
    for path in Path().glob("inside*"):
        path.unlink()
    with sp.episode(tape):
        inside = dbm.dumb.open("inside")  # noqa: SIM115
        inside["key"] = "value"
    inside.close()
    assert not list(Path().glob("inside*"))


def test_a_thread_that_outlives_the_replay_cannot_use_them(shop):
    def later():
        ended.wait()
        for write in (lambda: file.write("late"), lambda: shop.execute("delete from refunds")):
            with pytest.raises(sp.ReplayMissError) as raised:
                write()
            details.append(raised.value.diagnostic.detail.rpartition(" ")[2])

    ended, details = threading.Event(), []
    with open("orders.txt", "w") as file:
        with replaying():
            (thread := threading.Thread(target=later)).start()
        ended.set()
        thread.join()
    assert details == ["orders.txt", "shop.db"]


SCRIPTS = st.lists(
    st.tuples(
        st.sampled_from(["", " ", "-- insert;\n", "/* select */"]),
        st.sampled_from(
            [
                *(
                    "select * from refunds",
                    "select ';'",
                    "pragma user_version",
                    "create table if not exists refunds (x)",
                ),
                *("insert into refunds values (';')", "delete from refunds", "create table if not exists more (x)"),
                *("with one as (select 1) replace into refunds select * from one", "pragma user_version = 7", "vacuum"),
            ]
        ),
    ).map("".join),
    max_size=3,
).map(";".join)


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(SCRIPTS)
def test_a_script_is_refused_exactly_if_it_would_change_the_file(script):
    (path := Path("shop.db")).unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as shop:
        shop.executescript("create table refunds (cents); insert into refunds values (1)")
        before, went_ahead = path.read_bytes(), False
        with contextlib.suppress(sp.ReplayMissError), replaying():
            went_ahead = bool(shop.executescript(script))
        assert path.read_bytes() == before
        shop.executescript(script)
        assert (path.read_bytes() == before) == went_ahead
