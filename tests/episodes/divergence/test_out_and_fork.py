import collections
import gzip
import os
import random
import subprocess
import time
import uuid

import pytest

import softprobe_otel as sp
from support.programs import tape_bytes


def test_the_new_tape_replays_by_itself(tape, out, client, ask, world, project, tmp_path, monkeypatch):
    world.routes["/large"] = lambda exchange: exchange.stream([os.urandom(5000), b"second", b"third"])
    world.routes["/zipped"] = lambda x: x.reply(gzip.compress(b"small"), headers=[("Content-Encoding", "gzip")])

    def act(model, turns):
        with client.stream("GET", "/large") as response:
            seen = [list(response.iter_raw()), client.get("/zipped").text, sp.get_episode_context().input]
        for _ in range(turns):
            seen += [now := time.time(), job := str(uuid.uuid4()), random.random(), ask(f"{now} {job}", model)]
        return seen

    with sp.episode(tape, mode="record", input={"task": 1}, ignore="query:page"):
        recorded = act("model-a", 1)
    source = tape_bytes(tape)
    with sp.episode(tape, live="model", out=out) as running:
        swapped = act("model-b", 3)
    assert swapped[:6] == recorded[:6]
    assert tape_bytes(tape) == source
    live = {one.category for one in sp.build_closure_report(running).dependencies if one.provider == "live"}
    assert live == {"HTTP_CLIENT"}
    for payload in [*tape.with_name("run.tape.cas").iterdir(), tape]:
        payload.unlink()
    with world.unreached(), sp.episode(out, strict=True) as running:
        assert act("model-b", 3) == swapped
    assert running.tape.setup.ignore == ["query:page"]


def test_a_live_answer_may_name_the_folder_of_its_run(tape, out, client, tmp_path, monkeypatch):
    for folder, source, options in (("a", tape, {}), ("b", tape, {"live": "http:*", "out": out}), ("c", out, {})):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        with sp.episode(source, **options):
            said = client.post("/echo", content=os.getcwd()).json()["body"]
            client.post("/echo", content=f"you said {said}")
    assert said == str(tmp_path / "b")


def test_a_new_redact_field_reaches_the_served_answers(tape, out, client, world):
    world.routes["/person"] = lambda exchange: exchange.reply({"ssn": "078-05-1120"})
    with sp.episode(tape, mode="record"):
        client.get("/person")
    with sp.episode(tape, out=out, redact="json:ssn"):
        client.get("/person")
    assert b"078-05-1120" not in tape_bytes(out)
    with sp.episode(out):
        assert client.get("/person").json()["ssn"].startswith("__secret_")


def test_an_allowed_miss_replays_word_for_word(tape, out, client, ask, world):
    def act():
        try:
            client.post("/refunds", json={"cents": 9900})
        except sp.ReplayMissError as error:
            return ask(f"the tool failed: {error}")

    with sp.episode(tape, mode="record"):
        client.post("/refunds", json={"cents": 1200})
    with sp.episode(tape, live="model", allow_misses=True, out=out):
        assert act() == "model-a is done"
    with world.unreached(), sp.episode(out, strict=True):
        assert act() == "model-a is done"


def test_a_failed_run_is_kept_but_replaces_no_tape(tape, out, client):
    with sp.episode(tape, mode="record"):
        pass
    for _ in range(2):
        with pytest.raises(sp.ReplayMissError), sp.episode(tape, live="model", out=out):
            client.get("/unrecorded")
    assert sp.load_tape(out).setup.failed
    assert out.with_name("out.tape.partial").exists()
    with pytest.raises(sp.ReplayMissError), sp.episode(out):
        client.get("/unrecorded")


