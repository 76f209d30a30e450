"""`ordinary`, the names of what was replaced, and what a user's patterns can and cannot do."""

import dataclasses
import datetime as dt
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import pytest

import softprobe_otel as sp
from softprobe_otel.tape import patterns
from softprobe_otel.tape.fields import Fields, parse_path, places
from support.leaks import assert_absent, everything_on
from support.programs import run
from support.world import token

KEY, OTHER = "Zq7Lm2Xv9Rt4Kp8Wd3Hn6", "Yc5Jb8Nf2Gs7Dk4Wq9Tx3"


def tool(*arguments, gives=token):
    return sp.wrap_tool_call(operation="tool", args=list(arguments), fn=gives)


@pytest.mark.parametrize("field", ["json:door.password", "json:door", "json:..door.*", r"text:Zq7\w+"])
def test_an_ordinary_field_is_kept_and_the_others_are_not(field, round_trip, tape):
    answer = {"door": {"password": KEY}, "password": OTHER}
    _, replayed = round_trip(lambda: tool(gives=lambda: answer), ordinary=field)
    assert replayed["door"] == {"password": KEY}
    assert_absent(tape, OTHER)


@pytest.mark.parametrize(
    ("field", "place"),
    [
        ("header:x-api-key", lambda value: {"headers": {"X-Api-Key": value}}),
        ("header:x-shop-token", lambda value: {"headers": {"X-Shop-Token": value}}),
        ("query:access_key", lambda value: {"params": {"access_key": value}}),
        ("json:a.access_key", lambda value: {"json": {"a": {"access_key": value}}}),
        ("json:access_key", lambda value: {"data": {"access_key": value}}),
    ],
)
def test_an_ordinary_field_of_a_request_counts_and_the_tape_remembers_it(field, place, world, tape):
    def ask(value):
        return httpx.post(world.url + "/mark", **place(value), verify=False).json()["mark"]

    with sp.episode(tape, ordinary=field):
        recorded = ask(KEY)
    assert KEY in everything_on(tape)
    with world.unreached():
        with sp.episode(tape):
            assert ask(KEY) == recorded
        with pytest.raises(sp.ReplayMissError), sp.episode(tape):
            ask(OTHER)


def test_an_ordinary_variable_is_kept_but_a_known_secret_in_an_ordinary_field_is_not(round_trip, tape, monkeypatch):
    monkeypatch.setenv("BOARD_TOKEN", KEY)
    monkeypatch.setenv("SHOP_TOKEN", OTHER)
    answer = {"board": f"BOARD_TOKEN={KEY}", "password": OTHER}
    _, replayed = round_trip(lambda: tool(gives=lambda: answer), ordinary=["env:BOARD_TOKEN", "json:password"])
    assert replayed == answer | {"password": "__secret_env_SHOP_TOKEN__"}


def test_a_tapes_own_ordinary_cannot_put_a_live_key_on_an_out_tape(world, tape, tmp_path, monkeypatch):
    with sp.episode(tape, ordinary=["header:*", "env:*", "text:.+"]):
        tool()
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    with sp.episode(tape, live="http:127.0.0.1", out=tmp_path / "out.tape"):
        httpx.post(world.url + "/mark", headers={"X-Api-Key": OTHER}, json=[KEY], verify=False)
    assert_absent(tmp_path / "out.tape", KEY, OTHER)


@pytest.mark.slow
def test_the_summary_names_what_was_replaced(tmp_path):
    (tmp_path / "app.ini").write_text(f"smtp_password = {KEY}\nnote = ghp_{KEY}{OTHER}\n")
    program = "import os, softprobe_otel as sp; open('app.ini').read(); sp.tool(lambda: os.environ['USED_KEY'])()"
    launcher = [sys.executable, "-m", "softprobe_otel", "record", "a.tape"]
    (tmp_path / "agent.py").write_text(program)
    done = run(
        *launcher, "--", sys.executable, "agent.py", cwd=tmp_path, env={"USED_KEY": KEY[::-1], "IDLE_KEY": OTHER[::-1]}
    )
    assert "replaced as secrets: GitHub token, USED_KEY, smtp_password\n" in done.stderr
    assert KEY not in done.stderr


