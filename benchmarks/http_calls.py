"""httpx2 beside cassetter and vcrpy: many small POSTs, and a conversation that resends its history."""

import functools
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx2

from benchmarks.harness import Row, loopback_server
from benchmarks.recorders import Times, beside_peers, compare
from benchmarks.server import answer

POSTS, TURNS = 1000, 200
HEADERS = {"Authorization": "Bearer sk-benchmark-0123456789abcdef"}


def prose(seed: int, size: int) -> str:
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 9))) for _ in range(size // 4))[:size]


SMALL = [{"id": number, "text": prose(number, 275)} for number in range(POSTS)]
MESSAGES = [{"role": ("user", "assistant")[turn % 2], "content": prose(turn, 1000)} for turn in range(2 * TURNS)]


def small_posts(client: httpx2.Client) -> None:
    for body in SMALL:
        client.post("/items", json=body).json()


def conversation(client: httpx2.Client) -> None:
    for turn in range(1, TURNS + 1):
        client.post("/v1/chat/completions", json={"model": "m", "messages": MESSAGES[: 2 * turn]}).json()


class NullTransport(httpx2.BaseTransport):
    body = answer()
    headers = (("Server", "null"), ("Date", "today"), ("Content-Type", "application/json"), ("Content-Length", "1000"))

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return httpx2.Response(200, headers=self.headers, stream=httpx2.ByteStream(self.body))


def timed(work: Callable[[httpx2.Client], None], url: str, folder: Path) -> Times:
    live = httpx2.Client(base_url=url, headers=HEADERS, trust_env=False)
    null = httpx2.Client(base_url=url, headers=HEADERS, transport=NullTransport())
    with live, null:
        return compare({"httpx2": (functools.partial(work, live), functools.partial(work, null))}, folder)


def megabytes(folder: Path) -> float:
    """In the recorder's smallest format."""
    return (
        min(sum(file.stat().st_size for file in kind.rglob("*") if file.is_file()) for kind in folder.iterdir()) / 1e6
    )


def rows() -> Iterator[Row]:
    with loopback_server() as url, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from beside_peers("1,000 POSTs, httpx2", timed(small_posts, url, folder), "httpx2", POSTS, 0.5)
        yield from beside_peers("200-turn conversation", timed(conversation, url, folder), "httpx2", TURNS, 0.25)
        ours = megabytes(folder / "httpx2" / "ours")
        for peer in ("cassetter", "vcrpy"):
            yield Row("that conversation on disk", ours, "MB", peer, megabytes(folder / "httpx2" / peer), 1 / 25)
