"""A session with a server on stdio, and one over HTTP."""

import asyncio
import sys

from mcp import ClientSession, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client


async def accept(context, question):
    print(question.message)
    return types.ElicitResult(action="accept", content={})


async def main():
    arguments = ["plain.py", "server.log", "--api-key", "k7Qm2Xv9Lp4Zr8Tn3Wb6"]
    server = StdioServerParameters(command=sys.executable, args=arguments, env={"REGION": "eu"})
    async with stdio_client(server) as streams, ClientSession(*streams, elicitation_callback=accept) as session:
        await session.initialize()
        print([tool.name for tool in (await session.list_tools()).tools])
        for name in ("echo", "announce", "confirm", "refuse"):
            try:
                print((await session.call_tool(name, {"order": "B-7"})).content[0].text)
            except Exception as error:
                print(error)
    async with streamable_http_client("http://desk.test/mcp") as streams, ClientSession(*streams[:2]) as session:
        await session.initialize()
        print((await session.read_resource("desk://today")).contents[0].text)


asyncio.run(main())