@pytest.mark.parametrize("name", ["run.tape", "link.tape", "run.tape.partial", "run.tape.cas/x.tape", "notes.txt"])
def test_out_harms_neither_the_source_nor_another_file(name, tape, tmp_path):
    with sp.episode(tape, mode="record"):
        pass
    (tmp_path / "link.tape").symlink_to(tape)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(sp.SoftprobeError), sp.episode(tape, out=tmp_path / name):
        pytest.fail("the run started")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_recording_is_copied_to_out(tape, out, client):
    with sp.episode(tape, out=out):
        client.get("/balance")
    assert out.read_bytes() == tape.read_bytes()


@pytest.fixture
def three_turns(tape, ask, desk):
    with sp.episode(tape, mode="record", instrument="httpx"):
        for turn in "123":
            ask(turn)
    desk.asked.clear()
    return tape


@pytest.mark.parametrize("last", range(4))
@pytest.mark.parametrize("model", ["model-a", "model-b"])
def test_the_first_entries_are_replayed_and_the_rest_are_live(last, model, three_turns, ask, desk, out):
    with sp.episode(three_turns, live="model", fork_at=last, out=out):
        said = [ask(turn, model) for turn in "123"]
    assert said == ["model-a is done"] * last + [f"{model} is done"] * (3 - last)
    assert [body["messages"][0]["content"] for body, _ in desk.asked] == list("123"[last:])
    with desk.world.unreached(), sp.episode(out, strict=True):
        assert [ask(turn, model) for turn in "123"] == said


def test_leaving_the_tape_before_the_fork_is_a_miss(three_turns, ask, world):
    with (
        world.unreached(),
        pytest.raises(sp.ReplayMissError, match="--fork-at 1"),
        sp.episode(three_turns, live="model", fork_at=2),
    ):
        ask("1"), ask("changed")


def test_a_call_from_after_the_fork_may_overtake_one_before_it(three_turns, ask):
    with sp.episode(three_turns, live="model", fork_at=1):
        assert [ask(turn, "model-b")[:7] for turn in ("2", "new", "1")] == ["model-b", "model-b", "model-a"]


def test_a_taped_cookie_does_not_stop_the_first_live_call(tape, ask, desk, client):
    desk.headers = [("Set-Cookie", "__cf_bm=Zq8xT2mW9vLp4Rk7Hn3bY6cJ; Path=/")]
    for options in ({"mode": "record"}, {"live": "model", "fork_at": 2}):
        client.cookies.clear()
        with sp.episode(tape, instrument="httpx", **options):
            ask("1"), ask("2"), ask("3")
    assert [headers["Cookie"] for _, headers in desk.asked[3:]] == [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fork_at": 1}, "there is none"),
        ({"fork_at": 4, "live": "model"}, "ends at entry 3"),
        ({"fork_at": -1}, "or 0"),
    ],
)
def test_a_fork_point_that_makes_no_sense_is_refused(options, message, three_turns):
    with pytest.raises(sp.SoftprobeError, match=message), sp.episode(three_turns, **options):
        pytest.fail("the run started")


def test_the_new_tape_is_not_copied_for_a_live_command(tape, project):
    (project / "code").touch()
    with sp.episode(tape, mode="record"):
        pass
    with sp.episode(tape, live="process:ls", out=project / "new.tape"):
        (project / "notes").write_text("so the command runs in the shadow tree")
        assert subprocess.check_output(["ls", "-A"], text=True).split() == ["code", "notes"]


def test_the_new_tape_is_no_part_of_the_seed_that_it_lies_in(tape, project):
    with sp.episode(tape, mode="record", workspace=project):
        pass
    for _ in range(2):
        with sp.episode(tape, mode="replay", workspace=project, out=project / "new.tape"):
            assert os.listdir() == []


def test_a_live_tool_is_reported_whatever_its_result_is_called(tape):
    with sp.episode(tape, mode="record"):
        pass
    with sp.episode(tape, live="tool:meter", out=tape.with_name("new.tape")) as running:
        sp.wrap_tool_call(operation="meter", fn=lambda: collections.namedtuple("readings", "watts")(3))
    assert sp.build_closure_report(running).run_level == "live"
