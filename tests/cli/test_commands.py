import gzip
import json

import httpx
import pytest
from click.testing import CliRunner

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from softprobe_otel.tape.format import Payload
from support.programs import CLI, run

PACKED = gzip.compress(b"unpacked " * 900)


def invoke(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.fixture
def recorded(tape, world):
    world.route("/packed")(lambda exchange: exchange.reply(PACKED, headers=[("Content-Encoding", "gzip")]))
    with sp.episode(tape, episode_id="e1"):
        httpx.post(world.url + "/packed", json={"ask": "Zoë"})
        sp.wrap_tool_call(operation="paint\x1b[31m", fn=lambda: "\x1b]0;title\x07")
        with pytest.raises(KeyError):
            sp.wrap_tool_call(operation="find", fn=lambda: {}["x"])
    return tape


def test_show_lists_the_calls_and_the_closure_as_inert_text(recorded, world):
    shown = invoke("show", recorded, color=True).output
    rows = [line.split() for line in shown.splitlines() if line[:1].isdigit()]
    assert [row[:4] for row in rows] == [
        ["1", "HTTP_CLIENT", "POST", world.url + "/packed"],
        ["2", "TOOL_CALL", "paint\\x1b[31m", "str"],
        ["3", "TOOL_CALL", "find", "raised"],
    ]
    assert "closure: recorded_external" in shown
    assert "\x1b" not in shown + invoke("show", recorded, "--entry", 2, color=True).output


def test_show_one_call_in_full(recorded):
    shown = invoke("show", recorded, "--entry", 1).output
    assert '"ask": "Zoë"' in shown
    assert "unpacked " * 900 in shown
    full = json.loads(invoke("show", recorded, "--entry", 1, "--json").output)
    assert (full["request"]["canonical"]["json"], full["response"]["body"]) == (
        {"ask": "Zoë"},
        {"text": "unpacked " * 900},
    )
    absent = invoke("show", recorded, "--entry", 9)
    assert (absent.exit_code, "has no entry 9" in absent.stderr) == (2, True)


def test_show_as_json(recorded):
    shown = json.loads(invoke("show", recorded, "--json").output)
    assert shown["entries"] == json.loads(recorded.read_text())["entries"]
    assert len(shown["closure"]["dependencies"]) == 3


def test_verify_checks_every_tape_and_never_prints_a_secret(recorded, tmp_path):
    assert invoke("verify", recorded).exit_code == 0
    leaky = sp.load_tape(recorded)
    leaky.entries[1].response.body = Payload('{"access_token": "abc123def456"}')
    leaky.entries[2].response.error = Payload("failed with my-own-secret-77")
    sp.save_tape(tmp_path / "leaky.tape", leaky)
    found = invoke("verify", tmp_path / "leaky.tape", recorded, env={"SHOP_TOKEN": "my-own-secret-77"})
    assert found.exit_code == 1
    assert "entry 2 (TOOL_CALL): the response holds what looks like a credential" in found.output
    assert "entry 3 (TOOL_CALL): the response's error holds the value of SHOP_TOKEN" in found.output
    assert "abc123" not in found.output
    assert "secret-77" not in found.output
    mixed = invoke("verify", tmp_path / "absent.tape", recorded)
    assert (mixed.exit_code, "does not exist" in mixed.stderr, "intact, 3 entries" in mixed.stdout) == (2, True, True)


@pytest.mark.parametrize(
    "arguments", [["record", "a.tape"], ["replay", "a.tape", "python", "app.py"], ["rewind"], ["record", "--", "true"]]
)
def test_bad_usage_exits_2(arguments):
    assert invoke(*arguments).exit_code == 2


@pytest.mark.parametrize("command", main.list_commands(None))
def test_every_command_has_help_with_an_example(command):
    assert f"softprobe-otel {command}" in invoke(command, "--help").output.partition("Example")[2]


@pytest.mark.slow
def test_the_demo_records_and_replays_for_real(tmp_path):
    done = run(CLI, "demo", "--keep", "kept", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    receipts = [line for line in done.stdout.splitlines() if line.startswith("agent: Refunded")]
    assert receipts == [receipts[0]] * 2
    assert "json:messages[0].content" in done.stdout
    assert receipts[0].split()[-1] in (tmp_path / "kept" / "demo.tape").read_text()


def test_verify_takes_a_folder_for_the_tapes_below_it(recorded, tmp_path):
    (below := tmp_path / "test_crm").mkdir()
    assert "holds no .tape file" in invoke("verify", below).output
    (below / "cut.tape").write_bytes(recorded.read_bytes()[:-50])
    done = invoke("verify", tmp_path)
    assert (done.exit_code, done.stdout.count("intact"), "cut.tape" in done.stderr) == (2, 1, True)


def test_the_help_cuts_no_summary_short():
    assert "..." not in invoke("--help", terminal_width=78).output.partition("Commands:")[2]
