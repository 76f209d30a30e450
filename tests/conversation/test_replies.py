import json

import pytest
from hypothesis import given, strategies as st

from softprobe_otel.conversation.events import documents_in
from softprobe_otel.conversation.messages import read_message
from softprobe_otel.conversation.replies import read_reply
from softprobe_otel.conversation.usage import usage_in
from support.conversations import chat_stream


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def function(name, arguments, **more):
    return {"function": {"name": name, "arguments": arguments}, **more}


def gemini_call(**call):
    return {"candidates": [{"content": {"parts": [{"functionCall": call}]}}]}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b': keep-alive\r\rdata:{"a":\rdata: 1}\r\rdata: [DONE]\r\r', [{"a": 1}]),
        (b'\xef\xbb\xbfdata: {"a":1}\n\ndata: {"a":', [{"a": 1}]),
        (b'{"a":1}\n{"a":2}\n{"a"', [{"a": 1}, {"a": 2}]),
        (b'[{\n "a": "}"\n}\n,\r\n{"a": {"b"', [{"a": "}"}]),
        (b"<html>Bad gateway</html>", []),
    ],
)
def test_framings(body, expected):
    assert documents_in(body) == expected


@pytest.mark.parametrize(
    ("documents", "calls"),
    [
        ([delta(tool_calls=[function("a", "{}", id="1"), function("b", "", id="2")])], [("a", {}), ("b", {})]),
        ([delta(tool_calls=[function("a", '{"x": ', index=0)])], [("a", '{"x": ')]),
        (
            [delta(function_call={"name": "a", "arguments": "[1"}), delta(function_call={"arguments": "]"})],
            [("a", [1])],
        ),
        ([{"output": [{"type": "web_search_call", "action": {"query": "q"}}]}], [("web_search", {"query": "q"})]),
        (
            [
                gemini_call(name="a", willContinue=True),
                gemini_call(partialArgs=[{"jsonPath": "$.to[0].name", "stringValue": "Zo", "willContinue": True}]),
                gemini_call(partialArgs=[{"jsonPath": "$.to[0].name", "stringValue": "ë"}]),
                gemini_call(partialArgs=[{"jsonPath": "$.n", "numberValue": 2}]),
                gemini_call(),
            ],
            [("a", {"to": [{"name": "Zoë"}], "n": 2})],
        ),
    ],
    ids=["no index", "not json", "legacy", "built in", "vertex"],
)
def test_tool_calls_in_rarer_spellings(documents, calls):
    assert [(call.name, call.arguments) for call in read_reply(documents).messages[0].tool_calls] == calls


@pytest.mark.parametrize(
    ("documents", "texts"),
    [
        ([{"choices": [{"index": n % 2, "delta": {"content": str(n)}}]} for n in range(4)], ["02", "13"]),
        ([{"choices": [{"text": "a"}]}, {"choices": [{"text": "b"}]}], ["ab"]),
        ([{"response": "a", "done": False}, {"response": "b", "done": True}], ["ab"]),
        ([delta(refusal="No"), delta(refusal=".")], ["No."]),
        ([{"data": [{"embedding": [0.5]}]}], []),
    ],
)
def test_texts(documents, texts):
    assert [message.text for message in read_reply(documents).messages] == texts


def test_an_error_in_a_stream_keeps_what_came_before():
    reply = read_reply([delta(content="Half"), {"error": {"message": "overloaded"}}])
    assert (reply.messages[0].text, reply.error) == ("Half", "overloaded")


@given(st.text(), st.integers(0, 3000))
def test_a_stream_cut_anywhere_gives_the_start_of_its_text(text, cut):
    body = b"".join(chat_stream(text))
    assert read_reply(documents_in(body)).messages[0].text == text
    assert all(text.startswith(message.text) for message in read_reply(documents_in(body[:cut])).messages)


WORDS = st.sampled_from(
    "choices delta message content text type role tool_calls function output candidates parts functionCall done usage "  # noqa: SIM905
    "index tool_use tool_result response error message_start contentBlockDelta toolUse input_tokens".split()
)
JUNK = st.recursive(WORDS | st.integers() | st.none(), lambda x: st.lists(x, max_size=2) | st.dictionaries(WORDS, x))


@given(st.lists(st.dictionaries(WORDS, JUNK, max_size=3), max_size=2))
def test_documents_of_any_shape_are_read_without_raising(documents):
    found = documents_in(json.dumps(documents).encode())
    assert isinstance(usage_in(found).input_tokens, int | None)
    for message in (*map(read_message, documents), *read_reply(found).messages):
        assert isinstance(message.text, str)


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 10, "cache_read_input_tokens": 90},
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90}},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 90}},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 90}, "cache_read_input_tokens": 90},
        {"promptTokenCount": 100, "cachedContentTokenCount": 90},
    ],
    ids=["anthropic", "responses", "chat", "a gateway that spells it twice", "gemini"],
)
def test_cached_input_is_counted_once(usage):
    found = usage_in([{"usage": usage}])
    assert (found.input_tokens, found.cache_read) == (100, 90)
