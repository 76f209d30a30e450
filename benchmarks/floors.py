"""What holds the rows for small POSTs: the steps that the promises require, alone, with nothing around them."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import cassetter
import httpcore2
import httpx2
import msgspec

from benchmarks.harness import Row, loopback_server, side_by_side
from benchmarks.http_calls import HEADERS, POSTS, NullTransport, small_posts
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.files import open_for_appending, replace_file
from softprobe_otel.tape.format import digest_of, encode_sorted

real_pool = httpcore2.ConnectionPool.handle_request


@contextlib.contextmanager
def bare_recorder(folder: Path, steps: int) -> Iterator[None]:
    """It takes the first few steps of: write each call and seal, key it, search it for secrets."""
    journal = open_for_appending(folder / "journal")
    scrubber = Scrubber(Secrets(Fields([])))
    scrubber.secrets.for_request_credential("host", "authorization", HEADERS["Authorization"])

    def handle(pool: object, request: httpcore2.Request) -> httpcore2.Response:
        asked, digest = b"".join(request.stream), ""
        if steps > 1:
            digest = digest_of(asked := encode_sorted({"json": msgspec.json.decode(asked), "method": "POST"}))
        response = real_pool(pool, request)
        answer = b"".join(response.stream)
        response.stream.close()
        response.stream = [answer]
        head = b"\n".join(map(b": ".join, response.headers))
        if steps > 2 and (scrubber.find(asked, "host") or scrubber.find(answer + head)):
            raise AssertionError("these calls hold no secret")
        os.write(journal, encode_sorted([digest, msgspec.Raw(asked), head.decode(), answer.decode()]) + b"\n")
        return response

    with mock.patch.object(httpcore2.ConnectionPool, "handle_request", handle):
        yield
    os.close(journal)
    lines = (folder / "journal").read_bytes()
    replace_file(folder / "tape", lines, digest_of(lines).encode())
    (folder / "journal").unlink()


def null_pool(pool: object, request: object) -> httpcore2.Response:
    response = httpcore2.Response(200, content=NullTransport.body)
    response.headers = RAW_HEADERS
    return response


RAW_HEADERS = httpx2.Headers(NullTransport.headers).raw
STEPS = ("appending each call, and sealing", "that and its key", "those and the search for secrets")


def rows() -> Iterator[Row]:
    with (
        loopback_server() as url,
        tempfile.TemporaryDirectory() as name,
        httpx2.Client(base_url=url, headers=HEADERS, trust_env=False) as live,
        httpx2.Client(base_url=url, headers=HEADERS, transport=NullTransport()) as null,
    ):
        folder = Path(name)

        def under(make: Callable[[], contextlib.AbstractContextManager[object]]) -> Callable[[], None]:
            def work() -> None:
                with make():
                    small_posts(live)

            return work

        def record_afresh() -> contextlib.AbstractContextManager[object]:
            (folder / "cassette.toml").unlink(missing_ok=True)
            return peer(record_mode="all")

        peer = functools.partial(cassetter.use_cassette, folder / "cassette.toml", intercept=["httpx2"])
        contestants = {
            "live": under(contextlib.nullcontext),
            **{step: under(functools.partial(bare_recorder, folder, n)) for n, step in enumerate(STEPS, 1)},
            "record": under(record_afresh),
            "null": lambda: small_posts(null),
            "pool": under(lambda: mock.patch.object(httpcore2.ConnectionPool, "handle_request", null_pool)),
            "replay": under(lambda: peer(record_mode="none", match_on=["method", "uri"])),
        }
        times = {name: taken / POSTS * 1e6 for name, taken in side_by_side(contestants, rounds=11).items()}
    for step in STEPS:
        added = (times[name] - times["live"] for name in (step, "record"))
        yield Row(f"floor of recording a POST: {step}", next(added), "µs", "cassetter", next(added))
    added = (times[name] - times["null"] for name in ("pool", "replay"))
    yield Row("floor of replaying a POST: httpx's own transport", next(added), "µs", "cassetter", next(added))
