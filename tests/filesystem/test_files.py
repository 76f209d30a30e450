"""Each action is recorded, and then replayed in an empty folder and in its own, neither of which may change."""

# ruff: noqa: SIM115, PLW0108 - these opens fail, and a function that is looked up late is the usual case

import asyncio
import bz2
import contextlib
import copy
import errno
import glob
import gzip
import io
import logging.handlers
import mmap
import os
import pickle
import shutil
import sqlite3
import tarfile
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from os import listdir, remove
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import softprobe_otel as sp
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.filesystem.places import decode_name, encode_name
from support.disks import fill, outcome, state_of
from support.programs import tape_bytes

pytestmark = pytest.mark.interpreter

TREE = {"a.txt": "alpha\n", "src/b.py": "beta\n", "src/deep/c.py": "gamma\n", "raw.bin": bytes(range(256)) * 40}


def test_every_way_of_reading(on_files):
    def read():
        with open("a.txt") as text, io.FileIO("raw.bin") as raw, open(b"src/b.py", "rb") as by_bytes:
            descriptor = os.open(os.path.abspath("src/deep/c.py"), os.O_RDONLY)
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as mapped:
                seen = [mapped[:], os.fstat(descriptor).st_mtime_ns]
            os.close(descriptor)
            return [*seen, text.read(), text.name, raw.read(), by_bytes.name, Path("src/../a.txt").read_text()]

    assert on_files(read, TREE)[2] == "alpha\n"


def test_listings_keep_their_order_and_statuses_their_times(on_files):
    def look():
        Path("new").write_text("12345")
        with os.scandir("src") as entries:
            scanned = [(e.path, e.is_dir(), e.stat().st_size, isinstance(e, os.DirEntry)) for e in entries]
        statuses = [(s.st_mode, s.st_size, s.st_mtime, s.st_ctime_ns) for s in map(os.stat, ("a.txt", "src", "new"))]
        found = glob.glob("**/*.py", recursive=True), [*map(str, Path().rglob("*.py"))], [*Path("src").iterdir()]
        return scanned, statuses, found, listdir(), os.listdir(b"src"), [*os.walk(".")], [w[:3] for w in os.fwalk(".")]

    assert sorted(on_files(look, TREE | {f"many/{n}": "" for n in range(30)})[2][0]) == ["src/b.py", "src/deep/c.py"]


def test_errors_name_the_programs_own_paths(on_files):
    failing = [
        lambda: open("absent.txt"),
        lambda: open("no/such/folder.txt", "w"),
        lambda: open("src"),
        lambda: open("a.txt", "x"),
        lambda: open("a.txt/inner"),
        lambda: os.stat("a.txt/"),
        lambda: os.mkdir("src"),
        lambda: os.rmdir("src"),
        lambda: os.listdir("a.txt"),
        lambda: os.rename("absent.txt", "other.txt"),
        lambda: os.readlink("a.txt"),
        lambda: open("n" * 300),
        lambda: remove(Path("gone")),
    ]
    errors = on_files(lambda: [*map(outcome, failing)], TREE)
    assert errors[0] == ("FileNotFoundError", errno.ENOENT, "absent.txt", None)
    assert errors[7][1] == errno.ENOTEMPTY


def test_later_reads_see_earlier_changes(on_files):
    def change():
        os.rename("src", "lib")
        moved = Path("lib/deep/c.py").read_text(), os.path.exists("src")
        shutil.copytree("lib", "copy")
        shutil.move("a.txt", "copy/deep")
        shutil.rmtree("lib")
        with open("raw.bin", "r+b") as file:
            file.write(b"patched")
        os.truncate("raw.bin", 9)
        os.chmod("raw.bin", 0o755)
        os.link("raw.bin", "hard")
        remove("copy/b.py")
        return moved, [*os.walk(".")], Path("hard").read_bytes(), os.access("raw.bin", os.X_OK)

    assert on_files(change, TREE)[2] == b"patched\x07\x08"


