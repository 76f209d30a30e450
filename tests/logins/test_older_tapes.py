"""Tapes that were described by earlier rules, and cassettes that are older than their cookies."""

import hmac
import json
import time

import httpx
import pytest

import softprobe_otel as sp
from softprobe_otel.importing.vcr.playing import tape_from
from softprobe_otel.redaction import known
from support import clients


def test_a_tape_of_key_version_0_is_matched_by_its_own_rules(world, tape, record, replay, monkeypatch):
    def agent():
        signature = hmac.new(b"a fixed key", b"tea", "sha256").hexdigest()
        headers = {"Authorization": 'Digest username="ann", response="0123456789abcdef"'}
        return httpx.get(
            f"{world.url}/?client_id=a&response_type=code&state=Fixed0123&sig={signature}", headers=headers
        ).text

    with monkeypatch.context() as patch:
        patch.setattr(known, "KEY_VERSION", 0)
        recorded = record(agent)
    assert sp.load_tape(tape).setup.key_version == 0
    assert replay(agent, out=tape.with_name("out.tape")) == recorded
    assert sp.load_tape(tape.with_name("out.tape")).setup.key_version == 0


def imported(tmp_path, *calls):
    interactions = [
        {
            "request": {"method": "GET", "uri": f"http://shop.example{target}", "body": None, "headers": sent},
            "response": {"status": {"code": 200, "message": "OK"}, "headers": received, "body": {"string": target}},
        }
        for target, sent, received in calls
    ]
    (cassette := tmp_path / "cassette.json").write_text(json.dumps({"version": 1, "interactions": interactions}))
    return tape_from(cassette, (), ())[0]


def test_an_imported_tape_has_the_times_of_its_date_headers(tmp_path):
    dates = [[], ["Mon, 03 Jun 2024 10:00:00 GMT"], ["soon"], ["Mon, 03 Jun 2024 10:00:07 GMT"]]
    tape = imported(tmp_path, *(("/", {}, {"Date": date}) for date in dates))
    assert tape.setup.started_us == 1717408800 * 10**6
    assert [entry.start_us for entry in tape.entries] == [0, 0, 0, 7 * 10**6]


def test_an_imported_signed_request_replays_under_a_new_signature(tmp_path):
    old = f"/price?timestamp=1717408800&signature={'5f' * 32}"
    tape = imported(tmp_path, (old, {}, {"Date": ["Mon, 03 Jun 2024 10:00:00 GMT"]}))
    with sp.episode(tape, mode="replay"):
        signature = hmac.new(b"a key", b"tea", "sha256").hexdigest()
        answer = httpx.get(f"http://shop.example/price?timestamp={int(time.time())}&signature={signature}").text
    assert answer.startswith("/price?timestamp=1717408800&")


@pytest.mark.parametrize("kind", clients.all_but(clients.Urllib3, clients.HttpClient))  # which keep no cookies
def test_an_imported_cookie_lasts_as_long_as_it_did(tmp_path, kind):
    cookie = "visit=k3J9x2Lm8Qw5Zt7R"
    first = {
        "Date": ["Mon, 03 Jun 2024 10:00:00 GMT"],
        "Set-Cookie": [f"{cookie}; Expires=Mon, 03 Jun 2024 10:30:00 GMT"],
    }
    later = {"Date": ["Mon, 03 Jun 2024 11:00:00 GMT"]}
    tape = imported(tmp_path, ("/a", {}, first), ("/b", {"Cookie": [cookie]}, later), ("/c", {}, later))
    with kind() as client, sp.episode(tape, mode="replay"):
        assert [client.fetch(f"http://shop.example/{page}").body for page in "abc"] == [b"/a", b"/b", b"/c"]
