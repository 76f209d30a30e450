"""What an untrusted tape cannot do."""

import base64
import gzip
import os
import subprocess
import sys
import zlib
from pathlib import Path

import brotli
import pytest
import urllib3
import zstandard

import softprobe_otel as sp
from support.disks import fill, state_of
from support.forgery import first, forging


def call(value="x" * 5000):
    return sp.wrap_tool_call(operation="f", args=[], fn=lambda: value)


@pytest.fixture
def sealed(tape):
    with sp.episode(tape, instrument=False):
        call()
    return tape


def refused(tape, cause):
    with pytest.raises(sp.TapeError, match=cause) as raised, sp.episode(tape, mode="replay"):
        pytest.fail("the program started")
    assert str(tape) in str(raised.value)


def zeros(coding, mebibytes=300):
    block = bytes(1 << 20)
    if coding == "zstd":
        return zstandard.compress(block) * mebibytes
    if coding == "gzip,gzip":
        return gzip.compress(gzip.compress(block) * mebibytes)
    packer = brotli.Compressor(quality=2)
    return b"".join(packer.process(block) for _ in range(mebibytes)) + packer.finish()


@pytest.mark.parametrize(
    ("category", "coding", "header"),
    [
        ("HTTP_CLIENT", "zstd", ""),
        ("HTTP_CLIENT", "gzip,gzip", ""),
        ("HTTP_CLIENT", "br", "CONTENT-encoding: unknown, br"),
        ("CLOCK", "zstd", ""),
    ],
)
def test_a_body_that_expands_without_end_is_refused(sealed, category, coding, header):
    with forging(sealed) as document:
        (entry,) = document["entries"]
        entry["category"] = category
        entry["response"] |= {"body": {"base64": base64.b64encode(zeros(coding)).decode()}}
        entry["response"] |= {"head": {"headers": [header]}} if header else {"coding": coding}
    refused(sealed, "at entry 1: its compressed bodies expand by more than 256 MiB")


@pytest.mark.parametrize(
    ("part", "field", "value", "cause"),
    [
        ("response", "coding", "gzip,gzip,gzip,gzip", "compressed more than 3 times"),
        ("response", "head", [], "must be JSON objects"),
        ("request", "canonical", 1, "must be JSON objects"),
        ("request", "canonical", "deep", "nested over 640 deep"),
    ],
)
def test_limits_of_form(sealed, part, field, value, cause):
    if value == "deep":
        for _ in range(641):
            value = {"a": value}
    with forging(sealed) as document:
        document["entries"][0][part][field] = value
    refused(sealed, f"at entry 1: .*{cause}")


def test_the_deepest_value_and_brackets_in_text_are_within_the_limit(round_trip):
    deep = ()
    for _ in range(199):
        deep = (deep,)
    assert round_trip(lambda: sp.wrap_tool_call(operation="f", args=['"[' * 700], fn=lambda: deep)) == (deep, deep)


def test_a_recording_past_a_limit_does_not_pass_for_a_tape(tape, world):
    body = b"x"
    for _ in range(4):
        body = zlib.compress(body)
    world.routes["/"] = lambda call: call.reply(body, headers=[("Content-Encoding", ", ".join(["deflate"] * 4))])
    with pytest.raises(sp.RecordingError, match="compressed more than 3 times"), sp.episode(tape):
        assert urllib3.request("GET", world.url + "/").data == b"x"
    assert not tape.exists()


def test_a_file_that_is_huge_or_never_ends_is_refused_unread(tape):
    tape.touch()
    os.truncate(tape, 1 << 36)
    refused(tape, "at most 1 GiB")
    tape.unlink()
    os.mkfifo(tape)
    refused(tape, "not a plain file")
    with pytest.raises(sp.TapeError, match="not a plain file"), sp.episode(tape, mode="record"):
        pytest.fail("the program started")


