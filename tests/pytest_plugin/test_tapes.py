"""When a tape is made, kept, replayed and reported."""

import re

import pytest
from hypothesis import given, strategies as st

from softprobe_otel._util.file_names import file_name
from support.manual import examples_of

MARKED = "pytestmark = pytest.mark.softprobe\n"


@pytest.mark.slow
def test_functions_classes_fixtures_and_odd_ids_each_replay_from_their_own_tape(suite, world):
    suite.write(
        "tests/test_a.py",
        """
        import unittest

        @pytest.fixture(autouse=True)
        def account():
            yield get("/open")
            get("/close")

        @pytest.mark.softprobe(strict=True, input={"n": 1})
        def test_plain(softprobe):
            assert b"/plain" in get("/plain")
            assert softprobe.mode == ("replay" if os.getenv("CI") else "record")
            assert softprobe.input == {"n": 1}
            assert "/open" in softprobe.tape.entries[0].operation

        def test_by_fixture(softprobe):
            get("/fixture")

        @pytest.mark.softprobe("named.tape")
        def test_named():
            get("/named")

        @pytest.mark.softprobe
        class TestOne:
            def test_plain(self):
                get("/one")

            @pytest.mark.parametrize("n", range(6), ids=["a/b", "a:b", "A", "a", "../../up", "long" * 99])
            def test_ids(self, n):
                get(f"/{n}")

        @pytest.mark.softprobe
        class Two(unittest.TestCase):
            def setUp(self):
                get("/set-up")

            def test_plain(self):
                get("/two")
        """,
    )
    assert "tapes recorded (11):" in suite.passes().stdout
    tapes = suite.tapes()
    assert len({tape.lower() for tape in tapes}) == 11
    assert {"tests/named.tape", "tests/tapes/test_a/test_plain.tape", "tests/tapes/test_a/Two.test_plain.tape"} < {
        *tapes
    }
    assert world.requests.count("GET /close") == 11
    section = suite.replays().stdout.partition("= softprobe-otel =")[2].splitlines()
    assert [line for line in section if line.endswith(":")] == ["replayed without the kernel's guards (2):"]


@given(st.text(), st.text())
def test_file_names_are_safe_and_distinct(one, other):
    first, second = (file_name([], f"test_x[{text}]") for text in (one, other))
    assert re.fullmatch(r"test_x[\w.+\[\]-]{,120}", first, re.ASCII)
    assert (first.lower() == second.lower()) == (one == other)


def test_in_ci_a_missing_tape_fails_unless_the_command_line_says_otherwise(suite, world):
    suite.write(
        "test_a.py",
        """
        @pytest.fixture(scope="module")
        def wide():
            get("/wide")

        @pytest.mark.softprobe(mode="record")
        def test_new(wide):
            get("/new")

        @pytest.mark.skip
        @pytest.mark.softprobe
        def test_skipped():
            pass
        """,
    )
    with world.unreached():
        result = suite.run(CI="0")
    assert result.outcomes == {"test_new": "failure", "test_skipped": "skipped"}
    assert "test_new.tape does not exist" in result.messages["test_new"]
    assert suite.tapes() == []
    suite.passes("--softprobe-mode=auto", CI="true")
    assert suite.tapes() == ["tapes/test_a/test_new.tape"]


@pytest.mark.slow
def test_a_test_that_does_not_pass_neither_makes_nor_replaces_a_tape(suite):
    suite.write(
        "test_a.py",
        MARKED
        + """
import unittest
BROKEN = os.getenv("BROKEN")

@pytest.fixture
def bad_end():
    yield
    assert not BROKEN

def test_body():
    assert get("/") and not BROKEN

def test_teardown(bad_end):
    get("/")

def test_subtest(subtests):
    with subtests.test():
        assert get("/") and not BROKEN

def test_skips():
    get("/")
    if BROKEN:
        pytest.skip()

@pytest.mark.xfail
def test_expected():
    assert get("/") and not BROKEN

class Case(unittest.TestCase):
    def test_case(self):
        assert get("/") and not BROKEN

def test_interrupted():
    get("/")
    if BROKEN:
        raise KeyboardInterrupt
""",
    )
    assert "recordings not kept" in suite.run("--softprobe-mode=record", BROKEN=1).stdout
    assert suite.tapes() == []
    suite.passes()
    before = {tape: (suite.folder / tape).read_bytes() for tape in suite.tapes()}
    assert len(before) == 7
    suite.run("--softprobe-mode=record", BROKEN=1)
    assert {tape: (suite.folder / tape).read_bytes() for tape in suite.tapes()} == before
    suite.passes("--softprobe-mode=record")
    assert all((suite.folder / tape).read_bytes() != content for tape, content in before.items())
    assert len(list((suite.folder / "tapes/test_a").iterdir())) == 7


