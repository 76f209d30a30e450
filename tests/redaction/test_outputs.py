"""One run with secrets in many places, and a search of everything that the commands write."""

import base64
import json

import pytest

import softprobe_otel as sp
from support.collectors import Sink
from support.leaks import assert_absent
from support.programs import CLI, run, tape_bytes

AGENT = """
    import contextlib, os, subprocess, sys, urllib.request
    import dotenv, httpx, softprobe_otel as sp

    def planted(number):
        return f"Pl4nt3d{number}x9Qz7Wv5Kd2"

    @sp.tool
    def shell(line):
        return subprocess.run(line, shell=True, capture_output=True, text=True).stdout

    @sp.tool
    def connect(dsn):
        raise ConnectionError(f"could not reach {dsn} with {os.environ['SHOP_TOKEN']!r}")

    dotenv.load_dotenv(".env")
    url, key = os.environ["SHOP_URL"], os.environ["SHOP_TOKEN"]
    client = httpx.Client(base_url=url, follow_redirects=True, verify=False)
    seen = [client.get("/redirect", headers={"x-API-kEy": planted(1)}, params={"key": planted(2)}).text]
    issued = client.post("/login", data={"user": "zoe", "password": planted(3)}).json()["token"]
    seen += [client.get(f"/bot{key}/me", headers={"Authorization": f"Bearer {issued}"}).text]
    seen += [client.post("/up", files={"a": b"\\xff" + os.environ["LATE_API_KEY"].encode()}).text]
    seen += [urllib.request.urlopen(url + "/chunks", iter([key[:9].encode(), key[9:].encode()])).read().decode()]
    seen += [shell("cat other.cfg; env | grep SHOP_T"), open("other.cfg").read()]
    for line in (f"true --password {planted(4)}", f"DB_PASSWORD={planted(5)} env | grep DB_", "cat .env; base64 .env"):
        seen += [subprocess.run(line, shell=True, capture_output=True, text=True).stdout]
    with contextlib.suppress(ConnectionError):
        connect(f"postgres://zoe:{planted(6)}@db/shop")
    with open("notes.txt", "w") as notes:
        notes.write(key)
    question = os.environ.get("QUESTION", "what now?")
    print(client.post("/chat", json={"seen": seen, "question": f"{question} {key}"}).json()["mark"])
"""


def planted(number):
    return f"Pl4nt3d{number}x9Qz7Wv5Kd2"


def test_a_failed_recording_keeps_no_token_whose_use_came_later(tape):
    def agent():
        given = sp.wrap_tool_call(operation="login", fn=lambda: [*map(str, range(9000)), planted(1)])[-1]
        sp.wrap_tool_call(operation="use", args=[{"api_key": given}], fn=lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError), sp.episode(tape):
        agent()
    assert_absent(tape.with_name("run.tape.partial"), "Pl4nt3d")
    assert b"Pl4nt3d" not in tape_bytes(tape)


@pytest.mark.slow
def test_no_output_of_any_command_holds_a_secret(world, program, tmp_path):
    world.route("/login")(lambda exchange: exchange.reply({"token": planted(7)}))
    moved = [("Location", f"/next?access_token={planted(8)}"), ("Set-Cookie", f"sid={planted(9)}")]
    world.route("/redirect")(lambda exchange: exchange.reply(exchange.path, 302, moved))
    agent, temporary, made = program(AGENT), tmp_path / "temporary", tmp_path / "made"
    for folder in (temporary, made, tmp_path / "record"):
        folder.mkdir()
    (tmp_path / "record/.env").write_text(f"LATE_API_KEY={planted(10)}\n")
    (tmp_path / "record/other.cfg").write_text(f"CRM_TOKEN={planted(11)}\ndb:\n  password: {planted(12)}\n")
    env = {"SHOP_URL": world.url, "TMPDIR": temporary}
    keyed = env | {"SHOP_TOKEN": planted(13)}

    with Sink() as sink:
        recorded = agent.record("--closure", made / "recorded.json", "--export-payloads", env=keyed | sink.env)
    assert sink.has_whole_tape()
    assert b"Pl4nt3d" not in sink.everything()
    with world.unreached():
        replays = [
            agent.replay("--strict", env=env),
            agent.replay("--out", made / "out.tape", env=env | {"SHOP_TOKEN": planted(14)}),
        ]
        missed = agent.replay("--closure", made / "missed.json", env=keyed | {"QUESTION": "and then?"})
    assert [(one.returncode, one.stdout) for one in replays] == [(0, recorded.stdout)] * 2, replays
    assert "and then?" in missed.stderr
    commands = [
        ("show", agent.tape, "--json"),
        ("diff", agent.tape, made / "out.tape"),
        ("view", agent.tape, made / "out.tape", "-o", made / "page.html"),
    ]
    reports = [run(CLI, *command, cwd=made) for command in commands]
    assert [report.returncode for report in reports] == [0, 0, 0], reports

    texts = [one.stdout + one.stderr for one in (recorded, *replays, missed, *reports)]
    texts += [path.read_text("latin-1") for path in made.rglob("*") if path.is_file()]
    assert [text for text in texts if "Pl4nt3d" in text] == []
    for tape in (agent.tape, made / "out.tape"):
        assert_absent(tape, "Pl4nt3d", base64.b64encode(f"LATE_API_KEY={planted(10)}".encode())[20:36].decode())
        assert not tape.stat().st_mode & 0o077
    assert json.loads((made / "missed.json").read_text())
    assert list(temporary.iterdir()) == []
