import json

import pytest
from hypothesis import given, strategies as st

import softprobe_otel as sp
from softprobe_otel.matching.folders import Folders
from softprobe_otel.matching.keys import RequestKeys
from softprobe_otel.matching.prefix_cache import Conversation, Conversations, parse_json
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import digest_of, encode_sorted

OPENING = {"role": "system", "content": 'Quote "messages":[{ as it stands. ' * 600}
values = st.recursive(
    st.none()
    | st.integers(-9, 999)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('ab"\\,[]{}é', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["b", "a", "messages"]), inner),
    max_leaves=5,
)
turns = st.tuples(st.integers(0, 2), st.lists(values, max_size=3), values, st.sampled_from([None, None, None, 1]))


def spelled(parsed):
    return encode_sorted(parsed | parsed.encoded if isinstance(parsed, Conversation) else parsed)


@given(st.lists(turns, min_size=2, max_size=6), values)
def test_any_series_of_bodies_is_parsed_and_spelled_as_each_would_be_alone(series, before):
    conversations, messages = Conversations(), [OPENING]
    for dropped, added, after, indent in series:
        messages = [*messages[: max(len(messages) - dropped, 1)], *added]
        body = json.dumps({"z": before, "messages": messages, "a": after}, indent=indent).encode()
        parsed = conversations.parse(body)
        assert parsed == parse_json(body)
        assert spelled(parsed) == encode_sorted(parse_json(body))


def test_resent_messages_are_not_parsed_again_even_when_conversations_take_turns():
    conversations, seen = Conversations(), {}
    for turn in range(3):
        for agent in "ab":
            messages = [{"name": agent} | OPENING, *({"role": "user", "content": str(n)} for n in range(turn))]
            first = conversations.parse(json.dumps({"messages": messages}).encode())["messages"][0]
            assert seen.setdefault(agent, first) is first


@pytest.mark.parametrize("ending", [",12]}", ',1],"messages":[0]}', ',1],"messages":"none"}', "]}"])
def test_a_body_that_only_begins_alike(ending):
    conversations, start = Conversations(), '{"messages":[' + json.dumps(OPENING)
    conversations.parse(f"{start},1]}}".encode())
    assert spelled(conversations.parse((start + ending).encode())) == encode_sorted(json.loads(start + ending))


@pytest.mark.parametrize("ending", [b",]}", b"]", b"]} x", b',"\xff"]}'])
def test_a_broken_continuation_is_no_json(ending):
    conversations, start = Conversations(), b'{"messages":[' + json.dumps(OPENING).encode()
    conversations.parse(start + b"]}")
    with pytest.raises(ValueError):
        conversations.parse(start + ending)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("sk-Abc123", "Def456Ghi789Jkl012Mno345Pqr678"),
        ("API_KEY=", "Zx81Qw72Er63Ty54Ui45"),
        (
            "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQIBADANBgkqhkiG9w0BAQEF\n" * 99,
            "AASCBKcw\n-----END PRIVATE KEY-----",
        ),
    ],
)
def test_a_secret_is_found_where_it_begins_in_the_part_that_was_resent(before, after):
    tape = sp.empty_tape()
    with sp.episode(tape, instrument=False):
        for text in (before, before + after):
            sp.wrap_tool_call(operation="say", args=[OPENING, {"a": "b", "text": f"See {text}"}], fn=lambda: None)
    assert b"__secret_" not in tape.canonical_request(tape.entries[0])
    assert after[:8].encode() not in tape.canonical_request(tape.entries[1])


PHRASES = [
    "plain words " * 40,
    "x" * 17_000,
    "/srv/project",
    "/srv/project2",
    "/file.py ",
    " API_KEY=Zx81Qw72Er63Ty54Ui45",
    '"password": "hunter22"',
    " sk-Abc123Def456Ghi789Jkl012Mno345Pqr678",
    "9",
]
texts = st.lists(st.sampled_from(PHRASES), max_size=4).map("".join)


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from(["text", "password", "more"]), texts), max_size=8))
def test_a_turn_has_the_key_that_it_would_have_alone(series):
    def fresh_keys():
        return RequestKeys(scrubber, Folders({"<cwd>": "/srv/project"}), Fields([]))

    scrubber = Scrubber(Secrets(Fields([])))
    keys, histories = fresh_keys(), [[dict(OPENING)], [{"role": "critic"}, dict(OPENING)]]
    for agent, field, text in series:
        history = histories[agent]
        if field == "more":
            history[-1] = {name: value + text for name, value in history[-1].items()}
        else:
            history.append({field: text})
        canonical = keys.canonical({"args": history}, "chat")
        assert canonical == fresh_keys().canonical({"args": history}, "chat")
        assert keys.digest(canonical) == digest_of(canonical)
