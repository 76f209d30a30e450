"""What is older than an episode, or outlives it, does not take a replay live."""

import asyncio
import contextlib
import multiprocessing
import queue
import socket
import ssl
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import grpc
import httpx
import pytest
import uvloop
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import softprobe_otel as sp
from support import worker_jobs
from support.clients import authority
from support.programs import run
from support.servers import server_tls
from support.world import World

pytestmark = pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork:DeprecationWarning")


def replaying(**options):
    return sp.episode(sp.empty_tape(), mode="replay", **options)


def fetch(url):
    try:
        with urllib.request.urlopen(url) as response:
            return response.status
    except sp.ReplayMissError as error:
        return error.diagnostic.operation


def start_uploader():
    urls, results = queue.Queue(), queue.Queue()
    threading.Thread(target=lambda: results.put(fetch(urls.get())), daemon=True).start()
    return lambda url: urls.put(url) or results.get()


def test_a_daemon_thread_of_a_replay_never_goes_live(world):
    older = start_uploader()
    with sp.episode(sp.empty_tape()):
        recordings = start_uploader()
    with replaying(live="socket:127.0.0.1"):
        asked_for = start_uploader()
    with replaying():
        replays, pool = start_uploader(), ThreadPool(1)
    with world.unreached():
        assert replays(world.url) == "work that outlived its episode"
    with pool:
        assert [older(world.url), recordings(world.url), asked_for(world.url), fetch(world.url)] == [200] * 4
        assert pool.apply(fetch, [world.url]) == 200


def refusal_of(action):
    try:
        action()
    except sp.ReplayMissError as error:
        return error.diagnostic.operation


