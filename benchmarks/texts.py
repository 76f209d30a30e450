"""Text of the kinds that agents handle. A seed fixes each, and no two seeds give the same."""

import base64
import functools
import html
import json
import os
import random
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

_WORDS = [
    "Größe",
    "été",
    "naïve",
    "привет",
    "запрос",
    "λόγος",
    "東京都の天気",
    "请求已完成",
    "안녕하세요",
    "مرحبا",
    "✓",
    "🙂",
]


@functools.cache
def _standard_library() -> list[str]:
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    return [line for file in files for line in file.read_text(encoding="utf-8").splitlines(keepends=True)]


def _source(chance: random.Random) -> Iterator[str]:
    lines = _standard_library()
    while True:
        yield "".join(lines[(start := chance.randrange(len(lines))) : start + 40])


def _html(chance: random.Random) -> Iterator[str]:
    for piece in _source(chance):
        for line in piece.splitlines():
            link = f"https://example.test/docs/{_id(chance)}?page={chance.randrange(99)}&amp;lang=en"
            yield f'<li class="row item-{len(line)}" style="top:0"><a href="{link}">{html.escape(line)}</a></li>\n'


def _records(chance: random.Random) -> Iterator[str]:
    for piece in _source(chance):
        record = {"id": _id(chance), "key": f"PROJ-{chance.randrange(9999)}", "sha": chance.randbytes(20).hex()}
        record |= {"email": f"user{chance.randrange(999)}@example.test", "created_at": _moment(chance)}
        record |= {"title": piece[:120], "thumbnail": base64.b64encode(chance.randbytes(150)).decode()}
        yield json.dumps(record | {"url": f"https://example.test/items/{record['id']}", "open": True}) + "\n"


def _log(chance: random.Random) -> Iterator[str]:
    while True:
        request = f"request_id={_id(chance)} path=/v1/items/{chance.randrange(10**6)} status=200"
        yield f"{_moment(chance)} INFO worker-{chance.randrange(8)}: {request} took={chance.random():.3f}s\n"


def _foreign(chance: random.Random) -> Iterator[str]:
    while True:
        yield " ".join(chance.choices(_WORDS, k=12)) + ".\n"


def _id(chance: random.Random) -> str:
    return str(uuid.UUID(int=chance.getrandbits(128), version=4))


def _moment(chance: random.Random) -> str:
    return f"2025-03-14T09:{chance.randrange(60):02}:{chance.randrange(60):02}.{chance.randrange(1000):03}Z"


KINDS: dict[str, Callable[[random.Random], Iterator[str]]] = {
    "source": _source,
    "html": _html,
    "records": _records,
    "log": _log,
    "foreign": _foreign,
}


def text(seed: int, size: int) -> str:
    """About `size` bytes. The kinds take turns from seed to seed."""
    pieces, lines = [], list(KINDS.values())[seed % len(KINDS)](random.Random(seed))
    while size > 0:
        pieces.append(next(lines)[:size])
        size -= len(pieces[-1].encode())
    return "".join(pieces)


def image(seed: int, size: int) -> bytes:
    return b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(size)


def embeddings(seed: int, size: int) -> str:
    chance = random.Random(seed)
    vectors = [[round(chance.gauss(0, 0.03), 9) for _ in range(1536)] for _ in range(size // 20_000)]
    return json.dumps({"data": [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]})


def events(seed: int, count: int) -> Iterator[bytes]:
    """A chat completion that streams source code, four characters an event."""
    words, chance = text(seed * len(KINDS), 4 * count), random.Random(seed)
    shell = {"id": f"chatcmpl-{chance.randbytes(15).hex()}", "object": "chat.completion.chunk", "created": 1741944413}
    shell |= {"model": "model", "service_tier": "default", "system_fingerprint": "fp_06737a9306"}
    for at in range(0, 4 * count, 4):
        choice = {"index": 0, "delta": {"content": words[at : at + 4]}, "logprobs": None, "finish_reason": None}
        yield b"data: %b\n\n" % json.dumps(shell | {"choices": [choice]}, separators=(",", ":")).encode()
