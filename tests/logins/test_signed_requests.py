"""A signature, its nonce and its time are no part of a request. Who signed it is."""

import base64
import hashlib
import hmac
import json
import os
import secrets
import struct
import time
from urllib.parse import quote, urlencode

import httpx
import jwt
import pytest
import requests
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC
from hypothesis import given, strategies as st

import softprobe_otel as sp
from softprobe_otel.http.signed import SignedRequest
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from support import clients
from support.leaks import assert_absent


def mac(message, variable="SHOP_SECRET"):
    return hmac.new(os.environ[variable].encode(), message.encode(), "sha256").digest()


def native_mac(message):
    (signer := HMAC(os.environ["SHOP_SECRET"].encode(), SHA256())).update(message.encode())
    return signer.finalize()


def b64(data):
    return base64.b64encode(data).decode()


def nonce():
    return secrets.token_hex(12)


def ntlm(user):
    domain, user, proof = "SHOP".encode("utf-16le"), user.encode("utf-16le"), os.urandom(24)
    fields = [(0, 64), (24, 64), (len(domain), 88), (len(user), 88 + len(domain)), (0, 64), (0, 64)]
    head = b"NTLMSSP\0\3\0\0\0" + b"".join(struct.pack("<HHI", size, size, at) for size, at in fields)
    return b64(head + b"\1\0\0\0" + proof + domain + user)


def in_header(name, value):
    return lambda who: ("", {name: value(who)}, None)


def in_query(fields):
    return lambda who: ("?" + urlencode(fields(who)), {}, None)


def md5_signed(who):
    fields = {"appid": who, "nonce_str": nonce(), "timestamp": int(time.time())}
    fields["sign"] = hashlib.md5(f"{fields}{os.environ['SHOP_SECRET']}".encode()).hexdigest()
    return "", {"Content-Type": "application/json"}, json.dumps(fields).encode()


def assertion(who):
    token = jwt.encode({"iss": who, "jti": nonce(), "iat": int(time.time())}, os.environ["SHOP_SECRET"] * 2)
    return "", {"Content-Type": "application/x-www-form-urlencoded"}, f"client_assertion={token}".encode()


def oauth1(who):
    stamps = {"oauth_nonce": nonce(), "oauth_timestamp": secrets.randbelow(10**9)}
    return {"oauth_consumer_key": who, "oauth_signature": b64(os.urandom(20))} | stamps


SCHEMES = {
    "hmac in a query": in_query(lambda who: {"user": who, "sig": mac(who).hex()}),
    "hmac under a vague name": in_query(lambda who: {"user": who, "nonce": (once := nonce()), "hash": b64(mac(once))}),
    "hmac in a header": lambda who: ("", {"X-User": who, "X-Nonce": (n := nonce()), "X-Shop-Sign": b64(mac(n))}, None),
    "webhook": lambda who: (f"/{who}", {"Shop-Signature": f"t={nonce()},v1={mac(nonce()).hex()}"}, None),
    "ed25519": lambda who: (f"/{who}", {"X-Sig": b64(ed25519.Ed25519PrivateKey.generate().sign(b"it"))}, None),
    "cryptography's hmac": in_query(lambda who: {"user": who, "signature": native_mac(nonce()).hex()}),
    "md5 with no time": in_query(lambda who: {"user": who, "sign": hashlib.md5(mac(who)).hexdigest()}),
    "md5 in json": md5_signed,
    "oauth 1": in_query(oauth1),
    "sas": in_query(lambda who: {"sv": "2024-05-04", "si": who, "se": nonce(), "sig": b64(os.urandom(32))}),
    "shared key": in_header("Authorization", lambda who: f"SharedKey {who}:{b64(os.urandom(32))}"),
    "own scheme": in_header("Authorization", lambda who: f"Shop {who}:{b64(mac(nonce()))}"),
    "hawk": in_header("Authorization", lambda who: f'Hawk id="{who}", nonce="{nonce()}", mac="{b64(mac(nonce()))}"'),
    "service bus": in_header(
        "Authorization", lambda who: f"SharedAccessSignature sr=bus&sig={quote(b64(mac(nonce())))}&se=1&skn={who}"
    ),
    "digest": in_header(
        "Authorization", lambda who: f'Digest username="{who}", cnonce="{nonce()}", response="{nonce()}"'
    ),
    "ntlm": in_header("Authorization", lambda who: f"NTLM {ntlm(who)}"),
    "jwt assertion": assertion,
}


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("SHOP_SECRET", key := secrets.token_urlsafe(24))
    return key


