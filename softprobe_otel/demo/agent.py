"""A small support agent. It knows nothing of recording: it asks a model, and calls the tools that the model names."""

import json
import os
import sys
from typing import Any

import httpx


def main(world: str, task: str) -> None:
    """Work on the task until the model gives its final answer."""
    key = os.environ["DEMO_API_KEY"]
    client = httpx.Client(base_url=world, headers={"Authorization": f"Bearer {key}"}, trust_env=False)
    messages: list[dict[str, Any]] = [{"role": "user", "content": task}]
    while True:
        reply = client.post("/v1/chat/completions", json={"model": "demo", "messages": messages})
        messages.append(message := reply.json()["choices"][0]["message"])
        if not message.get("tool_calls"):
            print(f"agent: {message['content']}")
            return
        for call in message["tool_calls"]:
            result = use_tool(client, call["function"]["name"], json.loads(call["function"]["arguments"]))
            print(f"{call['function']['name']} -> {result}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def use_tool(client: httpx.Client, name: str, arguments: dict[str, Any]) -> str:
    """Call the tool that the model named, and return its result."""
    if name == "get_order":
        return client.get(f"/orders/{arguments['order']}").text
    return client.post("/refunds", json=arguments).text


if __name__ == "__main__":
    main(*sys.argv[1:])