def test_links(on_files, tmp_path):
    def prepare():
        os.symlink("src/deep", "shortcut")
        os.symlink(fill(tmp_path / "elsewhere", {"far.txt": "far"}), "away")
        os.symlink("loop", "loop")

    def follow():
        Path("shortcut/new.txt").write_text("through")
        Path("away/new.txt").write_text("out")
        os.symlink(os.path.abspath("a.txt"), "mine")
        texts = [Path(name).read_text() for name in ("shortcut/../b.py", "src/deep/new.txt", "away/far.txt", "mine")]
        resolved = os.path.relpath(Path("shortcut/c.py").resolve())
        return texts, resolved, os.readlink("shortcut"), os.path.islink("away"), outcome(lambda: open("loop"))

    assert on_files(follow, TREE, prepare)[:2] == (["beta\n", "through", "far", "alpha\n"], "src/deep/c.py")


def test_temporary_files_and_archives(on_files):
    def pack():
        with tempfile.TemporaryDirectory() as scratch, tempfile.NamedTemporaryFile(dir=".") as named:
            named.write(b"named")
            named.flush()
            with tarfile.open(f"{scratch}/all.tar", "w") as archive:
                archive.add("src")
            with tarfile.open(f"{scratch}/all.tar") as archive:
                archive.extractall("out", filter="data")
            with zipfile.ZipFile("all.zip", "w") as zipped, bz2.open("x.bz2", "wb") as b, gzip.open("x.gz", "wb") as g:
                zipped.write(named.name, "named")
                b.write(b"b"), g.write(b"g")
            packed = Path(scratch, "all.tar").read_bytes(), Path("all.zip").read_bytes()
        with tempfile.TemporaryFile() as nameless:
            nameless.write(b"x")
        return packed, os.path.exists(scratch), sorted(os.listdir()), Path("out/src/b.py").read_text()

    assert on_files(pack, TREE)[3] == "beta\n"


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite(on_files, journal):
    def prepare():
        with contextlib.closing(sqlite3.connect("notes.db", isolation_level=None)) as database:
            database.executescript(f"pragma journal_mode={journal}; create table t(x); insert into t values (1)")

    def query():
        with contextlib.closing(sqlite3.connect(Path("notes.db"))) as database, database:
            database.execute("insert into t values (2)")
        with contextlib.closing(sqlite3.dbapi2.connect("file:notes.db?mode=ro", uri=True)) as database:
            return database.execute("select x from t").fetchall()

    assert on_files(query, prepare=prepare) == [(1,), (2,)]


def test_working_in_a_folder_that_only_the_replay_has_made(on_files):
    def work():
        start = os.getcwd()
        os.makedirs("made/inner")
        with contextlib.chdir("made/inner"):
            Path("here.txt").write_text(Path("../../a.txt").read_text())
            inside = os.path.relpath(os.getcwd(), start), os.listdir()
        return inside, Path("made/inner/here.txt").read_text()

    assert on_files(work, TREE) == (("made/inner", ["here.txt"]), "alpha\n")


def test_a_log_is_not_taped_by_appending_to_it(on_files, tape):
    def log():
        handler = logging.handlers.RotatingFileHandler("agent.log", maxBytes=10_000)
        for number in range(200):
            handler.emit(logging.makeLogRecord({"msg": f"line {number}"}))
        end = handler.stream.tell()
        handler.close()
        return end

    assert on_files(log, {"agent.log": "yesterday's private line\n"}) > 1000
    assert b"private line" not in tape_bytes(tape)
    assert len([entry for entry in sp.load_tape(tape).entries if entry.category == "FILESYSTEM"]) < 4


def test_reading_after_appending_shows_this_runs_own_text(folder, tape):
    def append(text):
        with open("history", "a") as file:
            file.write(text)
        return Path("history").read_text()

    folder("recorded", {"history": "old "})
    with sp.episode(tape):
        append("first")
    folder("empty")
    with sp.episode(tape):
        assert append("second") == "old second"


