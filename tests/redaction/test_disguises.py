"""Secrets that are encoded, spelled out in pieces, or inside a binary format."""

import base64
import binascii
import bz2
import html
import io
import json
import lzma
import os
import pickle
import sqlite3
import struct
import sys
import tarfile
import zipfile
import zlib
from contextlib import closing
from urllib.parse import quote

import httpx
import pytest
import zstandard
from botocore.eventstream import EventStreamBuffer
from hypothesis import example, given, strategies as st

import softprobe_otel as sp
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.spool import Spool
from support.leaks import assert_absent, everything_on
from support.programs import run
from support.world import token

KEY, OTHER = "Zq7Lm2Xv9Rt4Kp8Wd3Hn6", "another-key-of-another-length-98765"
STANDS_IN = "__secret_env_SHOP_TOKEN__"


@pytest.fixture
def under_each_key(world, tape, monkeypatch):
    """Records `agent()` under KEY. Returns that result, and those of replays under the same key, another and none."""

    def run(agent, key=KEY):
        monkeypatch.setenv("SHOP_TOKEN", key)
        with sp.episode(tape):
            results = [agent()]
        assert_absent(tape, key)
        for value in (key, OTHER, None):
            monkeypatch.setenv("SHOP_TOKEN", value) if value else monkeypatch.delenv("SHOP_TOKEN")
            with world.unreached(), sp.episode(tape, strict=True):
                results.append(agent())
        return results

    return run


def told(world, text):
    return httpx.post(world.url + "/mark", json={"said": text}, verify=False).json()["mark"]


def fetched(world):
    return httpx.get(world.url + "/data", verify=False)


@pytest.fixture(autouse=True)
def _marks(world):
    world.route("/mark")(lambda exchange: exchange.reply({"mark": token()}))


def knowing(secret):
    secrets = Secrets(Fields([]))
    secrets.adopt(secret, STANDS_IN)
    return Scrubber(secrets)


ENCODERS = [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]


@given(st.binary(max_size=90), st.binary(max_size=90), st.sampled_from(ENCODERS), st.sampled_from([KEY, "pl4nted!"]))
def test_base64_loses_the_secret_and_nothing_else(before, after, encode, secret):
    before, after = before + b" ", b" " + after
    document = json.dumps({"file": encode(before + secret.encode() + after).decode()}).encode()
    answer = base64.b64decode(json.loads(knowing(secret).scrub(document))["file"].replace("-", "+").replace("_", "/"))
    assert secret.encode() not in answer
    assert (answer[: len(before)], answer[len(before) + len(secret) :]) == (before, after)
    keyless = json.dumps({"file": encode(before + STANDS_IN.encode() + after).decode()}).encode()
    replaying = Scrubber(Secrets(Fields([]), Setup(environment={"SHOP_TOKEN": STANDS_IN})))
    assert knowing(secret).scrub(document, "host") == replaying.scrub(keyless, "host")


def test_base64_replays_in_requests_and_answers(world, tape, under_each_key):
    world.route("/data")(
        lambda exchange: exchange.reply({"content": base64.encodebytes(b"." * 50 + KEY.encode()).decode()})
    )

    def agent():
        content = fetched(world).json()["content"]
        own = base64.b64encode(f"zoe:{os.environ['SHOP_TOKEN']}".encode()).decode()
        return [told(world, text) for text in (content, base64.b64decode(content).decode(), own)]

    recorded, *replayed = under_each_key(agent)
    assert replayed == [recorded] * 3
    for offset in range(3):
        assert base64.b64encode(KEY[offset:].encode())[12:24].decode() not in everything_on(tape)


_PARTS = [
    KEY.encode(),
    base64.b64encode(KEY.encode()),
    b"data: ",
    b'{"text":"',
    b'"}\n',
    b"\\",
    b"\0",
    b"\xff",
    b"=",
    b"/",
]
_PARTS += [
    b"PK\3\4",
    b"password",
    b'":"',
    b"API_KEY=",
    b'"top_logprobs":[]}',
    b'{"token":"',
    b"\\u0000",
    b"\\ud800",
    b"a1b2c3",
]


