import asyncio
import json
import os

import httpcore
import httpx
import pytest

import softprobe_otel as sp
from softprobe_otel.config.options import declared_options, from_text
from softprobe_otel.config.rules import Rules
from softprobe_otel.tape.format import Category
from support.world import token

fresh = sp.tool("fresh")(lambda *_: token())


def test_auto_records_once_and_then_always_replays(tape):
    answers = []
    for mode in ("record", "replay", "replay"):
        with sp.episode(tape) as running:
            assert running is sp.get_episode_context()
            assert running.mode == mode
            answers.append(fresh())
    assert len(set(answers)) == 1
    assert fresh() not in answers
    with pytest.raises(sp.UsageError, match="no episode is running"):
        sp.get_episode_context()


def test_the_id_and_input_come_back_on_replay(tape):
    with sp.episode(tape, episode_id="refund-1", input={"task": "refund"}):
        pass
    with sp.episode(tape) as running:
        assert (running.episode_id, running.input) == ("refund-1", {"task": "refund"})


def test_as_a_decorator_and_async_with(tape):
    @sp.episode(tape)
    def plain():
        return fresh()

    @sp.episode(tape)
    async def awaited():
        return fresh()

    async def entered():
        async with sp.episode(tape):
            return fresh()

    assert len({plain(), plain(), asyncio.run(awaited()), asyncio.run(entered())}) == 1


def test_episodes_in_concurrent_tasks_stay_apart():
    tapes = [sp.empty_tape() for _ in range(5)]

    async def one(tape):
        async with sp.episode(tape):
            await asyncio.sleep(0)
            return fresh(), await asyncio.to_thread(fresh)

    async def together(order):
        return await asyncio.gather(*map(one, order))

    assert asyncio.run(together(tapes)) == asyncio.run(together(tapes[::-1]))[::-1]


@pytest.mark.parametrize(
    ("mode", "existing", "kept"), [("record", False, ""), ("record", True, ".partial"), ("auto", False, ".partial")]
)
def test_a_failed_run_is_kept_but_never_replaces_a_tape(mode, existing, kept, tape):
    if existing:
        with sp.episode(tape):
            fresh("old")
    before = tape.read_bytes() if existing else None
    with pytest.raises(ZeroDivisionError), sp.episode(tape, mode=mode):
        answer = fresh("new")
        1 / 0  # noqa: B018
    assert not kept or (tape.read_bytes() if tape.exists() else None) == before
    with sp.episode(f"{tape}{kept}", mode="replay"):
        assert fresh("new") == answer


def test_instrument_chooses_the_patches_and_all_are_removed(world, tape):
    original = vars(httpcore.ConnectionPool)["handle_request"]
    for instrument, entries in ((False, 0), (["requests"], 0), (["httpx"], 1), (True, 1)):
        with sp.episode(tape, mode="record", instrument=instrument) as running:
            httpx.get(world.url)
        assert sum(entry.category == "HTTP_CLIENT" for entry in running.tape.entries) == entries
        assert vars(httpcore.ConnectionPool)["handle_request"] is original


def test_a_live_rule_lets_only_its_calls_through_and_the_closure_says_so(world, tape, tmp_path):
    def agent():
        return httpx.get(world.url + "/news/today").text, httpx.get(world.url + "/newsletter").text, fresh()

    with sp.episode(tape, closure=tmp_path / "recorded.json"):
        recorded = agent()
    with sp.episode(tape, live=["http:127.0.0.1/news"]) as running:
        replayed = agent()
        sp.save_closure_report(tmp_path / "replayed.json", sp.build_closure_report(running))
    assert [a == b for a, b in zip(recorded, replayed, strict=True)] == [False, True, True]
    assert world.requests == ["GET /news/today", "GET /newsletter", "GET /news/today"]
    first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("recorded", "replayed"))
    assert (first["schema"], first["run_level"]) == ("softprobe.closure-report/v1", "recorded_external")
    entry = running.tape.entries[-1]
    assert first["dependencies"][-1] == {
        "category": "TOOL_CALL",
        "operation": "fresh",
        "provider": "recorded",
        "call_site": entry.call_site,
        "canonical_request_digest": entry.request.canonical_digest,
        "available_capabilities": ["tape_replay"],
    }
    assert second["run_level"] == sp.build_closure_report(running).run_level == "live"
    assert [d["operation"] for d in second["dependencies"] if d["provider"] == "live"] == [
        f"GET {world.url}/news/today"
    ]


def test_a_run_that_touches_nothing_is_hermetic(tape):
    with sp.episode(tape) as running:
        assert sp.build_closure_report(running).run_level == "hermetic"


def test_live_model_goes_by_path_and_body_together(world, tape):
    with sp.episode(tape):
        pass
    with sp.episode(tape, live="model", allow_misses=True):
        httpx.post(world.url + "/v1/messages", json={"model": "m", "messages": []})
        with world.unreached(), pytest.raises(sp.ReplayMissError):
            httpx.post(world.url + "/v1/messages", json={"to": "+15550100", "messages": ["hi"]})


@pytest.mark.parametrize(
    ("rule", "covered"),
    [
        ("http:api.example.com", True),
        ("http:*.EXAMPLE.com:443/v1", True),
        ("http:api.example.com/v1/*/items", True),
        ("https://api.example.com/v1/", True),
        ("http:example.com", False),
        ("http:api.example.com:8443", False),
        ("http:api.example.com/v", False),
        ("tool:*", False),
        ("model", False),
    ],
)
def test_http_rules(rule, covered):
    assert Rules([rule]).cover(Category.HTTP_CLIENT, "GET https://api.example.com/v1/a/items") is covered


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "playback"}, "must be one of record, replay, auto"),
        ({"alow_misses": True}, "did you mean allow_misses"),
        ({"live": ["web:example.com"]}, "unknown rule 'web:example.com'"),
        ({"ignore": ["body.time"]}, "unknown field 'body.time'"),
        ({"ignore": ["env:HOME"]}, "unknown field"),
        ({"redact": ["text:("]}, "not a regular expression"),
        ({"ignore": ["json:a["]}, "not a path"),
        ({"strict": "no"}, "bad value for strict"),
        ({"input": object()}, "bad value for input"),
        ({"instrument": ["htpx"]}, "unknown instrumentor 'htpx'"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(options, cause, tape):
    with pytest.raises(sp.UsageError, match=cause), sp.episode(tape, **options):
        pass
    assert not os.listdir(tape.parent)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("header:a, query:b,json:c", ["header:a", "query:b", "json:c"]),
        (r"text:\d{1,3},header:a", [r"text:\d{1,3}", "header:a"]),
        ('["text:a,header:b"]', ["text:a,header:b"]),
    ],
)
def test_a_list_in_a_variable(text, items):
    assert from_text(declared_options()["ignore"], text) == items


def test_the_decorator_without_its_brackets_is_refused():
    with pytest.raises(sp.UsageError, match="brackets"):
        sp.episode(lambda: None)
