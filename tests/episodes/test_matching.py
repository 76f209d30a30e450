import hashlib
import json

import httpx
import pytest
from hypothesis import given, strategies as st

import softprobe_otel as sp
from support.world import token


def ask(*args, **named):
    return sp.wrap_tool_call(operation="ask", args=args, fn=token, **named)


@pytest.fixture
def client(world):
    with httpx.Client(base_url=world.url) as client:
        yield client


def test_different_keys_come_in_any_order_and_equal_ones_in_recorded_order(tape):
    with sp.episode(tape):
        first, other, second = ask("a"), ask("b"), ask("a")
    with sp.episode(tape, strict=True):
        assert [ask("b"), ask("a"), ask("a")] == [other, first, second]


@pytest.mark.parametrize("tie", ["call_site", "causal_parent"])
def test_call_site_and_causal_parent_only_break_ties(tie, tape):
    with sp.episode(tape):
        left, right = ask(**{tie: "left"}), ask(**{tie: "right"})
    with sp.episode(tape):
        assert [ask(**{tie: "right"}), ask(**{tie: "left"})] == [right, left]
    with sp.episode(tape):
        assert [ask(**{tie: "moved"}), ask(**{tie: "left"})] == [left, right]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, 1.0, "", "1", "$x", 2**70]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "$a", "$$a", "$tuple"]), inner),
    max_leaves=3,
)


@given(st.lists(json_values, min_size=2, max_size=6))
def test_two_arguments_share_a_key_only_if_they_are_the_same_value(values):
    with sp.episode(memory := sp.empty_tape(), instrument=False):
        for value in values:
            ask(value)
    pairs = {
        (e.request.canonical_digest, json.dumps(v, sort_keys=True)) for e, v in zip(memory.entries, values, strict=True)
    }
    assert len(pairs) == len({digest for digest, _ in pairs}) == len({spelled for _, spelled in pairs})


def test_spelling_and_volatile_headers_do_not_count(client, tape):
    with sp.episode(tape):
        headers = {"X-Team": "a", "User-Agent": "one", "traceparent": "1", "X-Stainless-Retry-Count": "0"}
        recorded = client.post("/a%7Eb?x=1&y=a+b", content='{"a": 1, "b": "é"}', headers=headers).text
    with sp.episode(tape):
        headers = {"x-team": "a", "User-Agent": "two", "Idempotency-Key": "2"}
        assert client.post("/a~b?y=a%20b&x=1", content='{"b":"\\u00e9","a":1}', headers=headers).text == recorded


@pytest.mark.parametrize(
    ("recorded", "changed", "field"),
    [
        ({"params": {"q": "a"}}, {"params": {"q": "b"}}, "query:q"),
        ({"params": {"q": ["a", "b"]}}, {"params": {"q": ["b", "a"]}}, "query:q"),
        ({}, {"headers": {"X-Team": "b"}}, "header:x-team"),
        ({"json": {"n": 1}}, {"json": {"n": True}}, "json:n"),
        ({"json": {"n": None}}, {"json": {}}, "json:n"),
        ({"json": {"a.b": [1]}}, {"json": {"a.b": [2]}}, 'json:["a.b"][0]'),
        ({"content": '{"n": 0.10000000000000000001}'}, {"content": '{"n": 0.10000000000000000002}'}, "json:n.$decimal"),
        ({"data": {"user": "a"}}, {"data": {"user": "b"}}, "json:user"),
        ({"files": {"f": b"one"}}, {"files": {"f": b"two"}}, "json:f.text"),
    ],
)
def test_a_difference_is_a_miss_that_names_the_ignore_which_mends_it(recorded, changed, field, world, client, tape):
    with sp.episode(tape):
        answer = client.post("/x", **recorded).text
    before = tape.read_bytes()
    with world.unreached():
        with pytest.raises(sp.ReplayMissError) as raised, sp.episode(tape):
            client.post("/x", **changed)
        assert raised.value.diagnostic.nearest[0].differences[0].field == field
        with sp.episode(tape, ignore=field):
            assert client.post("/x", **changed).text == answer
    assert tape.read_bytes() == before


@pytest.mark.parametrize("field", ["json:turns[*].at", "json:$.turns.0.at", "json:..at", r"text:\d\d:\d\d"])
def test_a_tape_remembers_its_ignore_which_hides_nothing_else(field, client, tape):
    def post(at, text="hi"):
        return client.post("/x", json={"turns": [{"at": at, "text": text}]}).text

    with sp.episode(tape, ignore=[field]):
        answer = post("09:00")
    with sp.episode(tape, allow_misses=True):
        with pytest.raises(sp.ReplayMissError) as missed:
            post("17:30", "bye")
        assert "json:turns[0].text" in str(missed.value.diagnostic)
        assert post("17:30") == answer


def test_ignored_text_reaches_a_path(client, tape):
    with sp.episode(tape):
        answer = client.get("/jobs/run-111").text
    with sp.episode(tape, ignore=r"text:run-\d+"):
        assert client.get("/jobs/run-222").text == answer


def test_the_project_folder_does_not_count(tmp_path, tape, monkeypatch):
    def agent(folder):
        folder.mkdir()
        monkeypatch.chdir(folder)
        with sp.episode(tape, instrument=False):
            found = sp.wrap_tool_call(operation="find", fn=lambda: f"{folder}/notes.txt")
            return ask(f"Work in {folder}.", folder / "a.py", found), ask(f"{tmp_path}/one-more")

    assert agent(tmp_path / "one") == agent(tmp_path / "two")


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4), max_size=6))
def test_a_large_request_has_the_digest_of_its_whole_text_whatever_came_before(conversations):
    with sp.episode(memory := sp.empty_tape(), instrument=False):
        for turns in conversations:
            ask([turn * 20_000 for turn in turns])
    for entry in memory.entries:
        assert entry.request.canonical_digest == "sha256:" + hashlib.sha256(memory.canonical_request(entry)).hexdigest()