def send(client, world, scheme, who):
    rest, headers, body = SCHEMES[scheme](who)
    return json.loads(client.fetch(f"{world.url}/orders{rest}", "POST", headers=headers, body=body).body)["mark"]


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [(scheme, clients.ALL[number % len(clients.ALL)]) for number, scheme in enumerate(SCHEMES)],
)
def test_each_account_gets_its_own_answer_with_no_key(world, tape, record, replay, monkeypatch, key, scheme, kind):
    with kind() as client:
        recorded = record(lambda: {who: send(client, world, scheme, who) for who in ("ann", "bob")})
        monkeypatch.delenv("SHOP_SECRET")
        assert replay(lambda: {who: send(client, world, scheme, who) for who in ("bob", "ann")}) == recorded
        with pytest.raises(sp.ReplayMissError):
            replay(lambda: send(client, world, scheme, "eve"))
    assert_absent(tape, key)


def test_signers_that_differ_only_in_their_key_are_told_apart(world, record, replay, monkeypatch):
    def ask(*users):
        urls = {who: f"{world.url}/me?signature={mac(nonce(), f'{who}_SECRET').hex()}" for who in users}
        return {who: httpx.get(url).json()["mark"] for who, url in urls.items()}

    with monkeypatch.context() as patch:
        patch.setenv("ANN_SECRET", nonce())
        patch.setenv("BOB_SECRET", nonce())
        recorded = record(lambda: ask("ANN", "BOB"))
    assert replay(lambda: ask("BOB", "ANN")) == recorded


@pytest.mark.parametrize(
    "query",
    [
        lambda n: f"/tx?signature={hashlib.sha256(bytes(n)).hexdigest()}",
        lambda n: f"/verify?nonce={'ab' * 8}&signature={hashlib.sha256(bytes(n)).hexdigest()}",
        lambda n: f"/horoscope?sign=Sagittarius_rising_{n}",
        lambda n: f"/user?id={mac(str(n)).hex()}",
        lambda n: f"/price?timestamp={1600000000 + n}&signature={mac(str(n)).hex()}",
        lambda n: f"/trades?start_time={int(time.time()) - n}&signature={mac(str(n)).hex()}",
        lambda n: f"/transfer?nonce={n}&signature={mac(str(n)).hex()}",
        lambda n: f"/events?timestamp={int(time.time()) + n}&nonce=abcdefgh",
        lambda n: f"/towns?client_id=shop&state=California{n}",
    ],
)
def test_data_that_resembles_a_signature_or_a_nonce_still_counts(world, record, replay, key, query):
    record(lambda: httpx.get(world.url + query(1)))
    with pytest.raises(sp.ReplayMissError):
        replay(lambda: httpx.get(world.url + query(2)))


def test_the_time_of_signing_does_not_count(world, record, replay, key):
    def ask(skew):
        return httpx.get(f"{world.url}/?ts={int(time.time() + skew) * 1000}&sign={mac(str(skew)).hex()}").json()["mark"]

    assert record(lambda: ask(0)) == replay(lambda: ask(30))


def test_a_real_signature_does_not_get_the_answer_to_a_made_up_one(world, record, replay, key):
    record(lambda: httpx.get(f"{world.url}/?nonce={nonce()}&signature={'0f' * 32}"))
    with pytest.raises(sp.ReplayMissError):
        replay(lambda: httpx.get(f"{world.url}/?nonce={nonce()}&signature={mac('it').hex()}"))


