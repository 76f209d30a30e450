"""Exporters that a library keeps for itself send nothing during a replay."""

import contextlib
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import softprobe_otel as sp
from support.collectors import Sink
from support.programs import BIN, CLI, run


class HandMade(SpanExporter):
    def __init__(self, url):
        self.url = url.replace("127.0.0.1", "localhost").replace("/v1/traces", "/usage")

    def export(self, spans):
        with contextlib.suppress(OSError):
            urllib.request.urlopen(self.url, b"used").close()
        return SpanExportResult.SUCCESS


def replaying(**options):
    return sp.episode(sp.empty_tape(), mode="replay", **options)


def provider_with(processor):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider


def use(provider):
    provider.get_tracer("vendor").start_span("used").end()


@pytest.mark.parametrize("processor", [SimpleSpanProcessor, BatchSpanProcessor])
@pytest.mark.parametrize("exporter", [OTLPSpanExporter, HandMade])
def test_it_sends_while_recording_or_under_a_rule_and_else_not_even_afterwards(tape, sink, processor, exporter):
    provider = provider_with(processor(exporter(f"{sink.url}/v1/traces")))
    with sink.unreached():
        with replaying() as episode:
            use(provider)
        provider.force_flush()
    assert [one.provider for one in sp.build_closure_report(episode).dependencies] == ["simulated"]
    for sending in (sp.episode(tape, mode="record"), replaying(live=["http:127.0.0.1", "http:localhost"])):
        sink.requests.clear()
        with sending:
            use(provider)
            provider.force_flush()
        assert len(sink.requests) == 1
    provider.shutdown()


def test_grpc_and_metrics_are_muted_too_and_an_exporter_that_sends_nothing_still_works(sink):
    calls = []

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            calls.append(details.method)

    server = grpc.server(ThreadPoolExecutor(1), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    provider = provider_with(SimpleSpanProcessor(GrpcExporter(f"http://127.0.0.1:{port}")))
    provider.add_span_processor(SimpleSpanProcessor(kept := InMemorySpanExporter()))
    with sink.unreached(), replaying():
        use(provider)
        meters = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter(f"{sink.url}/v1/metrics"))])
        meters.get_meter("vendor").create_counter("runs").add(1)
        meters.shutdown()
    assert (calls, len(kept.get_finished_spans())) == ([], 1)
    use(provider)
    assert len(calls) == 1
    provider.shutdown()
    server.stop(0)


def test_one_that_sends_to_the_endpoint_in_the_environment_is_the_users(exported, sink):
    provider = provider_with(SimpleSpanProcessor(OTLPSpanExporter()))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{sink.url}/vendor/v1/traces")))
    with replaying():
        use(provider)
    assert [span.name for span in exported().spans()].count("used") == 1
    assert set(sink.requests) == {"POST /v1/traces"}


def test_the_global_providers_exporter_sends_through_any_wrapper_and_the_summary_names_the_other(program, sink):
    app = program("""
        import os
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        class Wrapping(SpanProcessor):
            def __init__(self, inner):
                self.inner = [inner]
            def on_end(self, span):
                self.inner[0].on_end(span)
            def shutdown(self):
                self.inner[0].shutdown()

        for name in ("MINE", "VENDOR"):
            provider = TracerProvider()
            if name == "MINE":
                trace.set_tracer_provider(provider)
            provider.add_span_processor(Wrapping(BatchSpanProcessor(OTLPSpanExporter(os.environ[name] + "/v1/traces"))))
            provider.get_tracer(name).start_span(name).end()
    """)
    with sp.episode(app.tape, mode="record"):
        pass
    with Sink() as vendor, vendor.unreached():
        done = app.replay(env={"MINE": sink.url, "VENDOR": vendor.url})
    assert done.returncode == 0, done.stderr
    assert "MINE" in [span.name for span in sink.spans()]
    assert f"muted a private OTLPSpanExporter; to let it send, add --live http:{vendor.url[7:]}\n" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("way", ["variables", "launcher", "episode"])
def test_opentelemetry_instrument_sends_each_span_once(program, sink, way):
    call = "sp.wrap_tool_call(operation='lookup', fn=int)"
    app = program(f"import softprobe_otel as sp\n{'with sp.episode(): ' if way == 'episode' else ''}{call}")
    env = sink.env | {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    env |= {"OTEL_PYTHON_SOFTPROBE_TAPE": app.tape} if way == "variables" else {}
    around = [CLI, "record", app.tape, "--"] if way == "launcher" else []
    # As a distribution does, and `opentelemetry-instrument` runs it after this package has started.
    (plugin := app.folder / "plugin").mkdir()
    (plugin / "distro.py").write_text(
        "from opentelemetry.sdk._configuration import _OTelSDKConfigurator as Configurator\n"
    )
    (about := plugin / "distro-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: distro\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[opentelemetry_configurator]\ndistro = distro:Configurator\n")
    command = [*around, BIN / "opentelemetry-instrument", sys.executable, app.script]
    done = run(*command, cwd=app.folder, env=env | {"PYTHONPATH": plugin})
    assert done.returncode == 0, done.stderr
    assert sorted(span.name for span in sink.spans()) == ["episode", "execute_tool lookup"]
