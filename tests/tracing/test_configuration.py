"""The variables, and collectors that misbehave."""

import json
import re
import sys
import threading
from pathlib import Path

import pytest

import softprobe_otel as sp
from softprobe_otel import tracing
from softprobe_otel.tracing.settings import Destination, ExportSettings
from support.collectors import Sink, free_ports, rotel
from support.programs import BIN, CLI, run

ROOT = Path(sp.__file__).parent.parent
OTEL = BIN / "opentelemetry-instrument"
CALLS = """
    import softprobe_otel as sp
    print(sum(sp.wrap_tool_call(operation="add", args=[n], fn=lambda: n) for n in range(50)))
"""


def one_call(*tape, **options):
    with sp.episode(*tape, **options):
        sp.wrap_tool_call(operation="add", args=[], fn=int)


def test_only_tracing_and_their_redaction_name_the_exporters_variables():
    sources = [*(ROOT / "softprobe_otel").rglob("*.py"), *(ROOT / "instrumentors").rglob("*.py")]
    naming = [path for path in sources if re.search(r"(?<!PYTHON_)SOFTPROBE_|OTEL_EXPORTER_", path.read_text("utf-8"))]
    elsewhere = [path for path in naming if path.parent != ROOT / "softprobe_otel" / "tracing"]
    assert elsewhere == [ROOT / "softprobe_otel" / "redaction" / "exporter_variables.py"]


def test_with_nothing_configured_nothing_more_is_imported_or_followed(tmp_path):
    source = """if True:
        import json, sys, softprobe_otel as sp
        with sp.episode(export_payloads=True) as episode:
            sp.wrap_tool_call(operation="add", args=[], fn=int)
        assert episode.recorder is None
        assert not [o for o in episode.gate.observers if "tracing" in type(o).__module__]
        print(json.dumps(list(sys.modules)))
    """
    result = run(sys.executable, "-c", source, cwd=tmp_path)
    heavy = r"opentelemetry\.(sdk|exporter|instrumentation\.httpx)|grpc|google|requests|softprobe_otel\.tracing\."
    assert [name for name in json.loads(result.stdout) if re.match(heavy, name)] == ["softprobe_otel.tracing.variables"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ENDPOINT": "http://c:4318/"}, [("http/protobuf", "http://c:4318/v1/traces")]),
        ({"ENDPOINT": "http://c:4317"}, [("grpc", "http://c:4317")]),
        ({"ENDPOINT": "c:9000"}, [("grpc", "c:9000")]),
        ({"ENDPOINT": "http://c:4317", "PROTOCOL": "http/protobuf"}, [("http/protobuf", "http://c:4317/v1/traces")]),
        ({"ENDPOINT": "http://a", "TRACES_ENDPOINT": "http://b/x"}, [("http/protobuf", "http://b/x")]),
        ({"ENDPOINT": "http://c", "PROTOCOL": "http/protobuf", "TRACES_PROTOCOL": "grpc"}, [("grpc", "http://c")]),
        ({"ENDPOINT": "http://c", "OTEL_TRACES_EXPORTER": "none"}, []),
        ({"ENDPOINT": "http://c", "OTEL_SDK_DISABLED": "TRUE"}, []),
        ({"OTEL_TRACES_EXPORTER": "console, otlp"}, [("console", ""), ("http/protobuf", "")]),
        ({"HEADERS": "a=b", "SOFTPROBE_PUBLIC_KEY": "k"}, []),
        ({"SOFTPROBE_BASE_URL": "http://s"}, []),
        (
            {"SOFTPROBE_OTLP_ENDPOINT": "http://s/x", "SOFTPROBE_PUBLIC_KEY": "k"},
            [("http/protobuf", "http://s/x", "k")],
        ),
    ],
)
def test_destinations(variables, expected):
    named = {n if n.startswith(("OTEL", "SOFT")) else f"OTEL_EXPORTER_OTLP_{n}": v for n, v in variables.items()}
    assert ExportSettings(named).destinations == [Destination(*destination) for destination in expected]


def test_softprobe_and_a_collector_each_get_the_spans_and_only_their_own_key(exported, monkeypatch):
    with Sink() as softprobe:
        variables = {"BASE_URL": softprobe.url + "/", "PUBLIC_KEY": "pk-softprobe-1", "SERVICE_NAME": "shop"}
        for name, value in (variables | {"ENVIRONMENT": "staging", "SESSION_ID": "s-1", "USER_ID": "u-1"}).items():
            monkeypatch.setenv(f"SOFTPROBE_{name}", value)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team-key=other-backend-1,authorization=Basic%20other-2")
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=payments")
        one_call()
        collector = exported()
    assert [span.id for span in collector.spans()] == [span.id for span in softprobe.spans()]
    assert {(h["Authorization"], h["x-team-key"]) for h in collector.headers} == {("Basic other-2", "other-backend-1")}
    assert {(h["Authorization"], h["x-team-key"]) for h in softprobe.headers} == {("Bearer pk-softprobe-1", None)}
    assert softprobe.headers[0]["Content-Type"] == "application/x-protobuf"
    resource = {"service.name": "shop", "deployment.environment.name": "staging", "team": "payments"}
    assert len(softprobe.spans()) == 2
    for span in softprobe.spans():
        assert resource.items() <= span.resource.items()
        assert {"session.id": "s-1", "user.id": "u-1"}.items() <= span.attributes.items()


