"""`import` makes a whole tape, or says why it cannot."""

import gc
import gzip
import json
import random
import re
import socket
import tracemalloc
from pathlib import Path

import pytest
import requests
import yaml
import zstandard
from click.testing import CliRunner
from google.protobuf.json_format import MessageToJson
from hypothesis import HealthCheck, given, settings, strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from support.collectors import length_prefixed, spans_of, write_json_lines

CONFIGS = Path(__file__).parents[2] / "collector-config"
TEXT = "".join(random.Random(1).choices("aé€😀 \r\n", k=250_000))  # pieces end inside characters


def answers(live=True):
    values = {"small": 1, "text": TEXT, "binary": random.Random(2).randbytes(5000)}
    return [sp.wrap_tool_call(operation=name, args=[], fn=lambda v=v: live and v) for name, v in values.items()]


@pytest.fixture
def sent(exported):
    with sp.episode(export_payloads=True, episode_id="e-1", input={"task": "naïve"}, instrument=False):
        answers()
    return exported()


@pytest.fixture
def importing(tmp_path, tape):
    def invoke(source, *options):
        path = tmp_path / "spans"
        if isinstance(source, bytes):
            path.write_bytes(source)
        elif isinstance(source, list):
            write_json_lines(path, source)
        else:
            path = source
        return CliRunner().invoke(main, ["import", str(path), str(tape), *options], catch_exceptions=False)

    return invoke


def assert_replays(result, tape):
    assert result.exit_code == 0, result.output
    with sp.episode(tape, mode="replay", strict=True, instrument=False) as episode:
        replayed = answers(live=False)
    assert (replayed, episode.input, episode.episode_id) == (answers(), {"task": "naïve"}, "e-1")


def one_each(spans):
    return [{"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]} for span in spans]


def lines(sink, **options):
    return "".join(json.dumps(document, **options) + "\n" for document in sink.documents())


def pieces(spans):
    return [span for span in spans if span["name"] == "softprobe.payload"]


def content(span):
    return next(a["value"] for a in span["attributes"] if a["key"].endswith((".text", ".base64")))


FORMS = {
    "JSON lines": lambda sink: lines(sink, ensure_ascii=False).encode(),
    "protobuf": lambda sink: length_prefixed(sink.messages),
    "gzip of JSON": lambda sink: gzip.compress(lines(sink).encode(), 1),
    "gzip of protobuf": lambda sink: gzip.compress(length_prefixed(sink.messages), 1),
    "zstd": lambda sink: zstandard.compress(lines(sink).encode()),
    "zstd of each message": lambda sink: length_prefixed(list(map(zstandard.compress, sink.messages))),
    "PowerShell": lambda sink: lines(sink).replace("\n", "\r\n").encode("utf-16"),
    "jq, with a byte order mark": lambda sink: lines(sink, indent=2).encode("utf-8-sig"),
    "base64 ids": lambda sink: "\n".join(MessageToJson(TracesData.FromString(m)) for m in sink.messages).encode(),
    "among logs, still being written": lambda sink: b'{"resourceLogs":[]}\n\n%b{"resourceSp' % lines(sink).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_the_file(sent, importing, tape, form):
    assert_replays(importing(FORMS[form](sent)), tape)


def test_spans_out_of_order_duplicated_and_in_rotated_files(sent, importing, tape, tmp_path):
    spans = spans_of(sent.documents()) * 2
    random.Random(3).shuffle(spans)
    (folder := tmp_path / "episodes").mkdir()
    for part in range(3):
        write_json_lines(folder / f"spans-{part}.jsonl", one_each(spans[part::3]))
    assert_replays(importing(folder), tape)


def shorten(spans):
    for span in pieces(spans):
        content(span)["stringValue"] = content(span)["stringValue"][:1024]


def strip(spans):
    for span in pieces(spans):
        content(span).clear()


def rewrite(spans):
    value = content(pieces(spans)[0])
    value["stringValue"] = value["stringValue"].replace("task", "****")


def keep(wanted):
    return lambda spans: spans.__setitem__(slice(None), [span for span in spans if wanted(span)])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda spans: spans.remove(pieces(spans)[1]), r"only [\d,]+ of the [\d,]+ bytes .* a sampler"),
        (lambda spans: spans.remove(pieces(spans)[-1]), r"only [\d,]+ of the [\d,]+ bytes"),
        (keep(lambda span: span["name"] != "softprobe.payload"), "were sent but are not here"),
        (keep(lambda span: span["name"].startswith("execute")), "its own span and its payloads are missing"),
        (shorten, "truncated"),
        (strip, "removed on the way"),
        (rewrite, "changed on the way: its tape is damaged"),
    ],
)
def test_a_spoilt_trace_is_refused_with_its_cause(sent, importing, tape, spoil, cause):
    spans = spans_of(sent.documents())
    spoil(spans)
    sp.save_tape(tape, sp.empty_tape())
    before = tape.read_bytes()
    result = importing(one_each(spans))
    assert result.exit_code == 2
    assert re.search(f"e-1 cannot be imported: .*{cause}", result.output)
    assert tape.read_bytes() == before


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["JSON lines", "protobuf", "gzip of JSON"]), st.floats(0, 1), st.binary(max_size=3), st.booleans()
)
def test_damage_anywhere_gives_the_same_tape_or_a_refusal(sent, importing, tape, form, place, junk, cut_short):
    whole = FORMS[form](sent)
    at = int(place**4 * len(whole))  # the structure is densest at the start
    result = importing(whole[:at] + junk + (b"" if cut_short else whole[at + len(junk) :]))
    if result.exit_code != 2:
        assert_replays(result, tape)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "it has no spans"),
        (b"name,value\n1,2\n", "line 1 of .* is not OTLP.*expected a Collector's file output"),
        (b"\x00\x00\x10\x00abc", "is cut short"),
        (one_each([{"name": "theirs"}]), "it has 1 span, none of them from softprobe-otel"),
    ],
)
def test_other_files(importing, tape, source, message):
    result = importing(source)
    assert (result.exit_code, tape.exists()) == (2, False)
    assert re.search(message, result.output)


