"""Marked tests among other plugins, wider fixtures, keys, files, unmarked tests and launchers."""

import json
import shutil

import pytest

from support.programs import CLI

KEY = "sk-proj-Zq81mV0c7Lw2Ht5Rb9Xn4Kd6"


@pytest.mark.slow
def test_async_tests_and_fixtures_under_pytest_asyncio_and_anyio(suite):
    suite.write(
        "test_a.py",
        """
        import asyncio, httpx, pytest_asyncio

        async def fetch(client, *paths):
            answers = await asyncio.gather(*(client.get(os.environ["WORLD"] + path) for path in paths))
            assert tuple(answer.json()["path"] for answer in answers) == paths

        async def client():
            async with httpx.AsyncClient(verify=False) as made:
                yield made

        async def visited(client):
            await fetch(client, "/before")
            yield client
            await fetch(client, "/after")

        pytestmark = [pytest.mark.softprobe(strict=True), pytest.mark.parametrize("n", [1, 2])]

        @pytest.fixture(scope="module")
        def anyio_backend():
            return "asyncio"

        shared = pytest.fixture(client, scope="module", name="client")
        visit = pytest.fixture(visited, name="visit")

        @pytest.mark.anyio
        async def test_anyio(visit, n, softprobe):
            import softprobe_otel as sp
            await fetch(visit, f"/{n}", "/both")
            assert sp.get_episode_context() is softprobe

        @pytest_asyncio.fixture
        async def own():
            async with httpx.AsyncClient(verify=False) as made:
                await fetch(made, "/before")
                yield made
                await fetch(made, "/after")

        @pytest.mark.asyncio
        async def test_asyncio(own, n):
            await fetch(own, f"/{n}", "/both")

        @pytest.mark.asyncio(loop_scope="session")
        async def test_shared_loop(n):
            await asyncio.to_thread(get, f"/{n}")
        """,
    )
    plugins, scope = ("anyio", "pytest_asyncio.plugin"), "-oasyncio_default_fixture_loop_scope=function"
    suite.passes(scope, plugins=plugins)
    assert len(suite.tapes()) == 6
    suite.replays(scope, plugins=plugins)


@pytest.mark.slow
def test_two_hundred_tests_record_and_replay_under_xdist(suite, world):
    suite.write("conftest.py", "KEY = os.environ['SERVICE_API_KEY']")
    suite.write(
        "test_a.py",
        """
        @pytest.mark.softprobe(strict=True)
        @pytest.mark.parametrize("n", range(200))
        def test_call(n, tmp_path):
            assert f"/{n}?".encode() in get(f"/{n}?folder={tmp_path}")

        def test_unmarked():
            assert ("SERVICE_API_KEY" in os.environ) == ("CI" not in os.environ)
        """,
    )
    assert "tapes recorded (200):" in suite.passes("-n2", plugins=["xdist"], SERVICE_API_KEY=KEY).stdout
    assert len(world.requests) == len(suite.tapes()) == 200
    assert "201 passed" in suite.replays("-n2", plugins=["xdist"]).stdout


@pytest.mark.slow
def test_a_client_built_at_import_gets_a_placeholder_and_a_real_key_wins(suite, world):
    seen = []
    world.routes["/"] = lambda exchange: (seen.append(exchange.headers["Authorization"]), exchange.reply("ok"))
    suite.write(
        "app.py",
        """
        import dotenv, urllib.request
        dotenv.load_dotenv(".env")
        HEADERS = {"Authorization": "Bearer " + os.environ["SERVICE_API_KEY"]}

        def ask():
            urlopen(urllib.request.Request(os.environ["WORLD"], headers=HEADERS)).close()
        """,
    )
    suite.write("conftest.py", "import app\nos.environ.setdefault('OTHER_API_KEY', 'dummy')")
    suite.write("tests/test_plain.py", "def test_default():\n    assert os.environ['OTHER_API_KEY']")
    test = "import app\n@pytest.mark.softprobe\ndef test_ask():\n    app.ask()"
    suite.write("tests/deep/test_a.py", test)
    suite.write(
        "tests/test_live.py", "@pytest.mark.skipif(not os.getenv('SERVICE_API_KEY'), reason='')\ndef test_it(): 1"
    )
    suite.passes(SERVICE_API_KEY=KEY, OTHER_API_KEY=KEY[::-1])
    assert KEY not in (suite.folder / suite.tapes()[0]).read_text()
    assert suite.replays().outcomes == {"test_ask": "passed", "test_it": "skipped", "test_default": "passed"}
    suite.write(".env", f"SERVICE_API_KEY={KEY}")
    suite.write("tests/test_new.py", test)
    suite.passes()
    assert seen == [f"Bearer {KEY}"] * 2


