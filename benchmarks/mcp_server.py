"""The live side of the MCP benchmark: a stdio server whose one tool gives an echo, or about 1 KB of fresh text."""

import json
import os
import sys
from typing import Any


def result_for(method: str, params: dict[str, Any], text: str) -> dict[str, Any]:
    if method == "initialize":
        about = {"name": "benchmark", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [{"name": "store", "inputSchema": {"type": "object"}}]}
    return {"content": [{"type": "text", "text": params["arguments"].get("echo", text)}]}


def fresh_text() -> str:
    return " ".join(os.urandom(4).hex() for _ in range(108))


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = result_for(request["method"], request.get("params", {}), fresh_text())
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
