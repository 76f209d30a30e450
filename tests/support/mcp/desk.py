"""A server on the SDK: `desk.py LOG` speaks over stdio, and `desk.py LOG http` prints the URL of /mcp and /sse."""

import secrets
import socket
import sys
import warnings

import mcp.types as types
from pydantic import BaseModel

try:
    from mcp.server.mcpserver import Context, MCPServer as Server
except ImportError:
    from mcp.server.fastmcp import Context, FastMCP as Server

warnings.simplefilter("ignore")
server = Server("desk", log_level="CRITICAL")


def log(event):
    """Returns a mark that makes each live answer unique."""
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        file.write(event + "\n")
    return secrets.token_hex(4)


class Approval(BaseModel):
    cents: int


@server.tool(annotations=types.ToolAnnotations(readOnlyHint=True))
def search(query: str) -> str:
    return f"{query}: refunded in full ✓ {log('search')}"


@server.tool()
def refund(cents: int) -> str:
    if cents < 0:
        raise ValueError("a refund cannot be negative")
    return f"refunded {cents} {log('refund')}"


@server.tool()
async def export(ctx: Context) -> str:
    for step in (1, 2):
        await ctx.report_progress(step, 2, f"step {step}")
        await ctx.warning(f"exported part {step}")
    return log("export")


@server.tool()
async def review(ctx: Context) -> str:
    roots = await ctx.session.list_roots()
    question = types.SamplingMessage(role="user", content=types.TextContent(type="text", text="Is it fair?"))
    opinion = await ctx.session.create_message([question], max_tokens=9, related_request_id=ctx.request_id)
    approval = await ctx.elicit("How much?", Approval)
    return f"{roots.roots[0].uri} {opinion.content.text} {approval.data.cents} {log('review')}"


@server.tool()
async def rewrite(ctx: Context) -> str:
    await ctx.notify_resource_updated("policy://tone")
    return log("rewrite")


@server.resource("policy://tone")
def tone() -> str:
    return f"Be kind. {log('tone')}"


@server.resource("logo://{size}")
def logo(size: str) -> bytes:
    return b"\x89PNG\x00\xff" + log("logo").encode() * int(size)


@server.prompt()
def apology(name: str) -> str:
    return f"Sorry, {name}. {log('apology')}"


def serve_http():
    import uvicorn

    streamable, sse = server.streamable_http_app(), server.sse_app()

    async def app(scope, receive, send):
        if scope["type"] == "http":
            log(f"{scope['method']} {scope['path']}")
        await (sse if scope.get("path", "").startswith(("/sse", "/messages")) else streamable)(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical", ws="none")).run([listener])


log("start")
serve_http() if sys.argv[2:] == ["http"] else server.run()
