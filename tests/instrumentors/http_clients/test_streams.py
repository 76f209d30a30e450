"""Bodies that arrive over time, are left early, or are too large to hold."""

import asyncio
import hashlib
import itertools
import threading
import tracemalloc

import pytest

import softprobe_otel as sp
from support.clients import ASYNC, Aiohttp, AsyncHttpx2, HttpClient, Httpx2, Requests, Urllib, all_but
from support.servers import CHUNKED, Stall

EVENTS = [b"data: \xc3", b"\xa9\n\n", b"data: 2\n\ndata: 3\n\n", b"data: end\n\n"]


def test_events_flow_as_they_arrive_and_replay_in_the_same_chunks(client, world, agree):
    turns = [threading.Semaphore(0)]

    def when_the_last_was_seen():
        for event in EVENTS:
            yield event
            assert turns[0].acquire(timeout=60)

    world.routes["/events"] = lambda exchange: exchange.stream(when_the_last_was_seen())

    def listen():
        chunks = []
        client.fetch(world.url + "/events", each=lambda chunk: (chunks.append(chunk), turns[0].release()))
        return chunks

    assert agree(listen)[1] == EVENTS


def test_chunks_that_arrive_in_a_rush_replay_as_the_program_saw_them(client, world, round_trip):
    world.routes["/rush"] = lambda exchange: exchange.stream(b"data: %d\n\n" % number for number in range(300))
    recorded, replayed = round_trip(lambda: client.fetch(world.url + "/rush"))
    assert replayed == recorded
    assert replayed.chunks == recorded.chunks


@pytest.mark.parametrize("take", [0, 3])
def test_an_endless_stream_may_be_left(client, world, round_trip, take):
    world.routes["/endless"] = lambda exchange: exchange.stream(b"data: %d\n\n" % n for n in itertools.count())
    recorded, replayed = round_trip(lambda: [client.fetch(world.url + path, take=take) for path in ["/endless"] * 2])
    assert [one.chunks for one in replayed] == [one.chunks for one in recorded]
    assert [len(one.chunks) for one in replayed] == [take, take]


def test_reading_past_where_the_recording_stopped_is_a_miss(client, world, tape):
    with Stall(CHUNKED + b"3\r\none\r\n") as world.routes["/events"]:
        with sp.episode(tape, mode="record"):
            client.fetch(world.url + "/events", take=1)
        chunks = []
        with world.unreached(), pytest.raises(sp.ReplayMissError, match="reads on"), sp.episode(tape, mode="replay"):
            client.fetch(world.url + "/events", each=chunks.append)
    assert chunks == [b"one"]


@pytest.mark.parametrize("kind", ASYNC)
@pytest.mark.parametrize("first", [b"", CHUNKED + b"3\r\none\r\n"], ids=["before the head", "in the body"])
def test_a_cancelled_call_waits_to_be_cancelled_again(client, world, round_trip, first):
    recording = iter([True, False])

    async def cancel():
        chunks, got = [], asyncio.Event()
        task = asyncio.create_task(client.fetch_async(world.url + "/slow", lambda c: (chunks.append(c), got.set())))
        while next_is_live and not stall.reached.acquire(blocking=False):
            await asyncio.sleep(0.005)
        if first:
            await got.wait()
        for _ in range(20):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return chunks, task.cancelled()

    def run():
        nonlocal next_is_live
        next_is_live = next(recording)
        return client.run(cancel())

    next_is_live = True
    with Stall(first) as stall:
        world.routes["/slow"] = stall
        assert round_trip(run) == (([b"one"] if first else [], True),) * 2


@pytest.mark.parametrize("kind", all_but(*ASYNC))
def test_a_thread_that_is_still_listening_at_the_end_does_not_fail_the_replay(kind, world, round_trip, monkeypatch):
    threads, unhandled = [], []
    monkeypatch.setattr(threading, "excepthook", lambda raised: unhandled.append(raised.exc_type))

    def listen(each):
        with kind() as client:
            client.fetch(world.url + "/events", each=each)

    def start_listening():
        chunks, got = [], threading.Event()
        threads.append(threading.Thread(target=listen, args=[lambda c: (chunks.append(c), got.set())], daemon=True))
        threads[-1].start()
        assert got.wait(60)
        return chunks

    with Stall(CHUNKED + b"3\r\none\r\n") as world.routes["/events"]:
        assert round_trip(start_listening) == ([b"one"], [b"one"])
    for thread in threads:
        thread.join()
    assert set(unhandled) <= {SystemExit}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Httpx2, AsyncHttpx2, Requests, Urllib, HttpClient, Aiohttp])
def test_a_large_body_streams_to_and_from_the_store(client, world, round_trip):
    block, blocks = bytes(range(128, 256)) * 512, 640  # 40 MiB

    @world.route("/large")
    def large(exchange):
        exchange.start(200, [("Content-Length", str(len(block) * blocks))])
        for _ in range(blocks):
            exchange.wfile.write(block)

    def download():
        digest = hashlib.md5()
        assert not client.fetch(world.url + "/large", each=digest.update).error
        return digest.hexdigest()

    tracemalloc.start()
    try:
        digests = round_trip(download)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert set(digests) == {hashlib.md5(block * blocks).hexdigest()}
    assert peak < len(block) * blocks / 2
