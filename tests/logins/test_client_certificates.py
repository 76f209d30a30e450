import ssl
from pathlib import Path

import httpx
import pytest
import requests

import softprobe_otel as sp
from support import clients
from support.leaks import assert_absent
from support.world import World


@pytest.fixture
def bank():
    """Asks for a client certificate, and answers with its serial number."""
    authority, context = clients.authority(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_OPTIONAL
    authority.cert_pem.write_to_path("ca.crt")
    with World(context) as server:
        server.route("/")(lambda it: it.reply((it.connection.getpeercert() or {}).get("serialNumber", "nobody")))
        yield server


def issue(who, name=None):
    issued = clients.authority().issue_cert(f"{name or who}@shop.example")
    issued.cert_chain_pems[0].write_to_path(f"{who}.crt")
    issued.private_key_pem.write_to_path(f"{who}.key")


def context_of(who):
    context = ssl.create_default_context(cafile="ca.crt")
    if who != "nobody":
        context.load_cert_chain(f"{who}.crt", f"{who}.key")
    return context


def ask(kind, bank, context):
    client = kind.__new__(kind)
    start, client.start = client.start, lambda: None
    client.__init__()
    client.tls = context
    start()
    with client:
        return client.fetch(f"{bank.url}/").body


def remove_files():
    for path in Path().iterdir():
        path.unlink()


@pytest.mark.parametrize("kind", clients.ALL)
def test_each_holder_gets_its_own_answer_with_no_files(bank, tape, record, replay, kind):
    issue("ann"), issue("bob")
    key = Path("ann.key").read_text().splitlines()[1]
    recorded = record(lambda: {who: ask(kind, bank, context_of(who)) for who in ("ann", "bob", "nobody")})
    assert len(set(recorded.values())) == 3
    remove_files()
    assert replay(lambda: {who: ask(kind, bank, context_of(who)) for who in ("nobody", "bob", "ann")}, bank) == recorded
    assert_absent(tape, key)


def test_contexts_that_are_older_than_the_episode_are_told_apart_even_under_one_name(bank, record, replay):
    issue("ann", "robot"), issue("bob", "robot")
    contexts = {who: context_of(who) for who in ("ann", "bob")}
    recorded = record(lambda: {who: ask(clients.Httpx, bank, contexts[who]) for who in ("ann", "bob")})
    assert replay(lambda: {who: ask(clients.Httpx, bank, contexts[who]) for who in ("bob", "ann")}, bank) == recorded


def test_a_renewed_certificate_replays_and_another_holders_does_not(bank, record, replay):
    def agent():
        return requests.get(bank.url, cert=("ann.crt", "ann.key"), verify="ca.crt").text

    issue("ann")
    recorded = record(agent)
    issue("ann")
    assert replay(agent, bank) == recorded
    issue("ann", "eve")
    with pytest.raises(sp.ReplayMissError, match="tls-client-certificate"):
        replay(agent, bank)
    remove_files()
    assert replay(agent, bank) == recorded


def test_a_call_does_not_go_live_without_its_key(bank, record, replay):
    def agent():
        return httpx.get(bank.url, verify=context_of("ann"))

    issue("ann")
    record(agent)
    Path("ann.key").unlink()
    with pytest.raises(sp.ReplayMissError, match="key_of_ann"):
        replay(agent, bank, live="http:*")
