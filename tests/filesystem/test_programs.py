"""Whole programs under the launchers."""

import shutil
import sys

import pytest

import softprobe_otel as sp
from support.disks import fill, state_of
from support.programs import CLI, run, tape_bytes

REPORTER = """
import logging, os, pathlib, urllib.request
from dotenv import load_dotenv

load_dotenv()
logging.basicConfig(filename="agent.log", level=logging.INFO)
prompt = (pathlib.Path(__file__).parent / "prompts/system.txt").read_text()
headers = {"Authorization": "Bearer " + os.environ["SHOP_API_KEY"], "X-Tenant": os.environ["TENANT"]}
with urllib.request.urlopen(urllib.request.Request(os.environ["BASE_URL"], prompt.encode(), headers)) as answer:
    logging.info("asked %s", os.environ["MODEL"])
os.makedirs("reports", exist_ok=True)
pathlib.Path("reports/today.md").write_text(f"{os.environ['MODEL']} {prompt} {answer.status}")
print(open("reports/today.md").read())
"""


def files_on(tape):
    return [entry.operation for entry in sp.load_tape(tape).entries if entry.category == "FILESYSTEM"]


@pytest.mark.slow
def test_a_script_with_dotenv_a_log_a_prompt_and_a_report(tmp_path, tape, world):
    def launch(command, cwd, *options):
        done = run(CLI, command, tape, *options, "--", sys.executable, "app/agent.py", cwd=cwd)
        assert done.returncode == 0, done.stderr
        return done

    committed = {"app/agent.py": REPORTER, "app/prompts/system.txt": "Be brief.", "pyproject.toml": ""}
    env = f"MODEL=model-a\nBASE_URL={world.url}\nSHOP_API_KEY=made-up-123456\nTENANT=made-up-0a1b2c3d4e5f6a7b8c9d\n"
    project = fill(tmp_path / "project", committed | {".env": env, "agent.log": "made-up past\n"})
    recorded = launch("record", project)
    assert b"made-up" not in tape_bytes(tape)
    clone = fill(tmp_path / "ci/deep/clone", committed)
    for place in (project, clone):
        before = state_of(place)
        with world.unreached():
            replayed = launch("replay", place, "--strict", "--keep-files", tmp_path / "kept")
        assert replayed.stdout == recorded.stdout == "model-a Be brief. 200\n"
        assert "wrote agent.log, reports/today.md" in replayed.stderr
        assert state_of(place) == before
    assert (tmp_path / "kept/agent.log").read_text() == "INFO:root:asked model-a\n" * 2
    (clone / "app/prompts/system.txt").write_text("Be thorough.")
    edited = run(CLI, "replay", tape, "--", sys.executable, "app/agent.py", cwd=clone)
    assert (edited.returncode, "app/prompts/system.txt was edited" in edited.stderr) == (3, True)


@pytest.mark.slow
def test_state_is_no_input_though_the_program_ended_abruptly(program):
    app = program("""
        import os, pathlib
        count = pathlib.Path("count")
        count.write_text(count.read_text() + "+")
        os._exit(0)
    """)
    project = fill(app.script.parent, {"count": "+"})
    assert app.launch("record", cwd=project).returncode == 0
    assert app.launch("replay", cwd=project).returncode == 0


@pytest.mark.slow
def test_libraries_imports_and_tracebacks_put_nothing_on_the_tape(program, world, tmp_path):
    editable = {
        "shop/__init__.py": "import pathlib\nDATA = pathlib.Path(__file__).with_name('d').read_text()",
        "shop/d": "d",
    }
    app = program("""
        import importlib.metadata, importlib.resources, inspect, traceback, warnings, zoneinfo
        import agents, pandas, pydantic_ai, langgraph.graph
        import helper, shop

        pandas.DataFrame({"x": [1, 2]}).to_csv("table.csv")
        print(pandas.read_csv("table.csv")["x"].sum(), pandas.Timestamp("2020-01-01", tz="Europe/Paris"))
        print(shop.DATA, importlib.resources.files("shop").joinpath("d").read_text(), inspect.getsource(helper.fail))
        print(len(list(importlib.metadata.distributions())) > 0)
        warnings.warn("shown with its line")
        try:
            helper.fail()
        except ValueError:
            print(traceback.format_exc())
    """)
    fill(app.script.parent, {"helper.py": "def fail():\n    raise ValueError\n"})
    env = {"PYTHONPATH": fill(tmp_path / "checkout", editable), "OPENAI_AGENTS_DISABLE_TRACING": 1}
    assert "    raise ValueError" in app.round_trip(world, env=env)
    assert set(files_on(app.tape)) == {"table.csv", "the program's writes"}


