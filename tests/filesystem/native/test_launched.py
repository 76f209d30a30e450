"""Under a launcher, native code finds the recorded files in a replay, and writes to the shadow tree."""

import os
import random
import sys

import pytest

from support.disks import fill, state_of
from support.native import LIBC, WITHOUT_FANOTIFY
from support.programs import CLI, run, tape_bytes

pytestmark = [pytest.mark.kernel("seccomp"), pytest.mark.slow]


@pytest.fixture(params=["fanotify", "inotify"])
def kernel(request):
    """The words to put before a command, so that the kernel offers it this way of watching."""
    return [sys.executable, "-c", WITHOUT_FANOTIFY] if request.param == "inotify" else []


class Project:
    def __init__(self, tmp_path, source, files, before=()):
        self.tape, self.before = tmp_path / "run.tape", before
        self.folder = fill(tmp_path / "project", {"app.py": LIBC + source, **files})
        self.clone = fill(tmp_path / "deeper" / "clone", {"app.py": LIBC + source})

    def launch(self, mode, *options, cwd=None, tape=None, **env):
        command = [*self.before, CLI, mode, tape or self.tape, *options, "--", sys.executable, "app.py"]
        return run(*command, cwd=cwd or self.folder, env=env)

    def record(self):
        done = self.launch("record")
        assert done.returncode == 0, done.stderr
        return done

    def round_trip(self):
        """Replay in a clone with no data, and in the folder as the recording left it. Returns what was printed."""
        printed = self.record().stdout
        for folder in (self.clone, self.folder):
            before = state_of(folder)
            done = self.launch("replay", "--strict", cwd=folder)
            assert (done.returncode, done.stdout) == (0, printed), done.stderr
            assert state_of(folder) == before
        return printed


def test_reads_and_writes_by_relative_and_absolute_paths(tmp_path, kernel):
    source = """
print(read("a.bin"), read(here("store/b.bin")), read(here("absent.bin")), read("current/b.bin"))
write(here("store/b.bin"), read("store/b.bin") + b"!")
print(mkdir(here("new")), write(here("new/c.tmp"), b"c"), rename(here("new/c.tmp"), here("new/c.bin")))
print(unlink(here("a.bin")), os.path.exists("a.bin"), open("store/b.bin").read(), open("new/c.bin").read())
pathlib.Path("d.bin").write_text("from Python")
print(read(here("d.bin")), listing(here("store")))
"""
    project = Project(tmp_path, source, {"a.bin": "a", "store/b.bin": "b", "store/unread.bin": "private"}, kernel)
    (project.folder / "current").symlink_to("store")
    assert project.round_trip().splitlines() == [
        "b'a' b'b' None b'b'",
        "True True True",
        "True False b! c",
        "b'from Python' ['b.bin', 'unread.bin']",
    ]
    assert b"private" not in tape_bytes(project.tape)


def test_python_and_live_commands_see_what_native_code_writes_now(tmp_path):
    source = """
write(here("out.bin"), os.environ["WORD"].encode())
print(open("out.bin").read(), subprocess.check_output(["cat", "out.bin"], text=True))
"""
    project = Project(tmp_path, source, {})
    assert project.launch("record", WORD="then").stdout == "then then\n"
    done = project.launch("replay", "--live", "process:cat", "--keep-files", tmp_path / "kept", WORD="now")
    assert (done.returncode, done.stdout) == (0, "now now\n"), done.stderr
    assert (tmp_path / "kept/out.bin").read_text() == "now"
    assert (project.folder / "out.bin").read_text() == "then"


def test_what_only_a_command_or_a_tool_reads_stays_off_the_tape(tmp_path, kernel):
    source = """
import softprobe_otel as sp
@sp.tool
def export():
    return write("export.bin", str(len(read("tool.bin"))).encode())
subprocess.run(["cksum", "command.bin"], check=True)
print(export(), read("export.bin"))
"""
    project = Project(tmp_path, source, {"tool.bin": "for the tool", "command.bin": "for the command"}, kernel)
    assert project.round_trip().endswith("True b'12'\n")
    assert b"for the" not in tape_bytes(project.tape)


def test_a_workers_reads_are_taped(tmp_path, kernel):
    source = """
import multiprocessing
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(read, [here(method + ".bin")]))
"""
    assert Project(tmp_path, source, {"fork.bin": "f", "spawn.bin": "s"}, kernel).round_trip() == "b'f'\nb's'\n"


def test_a_read_just_before_os_exit_is_taped(tmp_path):
    assert Project(tmp_path, "print(read('a.bin'), flush=True); os._exit(0)", {"a.bin": "a"}).round_trip() == "b'a'\n"


def test_a_temporary_file_of_pythons_is_filled_by_its_name(tmp_path):
    source = """
import tempfile
with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryDirectory() as folder:
    write(file.name, b"one"), write(folder + "/two", b"two")
    print(open(file.name).read(), open(folder + "/two").read())
"""
    assert Project(tmp_path, source, {}).round_trip() == "one two\n"


@pytest.mark.parametrize("recorded", ["os.listdir()", "read('other.bin')", "read('other.bin'), os.listdir()"])
def test_a_file_that_the_tape_lacks_fails_the_replay(tmp_path, recorded):
    source = f"{recorded}\nif os.getenv('MORE'): print(read('data.bin'))"
    project = Project(tmp_path, source, {"data.bin": "data", "other.bin": ""})
    project.record()
    done = project.launch("replay", MORE=1)
    assert (done.returncode, "--live file:data.bin" in done.stderr) == (3, True), done.stderr
    done = project.launch("replay", "--live", "file:data.bin", MORE=1)
    assert (done.returncode, done.stdout) == (0, "b'data'\n"), done.stderr


