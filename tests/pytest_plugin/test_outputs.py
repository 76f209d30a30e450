"""Where `out`, `closure` and `keep_files` go, what a failure shows, and a marker's secrets under a launcher."""

import pytest

import softprobe_otel as sp
from support.programs import CLI

TESTS = """
@pytest.mark.softprobe
@pytest.mark.parametrize("name", "ab")
def test_get(name):
    get("/" + name)

@pytest.mark.softprobe(out="own")
def test_own():
    get("/own")
"""


@pytest.mark.slow
def test_each_test_gets_its_own_outputs_or_fails(suite):
    suite.write("tests/test_a.py", TESTS)
    suite.passes()
    suite.replays(OTEL_PYTHON_SOFTPROBE_OUT="new", OTEL_PYTHON_SOFTPROBE_CLOSURE="closures")
    for name in "ab":
        [entry] = sp.load_tape(suite.folder / f"new/tests/test_a/test_get[{name}].tape").entries
        assert entry.operation.endswith("/" + name)
    assert (suite.folder / "tests/own").is_file()
    assert len(list(suite.folder.glob("closures/tests/test_a/*.json"))) == 3

    shared = suite.run(OTEL_PYTHON_SOFTPROBE_OUT="one.tape")
    assert shared.outcomes == {"test_get[a]": "failure", "test_get[b]": "failure", "test_own": "passed"}
    assert "2 tests would each replace" in shared.messages["test_get[a]"]
    assert not (suite.folder / "one.tape").exists()
    suite.replays("tests/test_a.py::test_get[b]", OTEL_PYTHON_SOFTPROBE_OUT="one.tape")
    assert (suite.folder / "one.tape").is_file()


@pytest.mark.slow
def test_a_launcher_does_not_drop_a_markers_secrets(suite, world):
    suite.write("test_a.py", '@pytest.mark.softprobe(redact="query:pin")\ndef test_get():\n    get("/?pin=private")\n')
    with world.unreached():
        refused = suite.run(launcher=[CLI, "record", "all.tape", "--"])
    assert refused.returncode
    assert "add --redact 'query:pin'" in refused.stderr
    suite.passes(launcher=[CLI, "record", "all.tape", "--redact", "query:pin", "--"])


@pytest.mark.slow
def test_a_failure_shows_the_programs_frames_and_a_miss_once(suite):
    source = """
        import softprobe_otel as sp, tools

        @pytest.mark.softprobe
        def test_miss():
            get(os.getenv("WHERE", "/"))

        @pytest.mark.softprobe
        def test_error():
            with pytest.raises(KeyError if os.getenv("WHERE") else ValueError):
                sp.wrap_tool_call(operation="parse", fn=tools.parse)
        """
    suite.write("test_a.py", source)
    suite.write("tools.py", "def parse():\n    int('x')")
    suite.passes()
    (suite.folder / "tools.py").write_text("parse = int")  # the recorded frame is past its end
    failed = suite.run(WHERE="/other")
    assert failed.outcomes == {"test_miss": "failure", "test_error": "failure"}
    assert failed.messages["test_miss"].count("reason: never recorded") == 1
    assert "tools.py" in failed.messages["test_error"]
    assert "softprobe_instrumentors/" not in failed.stdout
    assert "softprobe_otel/" not in failed.stdout
    assert "INTERNALERROR" not in suite.run(launcher=[CLI, "replay", "tapes/test_a/test_error.tape", "--"]).stdout
