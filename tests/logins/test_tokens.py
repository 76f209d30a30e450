"""OAuth's random values, and tokens that a program decodes and verifies."""

import base64
import gzip
import hashlib
import json
import os
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import jwt
import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

import softprobe_otel as sp
from support import clients
from support.leaks import assert_absent

MAKERS = {
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "PS384": lambda: rsa.generate_private_key(65537, 2048),
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "ES512": lambda: ec.generate_private_key(ec.SECP521R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
    "HS256": lambda: secrets.token_hex(32),
}


def public(key):
    return key if isinstance(key, str) else key.public_key()


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


def half_hash(token):
    return base64.urlsafe_b64encode(hashlib.sha256(token.encode()).digest()[:16]).decode().rstrip("=")


@pytest.mark.parametrize("kind", [clients.Httpx, clients.Requests, clients.Aiohttp])
def test_an_openid_login_gets_back_its_own_state_and_nonce(world, tape, round_trip, kind):
    key, asked, issued = MAKERS["ES256"](), {}, []

    @world.route("/authorize")
    def _(exchange):
        asked.update(query_of(exchange.path))
        exchange.reply("", 302, [("Location", "/back?" + urlencode({"code": "c0de", "state": asked["state"]}))])

    @world.route("/token")
    def _(exchange):
        access = secrets.token_hex(16)
        claims = {"sub": "ann", "nonce": asked["nonce"], "at_hash": half_hash(access)}
        issued.extend([access, token := jwt.encode(claims, key, "ES256")])
        body = gzip.compress(json.dumps({"id_token": token, "access_token": access}).encode())
        exchange.reply(body, headers=[("Content-Encoding", "gzip")])

    def log_in():
        state, nonce, verifier = (secrets.token_urlsafe(32 + secrets.randbelow(9)) for _ in range(3))
        start = {"client_id": "shop", "response_type": "code", "state": state, "nonce": nonce}
        back = client.fetch(f"{world.url}/authorize?{urlencode(start)}&code_challenge={secrets.token_urlsafe(32)}")
        assert query_of(back.url)["state"] == state
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        reply = client.fetch(f"{world.url}/token", "POST", headers=form, body=f"code_verifier={verifier}".encode())
        tokens = json.loads(reply.body)
        claims = jwt.decode(tokens["id_token"], key.public_key(), ["ES256"])
        assert (claims["nonce"], claims["at_hash"]) == (nonce, half_hash(tokens["access_token"]))
        me = client.fetch(f"{world.url}/me", headers={"Authorization": f"Bearer {tokens['id_token']}"})
        return claims["sub"], me.body

    with kind() as client:
        recorded, replayed = round_trip(log_in)
    assert recorded == replayed
    assert_absent(tape, issued[0], issued[1].rpartition(".")[2])


@pytest.mark.parametrize("field", ["id_token", "pass_slip"])
@pytest.mark.parametrize("algorithm", MAKERS)
def test_a_token_verifies_on_replay_exactly_where_it_did_when_recorded(world, tape, round_trip, algorithm, field):
    key, other = MAKERS[algorithm](), MAKERS[algorithm]()
    tokens = [jwt.encode({"sub": "ann", "role": "clerk"}, one, algorithm, {"kid": "one"}) for one in (key, other)]
    world.route("/tokens")(lambda exchange: exchange.reply([{field: token} for token in tokens]))

    def checked(token, by):
        try:
            return jwt.get_unverified_header(token), jwt.decode(token, public(by), [algorithm])
        except jwt.InvalidSignatureError:
            return "forged"

    def agent():
        real, forged = (one[field] for one in httpx.get(f"{world.url}/tokens").json())
        promoted = jwt.encode({"sub": "ann", "role": "boss"}, other, algorithm, {"kid": "one"})
        altered = promoted.rpartition(".")[0] + real[real.rindex(".") :]
        verdicts = [checked(real, other), checked(real, key), checked(forged, key), checked(altered, key)]
        return verdicts, httpx.get(world.url, headers={"Authorization": f"Bearer {real}"}).text

    recorded, replayed = round_trip(agent)
    assert [one == "forged" for one in recorded[0]] == [True, False, True, True]
    assert replayed == recorded
    assert_absent(tape, *(token.rpartition(".")[2] for token in tokens))


def test_a_token_verifies_under_cryptographys_hmac(world, round_trip):
    key = secrets.token_hex(32)
    world.route("/token")(lambda exchange: exchange.reply({"id_token": jwt.encode({"sub": "ann"}, key)}))

    def agent():
        unsigned, _, signature = httpx.get(f"{world.url}/token").json()["id_token"].rpartition(".")
        right, wrong = (HMAC(one.encode(), SHA256()) for one in (key, key[::-1]))
        right.update(unsigned.encode()), wrong.update(unsigned.encode())
        right.verify(base64.urlsafe_b64decode(signature + "="))
        with pytest.raises(InvalidSignature):
            wrong.verify(base64.urlsafe_b64decode(signature + "="))

    round_trip(agent)
    agent()  # the class works as before once its patches are gone


def test_a_token_from_a_variable_or_a_tool_keeps_its_claims_but_no_credential(tape, record, replay, monkeypatch):
    inner = secrets.token_hex(16)
    monkeypatch.setenv("SHOP_TOKEN", jwt.encode({"sub": "ann", "refresh_token": inner}, secrets.token_hex(32)))

    @sp.tool
    def log_in():
        return {"access_token": jwt.encode({"sub": "bob"}, secrets.token_hex(32))}

    def claims():
        tokens = os.environ["SHOP_TOKEN"], log_in()["access_token"]
        return [jwt.decode(token, options={"verify_signature": False}) for token in tokens]

    record(claims)
    monkeypatch.delenv("SHOP_TOKEN")
    ann, bob = replay(claims)
    assert (ann["sub"], bob) == ("ann", {"sub": "bob"})
    assert ann["refresh_token"].startswith("__secret_")
    assert "SHOP_TOKEN" not in os.environ