@given(st.lists(st.sampled_from(_PARTS), max_size=30), st.sampled_from([None, "host"]))
@example([KEY.encode(), b"pad", base64.b64encode(KEY.encode())], "host")
def test_no_body_makes_the_search_fail_or_keeps_the_secret(parts, scope):
    assert KEY.encode() not in knowing(KEY).scrub_body(Spool(parts), scope=scope).body.read()


AWKWARD = "p@ss w/ö&<r>d'\"\\+9"


@pytest.mark.parametrize(
    "spell",
    [
        html.escape,
        lambda key: quote(quote(key, safe="")),
        lambda key: json.dumps(repr({"k": key})),
        lambda key: json.dumps(json.dumps(key)),
        lambda key: repr(key.encode()),
        lambda key: json.dumps(key).replace("&", "\\u0026").replace("<", "\\u003c").replace(">", "\\u003e"),
    ],
)
def test_an_awkward_secret_is_found_however_it_is_escaped(spell):
    assert knowing(AWKWARD).scrub_text(spell(AWKWARD)) == spell(STANDS_IN)


@pytest.mark.parametrize(("key", "coding"), [(KEY, "utf-16"), (KEY, "utf-16-be"), ("pässwört-密码-42", "utf-16")])
def test_utf_16(key, coding, world, tape, under_each_key):
    world.route("/data")(lambda exchange: exchange.reply(f"it is {key}.".encode(coding)))

    def agent():
        text = fetched(world).content.decode(coding)
        return text[:6], told(world, text)

    recorded, *replayed = under_each_key(agent, key)
    assert replayed == [recorded] * 3
    assert key.encode("utf-16-le")[:-1].decode("latin-1") not in everything_on(tape)


