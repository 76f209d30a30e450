"""Under a launcher, the kernel stops what native code does on a replay, and the launcher judges it."""

import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import softprobe_otel as sp
from support.programs import CLI, run

pytestmark = pytest.mark.kernel("seccomp")

PYTHON = shlex.quote(sys.executable)
NATIVE = """
import ctypes, multiprocessing, os, socket, struct, subprocess, sys, threading
import softprobe_otel as sp

libc, port = ctypes.CDLL(None), int(os.environ["PORT"])

def address(port):
    return struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton("127.0.0.1"))

def connects(port=port, kind=socket.SOCK_STREAM, library=libc):
    descriptor = libc.socket(socket.AF_INET, kind, 0)
    return library.connect(descriptor, address(port), 16) == 0 and descriptor

def reaches(port=port, library=libc):
    if descriptor := connects(port, library=library):
        libc.write(descriptor, b"GET /native HTTP/1.0\\r\\n\\r\\n", 24)
        libc.read(descriptor, ctypes.create_string_buffer(99), 99)
    return bool(descriptor)
"""


@pytest.fixture
def replay(program, world, tmp_path):
    """Replays `source` on the tape of a program that did nothing."""

    def launch(source, *options, port=world.server_port, command=None, around=()):
        app = program(NATIVE + source)
        with sp.episode(app.tape, mode="record"):
            pass
        launcher = command or [CLI, "replay", app.tape, *options, "--", sys.executable]
        env = {"PORT": port} | ({"OTEL_PYTHON_SOFTPROBE_TAPE": app.tape} if command else {})
        return run(*around, *launcher, app.script, cwd=tmp_path / "replay", env=env)

    return launch


@pytest.mark.parametrize("command", [None, [sys.executable, "-m", "softprobe_otel.register"]], ids=["cli", "register"])
def test_a_native_connection_is_a_miss_from_any_thread_or_worker(replay, world, command):
    source = """
def attempt():
    print(reaches(), flush=True)

if __name__ == "__main__":
    print(reaches(library=ctypes.PyDLL(None)), flush=True)  # which keeps the GIL
    kinds = [threading.Thread, *(multiprocessing.get_context(method).Process for method in ("fork", "spawn"))]
    for kind in kinds:
        worker = kind(target=attempt)
        worker.start()
        worker.join()
"""
    with world.unreached():
        done = replay(source, command=command)
    assert (done.returncode, done.stdout.split()) == (3, ["False"] * 4)
    assert f"replay miss: SOCKET 127.0.0.1:{world.server_port} via native code\n" in done.stderr
    assert f"--live socket:127.0.0.1:{world.server_port}" in done.stderr


def test_a_real_client_is_named_and_a_rule_opens_only_its_own_port(replay, world):
    source = """
import curl_cffi
try:
    curl_cffi.get(f"http://127.0.0.1:{port}/moved")
except curl_cffi.CurlError as error:
    print(error.code)
"""
    with type(world)() as other:
        world.routes["/moved"] = lambda exchange: exchange.reply("", 302, [("Location", other.url)])
        with other.unreached():
            done = replay(source, "--live", f"socket:localhost:{world.server_port}")
    assert (done.returncode, done.stdout, world.requests) == (3, "7\n", ["GET /moved"])
    assert f"SOCKET 127.0.0.1:{other.server_port} via native code of curl_cffi" in done.stderr


