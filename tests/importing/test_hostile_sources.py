"""Cassettes and span files from an untrusted source. FUZZ_ROUNDS runs it for longer."""

import base64
import json
import os
import random
import tracemalloc

import pytest
import yaml
import zstandard
from click.testing import CliRunner

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from support.forgery import spoil

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))


def cassette_with(body="{}", coding="identity"):
    headers = {"Content-Type": ["application/json"], "Content-Length": ["2"]}
    request = {"method": "POST", "uri": "http://127.0.0.1:9/a?b=c", "body": '{"d":1}', "headers": dict(headers)}
    response = {"status": {"code": 200, "message": "OK"}, "body": {"string": body}}
    response["headers"] = headers | {"Content-Encoding": [coding], "Set-Cookie": ["id=0a1b2c3d4e5f"]}
    return json.loads(json.dumps({"version": 1, "interactions": [{"request": request, "response": response}]}))


def test_a_spoilt_cassette_gives_a_sound_tape_or_a_refusal(cassette, tape):
    codes = set()
    for seed in range(ROUNDS):
        chance, document = random.Random(seed), cassette_with()
        change = spoil(document, chance)
        text = yaml.safe_dump(document).encode()
        at = chance.randrange(len(text))
        cassette.write_bytes(text if seed % 3 else text[:at] + chance.randbytes(seed % 2) + text[at + 1 :])
        tape.unlink(missing_ok=True)
        done = CliRunner().invoke(main, ["import", str(cassette), str(tape)], catch_exceptions=False)
        assert sp.load_tape(tape) if done.exit_code == 0 else (done.exit_code, tape.exists()) == (2, False), change
        codes.add(done.exit_code)
    assert codes == {0, 2}


def test_a_cassettes_body_that_expands_without_end(cassette, tape, softprobe_import):
    bomb = base64.b64encode(zstandard.compress(bytes(1 << 20)) * 3000).decode()
    cassette.write_text(yaml.safe_dump(cassette_with("BOMB", "zstd")).replace("BOMB", f"!!binary {bomb}"))
    assert "interaction 1: its compressed bodies expand" in softprobe_import(cassette, tape, expected=2)


@pytest.mark.parametrize("start", [b'{"resourceSpans":', b"{\n"])
def test_a_span_file_that_expands_without_end(tmp_path, tape, softprobe_import, start):
    filler = b" " * (1 << 20) + start[-1:].strip(b":")
    (source := tmp_path / "spans").write_bytes(zstandard.compress(start) + zstandard.compress(filler) * 3000)
    tracemalloc.start()
    try:
        assert "cut short or damaged" in softprobe_import(source, tape, expected=2)
        assert tracemalloc.get_traced_memory()[1] < 400 << 20
    finally:
        tracemalloc.stop()
