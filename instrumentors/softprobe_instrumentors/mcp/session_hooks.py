"""The session id of streamable HTTP on mcp 2.x, which clients read through a response hook on their httpx client."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_HEADER = "mcp-session-id"


def _hooks(arguments: dict[str, Any]) -> list[Any]:
    hooks: list[Any] = getattr(arguments.get("http_client"), "event_hooks", {}).get("response", [])
    return hooks


@contextlib.contextmanager
def watching_session_id(arguments: dict[str, Any], tell: Callable[[str], None]) -> Iterator[None]:
    """Call `tell` with the real server's session id, if the transport's client has a hook that could read it too."""

    async def read(response: Any) -> None:
        if _HEADER in response.headers and response.request.url == arguments["url"]:
            tell(response.headers[_HEADER])

    if hooks := _hooks(arguments):
        hooks.append(read)
    try:
        yield
    finally:
        if read in hooks:
            hooks.remove(read)


async def show_session_id(arguments: dict[str, Any], session_id: str) -> None:
    """Call the client's response hooks with an empty response that has the recorded session id."""
    for hook in list(_hooks(arguments)):
        bases = (kind.__module__.partition(".")[0] for kind in type(arguments["http_client"]).__mro__)
        httpx = sys.modules[next(name for name in bases if name in ("httpx", "httpx2"))]
        request = httpx.Request("POST", arguments["url"])
        await hook(httpx.Response(200, headers={_HEADER: session_id}, request=request))