@pytest.mark.slow
def test_a_miss_fails_the_test_whatever_the_test_makes_of_it(suite, world):
    suite.write(
        "test_a.py",
        MARKED
        + """
import threading
PATH = "/ask?q=" + os.environ["Q"]

@pytest.fixture
def before():
    attempt(PATH)

@pytest.fixture
def after():
    yield
    attempt(PATH)

def test_swallowed():
    attempt(PATH)

def test_swallowed_then_failed():
    assert attempt(PATH)

def test_in_thread():
    (thread := threading.Thread(target=attempt, args=[PATH])).start()
    thread.join()

def test_in_setup(before):
    pass

def test_then_skipped():
    attempt(PATH) or pytest.skip()

@pytest.mark.xfail
def test_expected():
    get(PATH)

def test_in_teardown(after):
    pass

@pytest.mark.softprobe(allow_misses=True)
def test_allowed():
    attempt(PATH)
""",
    )
    suite.passes(Q="old")
    with world.unreached():
        result = suite.run(Q="new")
    assert result.outcomes.pop("test_allowed") == "passed"
    assert all("replay miss" in result.messages[name] for name in result.outcomes), result.stdout
    assert list(result.outcomes.values()) == ["failure"] * 7
    assert re.search(r"query:q\s+recorded: .*old.*\s+this run: .*new", result.messages["test_swallowed"])
    assert "misses allowed" in result.stdout


@pytest.mark.slow
def test_the_summary_names_unused_entries_and_only_true_orphans(suite):
    test = "def test_{}():\n    get('/first')\n    os.getenv('CI') or get('/second')\n"
    suite.write("test_a.py", MARKED + "".join(map(test.format, ["kept", "deselected", "removed"])))
    suite.write("test_gone.py", MARKED + test.format("gone"))
    suite.passes()
    suite.write("test_a.py", MARKED + "".join(map(test.format, ["kept", "deselected"])))
    (suite.folder / "test_gone.py").unlink()
    output = suite.replays("-k", "kept").stdout
    assert re.search(r"unused entries \(1\):\n  tapes/test_a/test_kept.tape: entry 2 \(GET .*/second\)", output)
    assert "uses (2):\n  tapes/test_a/test_removed.tape\n  tapes/test_gone/test_gone.tape\n" in output
    strict = suite.run("test_a.py::test_kept", CI=1, OTEL_PYTHON_SOFTPROBE_STRICT=1)
    assert "did not use entry 2" in strict.messages["test_kept"]
    assert re.search(r"= 1 failed in", strict.stdout)
    assert "orphaned" not in strict.stdout


def test_options_combine_and_bad_ones_run_nothing(suite, world):
    suite.write("pyproject.toml", "[tool.softprobe-otel]\nignore = ['query:a']\nepisode-id = 'file'\nlive = ['model']")
    suite.write("tests/seed/note.txt", "seeded")
    suite.write("tests/tapes/test_a/test_damaged.tape", "{}")
    suite.write(
        "tests/test_a.py",
        """
        pytestmark = pytest.mark.softprobe(ignore="query:c")

        @pytest.mark.softprobe(ignore=["query:d"], live=[], workspace="seed")
        def test_good(softprobe):
            assert softprobe.plan.options["ignore"] == ["query:a", "query:b", "query:c", "query:d"]
            assert (softprobe.episode_id, softprobe.plan.options["live"]) == ("variable", [])
            assert os.listdir() == ["note.txt"]

        @pytest.mark.softprobe(stritc=True)
        def test_misspelled():
            get("/")

        def test_damaged():
            get("/")

        class TestHidden:
            @pytest.fixture
            def softprobe(self): pass

            def test_hidden(self):
                get("/")
        """,
    )
    with world.unreached():
        result = suite.run(OTEL_PYTHON_SOFTPROBE_IGNORE="query:b", OTEL_PYTHON_SOFTPROBE_EPISODE_ID="variable")
    assert result.outcomes["test_good"] == "passed", result.stdout
    assert "did you mean strict?" in result.messages["test_misspelled"]
    assert "is not a softprobe-otel tape" in result.messages["test_damaged"]
    assert "rename it" in result.messages["test_hidden"]


@pytest.mark.slow
def test_the_manuals_example_records_and_replays(suite):
    user = "def fetch_catalogue(): return get('/')\ndef test_catalogue(catalogue, softprobe): assert catalogue"
    with examples_of("testing.md", "python") as (test, fixture):
        suite.write("test_crm.py", f"from pathlib import Path\n{test}{fixture}{user}")
        suite.passes()
        assert "tapes/test_crm/test_refund.tape" in suite.tapes()
        suite.replays()
