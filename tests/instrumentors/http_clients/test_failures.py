"""A failure replays as the exception that the client raised, and across clients as the one that it would have."""

import itertools
import socket
import struct

import pytest

import softprobe_otel as sp
from support.clients import ALL, Aiohttp, HttpClient, Httpx2, Requests
from support.servers import CHUNKED, Stall, raw, refusing_url, server_tls
from support.world import World

BROKEN = {
    "dropped": b"",
    "not HTTP": b"SSH-2.0-server\r\n\r\n",
    "short of its length": b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nthe start",
    "cut between chunks": CHUNKED + b"9\r\nthe start\r\n",
    "cut in a chunk": CHUNKED + b"3\r\nthe\r\n20\r\n start",
}


@pytest.mark.parametrize("how", BROKEN)
def test_a_broken_response(client, world, agree, how):
    world.routes["/"] = raw(BROKEN[how])
    _, seen = agree(lambda: client.fetch(world.url + "/", "POST"))
    assert seen.error_type


def test_a_reset_in_mid_body(client, world, agree):
    connections = []

    @world.route("/")
    def reset(exchange):
        exchange.close_connection = True
        connections.append(own := exchange.connection.dup())
        own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        own.sendall(CHUNKED + b"3\r\none\r\n")

    world.shutdown_request = world.close_request  # a shutdown would end the stream in order
    _, seen = agree(lambda: client.fetch(world.url + "/", each=lambda _: connections and connections.pop().close()))
    assert seen.status == 200
    assert seen.error_type


@pytest.mark.parametrize("body", [lambda: b"whole", lambda: iter([b"one ", b"shot"])], ids=["bytes", "generator"])
def test_a_refused_connection(client, agree, body):
    with refusing_url() as url:
        _, seen = agree(lambda: client.fetch(url + "/", "POST", body=body()))
    assert seen.error_type


def test_a_retry_finds_the_one_shot_body_that_a_failed_attempt_left(client, world, round_trip):
    def upload():
        body = iter([b"one ", b"shot"])
        return client.fetch(url + "/", "POST", body=body), client.fetch(world.url + "/", "POST", body=body)

    with refusing_url() as url:
        recorded, replayed = round_trip(upload)
    assert replayed == recorded
    assert b"one shot" in replayed[1].body


@pytest.mark.parametrize("first", [b"", CHUNKED + b"3\r\none\r\n"], ids=["before the head", "in the body"])
def test_a_timeout_replays_without_the_wait(client, world, tape, first):
    with Stall(first) as stall:
        world.routes["/"] = stall
        with sp.episode(tape, mode="record"):
            recorded = client.fetch(world.url + "/", timeout=0.3)
        assert stall.reached.acquire(timeout=60)
        with world.unreached(), sp.episode(tape, mode="replay", strict=True):
            assert client.fetch(world.url + "/", timeout=600) == recorded
    assert "time" in f"{recorded.error_type} {recorded.error}".lower()


def test_an_untrusted_certificate(kind, agree):
    with World(server_tls()) as secure, kind(trusting=False) as client:
        _, seen = agree(lambda: client.fetch(secure.url + "/"), secure)
    assert "CERTIFICATE_VERIFY_FAILED" in seen.error


@pytest.mark.slow
def test_a_failure_that_one_client_recorded_is_raised_in_the_terms_of_another(world, tmp_path):
    for how in ("dropped", "short of its length", "cut between chunks"):
        world.routes["/" + how[:3]] = raw(BROKEN[how])

    def failures(kind):
        with kind(trusting=False) as client:
            return [client.fetch(url, "POST").error_type for url in urls]

    with refusing_url() as refusing, World(server_tls()) as secure:
        urls = [refusing + "/", secure.url + "/", *(world.url + path for path in world.routes)]
        live = {kind: failures(kind) for kind in ALL}
        recorders = [Httpx2, Requests, HttpClient, Aiohttp]
        for recorder in recorders:
            with sp.episode(tmp_path / recorder.__name__, mode="record"):
                failures(recorder)
        for recorder, kind in itertools.product(recorders, ALL):
            with world.unreached(), sp.episode(tmp_path / recorder.__name__, mode="replay", strict=True):
                assert failures(kind) == live[kind], (recorder, kind)