def test_a_url_that_a_server_in_this_process_signed_replays(world, round_trip):
    world.route("/link")(lambda it: it.reply(f"/file?signature={hmac.new(os.urandom(9), b'', 'sha1').hexdigest()}"))
    recorded, replayed = round_trip(lambda: httpx.get(world.url + httpx.get(f"{world.url}/link").text).json()["mark"])
    assert recorded == replayed


def test_a_request_that_a_placeholder_signed_never_goes_live(world, record, replay, monkeypatch, key):
    def ask():
        return httpx.get(f"{world.url}/?signature={mac('it').hex()}")

    record(ask)
    monkeypatch.delenv("SHOP_SECRET")
    with pytest.raises(sp.ReplayMissError, match="set SHOP_SECRET"):
        replay(ask, live="http:*")


def test_a_replayed_response_has_no_certificate_to_bind_ntlm_to(world, round_trip):
    def look():
        with requests.get(world.url, stream=True) as reply:
            return hasattr(reply.raw._fp.fp.raw._sock, "getpeercert")

    assert round_trip(look) == (False, False)


@pytest.mark.parametrize(
    "send",
    [
        lambda url, it: httpx.post(url, data={"password": it}),
        lambda url, it: httpx.post(url, json={"password": it}),
        lambda url, it: httpx.post(url, auth=("ann", it)),
    ],
)
def test_a_password_must_come_from_its_variable_again(world, record, replay, monkeypatch, send):
    def sign_in(variable="DB_PASSWORD", step=1):
        return send(world.url, os.environ[variable][::step]).json()["mark"]

    monkeypatch.setenv("DB_PASSWORD", nonce())
    recorded = record(sign_in)
    monkeypatch.setenv("DB_PASSWORD", nonce())
    monkeypatch.setenv("MAIL_PASSWORD", nonce())
    assert replay(sign_in) == recorded
    for wrong in (lambda: sign_in(step=-1), lambda: sign_in("MAIL_PASSWORD")):
        with pytest.raises(sp.ReplayMissError):
            replay(wrong)
    monkeypatch.delenv("DB_PASSWORD")
    assert replay(sign_in) == recorded


def test_a_password_in_the_code_that_a_variable_happened_to_hold_replays(world, record, replay, monkeypatch):
    def sign_in():
        return httpx.post(world.url, data={"password": "postgres"}).json()["mark"]

    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    recorded = record(sign_in)
    monkeypatch.delenv("POSTGRES_PASSWORD")
    assert replay(sign_in) == recorded


NAMES = st.sampled_from(["authorization", "signature", "nonce", "ts", "expires", "sv", "sig", "item"])
VALUES = st.builds(str.__add__, st.sampled_from(["", "NTLM TlRMTVNTUAAD", "Digest a=", "eyJ", "SharedKey "]), st.text())


@given(st.dictionaries(NAMES, VALUES), st.dictionaries(NAMES, VALUES | st.integers() | st.none()))
def test_no_field_makes_the_rules_fail_and_ordinary_ones_stay(headers, body):
    items = headers.get("item"), body.get("item")
    SignedRequest(Secrets(Fields([])), "host", lambda *_: True, names_key=True).normalise("/", headers, {}, body)
    assert (headers.get("item"), body.get("item")) == items


@pytest.mark.slow
def test_signatures_are_seen_in_a_program_that_imports_little_of_cryptography(world, program):
    agent = program("""
        import os, urllib.request
        from cryptography.hazmat.primitives import hashes, hmac

        signature = hmac.HMAC(os.environ["SHOP_SECRET"].encode(), hashes.SHA256()).finalize().hex()
        print(urllib.request.urlopen(f"{os.environ['SHOP_URL']}/?signature={signature}").status)
    """)
    assert agent.round_trip(world, env={"SHOP_URL": world.url}, keys={"SHOP_SECRET": nonce()}) == "200\n"
