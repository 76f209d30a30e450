"""A stdio server with no SDK: `plain.py LOG [ARGUMENT...]`. It starts at once, and misbehaves on request."""

import json
import os
import sys

tools = ["echo", "whoami", "die", "answer_and_die", "hang", "late", "refuse", "garble", "unlock", "announce", "confirm"]
late = []


def log(event):
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        file.write(event + "\n")


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(request, text):
    send(id=request["id"], result={"content": [{"type": "text", "text": f"{text} {os.urandom(4).hex()}"}]})


def ask(method, **params):
    send(id=1, method=method, params=params)  # an id that the client uses too
    return json.loads(input())


def call(request, name, arguments):
    match name:
        case "whoami":
            answer(request, json.dumps([sys.argv[2:], {name: os.environ.get(name) for name in arguments["names"]}]))
        case "die":
            sys.exit(1)
        case "answer_and_die":
            answer(request, "goodbye")
            os.close(1)
            sys.stdin.read()  # a write to a closed pipe would crash mcp 1.x, but only now and then
        case "hang":
            if (token := request["params"].get("_meta", {}).get("progressToken")) is not None:
                send(method="notifications/progress", params={"progressToken": token, "progress": 1})
        case "late":
            late.append(request)
        case "refuse":
            send(id=request["id"], error={"code": -32042, "message": "not today", "data": {"retry": [1, None]}})
        case "garble":
            print("starting up...", flush=True)
            answer(request, "garbled")
        case "unlock":
            tools.append("secret_door")
            answer(request, "unlocked")
        case "announce":
            answer(request, "announced")
            send(method="notifications/resources/updated", params={"uri": "news://today"})
        case "confirm":
            ask("ping")
            reply = ask("elicitation/create", message="Sure?", requestedSchema={"type": "object", "properties": {}})
            answer(request, reply["result"]["action"])
        case _:
            answer(request, json.dumps(arguments))


def handle(request):
    method, params = request.get("method"), request.get("params", {})
    log(f"{method} {params.get('name', '')}".strip())
    while late and "id" in request:
        answer(late.pop(), "too late")
    if method == "initialize":
        about = {"name": "plain", "version": "1"}
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
        send(id=request["id"], result=result)
    elif method == "tools/list":
        start = int(params.get("cursor", 0))
        size = 6 if "--paged" in sys.argv else 99
        page = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in tools[start : start + size]]}
        send(id=request["id"], result=page | ({"nextCursor": str(start + size)} if tools[start + size :] else {}))
    elif method == "tools/call" and "task" in params:
        send(id=request["id"], result={"task": {"taskId": os.urandom(4).hex(), "status": "working"}})
    elif method == "tasks/result":
        answer(request, params["taskId"])
    elif method == "tools/call" and params["name"] == "rounds" and "inputResponses" not in params:
        send(id=request["id"], result={"resultType": "input_required", "requestState": "asked"})
    elif method == "tools/call":
        call(request, params["name"], params.get("arguments", {}))
    elif method == "notifications/roots/list_changed":
        log(ask("roots/list")["result"]["roots"][0]["uri"])
    elif method in ("ping", "logging/setLevel"):
        send(id=request["id"], result={})
    elif method and "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})


log("start")
for line in iter(sys.stdin.readline, ""):
    handle(json.loads(line))
