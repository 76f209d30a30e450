"""Cassettes of other ages and tools, folders of them, and files that are no cassettes."""

import json
import sys

import pytest
import requests
import yaml
from hypothesis import given, strategies as st

import softprobe_otel as sp
from softprobe_otel.importing.vcr import plain_yaml
from softprobe_otel.importing.vcr.finding import is_cassette
from support.programs import run

CURRENT = """\
interactions:
- request: {method: POST, uri: 'URL/a', body: ping, headers: {X-Team: [red]}}
  response:
    status: {code: 200, message: OK}
    headers: {X-Tag: [one]}
    body: {string: '{"n":1e-07}'}
version: 1
"""
LAYOUTS = {
    "before 1.0": """\
- request: !!python/object:vcr.request.Request
    body: ping
    headers: !!python/object/apply:__builtin__.frozenset
    - - !!python/tuple [X-Team, !!python/unicode 'red']
    host: 127.0.0.1
    method: POST
    path: /a
    port: PORT
    protocol: http
  response:
    body: {string: !!python/unicode '{"n":1e-07}'}
    headers: ["X-Tag: one\\r\\n"]
    status: {code: 200, message: OK}
""",
    "python objects": """\
interactions:
- request:
    body: !!python/object/new:_io.BytesIO
      state: !!python/tuple [!!binary cGluZw==, 0, null]
    headers:
      ? !!python/object/new:multidict._multidict.istr [X-Team]
      : [!!binary cmVk]
    method: !!python/unicode POST
    uri: URL/a
  response:
    body: {string: !!binary eyJuIjoxZS0wN30=}
    headers: {X-Tag: one}
    status: {code: !!python/object/apply:http.HTTPStatus [200], message: OK}
    url: !!python/object/new:yarl.URL {state: !!python/tuple [!!python/name:os.getcwd '']}
version: 1
""",
    "httpx before 6": """\
interactions:
- request: {body: ping, headers: {x-team: [red]}, method: POST, uri: 'URL/a'}
  response:
    content: '{"n":1e-07}'
    headers: {X-Tag: [one], Content-Encoding: [gzip], Content-Length: ['31']}
    http_version: HTTP/1.1
    status_code: 200
version: 1
""",
    "cassetter": """\
version: 1
interactions:
- request: {method: POST, uri: 'URL/a', headers: {x-team: [red]}, body: {type: binary, content: '70696e67'}}
  response: {status: 200, headers: {x-tag: [one]}, body: {type: json, content: {n: 1e-7}}}
  recorded_at: 2027-01-02T11:27:45.068066+00:00
""",
    "saved on Windows": "\ufeff" + CURRENT.replace("\n", "\r\n"),
}


def at(world, text):
    return text.replace("URL/", world.url + "/").replace("PORT", str(world.server_port))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_replays(world, cassette, tape, softprobe_import, layout):
    cassette.write_bytes(at(world, LAYOUTS[layout]).encode())
    softprobe_import(cassette, tape)
    with world.unreached(), sp.episode(tape, mode="replay", strict=True):
        reply = requests.post(world.url + "/a", data="ping", headers={"X-Team": "red"})
    assert (reply.status_code, reply.reason, reply.headers["x-tag"], reply.text) == (200, "OK", "one", '{"n":1e-07}')


def test_a_body_that_vcrpy_lost_is_ignored_only_on_request(world, cassette, tape, softprobe_import):
    cassette.write_text(at(world, CURRENT.replace("ping", "null")))
    assert "--ignore 'json:*'" in softprobe_import(cassette, tape)

    def replay(**options):
        with world.unreached(), sp.episode(tape, mode="replay", **options):
            return requests.post(world.url + "/a", json={"a": 1}, headers={"X-Team": "red"}).status_code

    with pytest.raises(sp.ReplayMissError):
        replay()
    assert replay(ignore=["json:*"]) == 200