@pytest.mark.parametrize("variable", ["OTEL_TRACES_SAMPLER=always_off", "OTEL_SDK_DISABLED=true"])
def test_what_silences_export_does_not_thin_the_tape(exported, monkeypatch, tape, variable):
    monkeypatch.setenv(*variable.split("="))
    one_call(tape, export_payloads=True)
    assert (exported().spans(), len(sp.load_tape(tape).entries)) == ([], 1)


def test_a_length_limit_shortens_attributes_but_not_payloads(exported, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "20")
    one_call(export_payloads=True)
    (call,), (piece,) = exported().spans(category="TOOL_CALL"), exported().named("softprobe.payload")
    assert len(call.attributes["softprobe.dependency.digest"]) == 20
    assert len(piece.attributes["softprobe.payload.text"]) == piece.attributes["softprobe.payload.total"]


def test_an_episode_joins_the_trace_in_traceparent(exported, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    one_call()
    assert [(span.trace, span.parent) for span in exported().named("episode")] == [("a" * 32, "b" * 16)]


def test_a_full_queue_drops_spans_and_says_so(exported, sink, monkeypatch, caplog, tape):
    released = threading.Event()
    sink.routes["/v1/traces"] = lambda exchange: (released.wait(60), sink.receive(exchange))
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "5")
    with sp.episode(tape):
        for number in range(50):
            sp.wrap_tool_call(operation="add", args=[number], fn=int)
    assert not tracing.flush(0.01)
    released.set()
    assert 5 <= len(exported().spans()) <= 10
    assert "its queue is full" in caplog.text
    assert len(sp.load_tape(tape).entries) == 50


@pytest.mark.slow
@pytest.mark.parametrize("collector", ["silent", "dead", "dead grpc"])
def test_a_bad_collector_neither_fails_the_run_nor_thins_the_tape(program, sink, collector):
    released = threading.Event()
    sink.routes["/v1/traces"] = lambda exchange: released.wait(110)
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": sink.url if collector == "silent" else f"http://127.0.0.1:{free_ports(1)[0]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if "grpc" in collector else "http/protobuf",
        "OTEL_EXPORTER_OTLP_TIMEOUT": 600,  # so only our own deadline lets the run end before the test's does
    }
    app = program(CALLS)
    result = app.record(
        "--export-payloads", env=env if collector == "silent" else env | {"OTEL_BSP_EXPORT_TIMEOUT": 300}
    )
    released.set()
    assert (result.returncode, result.stdout) == (0, "1225\n")
    assert "is not answering in time" in result.stderr
    assert "Traceback" not in result.stderr
    assert len(sp.load_tape(app.tape).entries) == 50


def test_the_console_exporter_leaves_stdout_alone(program):
    app = program(CALLS)
    result = run(CLI, "run", "--", sys.executable, app.script, cwd=app.folder, env={"OTEL_TRACES_EXPORTER": "console"})
    assert (result.stdout, result.stderr.count('"name": "execute_tool add"')) == ("1225\n", 50)


@pytest.mark.parametrize("launcher", [(sys.executable, "-m", "softprobe_otel.register"), (OTEL, sys.executable)])
def test_the_other_launchers_export_with_no_tape(program, sink, world, launcher):
    """opentelemetry-instrument also switches the official instrumentors on, here with no provider."""
    app = program("import httpx, os, requests; httpx.get(os.environ['URL']); requests.get(os.environ['URL'])")
    env = sink.env | {"URL": world.url, "OTEL_PYTHON_SOFTPROBE_EXPORT_PAYLOADS": "true"}
    result = run(*launcher, app.script, cwd=app.folder, env=env)
    assert result.returncode == 0, result.stderr
    assert sink.has_whole_tape()
    assert [span.parent for span in sink.clients()] == [sink.named("episode")[0].id] * 2


def test_a_worker_forked_inside_an_episode_sends_its_own_spans_once(program, sink):
    app = program("""
        import multiprocessing, softprobe_otel as sp
        def call(path):
            sp.wrap_fs(operation="read", path=path, args=[], fn=str)
        with sp.episode():
            call("parent-file")
            worker = multiprocessing.get_context("fork").Process(target=call, args=["worker-file"])
            worker.start(), worker.join()
    """)
    assert run(sys.executable, app.script, cwd=app.folder, env=sink.env).returncode == 0
    assert sorted(span.attributes.get("file.path", "") for span in sink.spans()) == ["", "parent-file", "worker-file"]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_sending_thread_imports_nothing(program, sink, protocol):
    """A fork in the middle of an import would leave the child waiting for it for ever."""
    app = program("""
        import sys, threading, softprobe_otel as sp
        from softprobe_otel import tracing
        elsewhere = lambda: threading.current_thread().name == "softprobe-otel-export"
        sys.addaudithook(lambda event, details: event == "import" and elsewhere() and print(details[0]))
        with sp.episode(export_payloads=True):
            pass
        assert tracing.flush()
    """)
    with rotel(sink) as through:
        result = run(sys.executable, app.script, cwd=app.folder, env=through[protocol])
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
