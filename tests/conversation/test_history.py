import httpx
import msgspec
import pytest
from hypothesis import given, settings, strategies as st

import softprobe_otel as sp
from softprobe_otel.conversation.layout import RequestLayouts
from softprobe_otel.tape.format import Category, Entry, Request, Response, Setup, encode_sorted
from softprobe_otel.tape.store import FolderStore
from support.conversations import ask, serve_script


def said(role, text, **more):
    return {"role": role, "content": text + " " * 3000, **more}  # long enough to be stored as deltas


@pytest.fixture
def added(world, tape):
    """Sends each list of messages, and gives each turn's predecessor and new messages."""

    def send(*requests):
        serve_script(world, ["ok"] * len(requests))
        with httpx.Client(verify=False) as client, sp.episode(tape, instrument=["httpx"]):
            for messages in requests:
                ask(client, world, messages)
        return [(t.continues, [m.text.strip() for m in t.messages]) for t in sp.read_trajectory(tape).turns]

    return send


SYSTEM, OK = said("system", "rules"), said("assistant", "ok")
A, B, C, D = (said("user", letter) for letter in "abcd")


def test_interleaved_conversations_stay_apart(added):
    assert added([SYSTEM, A], [SYSTEM, B], [SYSTEM, A, OK, C], [SYSTEM, B, OK, D], [SYSTEM, A, OK, C, OK, C]) == [
        (None, ["rules", "a"]),
        (None, ["rules", "b"]),
        (1, ["c"]),
        (2, ["d"]),
        (3, ["c"]),
    ]


def test_a_cache_mark_that_moves_on_is_no_new_message(added):
    mark = {"cache_control": {"type": "ephemeral"}}
    assert added([A | mark], [A, OK, B | mark], [A, OK, B, OK, C | mark]) == [(None, ["a"]), (1, ["b"]), (2, ["c"])]


def test_a_history_that_is_trimmed_shows_only_its_summary_as_new(added):
    turns = added([A], [A, OK, B], [said("system", "summary"), OK, B, OK, C], [OK, C, OK, D])
    assert turns[2:] == [(2, ["summary", "c"]), (3, ["d"])]


def test_a_refused_request_is_no_turn_and_its_retry_shows_the_messages(world, tape):
    answers = iter([({"error": {"message": "slow down"}}, 429), ({"choices": [{"message": {"content": "ok"}}]}, 200)])
    world.routes["/v1/chat/completions"] = lambda exchange: exchange.reply(*next(answers))
    with httpx.Client(verify=False) as client, sp.episode(tape) as episode:
        for _ in range(2):
            ask(client, world, [A])
    trajectory = sp.read_trajectory(episode.tape)
    assert [turn.messages[0].text.strip() for turn in trajectory.turns] == ["a"]
    assert (trajectory.totals.model_calls, trajectory.totals.input_tokens) == (2, None)


EDITS = st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(0, 2), st.sampled_from(["", "x", '"]},é' * 900]))


@settings(max_examples=40)
@given(st.lists(EDITS, max_size=12))
def test_following_deltas_finds_the_messages_that_parsing_would(tmp_path_factory, edits):
    store = FolderStore(tmp_path_factory.mktemp("store"))
    histories, entries, bodies = [[said("user", str(n)) for n in range(12)]], [], []
    for number, (source, dropped, more, setting) in enumerate(edits):
        old = histories[-1 - source % len(histories)]
        histories.append(old[: max(len(old) - dropped, 1)] + [said("tool", f"{number} {n} ]}}") for n in range(more)])
        bodies.append({"max": len(setting) == 1, "messages": histories[-1], "tools": setting})
        request = Request("", stored=store.put(encode_sorted({"headers": {}, "json": bodies[-1], "url": "u"})))
        names = {"operation": "", "call_site": "", "causal_parent": None}
        entries.append(Entry(category=Category.HTTP_CLIENT, request=request, response=Response(""), **names))
    layouts = RequestLayouts(sp.Tape(Setup(), entries, FolderStore(store.folder)))
    for entry, body in zip(entries, bodies, strict=True):
        layout = layouts.of(entry)
        assert msgspec.json.decode(layout.data)["json"] == body
        assert (layout.messages, msgspec.json.decode(layout.settings)["json"]) == (
            body["messages"],
            body | {"messages": []},
        )