@pytest.mark.slow
def test_a_wider_fixture_is_reported_while_recording_and_refused_on_replay(suite, world):
    suite.write(
        "test_a.py",
        """
        import subprocess, sys
        import softprobe_otel as sp

        @pytest.fixture(scope="session")
        def swallows():
            attempt("/swallowed")

        @pytest.fixture(scope="class")
        def cleans_up():
            yield
            get("/deleted")

        @pytest.fixture(scope="module")
        def taped():
            with sp.episode("fixture.tape"):
                return get("/taped")

        @pytest.fixture(scope="module")
        def prepared(tmp_path_factory):
            folder = tmp_path_factory.mktemp("data")
            subprocess.run("git init -q && echo text > made", shell=True, cwd=folder, check=True)
            subprocess.run(["git", "-c", "user.name=Zoe Doe", "add", "made"], cwd=folder, check=True)
            subprocess.run(["git", "version"], check=True)  # as GitPython does when it is imported
            subprocess.run(["git", "config", "test.note", "two\\n`lines`"], cwd=folder, check=True)
            return folder

        @pytest.fixture(scope="module", params=["", "git --version && "])
        def deploys(request):
            code = f"import urllib.request as r; r.urlopen('{os.environ['WORLD']}/deployed')"
            subprocess.run(f'{request.param}{sys.executable} -S -c "{code}"', shell=True, check=True)

        @pytest.fixture(scope="module")
        def allowed():
            get("/allowed")

        @pytest.fixture(scope="module")
        def shared():
            get("/shared")

        marked = pytest.mark.softprobe

        @marked
        def test_first(swallows): pass

        @marked
        def test_second(swallows): pass

        @marked
        class TestClass:
            def test_end(self, cleans_up): pass

        @marked
        def test_harmless(taped, prepared):
            assert (prepared / "made").exists()

        @marked
        def test_command(deploys): pass

        @marked(live="http:127.0.0.1")
        def test_allowed(allowed): pass

        def test_unmarked(shared): pass

        @marked
        def test_shared(shared): pass
        """,
    )
    recorded = suite.passes().stdout.partition("refused on replay")[2]
    assert "session-scoped fixture swallows: 127.0.0.1" in recorded
    assert "class-scoped fixture cleans_up: 127.0.0.1" in recorded
    world.requests.clear()
    result = suite.run()
    assert world.requests == ["GET /allowed", "GET /shared"]
    refused = {name for name, outcome in result.outcomes.items() if outcome != "passed"}
    assert refused == {"test_first", "test_second", "test_end", "test_command[]", "test_command[git --version && ]"}, (
        result.stdout
    )
    assert all("tried to reach outside" in result.messages[name] for name in refused)
    assert "fixture allowed: 127.0.0.1" in result.stdout
    assert "fixture shared: 127.0.0.1" in result.stdout