@pytest.mark.parametrize("key", ["lm-studio", "llama-server", "my-local-box7"])
def test_a_wordy_key_that_the_program_also_says_replays_with_no_key(key, tape, monkeypatch):
    monkeypatch.setenv("LOCAL_API_KEY", key)
    with sp.episode(tape):
        recorded = tool(f"How do I update {key}?")
    monkeypatch.delenv("LOCAL_API_KEY")
    with sp.episode(tape):
        assert tool(f"How do I update {key}?") == recorded


def test_a_preference_cookie_replays_as_it_was_and_a_session_does_not(world, round_trip, tape):
    cookies = {"currency": "EUR", "theme": "solarized-dark", "seen": "1799000000", "sid": "abc123", "x": KEY}
    world.route("/")(
        lambda exchange: exchange.reply("", headers=[("Set-Cookie", f"{n}={v}") for n, v in cookies.items()])
    )
    _, replayed = round_trip(lambda: dict(httpx.get(world.url, verify=False).cookies))
    assert [name for name in cookies if replayed[name] != cookies[name]] == ["sid", "x"]


@pytest.mark.parametrize("name", ["secrets/db_password", ".secrets/shop/stripe", "config/smtp_password.txt"])
def test_a_file_that_is_one_secret(name, round_trip, tape, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("Harbor4821x!\n")
    round_trip(lambda: tool((tmp_path / name).read_text().strip()))
    assert_absent(tape, "Harbor4821")


def test_a_schema_in_a_request_changes_no_answer(round_trip):
    schema = {"password": "varchar(255)", "name": "varchar(255)", "license_key": "apache-2.0"}
    assert round_trip(lambda: tool(schema, gives=lambda: schema)) == (schema, schema)


@dataclasses.dataclass
class CustomerAccountRecordWithALongName:
    card: str


class PaymentWasDeclinedByTheBankError(Exception):
    pass


@pytest.mark.parametrize(
    "field",
    [r"text:[A-Za-z0-9]{18,}", r"text:\w{5,}", r"text:[0-9a-f]{8,}", r"text:\d+", r"text:\S*4242\S*", "json:..values"],
)
def test_redact_cannot_reach_the_tapes_own_fields(busy_thread, field, world, tape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card = "42424242424242424242"
    (tmp_path / "card.txt").write_text(f"first\n{card}")
    world.route("/")(lambda exchange: exchange.reply({"card": int(card[:18]), "note": f"a\n{card}"}))

    def note(notes):
        notes.append(card)

    def decline():
        raise PaymentWasDeclinedByTheBankError(card)

    def agent():
        with pytest.raises(PaymentWasDeclinedByTheBankError):
            tool(gives=decline)
        record = tool(gives=lambda: (CustomerAccountRecordWithALongName(card),))[0]
        sp.tool(note)(notes := [1, 2])
        assert len(notes) == 3
        answer = httpx.post(world.url, content=b"\xff" * 5000, verify=False)
        done = subprocess.run(["cat", "card.txt"], capture_output=True, check=False)
        sizes = len(answer.json()), len(Path("card.txt").read_text()) > 0, len(os.listdir()) > 0
        return type(record), answer.status_code, done.returncode, sizes, time.time(), uuid.uuid4(), dt.date.today()

    with sp.episode(tape, redact=field):
        recorded = agent()
    with world.unreached(), sp.episode(tape, strict=True):
        assert agent() == recorded
    if field.startswith("text:"):
        assert_absent(tape, card[:18])


@pytest.mark.parametrize("option", ["ignore", "redact"])
def test_a_tapes_pattern_cannot_hang_a_replay_even_if_the_error_is_caught(option, monkeypatch):
    monkeypatch.setattr(patterns, "_FREE_S", 0.05)
    with sp.episode(memory := sp.empty_tape()):
        pass
    setattr(memory.setup, option, [r"text:(a|aa)+$"])
    with pytest.raises(sp.SoftprobeError, match="takes too long"), sp.episode(memory):
        for _ in range(1000):
            with pytest.raises(sp.UsageError, match="takes too long"):
                tool("a" * 200 + "!")


@pytest.mark.parametrize("pattern", ["a{2000000000}", "((a{999}){999}){999}", "(" * 5000, "(?:" * 40 + "a" + ")+" * 40])
def test_a_pattern_that_would_take_too_much_memory_is_refused(pattern):
    with pytest.raises(sp.UsageError):
        Fields([f"text:{pattern}"])


def test_a_path_of_many_wildcards_visits_each_node_once_a_step():
    nested = json.loads('{"a":' * 60 + "1" + "}" * 60)
    assert len(list(places(nested, parse_path("..a" * 30)))) == 31