@pytest.mark.slow
def test_datagrams_and_unix_sockets_are_refused(replay, tmp_path):
    source = f"""
def udp():
    return libc.socket(socket.AF_INET, socket.SOCK_DGRAM, 0)

place, data = ctypes.create_string_buffer(address(port), 16), ctypes.create_string_buffer(b"hello")
buffers = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(data), 5))
message = struct.pack("PIPNPNiq", ctypes.addressof(place), 16, ctypes.addressof(buffers), 1, 0, 0, 0, 0)
print(libc.sendto(udp(), data, 1, 0, place, 16), libc.sendmsg(udp(), message, 0))
print(libc.sendmmsg(udp(), ctypes.create_string_buffer(message), 1, 0))
print(libc.send(connects(kind=socket.SOCK_DGRAM), data, 5, 0))
path = struct.pack("=H", socket.AF_UNIX) + {bytes(tmp_path / "s")!r}
print(libc.connect(libc.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0), path, len(path)))
"""
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(socket.AF_UNIX) as unix:
        udp.bind(("127.0.0.1", 0))
        unix.bind(str(tmp_path / "s"))
        unix.listen()
        done = replay(source, port=udp.getsockname()[1])
        assert select.select([udp, unix], [], [], 0)[0] == []
        assert (done.returncode, done.stdout.split()) == (3, ["-1"] * 5)
        assert f"refused on replay: {tmp_path}/s via" in done.stderr
        rules = ["--live", "socket:127.0.0.1", "--live", f"socket:{tmp_path}/*"]
        assert replay(source, *rules, port=udp.getsockname()[1]).stdout.split() == ["1", "5", "1", "5", "0"]


@pytest.mark.parametrize("send", ['send(udp, b"x", 1, 0)', 'write(udp, b"hello", 5)'])
def test_whatever_is_sent_on_a_connected_udp_socket_is_a_miss(replay, send):
    source = f"udp = connects(kind=socket.SOCK_DGRAM)\nlibc.{send}\nlibc.close(udp)"
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        port = udp.getsockname()[1]
        done = replay(source, port=port)
        assert (done.returncode, select.select([udp], [], [], 0)[0]) == (3, [])
        assert f"replay miss: SOCKET 127.0.0.1:{port} via native code" in done.stderr
        assert replay(source, "--live", f"socket:127.0.0.1:{port}", port=port).returncode == 0
        assert select.select([udp], [], [], 0)[0] == [udp]


def test_a_udp_socket_that_sends_nothing_or_sends_only_in_a_live_tool_is_no_miss(replay):
    source = """
idle, used = connects(kind=socket.SOCK_DGRAM), connects(kind=socket.SOCK_DGRAM)
sp.wrap_tool_call(operation="count", fn=lambda: libc.send(used, b"hello", 5, 0))
"""
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        done = replay(source, "--live", "tool:count", port=udp.getsockname()[1])
        assert (done.returncode, udp.recv(9, socket.MSG_DONTWAIT)) == (0, b"hello"), done.stderr


def test_a_program_is_refused_by_whatever_path_it_is_started(replay, tmp_path):
    source = f"""
program = libc.dup2(libc.open({shutil.which("echo")!r}.encode(), 0), 200)
libc.chdir(b"/usr/lib")
words = (ctypes.c_char_p * 3)(b"echo", b"ran", None)
for path in ("/proc/self/fd/200", "/dev/fd/200", "//proc/thread-self/./fd/200", "../..{shutil.which("echo")}"):
    print(libc.execv(path.encode(), words), flush=True)
print(libc.fexecve(program, words, (ctypes.c_char_p * 1)()))
"""
    done = replay(source)
    assert (done.returncode, done.stdout.split()) == (3, ["-1"] * 5)
    assert "replay miss: CHILD_PROCESS echo via native code" in done.stderr


def test_io_uring_is_absent(replay):
    assert replay("print(libc.syscall(425, 1, ctypes.create_string_buffer(120)))").stdout == "-1\n"


def test_a_muted_connection_is_turned_away_without_failing_the_replay(replay, world):
    with world.unreached():
        done = replay("print(reaches())", "--mute", "socket:localhost")
    assert (done.returncode, done.stdout) == (0, "False\n")


@pytest.mark.slow
def test_only_a_call_that_runs_for_real_may_connect_and_only_while_it_runs(replay, world):
    source = """
import concurrent.futures, urllib.request

@sp.tool("fetch")
def fetch():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(reaches).result(), libc.system(b"true")

print(*fetch())
with urllib.request.urlopen(f"http://127.0.0.1:{port}/python"):
    print(reaches())
"""
    done = replay(source, "--live", "tool:fetch", "--live", "http:127.0.0.1")
    assert (done.returncode, done.stdout.split()) == (3, ["True", "0", "False"])
    assert world.requests == ["GET /native", "GET /python"]


