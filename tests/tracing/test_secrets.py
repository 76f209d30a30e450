"""No credential leaves in a span or a log line."""

import secrets

import httpx
import pytest
import requests

import softprobe_otel as sp
from support.collectors import Sink
from support.programs import tape_bytes


def test_a_key_in_every_credential_variable_is_in_no_tape_span_or_log(program, sink, world):
    names = ("SOFTPROBE_PUBLIC_KEY", "SOFTPROBE_SECRET_KEY", "OPENAI_API_KEY", "headers", "trace", "bad", "url")
    keys = {name: f"planted-{secrets.token_hex(8)}" for name in names}
    app = program("""
        import logging, os, httpx, requests, softprobe_otel as sp
        for name in ("opentelemetry", "softprobe_otel"):
            logging.getLogger(name).setLevel(logging.DEBUG)
            logging.getLogger(name).addHandler(logging.StreamHandler())
        mine = {name: value for name, value in os.environ.items() if "planted" in value}
        key, url = mine["OPENAI_API_KEY"], os.environ["URL"]
        httpx.post(f"{url}/{key}?key={key}", json=mine, headers={"Authorization": f"Bearer {key}", "X-Note": key})
        requests.post(f"{url}/v1/chat/completions", json={"model": key, "messages": [mine]})
        sp.wrap_tool_call(operation=key, args=[mine], fn=lambda: httpx.get(f"{url}/{key}?key={key}").text)
    """)
    with Sink() as refusing:

        def refuse(exchange):
            exchange.send_response(401, f"no such key as {exchange.headers['Authorization']}")
            exchange.send_header("Content-Length", "0")
            exchange.end_headers()

        refusing.routes["/v1/traces"] = refuse
        env = sink.env | {name: key for name, key in keys.items() if name.isupper()}
        env |= {
            "URL": world.url,
            "SOFTPROBE_BASE_URL": refusing.url.replace("//", f"//user:{keys['url']}@"),
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{keys['headers']}",
            "OTEL_EXPORTER_OTLP_TRACES_HEADERS": f"x-key={keys['trace']},{keys['bad']}",
            "OTEL_INSTRUMENTATION_HTTP_CAPTURE_HEADERS_CLIENT_REQUEST": ".*",
            "OTEL_INSTRUMENTATION_HTTP_CAPTURE_HEADERS_CLIENT_RESPONSE": "content-type",
        }
        result = app.record("--export-payloads", env=env)
    assert result.returncode == 0, result.stderr
    assert "401" in result.stderr
    assert sink.has_whole_tape()
    captured = sink.clients()[0].attributes
    assert captured["http.request.header.x_note"] == ["__secret_env_OPENAI_API_KEY__"]
    assert captured["http.response.header.content_type"] == ["application/json"]
    everything = sink.everything() + tape_bytes(app.tape) + result.stderr.encode()
    assert [name for name, key in keys.items() if key.encode() in everything] == []


@pytest.mark.parametrize("payloads", [False, True])
def test_a_token_that_is_only_later_seen_to_be_one(exported, world, payloads):
    issued, given = "late-issued-value-1", "late-given-value-2"
    world.route("/login")(lambda exchange: exchange.reply({"token": issued}))
    with sp.episode(input={"session": given}, export_payloads=payloads):
        token = requests.post(f"{world.url}/login").json()["token"]
        httpx.get(f"{world.url}/sessions/{token}", verify=False)
        exported()  # whatever may leave by now has left
        requests.get(world.url, headers={"Authorization": f"Bearer {token}", "X-Api-Key": given})
    sink = exported()
    assert len(sink.clients()) == 3
    assert sink.has_whole_tape() == payloads
    assert b"late-" not in sink.everything()


def test_a_generated_word_is_masked_where_it_may_be_a_secret_unawares(exported, world, tape):
    """With no tape, answers are not read, so a token that one issues is never learnt."""
    for where in (None, tape):
        with sp.episode(where):
            requests.get(f"{world.url}/orders/4f9c2a7be01d/report2024.csv")
    urls = [span.attributes["url.full"].removeprefix(world.url) for span in exported().clients()]
    assert urls == ["/orders/*/report2024.csv", "/orders/4f9c2a7be01d/report2024.csv"]


def test_so_is_one_that_looks_like_a_password(exported, world):
    with sp.episode():
        requests.get(f"{world.url}/v1beta1.0/gemini-2.0-flash-001/sesame77/2024-01-01")
    assert exported().clients()[0].attributes["url.full"].endswith("/v1beta1.0/gemini-2.0-flash-001/*/2024-01-01")


def test_a_token_that_only_another_process_uses(program, sink, world):
    app = program(f"""
        import multiprocessing, requests
        def use(given):
            requests.get("{world.url}", headers={{"X-Api-Key": given}})
        if __name__ == "__main__":
            requests.get("{world.url}/sessions/late-given-value")
            worker = multiprocessing.Process(target=use, args=["late-given-value"])
            worker.start()
            worker.join()
    """)
    assert app.record(env=sink.env).returncode == 0
    assert len(sink.clients()) == 2
    assert b"late-given" not in sink.everything()