@pytest.mark.parametrize("kind", ["thread", "job"])
def test_leftover_work_cannot_use_open_connections_native_clients_or_new_threads(world, kind):
    ended, results = threading.Event(), []

    def leftover():
        ended.wait()
        results.append(refusal_of(lambda: client.get(world.url)))
        results.append(refusal_of(lambda: raw.sendall(b"GET /raw HTTP/1.1\r\n\r\n")))
        results.append(refusal_of(lambda: channel.unary_unary("/echo/Say")(b"", timeout=1)))
        with ThreadPoolExecutor(1) as inner:
            results.append(inner.submit(fetch, world.url).result())
        (thread := threading.Thread(target=lambda: results.append(fetch(world.url)))).start()
        thread.join()

    with (
        socket.create_connection(world.server_address) as raw,
        httpx.Client(verify=False) as client,
        grpc.insecure_channel(f"127.0.0.1:{world.server_port}") as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        client.get(world.url)
        with replaying():
            pool.submit(leftover) if kind == "job" else (outer := threading.Thread(target=leftover)).start()
        assert fetch(world.url) == 200
        with world.unreached():
            ended.set()
            pool.shutdown() if kind == "job" else outer.join()
    assert results == ["work that outlived its episode"] * 5


def test_the_patches_come_off_when_the_leftover_work_has_ended(program):
    # In a process of its own, since a daemon thread that another test's replay left would keep them on.
    app = program("""
        import socket, threading, softprobe_otel as sp
        from concurrent.futures import ThreadPoolExecutor
        ended, unpatched = threading.Event(), socket.socket.sendall
        with ThreadPoolExecutor(1) as pool:
            with sp.episode(sp.empty_tape(), mode="replay"):
                pool.submit(ended.wait)
                (thread := threading.Thread(target=ended.wait)).start()
            print(socket.socket.sendall is unpatched)
            ended.set()
        thread.join()
        print(socket.socket.sendall is unpatched)
    """)
    assert run(sys.executable, app.script, cwd=app.folder).stdout.split() == ["False", "True"]


def test_a_leftover_task_cannot_connect_through_uvloop(world):
    async def later(ended):
        await ended.wait()
        await asyncio.open_connection(*world.server_address)

    async def main():
        ended = asyncio.Event()
        async with replaying():
            task = asyncio.create_task(later(ended))
        ended.set()
        await task

    with world.unreached(), pytest.raises(sp.ReplayMissError, match="outlived its episode"):
        uvloop.run(main())


def test_an_exit_handler_that_a_replay_registered_does_not_go_live(program, world):
    app = program(f"""
        import atexit, urllib.request, softprobe_otel as sp
        def send(path):
            urllib.request.urlopen({world.url!r} + path)
        def withdrawn():
            print("ran")
        atexit.register(send, "/before")
        with sp.episode(sp.empty_tape(), mode="replay"):
            assert atexit.register(send, "/during") is send
            atexit.register(withdrawn)
        atexit.unregister(withdrawn)
    """)
    done = run(sys.executable, app.script, cwd=app.folder)
    assert (done.returncode, done.stdout, world.requests) == (0, "", ["GET /before"])
    assert "outlived its episode" in done.stderr


def test_a_tracer_provider_that_a_replay_has_set_up_exports_later_spans(world):
    with replaying():
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{world.url}/v1/traces")))
    provider.get_tracer("later").start_span("later").end()
    provider.shutdown()
    assert world.requests == ["POST /v1/traces"]


def test_a_task_of_a_replay_never_goes_live(world):
    async def later(ended):
        await ended.wait()
        return await asyncio.gather(asyncio.open_connection(*world.server_address), return_exceptions=True)

    async def main():
        ended = asyncio.Event()
        async with replaying():
            task = asyncio.create_task(later(ended))
        with world.unreached():
            ended.set()
            assert "outlived its episode" in str(await task)
        assert await asyncio.create_task(asyncio.to_thread(fetch, world.url)) == 200

    asyncio.run(main())


@pytest.mark.parametrize(("method", "channel"), [("fork", "Queue"), ("fork", "Pipe"), ("spawn", "SimpleQueue")])
def test_a_job_brings_its_episode_to_an_older_hand_made_worker(method, channel, round_trip, world):
    processes = multiprocessing.get_context(method)
    results = processes.SimpleQueue()
    near, far = processes.Pipe() if channel == "Pipe" else [getattr(processes, channel)()] * 2
    give, take = ("send", "recv") if channel == "Pipe" else ("put", "get")
    worker = processes.Process(target=worker_jobs.draw_on_request, args=(getattr(far, take), results.put, world.url))
    worker.start()

    def ask(label):
        return getattr(near, give)(label) or results.get()

    try:
        recorded, replayed = round_trip(lambda: [ask("a"), ask("b")])
        assert replayed == recorded
        with world.unreached(), pytest.raises(sp.ReplayMissError, match="never recorded"), replaying():
            assert ask("c") == "draw"
        assert "/after" in ask("after")
    finally:
        getattr(near, give)(None)
        worker.join()


@pytest.mark.parametrize("route", ["bound earlier", "manager", "another worker"])
def test_a_job_brings_its_episode_by_any_route(route, round_trip, world):
    processes = multiprocessing.get_context("fork")
    with contextlib.ExitStack() as stack:
        jobs = stack.enter_context(processes.Manager()).Queue() if route == "manager" else processes.Queue()
        give, results, workers = jobs.put, processes.SimpleQueue(), []
        if route == "another worker":
            first, jobs = jobs, processes.Queue()
            workers.append(processes.Process(target=worker_jobs.pass_on, args=(first.get, jobs.put)))
        workers.append(processes.Process(target=worker_jobs.draw_on_request, args=(jobs.get, results.put, world.url)))
        for worker in workers:
            worker.start()
            stack.callback(worker.join)
        stack.callback(give, None)

        def ask(label):
            return give(label) or results.get()

        recorded, replayed = round_trip(lambda: [ask("a"), ask("b")])
        assert replayed == recorded
        assert "/after" in ask("after")


@pytest.mark.parametrize("secure", [False, True])
def test_a_uvloop_connection_that_is_older_than_the_episode(secure):
    async def main(world):
        authority().configure_trust(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        reader, writer = await asyncio.open_connection(*world.server_address, ssl=tls if secure else None)
        with pytest.raises(sp.ReplayMissError, match=f"SOCKET 127.0.0.1:{world.server_port}"), replaying():
            writer.write(b"HEAD /refused HTTP/1.1\r\n\r\n")
        with replaying(live="socket:127.0.0.1"):
            writer.write(b"HEAD /allowed HTTP/1.1\r\n\r\n")
        await reader.readline()
        writer.transport.abort()

    with World(server_tls() if secure else None) as world:
        uvloop.run(main(world))
    assert world.requests == ["HEAD /allowed"]


def test_a_new_uvloop_connection_needs_no_search_of_the_machines_sockets(world, monkeypatch):
    async def main():
        reader, writer = await asyncio.open_connection(*world.server_address)
        writer.write(b"HEAD /first HTTP/1.1\r\n\r\n")
        await reader.readline()
        with pytest.raises(sp.ReplayMissError), replaying():
            writer.write(b"HEAD /refused HTTP/1.1\r\n\r\n")
        writer.transport.abort()

    monkeypatch.delattr("softprobe_instrumentors.guard.sockets._may_be_listening")
    with replaying(live="socket:127.0.0.1"):
        uvloop.run(main())
    assert world.requests == ["HEAD /first"]


class Streams(grpc.GenericRpcHandler):
    def __init__(self):
        self.heard = []

    def service(self, details):
        return grpc.stream_stream_rpc_method_handler(lambda messages, _: (self.heard.append(m) or m for m in messages))


def test_a_grpc_stream_that_is_older_than_the_episode():
    async def talk(target):
        async with grpc.aio.insecure_channel(target) as channel:
            stream = channel.stream_stream("/echo/Say")()
            await stream.write(b"before")
            await stream.read()
            with pytest.raises(sp.ReplayMissError, match="an open stream via grpc"), replaying():
                await stream.write(b"refused")
            await stream.write(b"after")
            await stream.read()

    server = grpc.server(ThreadPoolExecutor(2), [streams := Streams()])
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        asyncio.run(talk(target))
        with grpc.insecure_channel(target) as channel:
            (messages := queue.Queue()).put(b"before")
            answers = channel.stream_stream("/echo/Say")(iter(messages.get, None))
            next(answers)
            with pytest.raises(sp.ReplayMissError, match=f"{target} via grpc"), replaying():
                messages.put(b"refused")
                list(answers)
    finally:
        server.stop(None).wait()
    assert streams.heard == [b"before", b"after", b"before"]
