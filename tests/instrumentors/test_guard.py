import _socket
import asyncio
import contextlib
import copy
import json
import multiprocessing
import os
import pickle
import smtplib
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import trustme
import uvloop
import websockets.sync.server
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult

import softprobe_otel as sp
from support.world import World

pytestmark = pytest.mark.interpreter

NAME = "127.1"  # the guard takes it for a name, and the system reads it as loopback without asking any resolver
REQUEST = b"GET /raw HTTP/1.1\r\nHost: world\r\n\r\n"
LOOPS = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


def replaying(**options):
    return sp.episode(sp.empty_tape(), mode="replay", **options)


@contextlib.contextmanager
def refused(match, **options):
    """The block must fail the replay even though it swallows the error."""
    with (
        pytest.raises(sp.ReplayMissError, match=match),
        replaying(**options),
        contextlib.suppress(sp.ReplayMissError),
    ):
        yield


def untaped(episode):
    report = sp.build_closure_report(episode)
    return [(d.provider, d.operation) for d in report.dependencies if d.provider in ("live", "unsupported")]


def ask(connection):
    connection.sendall(REQUEST)
    answer = b""
    while not answer.endswith(b"}"):
        answer += connection.recv(4096)
    return answer.split()[1].decode()


def talk(*address):
    with socket.create_connection(address) as connection:
        return ask(connection)


async def talk_async(*address):
    reader, writer = await asyncio.open_connection(*address)
    with contextlib.closing(writer):
        writer.write(REQUEST)
        return (await reader.readuntil(b"}")).split()[1].decode()


def test_recording_lets_a_connection_through_and_reports_it_once(world):
    with sp.episode(sp.empty_tape()) as episode:
        assert [talk(NAME, world.server_port) for _ in range(2)] == ["200", "200"]
    assert untaped(episode) == [("unsupported", f"{NAME}:{world.server_port} via socket")]
    assert sp.build_closure_report(episode).run_level == "live"


def test_a_refusal_names_the_library_the_call_site_and_the_remedies(world):
    with world.unreached(), pytest.raises(sp.ReplayMissError) as raised, replaying():
        smtplib.SMTP(*world.server_address, local_hostname="localhost", timeout=5)
    miss = raised.value.diagnostic
    assert (miss.category, miss.reason) == ("SOCKET", "unsupported")
    assert miss.operation == f"127.0.0.1:{world.server_port} via smtplib"
    assert miss.call_site.startswith("test_guard.py:")
    assert "@sp.tool" in miss.remedies[0]
    assert miss.remedies[1].endswith(f"--live socket:127.0.0.1:{world.server_port}")


@pytest.mark.parametrize(
    "attempt",
    [
        lambda port: talk("127.0.0.1", port),
        lambda port: talk("localhost", port),
        lambda port: socket.socket().connect_ex((NAME, port)),
        lambda port: _socket.socket().connect(("127.0.0.1", port)),
        lambda port: socket.getaddrinfo(NAME, port),
        lambda port: socket.gethostbyname(NAME),
        lambda port: asyncio.run(talk_async(NAME, port)),
        lambda port: asyncio.run(talk_async("127.0.0.1", port)),
        lambda port: uvloop.run(talk_async(NAME, port)),
        lambda port: uvloop.run(talk_async("127.0.0.1", port)),
    ],
)
def test_replay_refuses_each_way_out(attempt, world):
    with world.unreached(), refused("SOCKET"):
        attempt(world.server_port)