def test_several_episodes_are_listed_and_chosen_by_any_id(sent, exported, importing, tape):
    assert_replays(importing(sent.documents()), tape)  # which adds a replay of the same name
    with pytest.raises(ZeroDivisionError), sp.episode(episode_id="e-2"):
        divmod(1, 0)
    documents = exported().documents()
    listing = importing(documents)
    assert listing.exit_code == 2
    first, replay, second = listing.output.splitlines()[1:]
    assert re.fullmatch(r"  e-1  \w{32}  \w{16}  \S+Z  trace  ok  3 entries", first)
    assert "it is a replay" in replay
    assert "failed (ZeroDivisionError)  [cannot be imported: it has no payloads: export_payloads was off]" in second
    for chosen in first.split()[:3]:
        tape.unlink()
        assert_replays(importing(documents, "--episode", chosen), tape)
    assert "export_payloads was off" in importing(documents, "--episode", "e-2").output
    assert "has no episode e-3" in importing(documents, "--episode", "e-3").output


def test_a_call_that_cannot_be_taped_withholds_the_payloads_and_spares_the_program(exported, importing, caplog):
    with sp.episode(export_payloads=True) as episode, socket.socket() as untapeable:
        assert sp.wrap_tool_call(operation="connect", args=[], fn=lambda: untapeable) is untapeable
    assert (episode.mode, episode.tape.entries) == ("trace", [])
    assert "cannot be taped" in caplog.text
    assert "its recording was not whole" in importing(exported().documents()).output


def test_a_dependency_that_no_tape_holds_is_pointed_out(exported, importing, world):
    with sp.episode(export_payloads=True):
        socket.create_connection(world.server_address).close()
    result = importing(exported().documents())
    assert result.exit_code == 0
    assert "that no tape can hold" in result.stderr


@pytest.mark.slow
def test_episodes_that_have_ended_hold_no_memory(exported, sink, world):
    sink.routes["/v1/traces"] = lambda exchange: exchange.reply(b"")
    world.route("/")(lambda exchange: exchange.reply(random.randbytes(300_000)))

    def memory_after(count):
        for _ in range(count):
            with sp.episode(export_payloads=True, instrument=["requests"]):
                requests.get(world.url)
        exported()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(1)
    tracemalloc.start()
    try:
        first = memory_after(3)
        assert memory_after(20) - first < 1_500_000  # they carried 6 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["debug.yaml", "keep-and-forward.yaml"])
def test_collector_configs_match_what_is_sent(sent, name):
    """No Collector runs here: each pipeline's processors are applied as their documentation describes."""
    config = yaml.safe_load((CONFIGS / name).read_text("utf-8"))
    assert all(p["endpoint"].startswith("127.0.0.1:") for p in config["receivers"]["otlp"]["protocols"].values())
    for exporter in config["exporters"].values():
        assert all("${env:" in value for value in exporter.get("headers", {}).values())
    spans = sent.spans()
    carrying = {key for span in spans for key, value in span.attributes.items() if len(str(value)) > 200}
    for pipeline in config["service"]["pipelines"].values():
        assert all(set(names) <= set(config[part]) for part, names in pipeline.items())
        processors = [config["processors"][name] for name in pipeline.get("processors", ())]
        assert bool(processors) == (pipeline["exporters"] != ["file"])
        for processor in processors:
            for action in processor.get("actions", ()):
                deleted = {key for span in spans for key in span.attributes if re.search(action["pattern"], key)}
                assert deleted == carrying != set()
            for condition in processor.get("trace_conditions", ()):
                dropped = sent.named(re.fullmatch(r'span\.name == "(.*)"', condition)[1])
                assert dropped == [span for span in spans if carrying & span.attributes.keys()]
