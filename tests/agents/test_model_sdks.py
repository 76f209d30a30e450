"""Unmodified agents on the real openai and anthropic SDKs, recorded once and replayed with no server and no key."""

import json

import pytest

from support.world import token

OPENAI_AGENT = """
    import json, os, requests
    from openai import OpenAI

    client = OpenAI(base_url=os.environ["WORLD"] + "/v1")
    messages = [{"role": "user", "content": os.environ.get("TASK", "Where is order 7?")}]
    try:
        call = client.chat.completions.create(model="m", messages=messages).choices[0].message.tool_calls[0]
    except Exception:
        raise SystemExit(0)
    order = requests.get(os.environ["WORLD"] + "/orders", params=json.loads(call.function.arguments)).text
    messages.append({"role": "tool", "tool_call_id": call.id, "content": order})
    for chunk in client.chat.completions.create(model="m", messages=messages, stream=True):
        print(chunk.choices[0].delta.content)
"""

ANTHROPIC_AGENT = """
    import asyncio, os, httpx
    from anthropic import AsyncAnthropic

    client = AsyncAnthropic(base_url=os.environ["WORLD"])

    async def turn(messages):
        async with client.messages.stream(model="m", max_tokens=99, messages=messages) as stream:
            async for text in stream.text_stream:
                print("text", text)
            return await stream.get_final_message()

    async def main():
        messages = [{"role": "user", "content": "Check orders 7 and 8."}]
        uses = (await turn(messages)).content
        async with httpx.AsyncClient(base_url=os.environ["WORLD"]) as shop:
            orders = await asyncio.gather(*(shop.get("/orders", params=use.input) for use in uses))
        results = [{"type": "tool_result", "tool_use_id": u.id, "content": o.text} for u, o in zip(uses, orders)]
        await turn([*messages, {"role": "assistant", "content": uses}, {"role": "user", "content": results}])

    asyncio.run(main())
"""


def event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def test_openai_agent_replays_and_a_changed_prompt_fails(world, program):
    @world.route("/v1/chat/completions")
    def chat(exchange):
        if exchange.json().get("stream"):
            chunks = [event({"choices": [{"index": 0, "delta": {"content": token()}}]}) for _ in range(3)]
            return exchange.stream([*chunks, b"data: [DONE]\n\n"])
        call = {"id": token(), "type": "function", "function": {"name": "order", "arguments": '{"id": 7}'}}
        return exchange.reply({"choices": [{"index": 0, "message": {"role": "assistant", "tool_calls": [call]}}]})

    app = program(OPENAI_AGENT)
    printed = app.round_trip(world, env={"WORLD": world.url}, keys={"OPENAI_API_KEY": "sk-planted-0123456789"})
    assert len(set(printed.split())) == 3
    with world.unreached():
        changed = app.replay(env={"WORLD": world.url, "TASK": "Where is order 8?"})
    assert changed.returncode == 3
    assert all(text in changed.stderr for text in ("json:messages[0].content", "order 7?", "order 8?"))


@pytest.mark.slow
def test_async_streaming_anthropic_agent_replays_with_its_retry(world, program):
    def block(index, start, deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}

    def tool_use(index):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in ('{"id": ', f"{7 + index}}}")]
        return block(index, {"type": "tool_use", "id": token(), "name": "order", "input": {}}, deltas)

    @world.route("/v1/messages")
    def messages(exchange):
        if len(world.requests) == 1:
            return exchange.reply({"type": "error"}, 429, [("Retry-After-Ms", "5")])
        words = [{"type": "text_delta", "text": token()} for _ in range(3)]
        first = len(exchange.json()["messages"]) == 1
        blocks = [*tool_use(0), *tool_use(1)] if first else block(0, {"type": "text", "text": ""}, words)
        start = {"id": token(), "role": "assistant", "content": [], "usage": {"input_tokens": 1, "output_tokens": 1}}
        return exchange.stream(
            map(event, [{"type": "message_start", "message": start}, *blocks, {"type": "message_stop"}])
        )

    printed = program(ANTHROPIC_AGENT).round_trip(
        world, env={"WORLD": world.url}, keys={"ANTHROPIC_API_KEY": "sk-ant-planted-0123456789"}
    )
    assert printed.count("text") == 3
    assert sorted(world.requests) == ["GET /orders?id=7", "GET /orders?id=8", *["POST /v1/messages"] * 3]