def test_replay_refuses_datagrams_and_unix_sockets(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(socket.AF_UNIX) as unix:
        udp.bind(("127.0.0.1", 0))
        unix.bind(path := str(tmp_path / "s"))
        unix.listen()
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            with refused("SOCKET"):
                client.sendto(b"metric", udp.getsockname())
            with refused("SOCKET"):
                client.sendmsg([b"metric"], [], 0, udp.getsockname())
        with refused(f"socket:{path}"):
            socket.socket(socket.AF_UNIX).connect(path)
        with refused("uvloop"):
            uvloop.run(asyncio.open_unix_connection(path))
        for server, take in ((udp, lambda: udp.recv(9)), (unix, unix.accept)):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()
        with replaying(live=f"socket:{tmp_path}/*"), socket.socket(socket.AF_UNIX) as client:
            client.connect(path)
        unix.accept()[0].close()


@pytest.mark.parametrize("secure", [False, True])
def test_a_connection_older_than_the_episode_is_guarded_too(secure):
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    with World(server if secure else None) as world:
        connection = socket.create_connection(world.server_address)
        with client.wrap_socket(connection, server_hostname="127.0.0.1") if secure else connection as pooled:
            ask(pooled)
            with sp.episode(sp.empty_tape()) as episode:
                assert ask(pooled) == "200"
            assert [provider for provider, _ in untaped(episode)] == ["unsupported"]
            with world.unreached(), refused("SOCKET"):
                ask(pooled)
            with replaying(live=f"socket:{NAME}"):
                assert ask(pooled) == "200"


@pytest.mark.parametrize("talk", [talk, lambda *a: asyncio.run(talk_async(*a)), lambda *a: uvloop.run(talk_async(*a))])
@pytest.mark.parametrize(
    ("rule", "host"),
    [("{0}:{1}", NAME), ("{0}", NAME), ("12?.1:*", NAME), ("localhost:{1}", "127.0.0.1"), ("127.0.0.1", "localhost")],
)
def test_a_socket_rule_lets_a_connection_through(talk, rule, host, world):
    with replaying(live="socket:" + rule.format(host, world.server_port)) as episode:
        assert talk(host, world.server_port) == "200"
    assert {provider for provider, _ in untaped(episode)} == {"live"}


def test_a_muted_socket_is_turned_away_without_failing_the_replay(world):
    with sp.episode(tape := sp.empty_tape(), mute="socket:localhost") as episode:
        assert talk(*world.server_address) == "200"
    assert untaped(episode) == []
    with world.unreached(), sp.episode(tape, mute="socket:localhost"), pytest.raises(ConnectionRefusedError):
        talk(*world.server_address)


def test_a_rule_for_one_port_opens_no_other(world):
    with World() as other, other.unreached():
        rule = f"socket:{NAME}:{world.server_port}"
        with refused(str(other.server_port), live=rule):
            assert talk(socket.gethostbyname(NAME), world.server_port) == "200"
            talk("127.0.0.1", other.server_port)
    assert world.requests == ["GET /raw"]


@LOOPS
def test_a_tool_makes_a_connection_replayable(run, round_trip, world):
    wrapped = sp.tool("status")(talk_async)

    def action():
        return run(wrapped(NAME, world.server_port)), untaped(sp.get_episode_context())

    assert round_trip(action) == (("200", []), ("200", []))


@LOOPS
def test_taped_clients_are_not_reported(run, round_trip, world):
    url = f"http://{NAME}:{world.server_port}"

    async def action():
        async with httpx.AsyncClient(verify=False) as client, client.stream("GET", url) as response:
            await response.aread()
        return httpx.get(url, verify=False).status_code, untaped(sp.get_episode_context())

    assert round_trip(lambda: run(action())) == ((200, []), (200, []))


@LOOPS
def test_what_the_program_serves_itself_is_let_through(run):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 {}")
        writer.close()

    async def serve_and_call():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            return await talk_async("127.0.0.1", port), await asyncio.to_thread(talk, "127.0.0.1", port)

    with replaying() as episode:
        assert run(serve_and_call()) == ("204", "204")
    assert untaped(episode) == []


@pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork:DeprecationWarning")
def test_a_worker_may_reach_a_server_of_its_parent():
    with multiprocessing.get_context("fork").Pool(1) as pool, replaying(), World() as own:
        pool.apply(socket.create_connection, [own.server_address]).close()


def test_an_episode_without_the_guard_or_without_a_tape_is_not_guarded(world):
    with replaying():
        with replaying(instrument=["httpx"]):
            assert talk(*world.server_address) == "200"
        with sp.episode():
            assert talk(*world.server_address) == "200"
    assert talk(*world.server_address) == "200"


async def start_on_the_loop(line):
    await (await asyncio.create_subprocess_shell(line)).wait()


@pytest.mark.parametrize(
    "start",
    [
        lambda path: subprocess.run(["touch", path], check=True),
        lambda path: os.system(f"touch {path}"),
        lambda path: os.waitpid(os.posix_spawnp("touch", ["touch", path], os.environ), 0),
        lambda path: os.spawnlp(os.P_WAIT, "touch", "touch", path),
        lambda path: uvloop.run(start_on_the_loop(f"touch {path}")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork:DeprecationWarning")
def test_a_process_that_nothing_serves(start, tmp_path):
    mark = tmp_path / "mark"
    with refused("--live process:touch", instrument=["guard"]):
        start(mark)
    assert not mark.exists()
    for provider, options in {"live": {"mode": "replay", "live": "process:touch"}, "unsupported": {}}.items():
        with sp.episode(sp.empty_tape(), instrument=["guard"], **options) as episode:
            start(mark)
        assert [found for found, _ in untaped(episode)] == [provider]
        mark.unlink()


def test_a_refused_command_line_keeps_its_secrets(monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", secret := "tok-0123456789abcdefghij")
    with pytest.raises(sp.ReplayMissError) as raised, replaying(instrument=["guard"]):
        os.system(f"true --auth {secret}")
    assert "true --auth" in str(raised.value)
    assert secret not in str(raised.value)


class Echo(grpc.GenericRpcHandler):
    def __init__(self):
        self.calls = []
        self.server = grpc.server(ThreadPoolExecutor(2), [self])
        self.target = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"

    def service(self, details):
        self.calls.append(details.method)
        return grpc.unary_unary_rpc_method_handler(lambda request, _: request)

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        self.server.stop(None).wait()


def test_grpc_calls_of_every_shape_are_refused_on_a_channel_older_than_the_episode():
    async def call_async(kind, request):
        async with grpc.aio.insecure_channel(f"dns:///{echo.target}") as channel:
            await (getattr(channel, kind)("/echo/Say")(request) if kind else channel.channel_ready())

    shapes = {"unary_unary": b"", "unary_stream": b"", "stream_unary": iter([b""]), "stream_stream": iter([b""])}
    with Echo() as echo, grpc.insecure_channel(echo.target) as channel:
        for kind, request in shapes.items():
            with refused(f"{echo.target} via grpc"):
                getattr(channel, kind)("/echo/Say")(request)
        for kind, request in [*shapes.items(), (None, None)]:
            with refused(f"{echo.target} via grpc"):
                asyncio.run(call_async(kind, request))
        with refused("grpc"):
            channel.unary_unary("/echo/Say").future(b"")
        with refused("grpc"):
            grpc.channel_ready_future(channel)
        assert echo.calls == []
        with replaying(live=f"socket:{echo.target}"):
            assert channel.unary_unary("/echo/Say")(b"hello") == b"hello"


def test_a_refused_grpc_call_opens_no_connection(world):
    with world.unreached(), refused("grpc"), grpc.insecure_channel(f"127.0.0.1:{world.server_port}") as channel:
        channel.unary_unary("/echo/Say")(b"", timeout=5)


def test_the_programs_own_grpc_server_and_its_span_exports_are_let_through(monkeypatch):
    with Echo() as collector, replaying() as episode:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.target)
        exporter = OTLPSpanExporter(collector.target, insecure=True)
        assert exporter.export([]) is SpanExportResult.SUCCESS
        exporter.shutdown()
        with Echo() as own, grpc.insecure_channel(own.target) as channel:
            assert channel.unary_unary("/echo/Say")(b"hello") == b"hello"
    assert len(collector.calls) == 1
    assert untaped(episode) == []


@contextlib.contextmanager
def socket_server():
    with World() as world:
        yield f"127.0.0.1:{world.server_port}", lambda: world.connections


@contextlib.contextmanager
def websocket_server():
    accepted = []

    def accept(*args, **kwargs):
        accepted.append(args)
        return websockets.sync.server.ServerConnection(*args, **kwargs)

    def answer(connection):
        connection.send(connection.recv())

    with websockets.sync.server.serve(answer, "127.0.0.1", 0, create_connection=accept) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.socket.getsockname()[1]}", lambda: len(accepted)


@contextlib.contextmanager
def grpc_server():
    with Echo() as echo:
        yield echo.target, lambda: len(echo.calls)


CLIENTS = {
    "socket": (
        socket_server,
        "import socket; s = socket.create_connection(to.split(':')); s.send(b'!\\n\\n'); s.recv(1)",
    ),
    "websockets": (
        websocket_server,
        "from websockets.sync.client import connect\n    with connect(f'ws://{to}') as s: s.send('hello'); s.recv()",
    ),
    "grpc": (grpc_server, "import grpc; grpc.insecure_channel(to).unary_unary('/echo/Say')(b'hello')"),
}


@pytest.mark.parametrize("library", CLIENTS)
def test_under_the_launcher_it_is_reported_and_then_fails_the_replay(library, program, tmp_path):
    serving, call = CLIENTS[library]
    with serving() as (target, reached):
        app = program(f"to = {target!r}\ntry:\n    {call}\nexcept Exception as error:\n    print(type(error).__name__)")
        recorded = app.record("--closure", tmp_path / "closure.json")
        assert (recorded.returncode, recorded.stdout, reached()) == (0, "", 1)
        replayed = app.replay()
        assert (replayed.returncode, replayed.stdout, reached()) == (3, "ReplayMissError\n", 1)
    assert f"not taped, and refused on replay: {target} via {library}" in recorded.stderr
    assert f"--live socket:{target}" in replayed.stderr
    closure = json.loads((tmp_path / "closure.json").read_text())
    assert closure["run_level"] == "live"
    assert [d["category"] for d in closure["dependencies"] if d["provider"] == "unsupported"] == ["SOCKET"]


def test_a_uvloop_datagram_with_no_fixed_address_is_refused():
    async def send(data):
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_datagram_endpoint(asyncio.DatagramProtocol, local_addr=("127.0.0.1", 0))
        with contextlib.closing(transport):
            transport.sendto(data, receiver.getsockname())

    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        with refused("SOCKET"):
            uvloop.run(send(b"refused"))
        with replaying(live="socket:127.0.0.1"):
            uvloop.run(send(b"allowed"))
        assert receiver.recv(16) == b"allowed"


def test_what_is_patched_can_still_be_pickled_and_copied():
    with sp.episode(sp.empty_tape()):
        for function in (
            socket.gethostbyname,
            socket.socket.connect,
            threading.Thread.start,
            uvloop.loop.UVStream.write,
        ):
            assert copy.deepcopy(function) == copy.copy(function) == function
            assert pickle.loads(pickle.dumps(function)).__name__ == function.__name__
        near, far = multiprocessing.Pipe()
        sender = multiprocessing.get_context("spawn").Process(target=far.send, args=["hello"])
        sender.start()
        assert near.recv() == "hello"
        sender.join()