def test_a_file_that_someone_else_changes_is_served_as_it_was_each_time(on_files, tmp_path):
    def elsewhere(name, text):
        if sp.get_episode_context().mode == "record":
            with unobserved():
                Path(name).write_bytes(text)

    def poll():
        seen = [os.path.exists("flag"), os.path.exists("flag"), Path("a.txt").read_text()]
        Path("mine").write_text("mine")
        seen.append(Path("mine").read_text())
        for name in ("flag", "a.txt", "mine"):
            elsewhere(name, b"changed")
        return [*seen, os.path.exists("flag"), Path("a.txt").read_text(), Path("mine").read_text()]

    assert on_files(poll, TREE) == [False, False, "alpha\n", "mine", True, "changed", "changed"]


def test_a_file_is_taped_once_however_often_it_is_read(on_files, tape):
    on_files(lambda: {Path("a.txt").read_text() for _ in range(50)}, TREE)
    assert [entry.operation for entry in sp.load_tape(tape).entries] == ["a.txt"]


def test_threads_tasks_and_pipes(on_files):
    def work():
        os.mkfifo("pipe")
        writer = threading.Thread(target=Path("pipe").write_text, args=("piped",))
        writer.start()
        piped = Path("pipe").read_text()
        writer.join()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: Path(f"{n}.txt").write_text(Path("a.txt").read_text()), range(12)))
        return piped, asyncio.run(asyncio.to_thread(Path("7.txt").read_text))

    assert on_files(work, TREE) == ("piped", "alpha\n")


def test_concurrent_replays_do_not_share_files(folder, tape):
    async def episode(text, both):
        async with sp.episode(tape, mode="replay"):
            Path("out").write_text(Path("a.txt").read_text() + text)
            await both.wait()
            return Path("out").read_text()

    async def together():
        both = asyncio.Barrier(2)
        return await asyncio.gather(episode("1", both), episode("2", both))

    folder("recorded", TREE)
    with sp.episode(tape):
        Path("a.txt").read_text()
    empty = folder("empty")
    assert asyncio.run(together()) == ["alpha\n1", "alpha\n2"]
    assert state_of(empty) == {}


@pytest.mark.parametrize(
    "read",
    [lambda: open("other.txt"), lambda: os.path.exists("other.txt"), lambda: open("a.txt"), lambda: os.listdir("src")],
)
def test_what_the_tape_does_not_know_is_a_miss_even_if_it_is_on_the_disk(folder, tape, read):
    folder("recorded", TREE | {"other.txt": "other"})
    with sp.episode(tape):
        assert os.path.isfile("a.txt")
    with (
        pytest.raises(sp.ReplayMissError, match="--live file:") as miss,
        sp.episode(tape),
        contextlib.suppress(Exception),
    ):
        read()
    assert miss.value.diagnostic.category == "FILESYSTEM"


def test_functions_that_were_stored_before_the_episode(on_files):
    tools = {"open": open, "list": os.listdir, "delete": os.remove, "connect": sqlite3.connect, "stat": os.stat}

    def action():
        with tools["open"]("a.txt") as old, tools["open"]("new.txt", "w") as new:
            new.write(old.read() + "!")
        tools["delete"]("a.txt")
        with contextlib.closing(tools["connect"]("notes.db")) as database:
            database.execute("create table notes (text)")
        assert {tools["stat"], os.stat} <= os.supports_dir_fd
        return sorted(tools["list"](".")), Path("new.txt").read_text()

    assert on_files(action, {"a.txt": "old"}) == (["new.txt", "notes.db"], "old!")
    assert os.stat in os.supports_dir_fd


def test_a_connection_that_is_made_from_its_class(on_files):
    class Notes(sqlite3.Connection):
        pass

    def action():
        for connect in (Notes, lambda path: sqlite3.connect(path, factory=Notes)):
            with contextlib.closing(connect("notes.db")) as database, database:
                database.execute("create table if not exists notes (text)")
                count = database.execute("insert into notes values ('a')").lastrowid
        return count

    assert on_files(action) == 2


def test_a_tape_of_the_first_release_leaves_them_the_real_files_to_read_but_not_to_remove(folder):
    tools, project = {"open": open, "delete": os.remove}, folder("project", {"a.txt": "real"})
    with sp.episode(tape := sp.empty_tape()):
        pass
    tape.setup.stored_functions = False
    with sp.episode(tape, allow_misses=True), tools["open"]("a.txt") as file:
        assert file.read() == "real"
        with pytest.raises(sp.ReplayMissError):
            tools["delete"]("a.txt")
    assert (project / "a.txt").exists()