def zipped(data, method):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        archive.writestr("a.txt", data)
        archive.writestr("b.txt", "after")
    return packed.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def untarred(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return archive.extractfile("a.txt").read()


def as_database(data):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table notes as select ? as note", [data])
        return database.serialize()


def from_database(data):
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(data)
        return database.execute("select note from notes").fetchone()[0]


def unzipped(data):
    return zipfile.ZipFile(io.BytesIO(data)).read("a.txt")


FORMATS = {
    "pickle": (pickle.dumps, pickle.loads),
    "sqlite": (as_database, from_database),
    "tar": (tarred, untarred),
    "bzip2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zstd": (zstandard.compress, zstandard.decompress),
    "hex": (binascii.hexlify, binascii.unhexlify),
    "hex after a digit": (lambda data: b"id=7" + base64.b16encode(data), lambda data: base64.b16decode(data[4:])),
    "stored zip": (lambda data: zipped(data, zipfile.ZIP_STORED), unzipped),
    "deflated zip": (lambda data: zipped(data, zipfile.ZIP_DEFLATED), unzipped),
}


def test_archives_in_a_multipart_upload_are_searched(world, tape, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    world.route("/files")(lambda exchange: exchange.reply(b"stored"))
    late = "Hq3Vn8Bc5Yt2Lw7Jm4"
    files = [
        ("first", ("a.zip", zipped(f"before {KEY} {late} after".encode(), zipfile.ZIP_DEFLATED))),
        ("second", ("b.bin", b"\xff\xfe\0" + KEY.encode())),
        ("api_key", (None, late)),
    ]
    for mode in ("record", "replay"):
        with sp.episode(tape, mode=mode):
            assert httpx.post(f"{world.url}/files", data={"purpose": "notes"}, files=files).text == "stored"
    loaded = sp.load_tape(tape)
    kept = loaded.store.read(loaded.entries[-1].request.body)
    _, *sections, last = (b"\r\n" + kept).split(b"\r\n--boundary")
    purpose, archive, binary, field = (section.partition(b"\r\n\r\n")[2] for section in sections)
    assert (purpose, binary, last) == (b"notes", b"\xff\xfe\0" + STANDS_IN.encode(), b"--\r\n")
    assert unzipped(archive) == b"before %b %b after" % (STANDS_IN.encode(), field)
    assert field.startswith(b"__secret_")


@pytest.mark.parametrize(
    ("kind", "source"), [*((kind, "http") for kind in FORMATS), ("pickle", "tool"), ("pickle", "file")]
)
def test_a_binary_format_stays_readable(kind, source, world, tmp_path, under_each_key):
    pack, unpack = FORMATS[kind]
    packed = pack(f"before {KEY} after".encode())
    world.route("/data")(lambda exchange: exchange.reply(packed))
    (tmp_path / "data.bin").write_bytes(packed)
    read = {
        "http": lambda: fetched(world).content,
        "tool": lambda: sp.wrap_tool_call(operation="read", fn=lambda: packed),
        "file": (tmp_path / "data.bin").read_bytes,
    }[source]

    def agent():
        text = unpack(read()).decode()
        return text.split(), told(world, text)

    (_, mark), *replayed = under_each_key(agent)
    for (before, secret, after), replayed_mark in replayed:
        assert (before, after, replayed_mark) == ("before", "after", mark)
        assert (secret == KEY) == (source == "file")  # which is still there, so the program gets the real one


def pieces_of(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)]


def as_events(documents):
    return [b"data: %b\n\n" % json.dumps(document).encode() for document in documents]


def from_events(data):
    return [json.loads(line.removeprefix(b"data: ")) for line in data.splitlines() if line]


def as_frames(documents):
    for document in documents:
        payload = json.dumps({"bytes": base64.b64encode(json.dumps(document).encode()).decode()}).encode()
        frame = struct.pack("!II", len(payload) + 16, 0)
        frame += zlib.crc32(frame).to_bytes(4) + payload
        yield frame + zlib.crc32(frame).to_bytes(4)


def from_frames(data):
    (buffer := EventStreamBuffer()).add_data(data)
    return [json.loads(base64.b64decode(json.loads(message.payload)["bytes"])) for message in buffer]


FRAMINGS = {
    "events": (as_events, from_events),
    "lines": (lambda documents: [json.dumps(document).encode() + b"\n" for document in documents], from_events),
    "amazon": (as_frames, from_frames),
}


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("choices", [1, 2])
def test_a_secret_that_a_model_spells_out_across_events(framing, choices, world, under_each_key):
    frame, parse = FRAMINGS[framing]
    pieces = pieces_of(f'It is "{KEY}".\n')
    events = [{"delta": {"content": piece}, "index": index} for piece in pieces for index in range(choices)]
    world.route("/data")(lambda exchange: exchange.stream(frame(events)))

    def agent():
        deltas = [event["delta"]["content"] for event in parse(fetched(world).content) if not event["index"]]
        return len(deltas), "".join(deltas), told(world, "".join(deltas))

    (count, _, mark), *replayed = under_each_key(agent)
    assert replayed == [(count, f'It is "{STANDS_IN}".\n', mark)] * 3


def test_a_long_first_piece_of_a_key_is_no_key_of_its_own(world, under_each_key):
    key = f"sk-{KEY * 3}"
    world.route("/data")(lambda exchange: exchange.stream(as_events([{"text": key[:50]}, {"text": key[50:]}])))
    replayed = under_each_key(lambda: [event["text"] for event in from_events(fetched(world).content)], key)[-1]
    assert replayed == [STANDS_IN, ""]


def test_a_spelled_out_token_that_is_used_only_later(world, round_trip, tape):
    world.route("/data")(lambda exchange: exchange.stream(as_events({"delta": piece} for piece in pieces_of(KEY))))

    def agent():
        given = "".join(event["delta"] for event in from_events(fetched(world).content))
        return given, httpx.get(world.url + "/mark", headers={"X-Api-Key": given}, verify=False).json()

    recorded, replayed = round_trip(agent)
    assert replayed[1] == recorded[1]
    assert replayed[0].startswith("__secret_")
    assert KEY[4:8] not in everything_on(tape)


def test_a_key_in_hex_in_a_request(world, tape, under_each_key):
    recorded, *replayed = under_each_key(lambda: told(world, os.environ["SHOP_TOKEN"].encode().hex()))
    assert replayed == [recorded] * 3
    assert KEY.encode().hex() not in everything_on(tape)


def test_logprobs_do_not_spell_a_secret_again(world, tape, under_each_key):
    tokens = [{"token": piece, "logprob": -0.5, "bytes": list(piece.encode())} for piece in pieces_of(f"Use {KEY}")]
    chosen = [one | {"top_logprobs": [one]} for one in tokens]
    world.route("/data")(lambda exchange: exchange.reply({"content": f"Use {KEY}", "logprobs": chosen}))
    replayed = under_each_key(lambda: fetched(world).json()["logprobs"])[-1]
    assert replayed[0] == chosen[0]
    assert b"".join(bytes(one["bytes"]) for one in replayed).decode() == f"Use {STANDS_IN}"
    assert KEY[4:8] not in everything_on(tape)


@pytest.mark.parametrize("shorter", ["variable", "literal"])
def test_a_secret_that_begins_with_another_leaves_no_tail(shorter, world, round_trip, tape, monkeypatch):
    longer = KEY + "Tail5Of7Key9"
    if shorter == "variable":
        monkeypatch.setenv("SHOP_TOKEN", KEY)
    world.route("/data")(lambda exchange: exchange.reply({"note": longer}))

    def agent():
        first = httpx.get(world.url + "/mark", headers={"X-Api-Key": KEY}, verify=False).json()
        given = fetched(world).json()["note"]
        return first, httpx.get(world.url + "/mark", headers={"X-Api-Key": given}, verify=False).json()

    recorded, replayed = round_trip(agent)
    assert replayed == recorded
    assert_absent(tape, KEY, "Tail5Of7Key9")


@pytest.mark.parametrize(
    "around", [b"BLOB KEY", b"BLOB\\nKEY\\nBLOB", b"BLOB\nKEY\nBLOB", b"eyJhbGciOiJIUzI1.eyJBLOB.KEY"]
)
def test_a_key_is_found_beside_an_image_in_base64(around):
    key = b"AIza" + b"Qw7" * 11 + (b"Zx" if b"." not in around else b"Zx81Er63")
    data = around.replace(b"BLOB", b"Zm9vYmFy" * 20_000).replace(b"KEY", key)
    scrubbed = Scrubber(Secrets(Fields([]))).scrub(data)
    assert key not in scrubbed
    assert scrubbed.startswith(data.partition(key)[0])


@pytest.mark.parametrize("kind", ["base64", "UTF-16", "hex", "deflated zip", "xz"])
def test_a_secret_that_only_its_label_in_encoded_text_gives_away(kind, world, round_trip, tape):
    texts = {
        "base64": (base64.encodebytes, base64.decodebytes),
        "UTF-16": (lambda data: data.decode().encode("utf-16"), lambda data: data.decode("utf-16").encode()),
    }
    pack, unpack = (FORMATS | texts)[kind]
    world.route("/data")(
        lambda exchange: exchange.reply(pack(b"# shop\n" * 9000 + f"DB_PASSWORD={KEY}\nA=1\n".encode()))
    )

    def agent():
        text = unpack(fetched(world).content).decode()
        return text[-40:], told(world, text)

    (_, mark), (text, replayed_mark) = round_trip(agent)
    assert KEY not in text
    assert (text[-5:], replayed_mark) == ("\nA=1\n", mark)


def test_a_wheel_keeps_its_sample_keys_and_so_its_digest():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a.py", f'api_key = "{KEY}"')
        archive.writestr("a-1.dist-info/RECORD", "")
    assert not Scrubber(Secrets(Fields([]))).scrub_body(Spool([packed.getvalue()])).changed


def test_a_compressed_stream_of_a_pdf_loses_a_known_secret():
    pdf = b"%%PDF-1.4\nstream\n%b\nendstream" % zlib.compress(f"BT (key {KEY}) Tj ET".encode())
    result = knowing(KEY).scrub_body(Spool([pdf])).body.read()
    assert len(result) == len(pdf)
    assert zlib.decompressobj().decompress(result[16:]) == b"BT (key %b) Tj ET" % (b"*" * len(KEY))


@pytest.mark.slow
def test_a_recording_says_that_it_could_not_search_an_archive(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped(KEY, zipfile.ZIP_DEFLATED)[:-30])
    (tmp_path / "agent.py").write_text("open('a.zip', 'rb').read()")
    done = run(
        sys.executable, "-m", "softprobe_otel", "record", "a.tape", "--", sys.executable, "agent.py", cwd=tmp_path
    )
    assert "not searched for secrets: an archive" in done.stderr
