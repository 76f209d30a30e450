"""A library version that lacks a private name stops the run with a message, before anything can go out untaped."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest

from support.programs import run

# "module:Class name", or "module name". Those that a class does not hold are attributes of its instances.
PRIVATE = """
aiohttp:BaseConnector _acquired _loop
aiohttp:BytesPayload _value
aiohttp:ClientRequest _body _get_content_length _traces
aiohttp:ClientResponse _continue _timer _writer
aiohttp:StreamReader _timer _waiter
aiohttp.client_proto:ResponseHandler _parser _payload
aiohttp.http:StreamWriter _protocol _write _writelines
asyncio:Queue _get
asyncio.base_subprocess:BaseSubprocessTransport _wait
contextlib _AsyncGeneratorContextManager
ctypes _dlopen
grpc._channel _UnaryUnaryMultiCallable
grpc._channel:_StreamStreamMultiCallable _target
grpc._server _Server
grpc.aio._channel:Channel _channel
mcp.client.session:JSONRPCDispatcher _write_stream
multiprocessing.pool:Pool _guarded_task_generation
multiprocessing.process:BaseProcess _bootstrap
os _exit
psycopg:AsyncConnection _get_connection_params
psycopg:Connection _get_connection_params
psycopg2 _connect
queue:Queue _get
socket _socket
subprocess:Popen _communicate _execute_child _handle_exitstatus
tempfile _RandomNameSequence
threading:Thread _bootstrap_inner
urllib3:HTTPConnectionPool _make_request _raise_timeout
urllib3:HTTPSConnectionPool _prepare_proxy
urllib3:HTTPResponse _body _connection _original_response _pool
urllib3.connection:HTTPConnection _has_connected_to_proxy
"""
CASES = [f"{owner} {name}" for owner, *names in map(str.split, PRIVATE.strip().splitlines()) for name in names]

REMOVE_EACH = """
import contextlib, inspect, json, pkgutil, sys

import softprobe_otel as sp
from softprobe_otel import instrumentor

@contextlib.contextmanager
def without(owner, name):
    with contextlib.ExitStack() as restore:
        for holder in getattr(owner, "__mro__", [owner]):
            if name in vars(holder):
                restore.callback(setattr, holder, name, vars(holder)[name])
                delattr(holder, name)
            for function in map(inspect.unwrap, filter(inspect.isfunction, vars(holder).values())):
                if inspect.isclass(owner) and name in (code := function.__code__).co_names:
                    restore.callback(setattr, function, "__code__", code)
                    function.__code__ = code.replace(co_names=tuple(n + "2" * (n == name) for n in code.co_names))
        instrumentor._used_by.cache_clear()
        yield

def outcome():
    try:
        with sp.episode("run.tape", mode="record"):
            return "it ran"
    except sp.RecordingError as error:
        return str(error)

owners = {case: pkgutil.resolve_name(case.split()[0]) for case in sys.argv[1:]}
outcomes = {"before": outcome()}
for case, owner in owners.items():
    with without(owner, case.split()[1]):
        outcomes[case] = outcome()
instrumentor._used_by.cache_clear()
print(json.dumps(outcomes | {"after": outcome()}))
"""


@pytest.mark.slow
def test_each_private_name_is_missed_before_the_program_runs(tmp_path):
    done = run(sys.executable, "-c", REMOVE_EACH, *CASES, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["before"] == outcomes["after"] == "it ran"
    unclear = {
        case: outcomes[case]
        for case in CASES
        if "cannot be recorded or replayed" not in outcomes[case] or case.split()[1] not in outcomes[case]
    }
    assert not unclear


@pytest.mark.parametrize(("command", "code"), [("record", 2), ("replay", 3)])
def test_a_refused_library_is_refused_each_time_and_fails_a_run_that_catches_it(program, world, command, code):
    app = program("")
    assert app.record().returncode == 0
    copy = app.script.parent / "urllib3"
    shutil.copytree(Path(importlib.util.find_spec("urllib3").origin).parent, copy)
    for source in copy.rglob("*.py"):
        source.write_bytes(source.read_bytes().replace(b"_original_response", b"_first_response"))
    app.write(f"""
        for attempt in range(2):
            try:
                import urllib3
                urllib3.request("GET", "{world.url}")
            except Exception as error:
                print(type(error).__name__)
    """)
    with world.unreached():
        done = app.launch(command)
    assert (done.returncode, done.stdout.split()) == (code, ["RecordingError"] * 2), done.stderr
    assert "this version of urllib3 cannot be recorded or replayed (HTTPResponse has no _original" in done.stderr


@pytest.mark.parametrize(("source", "code"), [("def insecure_channel(target): ...", 2), ("", 0)])
def test_a_grpc_whose_channels_have_moved_is_refused_but_not_a_namesake(program, source, code):
    app = program("import grpc")
    (app.script.parent / "grpc").mkdir()
    (app.script.parent / "grpc" / "__init__.py").write_text(source)
    done = app.record()
    assert (done.returncode, "there is no grpc._channel" in done.stderr) == (code, bool(code)), done.stderr