@pytest.mark.slow
def test_tmp_path_may_differ_an_edited_file_fails_and_reports_reach_the_disk(suite, tmp_path):
    suite.write("prompt.txt", "Be brief.")
    suite.write(
        "conftest.py",
        """
        def pytest_runtest_logreport(report):
            if report.when == "call":
                with open("own-report.txt", "a") as file:
                    file.write(report.outcome)
        """,
    )
    suite.write(
        "test_a.py",
        """
        import logging, pathlib, subprocess
        pytestmark = pytest.mark.softprobe

        @pytest.mark.parametrize("n", [1, 2])
        def test_with_a_name_so_long_that_folders_are_numbered(tmp_path, n):
            (tmp_path / "in.txt").write_text("text")
            subprocess.run(["cp", tmp_path / "in.txt", tmp_path / "out.txt"], check=True)
            assert (tmp_path / "out.txt").read_text() == "text"
            assert sorted(os.listdir(tmp_path)) == ["in.txt", "out.txt"]
            assert str(tmp_path).encode() in get(f"/?folder={tmp_path}") or os.getenv("CI")

        def test_writes(tmp_path):
            pathlib.Path("output.txt").write_text("the agent's")
            for path in ("agent.log", tmp_path / "read-back.log"):
                logging.root.addHandler(handler := logging.FileHandler(path))
                logging.warning("logged in %s", os.getpid())
                logging.root.removeHandler(handler)
                handler.close()
            assert str(os.getpid()) in (tmp_path / "read-back.log").read_text()

        def test_prompt():
            assert pathlib.Path("prompt.txt").read_text()
        """,
    )
    suite.passes()
    suite.folder = shutil.copytree(suite.folder, tmp_path / "checkout", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("output.txt", "agent.log", "own-report.txt"):
        (suite.folder / name).unlink()
    reports = ["--cov=.", "--cov-context=test", "--cov-report=json", "--log-file=pytest.log"]
    # Coverage's default core since Python 3.14 has no contexts.
    measured = {"plugins": ["pytest_cov"], "COVERAGE_CORE": "ctrace"}
    suite.replays("-k", "not 1", f"--basetemp={tmp_path / 'elsewhere'}", *reports, **measured)
    assert not (suite.folder / "output.txt").exists()
    assert all("logged in" in (suite.folder / name).read_text() for name in ("agent.log", "pytest.log"))
    assert (suite.folder / "own-report.txt").read_text() == "passed" * 3
    covered = json.loads((suite.folder / "coverage.json").read_text())["files"]["test_a.py"]
    assert covered["summary"]["covered_lines"] > 20
    suite.write("prompt.txt", "Be long.")
    assert "prompt.txt" in suite.run("-k", "prompt").messages["test_prompt"]


def test_unmarked_tests_meet_no_patch_and_no_import(suite, world):
    suite.write(
        "test_a.py",
        """
        import sys

        def test_alone():
            ours = {name for name in sys.modules if name.startswith(("softprobe", "opentelemetry", "msgspec", "wrapt"))}
            assert ours == {"softprobe_otel", "softprobe_otel.pytest_plugin", "softprobe_otel.pytest_plugin.layout"}
        """,
    )
    suite.passes()
    suite.write(
        "test_a.py",
        """
        import builtins, http.client, threading

        def functions():
            return [builtins.open, vars(threading.Thread)["start"], *vars(http.client.HTTPConnection).values()]

        PLAIN = functions()

        @pytest.mark.parametrize("marked", [pytest.param(True, marks=pytest.mark.softprobe), False] * 2)
        def test_mixed(marked):
            assert all(now is then for now, then in zip(functions(), PLAIN)) != marked
            get(f"/{marked}")

        @pytest.mark.softprobe
        def test_all(): pass

        @pytest.mark.softprobe(instrument=False)
        def test_narrowed(softprobe):
            get("/")
            assert not softprobe.tape.entries
        """,
    )
    suite.passes()
    assert len(suite.tapes()) == 4


@pytest.mark.slow
def test_under_a_launcher_the_whole_session_is_on_its_tape(suite, world, tape):
    suite.write("test_a.py", "def test_marked(softprobe):\n    get('/' + str(bool(softprobe.mode)))")
    suite.passes(launcher=[CLI, "record", tape, "--"])
    assert (world.requests, suite.tapes()) == (["GET /True"], [])
    suite.replays(launcher=[CLI, "replay", tape, "--"], CI="")