def test_a_store_that_is_a_link_is_neither_read_nor_written(sealed, tmp_path):
    store = sealed.with_name("run.tape.cas")
    store.symlink_to(elsewhere := store.rename(tmp_path / "elsewhere"))
    before = state_of(elsewhere)
    refused(sealed, "is a symbolic link")
    with pytest.raises(sp.TapeError, match="is a symbolic link"), sp.episode(sealed, mode="record"):
        pytest.fail("the program started")
    assert state_of(elsewhere) == before


@pytest.mark.parametrize("name", [".cas/.gitattributes", ".partial", ".earlier.partial", ".writing"])
def test_recording_follows_no_link_that_came_with_a_tape(sealed, tmp_path, name):
    outside = fill(tmp_path / "outside", {"file": "untouched"})
    (link := Path(f"{sealed}{name}")).unlink(missing_ok=True)
    link.symlink_to(outside / "file")
    with sp.episode(sealed, mode="record", instrument=False):
        call("y" * 5000)
    assert state_of(outside) == {"file": b"untouched"}


@pytest.mark.parametrize(
    "value",
    [
        *({tag: {"$range": [0, 10**12, 1]}} for tag in ("$tuple", "$set", "$counter", "$pairs")),
        {"$deque": [None, {"$range": [0, 10**12, 1]}]},
        {"$pairs": [{"$range": [0, 10**12, 1]}]},
        {"$fraction": ["1e999999999"]},
        {"$object": ["this:Zen", {}]},
        {"$enum": ["antigravity:Kind", "A"]},
    ],
    ids=str,
)
def test_a_value_imports_nothing_and_cannot_swell(sealed, value):
    with forging(sealed) as document:
        document["entries"][0]["response"]["body"] = {"json": value}
    with pytest.raises(sp.UntapeableValueError), sp.episode(sealed, instrument=False):
        call()
    assert not {"this", "antigravity"} & sys.modules.keys()


def test_no_variable_that_steers_a_program_is_set(sealed, monkeypatch):
    names = [
        "PYTHONPATH",
        "PYTHONSTARTUP",
        "LD_PRELOAD",
        "PATH",
        "BASH_ENV",
        "HTTPS_PROXY",
        "GIT_ASKPASS",
        "SSH_ASKPASS",
        "SSLKEYLOGFILE",
    ]
    names += ["GCONV_PATH", "REQUESTS_CA_BUNDLE", "XDG_CACHE_HOME", "PAGER"]
    for name in [*names, "SHOP_API_KEY"]:
        monkeypatch.delenv(name, raising=False)
    with forging(sealed) as document:
        environment = dict.fromkeys(names, "__secret_env_x__") | {"SHOP_API_KEY": "not a placeholder"}
        document["setup"] |= {"redact": ["env:*"], "environment": environment}
    with sp.episode(sealed, instrument=False):
        assert not environment.keys() & os.environ.keys()


@pytest.mark.parametrize("in_workspace", [False, True])
@pytest.mark.parametrize("way", ["link", "dots", "absolute"])
def test_a_commands_changes_stay_in_the_shadow_tree(tape, tmp_path, monkeypatch, in_workspace, way):
    outside = fill(tmp_path / "outside", {"file": "untouched"})
    monkeypatch.chdir(home := fill(tmp_path / "home", {}))
    options = {"workspace": home} if in_workspace else {}

    def agent():
        subprocess.run("mkdir made; echo > made/file", shell=True, check=True)
        Path("made/file").write_text("overwritten")

    with sp.episode(tape, **options):
        agent()
    with forging(tape) as document:
        attachments = first(document, "CHILD_PROCESS")["response"]["attachments"]
        (facts,) = [one["json"] for one in attachments.values() if isinstance(one.get("json"), list)]
        folder, file = sorted(facts, key=lambda fact: fact["at"])
        if way == "link":
            folder |= {"kind": "link", "target": str(outside), "content": ""}
            facts.remove(file)
        else:
            file["at"] = str(outside / "file") if way == "absolute" else f"{file['at']}{'/..' * 20}{outside}/file"
    with sp.episode(tape, allow_misses=True, **options):
        try:
            agent()
        except (OSError, sp.ReplayMissError):
            assert way == "link"
    assert state_of(outside) == {"file": b"untouched"}