def test_another_route_through_the_same_files(folder, tape):
    folder("recorded", TREE)
    with sp.episode(tape):
        os.path.exists("a.txt"), Path("a.txt").read_text(), os.listdir("src"), Path("src/b.py").read_text()
    folder("empty")
    with sp.episode(tape):
        assert Path("src/b.py").read_text() == "beta\n"
        Path("src/new.py").write_text("new")
        assert sorted(os.listdir("src")) == ["b.py", "deep", "new.py"]
        assert not os.path.exists("src/unlisted")
        Path("a.txt").write_text("mine")
        assert Path("a.txt").read_text() == Path("a.txt").read_text() == "mine"


def test_a_name_that_is_not_utf8(on_files):
    name = os.fsdecode(b"caf\xe9 100%.txt")
    assert on_files(lambda: (os.listdir(), Path(name).read_text()), {name: "odd"}) == ([name], "odd")


@given(st.binary().map(os.fsdecode))
def test_any_name_survives_its_spelling(name):
    assert decode_name(encode_name(name).encode().decode()) == name


def test_the_patched_functions_behave_as_the_real_ones_and_are_removed():
    before = open, os.stat, io.FileIO, tarfile.bltn_open, remove
    with sp.episode(sp.empty_tape()), open(os.devnull, "rb", buffering=0) as file:
        assert pickle.loads(pickle.dumps(os.stat)) is copy.deepcopy(os.stat) is os.stat
        assert os.stat in os.supports_dir_fd
        assert isinstance(file, io.FileIO)
        assert type("Holder", (), {"list": os.listdir})().list("/dev")
    assert all(a is b for a, b in zip(before, (open, os.stat, io.FileIO, tarfile.bltn_open, remove), strict=True))


_NAMES = st.sampled_from(["a", "b", "d", "d/a", "d/e", "d/e/a", "b/a", "l", "l/a", "l/../a", "d/e/../a"])
_STEPS = {
    "read": lambda one, _: Path(one).read_text(),
    "write": lambda one, other: Path(one).write_text(other),
    "append": lambda one, other: print(other, file=(file := open(one, "a"))) or file.close(),
    "exists": lambda one, _: os.path.exists(one),
    "size": lambda one, _: os.path.getsize(one),
    "list": lambda one, _: os.listdir(one),
    "mkdir": lambda one, _: os.mkdir(one),
    "rmdir": lambda one, _: os.rmdir(one),
    "remove": lambda one, _: os.remove(one),
    "rename": lambda one, other: os.rename(one, other),
    "link": lambda one, other: os.symlink(one, other),
}


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(sorted(_STEPS)), _NAMES, _NAMES, st.booleans()), min_size=4, max_size=25))
def test_any_sequence_of_calls_replays_whether_the_program_or_a_tool_makes_them(tmp_path_factory, steps):
    def step(name, one, other):
        return outcome(lambda: _STEPS[name](one, other))

    def run():
        return [(sp.tool("step")(step) if by_tool else step)(*rest) for *rest, by_tool in steps]

    base, tape = tmp_path_factory.mktemp("steps"), sp.empty_tape()
    os.symlink("d", fill(base / "recorded", {"a": "A", "d/a": "DA", "d/e/a": "DEA"}) / "l")
    with contextlib.chdir(base / "recorded"), sp.episode(tape, instrument=["files"]):
        recorded = run()
    with contextlib.chdir(fill(base / "empty", {})), sp.episode(tape, instrument=["files"]):
        assert run() == recorded
    assert state_of(base / "empty") == {}


@pytest.mark.interpreter
def test_a_built_in_keeps_its_hash(tape):
    names = {os.remove: "remove", open: "open", input: "input", time.time: "time", len: "len"}
    keys = list(names)
    with sp.episode(tape):
        assert [names[key] for key in keys] == list(names.values())
        assert (names[os.remove], names[open], os.stat in os.supports_fd) == ("remove", "open", True)
        inside = set(keys)
    assert all(key in inside for key in keys)