def test_an_output_may_replace_a_stub_on_a_tape_with_no_native_entries(tmp_path):
    source = "os.path.exists('out.bin')\nif os.getenv('MORE'): print(write('out.bin', b'new'), open('out.bin').read())"
    project = Project(tmp_path, source, {"out.bin": "old"})
    project.record()
    done = project.launch("replay", MORE=1)
    assert (done.returncode, done.stdout) == (0, "True new\n"), done.stderr


def test_an_edited_input_is_named_and_an_out_tape_stands_alone(tmp_path):
    project = Project(tmp_path, "print(read(here('price.bin')))", {"price.bin": "12"})
    project.record()
    fill(project.folder, {"price.bin": "99"})
    done = project.launch("replay", "--strict")
    assert (done.returncode, "price.bin was edited" in done.stderr) == (3, True), done.stderr
    assert project.launch("replay", "--pin", "file:price.bin", "--out", tmp_path / "out.tape").stdout == "b'12'\n"
    assert project.launch("replay", cwd=project.clone, tape=tmp_path / "out.tape").stdout == "b'12'\n"


def test_a_large_file_is_pinned_unless_the_run_changes_it(tmp_path):
    source = """
print(len(read(here("index.bin"))), len(read("store.bin")), write("store.bin", b"small"))
"""
    project = Project(tmp_path, source, dict.fromkeys(("index.bin", "store.bin"), bytes(17 << 20)))
    printed = project.record().stdout
    done = project.launch("replay")
    assert (done.returncode, done.stdout) == (0, printed), done.stderr
    done = project.launch("replay", cwd=project.clone)
    assert (done.returncode, "native code used index.bin, and the file with" in done.stderr) == (3, True), done.stderr


def test_a_changed_file_that_was_not_copied_is_named_in_both_runs(tmp_path):
    project = Project(tmp_path, "write('notes.md', read('notes.md') + b'!')", {"notes.md": "prose"})
    assert "cannot replay: native code used notes.md" in project.record().stderr
    done = project.launch("replay")
    assert (done.returncode, "notes.md" in done.stderr) == (3, True)


def test_without_the_redirect_relative_paths_work_and_absolute_ones_fail(tmp_path):
    # A program that imports pytest may use real files of its own, so its paths are left alone.
    source = "import pytest\nprint(read(os.path.join(os.environ['FROM'], 'a.bin')))"
    project = Project(tmp_path, source, {"a.bin": "a"})
    assert project.launch("record", FROM="").returncode == 0
    done = project.launch("replay", cwd=project.clone, FROM="")
    assert (done.returncode, done.stdout) == (0, "b'a'\n"), done.stderr
    done = project.launch("replay", cwd=project.clone, FROM=project.clone)
    assert (done.returncode, "did not open the replay's a.bin" in done.stderr) == (3, True), done.stderr


def test_duckdb_and_pyarrow(tmp_path):
    duckdb, _ = pytest.importorskip("duckdb"), pytest.importorskip("pyarrow")
    source = """
import duckdb, pyarrow.parquet
with duckdb.connect(here("memory.duckdb")) as database:
    database.sql("insert into notes values (7); copy notes to 'parts/new.parquet'")
    print(database.sql("select count(*) from notes").fetchall(), pyarrow.parquet.read_table(here("parts")).num_rows)
"""
    project = Project(tmp_path, source, {})
    os.mkdir(project.folder / "parts")
    with duckdb.connect(project.folder / "memory.duckdb") as database:
        database.sql(f"create table notes as from range(4); copy notes to '{project.folder}/parts/old.parquet'")
    assert project.round_trip() == "[(5,)] 9\n"


_NAMES = ["a.bin", "b.bin", "c.bin", "store/d.bin", "store/e.bin", "new/f.bin"]
_STEPS = [
    "read({p})",
    "read({p})",
    "write({p}, b'{n}')",
    "append({p}, b'{n}')",
    "rename({p}, {q})",
    "unlink({p})",
    "mkdir(here('new'))",
    "listing(here('store'))",
    "open({p}).read()",
    "pathlib.Path({p}).write_text('{n}')",
    "open({p}, 'a').write('{n}')",
    "os.replace({p}, {q})",
    "os.remove({p})",
    "os.path.getsize({p})",
    "os.path.exists({p})",
    "sorted(os.listdir('store'))",
    "os.mkdir('new')",
    "shell('echo {n} >> {a}')",
    "shell('mv {a} {b}')",
    "shell('rm {a}')",
    "shell('cat {a}')",
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "4"))))
def test_python_native_code_and_commands_share_one_tree(tmp_path, kernel, seed):
    draw, lines = random.Random(seed), []
    for number in range(40):
        a, b = draw.sample(_NAMES, 2)
        p, q = (draw.choice(["{!r}", "here({!r})"]).format(name) for name in (a, b))
        lines.append(f"print({number}, attempt(lambda: {draw.choice(_STEPS).format(p=p, q=q, a=a, b=b, n=number)}))")
    lines.append(f"print([read(name) for name in {_NAMES}])")
    files = {name: name for name in _NAMES[:-1] if name == "store/d.bin" or draw.random() < 0.7}
    plain = Project(tmp_path / "plain", "\n".join(lines), files)
    expected = run(sys.executable, "app.py", cwd=plain.folder).stdout
    project = Project(tmp_path, "\n".join(lines), files, kernel)
    assert project.round_trip() == expected
    assert state_of(project.folder) == state_of(plain.folder)
