import json
import re
import sys
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel.config.defaults import project_defaults
from support.programs import BIN, CLI, run

TABLE = "[tool.softprobe-otel]\n"
SHOW = "import json, softprobe_otel as sp; print(json.dumps(sp.get_episode_context().plan.options))"


def defaults(folder, content):
    (folder / "pyproject.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return project_defaults(folder)


@pytest.mark.parametrize(
    "launcher",
    [
        [CLI, "run", "--", sys.executable],
        [sys.executable, "-m", "softprobe_otel.register"],
        [BIN / "opentelemetry-instrument", sys.executable],
    ],
    ids=["command", "register", "opentelemetry"],
)
def test_every_launcher_reads_the_file_from_a_folder_below_it(tmp_path, launcher):
    defaults(tmp_path, TABLE + "closure = 'closure.json'\nepisode-id = 'file'\nredact = ['header:x-a']")
    variables = {"TAPE": "run.tape", "EPISODE_ID": "variable", "REDACT": "header:x-b"}
    variables = {f"OTEL_PYTHON_SOFTPROBE_{name}": value for name, value in variables.items()}
    result = run(*launcher, "-c", "pass", cwd=tmp_path / "below", env=variables)
    assert result.returncode == 0, result.stderr
    setup = sp.load_tape(tmp_path / "below/run.tape").setup
    assert (setup.episode_id, setup.redact) == ("variable", ["header:x-a", "header:x-b"])
    assert (tmp_path / "closure.json").exists()


def test_the_command_line_outranks_the_file_and_replaces_what_goes_live(tmp_path):
    defaults(tmp_path, TABLE + "mode = 'replay'\nstrict = true\nlive = ['model']\nignore = ['query:a']")
    options = ["--no-strict", "--live", "tool:x", "--ignore", "query:b"]
    result = run(CLI, "record", "run.tape", *options, "--", sys.executable, "-c", SHOW, cwd=tmp_path)
    expected = {"mode": "record", "strict": False, "live": ["tool:x"], "ignore": ["query:a", "query:b"]}
    assert json.loads(result.stdout) == expected


def test_a_bad_file_stops_the_run_before_the_program(tmp_path):
    (tmp_path / "pyproject.toml").write_text(TABLE + "redcat = []")
    result = run(CLI, "record", "run.tape", "--", sys.executable, "-c", "print('ran')", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "pyproject.toml: redcat" in result.stderr


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (TABLE + "stritc = true", "stritc in .*did you mean strict"),
        (TABLE + "strict = 'yes'", "strict in .*bool"),
        (TABLE + "live = ['modle']", "live in .*unknown rule"),
        (TABLE + "workspace = 3", "workspace in "),
        (TABLE + "allow-misses = true\nallow_misses = false", "given twice"),
        (TABLE + "strict = ", "not valid TOML"),
        ((TABLE + "strict = true").encode("utf-16"), "UTF-8"),
        ("[tool.softprobe_otel]", "must be spelled"),
        ("[softprobe-otel]", "must be spelled"),
        ("[tools.softprobe-otel]", "must be spelled"),
        ("[tool.softprobe]\nredact = ['json:ssn']", "must be spelled"),
        ("[[tool.softprobe-otel]]", "must be a table"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, content, complaint):
    with pytest.raises(sp.UsageError, match=f"pyproject.toml.*{complaint}"):
        defaults(tmp_path, content)


def test_another_tool_may_be_named_softprobe(tmp_path):
    assert defaults(tmp_path, f"[tool.softprobe]\nmode = 'capture'\nport = 1\n{TABLE}strict = true") == {"strict": True}


def test_a_file_saved_on_windows_is_read(tmp_path):
    assert defaults(tmp_path, f"\ufeff{TABLE}strict = true\n".replace("\n", "\r\n")) == {"strict": True}


def test_paths_and_file_rules_are_relative_to_the_file(tmp_path):
    found = defaults(tmp_path, TABLE + "workspace = 'seed'\npin = ['file:prompts/*.md', 'file:*.txt']")
    assert found == {"workspace": str(tmp_path / "seed"), "pin": [f"file:{tmp_path}/prompts/*.md", "file:*.txt"]}


def test_the_search_passes_a_file_without_the_table_and_ends_at_the_repository(tmp_path):
    defaults(tmp_path, TABLE + "strict = true")
    (package := tmp_path / "package").mkdir()
    assert defaults(package, "[project]\ndependencies = ['softprobe-otel']") == {"strict": True}
    (package / ".git").mkdir()
    assert project_defaults(package) == {}


def test_the_manuals_example_is_valid(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    assert defaults(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])["strict"] is True


def test_an_episode_takes_only_the_secrets_from_the_project_and_the_environment(tmp_path, tape, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.softprobe-otel]\nredact = "json:pin"\nmute = "tool:look"\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTEL_PYTHON_SOFTPROBE_REDACT", "json:badge")
    with sp.episode(tape):
        sp.wrap_tool_call(operation="look", args={"pin": "first-value", "badge": "second-value", "x": "kept"}, fn=int)
    assert [word in tape.read_text() for word in ("first-value", "second-value", "kept")] == [False, False, True]