def test_what_the_program_serves_or_records_itself_is_let_through(replay, world):
    source = """
server = socket.socket(fileno=libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0))
libc.bind(server.fileno(), address(0), 16), libc.listen(server.fileno(), 5)
print(bool(connects(server.getsockname()[1])), libc.system(b"uname -m"))
with sp.episode(sp.empty_tape()):
    print(reaches())
"""
    done = replay(source)
    assert (done.returncode, done.stdout.split()) == (0, [os.uname().machine, "True", "0", "True"])


def test_a_process_that_native_code_starts_needs_a_rule(replay, tmp_path):
    source = f"print(libc.system(b'TOKEN=made-up-1234 touch {tmp_path}/made') == 0)"
    done = replay(source)
    assert (done.returncode, done.stdout) == (3, "False\n")
    assert "replay miss: CHILD_PROCESS touch via native code" in done.stderr
    assert "made-up" not in done.stderr
    assert not (tmp_path / "made").exists()
    assert replay(source, "--live", "process:*touch *").returncode == 0
    assert (tmp_path / "made").exists()


def test_a_live_command_is_free_even_after_the_launcher_has_gone(replay, world, tmp_path):
    os.mkfifo(tmp_path / "go")
    os.mkfifo(tmp_path / "done")
    fetch = f"{PYTHON} -S -c \"import urllib.request as r; r.urlopen('{world.url}/%s')\""
    line = f"{fetch % 'now'}; (read _ < {tmp_path}/go; {fetch % 'later'}; echo $? > {tmp_path}/done) >&- 2>&- &"
    done = replay(f"subprocess.run({line!r}, shell=True)", "--live", "process:*")
    (tmp_path / "go").write_text("\n")
    assert (done.returncode, (tmp_path / "done").read_text()) == (0, "0\n")
    assert world.requests == ["GET /now", "GET /later"]


@pytest.mark.parametrize("start", ["{bare} -I", "env -i {bare}", PYTHON + " -S"])
def test_a_python_that_does_not_join_reaches_nothing(start, world, tape, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "app.py").write_text(
        f"import os, socket\nos.system('/bin/touch made')\nsocket.create_connection(('127.0.0.1', {world.server_port}))"
    )
    with sp.episode(tape, mode="record"):
        pass
    line = f"{PYTHON} -c pass; {start.format(bare=tmp_path / 'bare/bin/python')} app.py; touch after"
    with world.unreached():
        done = run(CLI, "replay", tape, "--", "sh", "-c", line, cwd=tmp_path)
    assert done.returncode == 3
    assert f"did not join the run, and was refused 127.0.0.1:{world.server_port}" in done.stderr
    assert ((tmp_path / "made").exists(), (tmp_path / "after").exists()) == (False, True)


# Runs its arguments where there is no network but loopback, and the only name server is its own.
ISLAND = """
import fcntl, socket, struct, subprocess, sys, threading
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
for name, text in {"resolv.conf": "nameserver 127.0.0.1\\nsearch corp.test", "nsswitch.conf": "hosts: dns"}.items():
    with open(name, "w") as file:
        print(text, file=file)
    subprocess.run(["mount", "--bind", name, f"/etc/{name}"], check=True)
names, service, asked = socket.socket(type=socket.SOCK_DGRAM), socket.create_server(("127.0.0.2", 5000)), set()
names.bind(("127.0.0.1", 53))

def serve():
    while True:
        query, asker = names.recvfrom(512)
        asked.add(query[13 : 13 + query[12]].decode())
        question = query[12 : query.index(0, 12) + 5]
        record = b"\\xc0\\x0c\\0\\1\\0\\1\\0\\0\\0\\1\\0\\4\\x7f\\0\\0\\2" * (question[-3] == 1)
        names.sendto(query[:2] + struct.pack("!5H", 0x8180, 1, bool(record), 0, 0) + question + record, asker)

threading.Thread(target=serve, daemon=True).start()
code = subprocess.run(sys.argv[1:]).returncode
print(*sorted(asked))
sys.exit(code)
"""