def test_an_uncaught_exception_shows_its_source_and_tapes_none(program):
    app = program("""
        import threading

        def fail():
            raise ValueError("shown")

        (thread := threading.Thread(target=fail)).start()
        thread.join()
        fail()
    """)
    for done in (app.record(), app.replay()):
        assert (done.returncode, done.stderr.count('raise ValueError("shown")')) == (1, 2), done.stderr
    assert files_on(app.tape) == []


@pytest.mark.slow
def test_worker_processes_share_one_shadow_tree(program, world):
    app = program("""
        import multiprocessing, os, pathlib

        def work(number):
            text = pathlib.Path("given").read_text() + pathlib.Path("made").read_text()
            pathlib.Path(f"{number}.out").write_text(text)

        if __name__ == "__main__":
            pathlib.Path("made").write_text("made")
            for start, method in enumerate(["fork", "spawn"]):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    pool.map(work, range(start * 4, start * 4 + 4))
            print(sorted(os.listdir()), pathlib.Path("7.out").read_text())
    """)
    fill(app.folder / "record", {"given": "given "})
    assert app.round_trip(world).endswith("given made\n")
    assert files_on(app.tape).count("given") == 1


def test_native_code_works_in_the_shadow_tree_and_imports_on_the_real_disk(tmp_path, tape):
    source = """if True:
        import contextlib, os, runpy, shelve, sqlite3, sys
        sys.path.append("lib")
        import near, far

        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            database.executescript("attach 'side.db' as side; create table side.t(x)")
        with shelve.open(os.path.abspath("shelf")) as shelf:
            shelf["runs"] = shelf.get("runs", 0) + 1
            print(shelf["runs"], os.path.getsize("side.db"), os.getcwd(), far.__file__, runpy.run_path("near.py")["x"])
    """
    project = fill(tmp_path / "project", {"near.py": "x = 1", "lib/far.py": ""})
    results, before = [], state_of(project)
    for command in ("record", "replay"):
        for made in project.glob("s*"):
            made.unlink()
        results.append(run(CLI, command, tape, "--", sys.executable, "-Bc", source, cwd=project))
        assert results[-1].returncode == 0, results[-1].stderr
    assert results[0].stdout == results[1].stdout
    assert state_of(project) == before


def test_the_workspace_option_under_both_launchers(tmp_path):
    source = "import helper, os, pathlib\npathlib.Path(__file__).with_name('out').write_text('x')\nprint(os.listdir())"
    seed = fill(tmp_path / "seed", {"agent.py": source, "helper.py": ""})
    recorded = run(CLI, "record", "run.tape", "--workspace", ".", "--", sys.executable, "agent.py", cwd=seed)
    assert recorded.stdout == "['agent.py', 'helper.py', 'out']\n", recorded.stderr
    clone = shutil.copytree(seed, tmp_path / "clone")
    env = {"OTEL_PYTHON_SOFTPROBE_TAPE": "run.tape", "OTEL_PYTHON_SOFTPROBE_WORKSPACE": "."}
    replayed = run(sys.executable, "-m", "softprobe_otel.register", "agent.py", cwd=clone, env=env)
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    assert sorted(state_of(seed)) == sorted(state_of(clone)) == ["agent.py", "helper.py", "run.tape"]


@pytest.mark.slow
def test_pytest_and_its_numbered_folders_under_the_launcher(tmp_path, tape):
    source = "def test_it(tmp_path): (tmp_path / 'x').write_text(open('data').read()); assert [*tmp_path.iterdir()]"
    project = fill(tmp_path / "project", {"test_it.py": source, "data": "data"})
    for command in ("record", "replay"):
        pytest = [sys.executable, "-m", "pytest", "-q", f"--junitxml={command}.xml"]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "TMPDIR": fill(tmp_path / "tmp", {})}
        done = run(CLI, command, tape, "--", *pytest, cwd=project, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        assert (project / f"{command}.xml").exists()
        (project / "data").unlink(missing_ok=True)
    assert not [name for name in files_on(tape) if "test_it.py" in name or "cache" in name]
