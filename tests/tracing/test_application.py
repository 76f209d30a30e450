"""An application with a tracer provider of its own. That is global, so each has a process to itself."""

import sys
import textwrap

import pytest

import softprobe_otel as sp
from support.collectors import Sink
from support.programs import CLI, run

SET_UP = """
import os, random, httpx, softprobe_otel as sp
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
provider = TracerProvider(resource=Resource({"service.name": "mine"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(os.environ["SINK"] + "/v1/traces")))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("mine")
"""
WORK = """
def lookup():
    with tracer.start_as_current_span("query"):
        return 1
with tracer.start_as_current_span("step"):
    sp.wrap_tool_call(operation="lookup", args=[], fn=lookup)
    print(httpx.get(os.environ["URL"], verify=False).json())
provider.force_flush()
assert trace.get_tracer_provider() is provider
"""


def parents(sink):
    names = {span.id: span.name for span in sink.spans()}
    return sorted((span.name, names.get(span.parent, span.parent)) for span in sink.spans())


def test_our_spans_join_its_trace_once_and_softprobe_gets_them_too(program, sink, world):
    inside = "with tracer.start_as_current_span('request'), sp.episode():" + textwrap.indent(WORK, "    ")
    seeded = """
with sp.episode():
    random.seed(7)
    sp.wrap_tool_call(operation="draw", args=[], fn=int)
    assert random.random() == random.Random(7).random()
"""
    app = program(SET_UP + inside + seeded)
    with Sink() as softprobe:
        env = {"SINK": sink.url, "URL": world.url, "SOFTPROBE_BASE_URL": softprobe.url, "SOFTPROBE_PUBLIC_KEY": "k"}
        result = run(sys.executable, app.script, cwd=app.folder, env=env | sink.env)
    assert (result.returncode, result.stderr) == (0, "")
    assert parents(sink) == [
        ("GET", "step"),
        ("episode", ""),
        ("episode", "request"),
        ("execute_tool draw", "episode"),
        ("execute_tool lookup", "step"),
        ("query", "execute_tool lookup"),
        ("request", ""),
        ("step", "episode"),
    ]
    assert {span.resource["service.name"] for span in sink.spans() + softprobe.spans()} == {"mine"}
    assert {span.id for span in softprobe.spans()} == {s.id for s in sink.spans() if s.scope == "softprobe_otel"}


@pytest.mark.slow
@pytest.mark.parametrize("endpoint_in_environment", [False, True])
def test_under_a_launcher_its_exports_are_neither_taped_nor_refused(program, sink, world, endpoint_in_environment):
    own_exporter = """
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
exporter = OTLPMetricExporter(os.environ["SINK"] + "/v1/metrics")
MeterProvider([PeriodicExportingMetricReader(exporter)]).get_meter("mine").create_counter("runs").add(1)
"""
    app = program(SET_UP + own_exporter + WORK)
    env = {"SINK": sink.url, "URL": world.url} | (sink.env if endpoint_in_environment else {})
    app.round_trip(world, env=env)
    assert [e.operation for e in sp.load_tape(app.tape).entries if e.category == "HTTP_CLIENT"] == [f"GET {world.url}/"]
    assert sink.requests.count("POST /v1/metrics") == 2
    once = [("GET", "step"), ("episode", ""), ("execute_tool lookup", "step"), ("step", "")]
    assert parents(sink) == sorted([*once, *once, ("query", "execute_tool lookup")])


def test_payloads_go_through_it_within_its_limits_though_it_shuts_down_at_once(program, sink, tmp_path):
    app = program(
        SET_UP
        + """
with sp.episode(export_payloads=True):
    sp.wrap_tool_call(operation="big", args=[], fn=lambda: os.urandom(3_000_000).hex())
provider.shutdown()
"""
    )
    env = {"SINK": sink.url, "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": 50_000, "OTEL_BSP_EXPORT_TIMEOUT": 60_000}
    result = run(sys.executable, app.script, cwd=app.folder, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    assert max(map(len, sink.messages)) < 4 << 20
    assert run(CLI, "import", sink.write(tmp_path / "spans"), app.tape, cwd=tmp_path).returncode == 0
