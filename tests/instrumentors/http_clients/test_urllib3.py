"""What only urllib3 and requests can do."""

import contextlib
import io
import itertools

import pytest
import requests
import urllib3

from support.servers import raw


def in_turn(*routes):
    turns = itertools.cycle(routes)

    def route(exchange):
        next(turns)(exchange)

    return route


def test_retries_rewind_a_file_and_keep_their_history(world, agree):
    world.routes["/"] = in_turn(raw(b""), lambda e: e.reply("busy", 503), lambda e: e.reply(e.body))

    def upload():
        with urllib3.PoolManager(retries=urllib3.Retry(3, status_forcelist=[503])) as pools:
            reply = pools.request("PUT", world.url + "/", body=io.BytesIO(b"rows"))
            return reply.data, [(repr(attempt.error), attempt.status) for attempt in reply.retries.history]

    data, history = agree(upload)[1]
    assert (data, [status for _, status in history]) == (b"rows", [None, 503])


def test_a_pool_of_one_gets_its_connection_back(world, agree):
    world.routes["/"] = lambda exchange: exchange.stream([b"one", b"two"])

    def visit():
        with urllib3.HTTPConnectionPool(*world.server_address, maxsize=1, block=True) as pool:
            replies = (pool.request("GET", "/", preload_content=loads, pool_timeout=5) for loads in (True, False, True))
            return [reply.data for reply in replies]

    assert agree(visit)[1] == [b"onetwo"] * 3


def test_a_preloaded_body_that_is_cut_off_is_retried(world, agree):
    world.routes["/"] = in_turn(raw(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut"), lambda e: e.reply("whole"))

    def visit():
        with urllib3.PoolManager() as pools:
            return pools.request("GET", world.url + "/").data

    assert agree(visit)[1] == b"whole"


def test_digest_authentication_with_its_random_nonce(world, round_trip):
    @world.route("/")
    def guarded(exchange):
        challenge = [("WWW-Authenticate", 'Digest realm="shop", nonce="abc", qop="auth"')]
        exchange.reply("in") if exchange.headers.get("Authorization") else exchange.reply("", 401, challenge)

    def visit():
        reply = requests.get(world.url, auth=requests.auth.HTTPDigestAuth("agent", "made-up-password-1"))
        return reply.text, [hop.status_code for hop in reply.history]

    assert round_trip(visit) == (("in", [401]),) * 2


@pytest.mark.parametrize("body", [5, [5]])
def test_a_body_that_cannot_be_sent_is_refused_in_the_client_s_own_words(world, round_trip, body):
    def send():
        with urllib3.PoolManager() as pools, pytest.raises(TypeError) as raised:
            pools.request("POST", world.url, body=body)
        return str(raised.value)

    plain = send()
    world.unreached = contextlib.nullcontext  # the server may notice the recording's half a request at any time
    assert round_trip(send) == (plain, plain)


def test_botocore_may_set_a_timeout_on_a_body_s_socket(world, round_trip):
    from botocore.response import StreamingBody

    def fetch():
        with urllib3.PoolManager() as pool:
            body = StreamingBody(pool.request("GET", world.url, preload_content=False), None)
            body.set_socket_timeout(60)
            return body.read()

    recorded, replayed = round_trip(fetch)
    assert replayed == recorded != b""
