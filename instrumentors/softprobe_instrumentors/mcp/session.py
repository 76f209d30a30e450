"""What is known of a connection, whether its answers come from the server or from the tape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from softprobe_instrumentors.mcp.calls import Message, normal_id, read_only_marks
from softprobe_instrumentors.mcp.rounds import Rounds
from softprobe_instrumentors.mcp.servers import Server
from softprobe_otel.instrumentor import Episode


class SessionState:
    """A connection's server, session id, subscriptions and read-only tools."""

    def __init__(self, server: Server, live_id: Callable[[], str | None]) -> None:
        self.server = server
        self.name = ""  # the server's, once an episode has identified it
        self.live_id = live_id
        self.id: str | None = None  # as an HTTP server gave it
        self.hung_up = False  # by the client
        self.subscriptions: list[Any] = []  # their request ids, which differ between runs
        self.read_only_tools: set[str] = set()

    def subscription_of(self, request_id: Any) -> int | None:
        """Return the number of the subscription that a request opened, or None."""
        known = [normal_id(one) for one in self.subscriptions]
        return known.index(normal_id(request_id)) if normal_id(request_id) in known else None

    def learn(self, episode: Episode | None, request: Message, answer: Message, *, is_live: bool) -> None:
        """Note which tools a listing marks as read-only, and who issued the state for a call's next round."""
        if episode is not None and episode.gate.replaying:
            episode.state(Rounds).learn(self.name, request, answer, is_live=is_live)
        if request.method == "tools/list" and not answer.failed:
            for name, read_only in read_only_marks(answer.content).items():
                (self.read_only_tools.add if read_only else self.read_only_tools.discard)(name)
