import gzip
import json
import os
import shutil
from pathlib import Path

import pytest
import urllib3
from click.testing import CliRunner

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from support.clients import Aiohttp, HttpClient, Httpx, Urllib3

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*/*.tape"))
LARGE = b"old " + os.urandom(5000).hex().encode()


def seal(tape, *options, code=0, **more):
    result = CliRunner().invoke(main, ["seal", str(tape), *map(str, options)], catch_exceptions=False, **more)
    assert result.exit_code == code, result.output
    return result.output


def edit(tape, old, new):
    assert old in tape.read_text()
    tape.write_text(tape.read_text().replace(old, new))


@pytest.fixture
def fetch(world, tape):
    """Records the first time, and then replays."""
    zipped = [("Content-Encoding", "gzip")]
    world.routes.update(
        {
            "/plain": lambda call: call.reply("old", headers=[("Content-MD5", "stale")]),
            "/gzip": lambda call: call.reply(gzip.compress(b"old"), headers=zipped),
            "/stored": lambda call: call.reply(LARGE),
            "/stored-gzip": lambda call: call.reply(gzip.compress(LARGE), headers=zipped),
            "/events": lambda call: call.stream([b"data: old\n\n", b"data: end\n\n"]),
            "/drop": lambda call: call.connection.shutdown(2),
        }
    )

    def get(path, kind=Httpx):
        with sp.episode(tape), kind() as client:
            seen = client.fetch(world.url + path)
        assert len(world.requests) == 1
        return seen

    return get


@pytest.mark.parametrize("path", ["/plain", "/gzip", "/stored", "/stored-gzip", "/events", "/drop"])
def test_an_error_is_injected_whatever_form_the_answer_had(fetch, tape, path):
    fetch(path)
    number = next(entry.sequence for entry in sp.load_tape(tape).entries if entry.category == "HTTP_CLIENT")
    body = b'{"error": "overloaded, try again later"}'
    said = seal(tape, "--entry", number, "--status", 500, "--header", "Retry-After: 1", "--body", "-", input=body)
    assert "1 edited" in said
    seen = fetch(path)
    assert (seen.status, seen.reason, seen.body, seen.error) == (500, "Internal Server Error", body, "")
    assert (seen.header("retry-after"), seen.header("content-md5")) == (["1"], [])
    assert not tape.with_name("run.tape.cas").exists()


@pytest.mark.parametrize(
    ("kind", "path"), [(HttpClient, "/plain"), (Aiohttp, "/gzip"), (Urllib3, "/gzip"), (Httpx, "/events")]
)
def test_a_body_edited_by_hand(fetch, tape, kind, path):
    recorded = fetch(path, kind)
    edit(
        tape,
        '"old"' if path != "/events" else "data: old",
        '"Zoë, at length"' if path != "/events" else "data: Zoë, at length",
    )
    with pytest.raises(sp.TapeError, match="softprobe-otel seal"):
        sp.load_tape(tape)
    seal(tape)
    seen = fetch(path, kind)
    assert (seen.body, seen.error) == (recorded.body.replace(b"old", "Zoë, at length".encode()), "")
    assert path != "/events" or seen.chunks == ["data: Zoë, at length\n\n".encode(), b"data: end\n\n"]


def test_a_stored_body_is_edited_plain_and_those_built_on_it_stay(tape, world):
    world.routes["/"] = lambda call: call.reply(LARGE + call.body)

    def get():
        with sp.episode(tape, instrument=["requests"]):
            return [urllib3.request("POST", world.url + "/", body=body).data for body in (b"1", b"2")]

    get()
    assert sp.load_tape(tape).entries[1].response.body.delta
    seal(tape, "--entry", 1, "--edit", env={"VISUAL": "sed -i -e s/^old/newer/"})
    with world.unreached():
        assert get() == [b"newer" + LARGE[3:] + b"1", LARGE + b"2"]


def call(name, run=pytest.fail):
    return sp.wrap_tool_call(operation="f", args=[name], fn=lambda: run(name))


@pytest.fixture
def calls(tape):
    with sp.episode(tape, instrument=False):
        return [call(name, str.upper) for name in ("ann", "bob", "cy")]


def test_entries_are_dropped_repeated_and_asked_otherwise(calls, tape):
    document = json.loads(tape.read_text().replace('"cy"', '"di"'))
    document["entries"][0] = document["entries"][1]
    tape.write_text(json.dumps(document, indent=1))
    seal(tape)
    with sp.episode(tape, strict=True):
        assert [call("bob"), call("bob"), call("di")] == ["BOB", "BOB", "CY"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--entry", 4, "--edit"], "has no entry 4"),
        (["--entry", 1, "--status", 500], "no HTTP exchange"),
        (["--entry", 1, "--body", "-"], "needs its quotes"),
        (["--status", 500], "--entry goes with"),
    ],
)
def test_a_bad_edit_changes_nothing(calls, tape, options, cause):
    before = tape.read_bytes()
    assert cause in seal(tape, *options, input="bare words", code=2)
    assert tape.read_bytes() == before
    assert os.listdir(tape.parent) == ["run.tape"]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_a_tape_with_no_edit_keeps_its_entries(example, tmp_path):
    copy = shutil.copytree(example.parent, tmp_path / "copy") / example.name
    assert "0 edited" in seal(copy)
    assert sp.load_tape(copy).entries == sp.load_tape(example).entries


def test_a_journal_becomes_the_tape_and_a_repeated_line_tests_a_retry(tape, world):
    def get():
        return urllib3.request("GET", world.url + "/ask", retries=False).status

    with sp.episode(tape, instrument=["requests"]):
        get()
        journal = Path(sp.get_episode_context().plan.journal).read_text()
    tape.write_text(journal + journal.splitlines(keepends=True)[-1].replace('"status":200', '"status":500'))
    seal(tape)
    with world.unreached(), sp.episode(tape, strict=True) as replay:
        assert (get(), get(), replay.tape.sealed) == (200, 500, True)