def test_no_tag_runs_code_or_imports(world, cassette, tape, softprobe_import, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("thing = 1")
    monkeypatch.syspath_prepend(tmp_path)
    tags = f"a: !!python/object/apply:os.mkdir [{tmp_path}/made]\nb: !!python/name:planted.thing ''\nc: &c [*c]\n"
    cassette.write_text(at(world, CURRENT) + tags)
    softprobe_import(cassette, tape)
    assert not (tmp_path / "made").exists()
    assert "planted" not in sys.modules


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB + CURRENT.replace("ping", "*a30"), "aliases expand"),
        ("interactions: " + "[" * 300, "nested more than"),
        (CURRENT.replace("ping", "'s3cret"), "not valid YAML"),
        (CURRENT.replace("ping", "!!binary s3cret!"), "line 2 is not base64"),
        (CURRENT.replace("ping", "!!python/object:aiohttp.FormData {a: s3cret}"), "a Python object (aiohttp.FormData)"),
        (CURRENT.replace("URL/", "/s3cret"), "interaction 1: its `uri` does not start with http"),
        (CURRENT.replace("URL/", "http://a:s3cret/"), "bad host or port"),
        (CURRENT.replace("code: 200", "code: s3cret"), "no status code"),
        (CURRENT.replace("body: ping", "bdy: s3cret"), "its request has no `body`"),
        (CURRENT.replace("POST", "POST."), "not an HTTP method"),
        (CURRENT.replace("version: 1", "version: 2"), "only version 1"),
        (CURRENT.partition("  response")[0], "no `response`"),
        (CURRENT + "---\n" + CURRENT, "more than one YAML document"),
        ("", "no list of `interactions`"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_cassette_is_explained_and_replaces_nothing(world, cassette, tape, softprobe_import, text, message):
    cassette.write_text(at(world, text))
    tape.write_text("earlier")
    said = softprobe_import(cassette, tape, expected=2)
    assert message in said
    assert "s3cret" not in said
    assert tape.read_text() == "earlier"


def test_a_cassette_is_never_overwritten(world, cassette, softprobe_import):
    other = cassette.with_name("other.yaml")
    for path in (cassette, other):
        path.write_text(at(world, CURRENT))
    assert "is the name of a cassette" in softprobe_import(cassette, other, expected=2)
    assert other.read_text() == at(world, CURRENT)


def test_a_folder_goes_on_past_a_bad_cassette_and_keeps_tapes(world, tmp_path, softprobe_import):
    source, tapes = tmp_path / "cassettes", tmp_path / "tapes"
    (source / "deep").mkdir(parents=True)
    text = at(world, CURRENT)
    files = {"a.yaml": "[", "b.json": json.dumps(yaml.safe_load(text)), "b.yml": text, "deep/bare": text, "README": "x"}
    for name, content in files.items():
        (source / name).write_text(content)
    said = softprobe_import(source, tapes, expected=2)
    assert "imported 2 of 4 cassettes; 2 failed" in said
    assert "would both become" in said
    assert len(sp.load_tape(tapes / "deep/bare.tape").entries) == 1
    (tapes / "b.tape").write_text("recorded since")
    assert "2 left alone" in softprobe_import(source, tapes, expected=2)
    assert (tapes / "b.tape").read_text() == "recorded since"


SUITE = """
import pytest, requests

@pytest.mark.softprobe
class TestShop:
    @pytest.mark.parametrize("city", ["oslo", "New York"])
    def test_order(self, city):
        assert requests.post("URL/a", data="ping", headers={"X-Team": "red"}).headers["x-tag"] == "one"
"""


@pytest.mark.slow
def test_pytest_recordings_folder_becomes_the_plugins(world, tmp_path, softprobe_import):
    (folder := tmp_path / "cassettes/test_shop").mkdir(parents=True)
    for city in ("oslo", "New York"):
        (folder / f"TestShop.test_order[{city}].yaml").write_text(at(world, CURRENT))
    (tmp_path / "test_shop.py").write_text(at(world, SUITE))
    softprobe_import(tmp_path / "cassettes", tmp_path / "tapes")
    with world.unreached():
        done = run(sys.executable, "-m", "pytest", "--softprobe-mode=replay", cwd=tmp_path)
    assert "2 passed" in done.stdout, done.stdout


LOOK_ALIKES = st.sampled_from(["1e5", "1.5e3", "08", "true", "null", "1.0", "~", "2020-01-01", "=", "<<"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.binary()
TEXTS = st.text() | LOOK_ALIKES


@given(st.recursive(SCALARS | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8))
def test_plain_yaml_reads_what_pyyaml_writes(value):
    shared = [value, value]
    assert plain_yaml.load(yaml.dump(shared, Dumper=getattr(yaml, "CDumper", yaml.Dumper)).encode()) == shared


@pytest.mark.parametrize("version", ["1", "1.0", '"1"'])
def test_a_json_cassette_is_known_however_its_version_is_written(tmp_path, version):
    (path := tmp_path / "cassette.json").write_text(f'{{"version": {version}, "interactions": []}}')
    assert is_cassette(path)