@pytest.mark.kernel("namespaces")
def test_a_native_lookup_is_judged_by_its_name(replay):
    source = """
def connects_to(name):
    found = ctypes.c_void_p()
    if libc.getaddrinfo(name, b"5000", None, ctypes.byref(found)):
        return False
    return libc.connect(libc.socket(2, 1, 0), ctypes.c_void_p.from_address(found.value + 24), 16) == 0

print(connects_to(b"db"), connects_to(b"stats.test"), connects_to(b"other"), socket.gethostbyname("cache.test"))
"""
    rules = ["--live", "socket:d?:5000", "--live", "socket:cache.test:1", "--mute", "socket:stats.test"]
    done = replay(source, *rules, around=["unshare", "-rmn", sys.executable, "-c", ISLAND])
    assert (done.returncode, done.stdout.splitlines()) == (3, ["True False False 127.0.0.2", "cache db"]), done.stderr
    assert "1 miss:\n  replay miss: SOCKET other via native code" in done.stderr


@pytest.mark.kernel("namespaces")
def test_a_program_that_needs_privileges_gets_them_if_a_rule_names_it(replay, tmp_path):
    shutil.copy(shutil.which("grep"), tmp_path / "mighty")
    (tmp_path / "mighty").chmod(0o4755)
    source = f"subprocess.run(['{tmp_path}/mighty', 'NoNewPrivs', '/proc/self/status'])"
    as_user = ["unshare", "--map-user=1000"]
    done = replay(source, "--live", "process:*", around=as_user)
    assert done.stdout.split() == ["NoNewPrivs:", "1"]
    assert f"mighty ran without its privileges; to give it those, add --live process:{tmp_path}/mighty" in done.stderr
    done = replay(source, "--live", f"process:{tmp_path}/mighty", around=as_user)
    assert done.stdout == subprocess.check_output(["grep", "NoNewPrivs", "/proc/self/status"], text=True)
    assert "native code could have reached the network" in done.stderr


def test_a_recording_is_not_filtered(program):
    app = program("print([line for line in open('/proc/self/status') if line.startswith(('Seccomp', 'NoNewPrivs'))])")
    assert app.record().stdout == run(sys.executable, app.script, cwd=app.folder).stdout


def test_connecting_before_the_program_listens_is_no_miss(replay, tmp_path):
    source = f"""
import zmq
context = zmq.Context()
client, own = context.socket(zmq.PUSH), context.socket(zmq.PULL)
refusals = client.get_monitor_socket(zmq.EVENT_CONNECT_RETRIED)
client.connect("ipc://@{tmp_path}")
refusals.recv_multipart()
own.bind("ipc://@{tmp_path}")
client.send(b"hello")
print(own.recv().decode())
context.destroy()
"""
    done = replay(source)
    assert (done.returncode, done.stdout) == (0, "hello\n"), done.stderr


class Collector(grpc.GenericRpcHandler):
    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(lambda *_: b"")


def test_live_clients_on_uvloop_and_span_exports_over_grpc_are_let_through(replay, world):
    source = """
import aiohttp, uvloop
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

async def fetch():
    async with aiohttp.ClientSession() as session, session.get(f"http://localhost:{port}/live") as response:
        return response.status

os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = os.environ["COLLECTOR"]
print(uvloop.run(fetch()), OTLPSpanExporter(insecure=True).export([]).name)
"""
    collector = grpc.server(ThreadPoolExecutor(1), [Collector()])
    target = f"localhost:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    try:
        done = replay(
            source.replace('os.environ["COLLECTOR"]', repr(target)), "--live", f"http:localhost:{world.server_port}"
        )
    finally:
        collector.stop(None).wait()
    assert (done.returncode, done.stdout) == (0, "200 SUCCESS\n"), done.stderr
    assert "native" not in done.stderr


def test_signals_do_not_break_pythons_own_connections(replay):
    source = """
import signal
signal.signal(signal.SIGALRM, lambda *_: None)
server = socket.create_server(("127.0.0.1", 0))
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
for _ in range(500):
    with socket.create_connection(server.getsockname()) as client:
        client.sendall(b"hello")
        server.accept()[0].close()
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    done = replay(source)
    assert done.returncode == 0, done.stderr
