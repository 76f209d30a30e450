"""TLS, proxies, HTTP/2 and Unix sockets."""

import base64
import socket
import tempfile

import pytest

import softprobe_otel as sp
from support.clients import HTTPX, Aiohttp, HttpClient, Httpx2, Requests, Urllib, all_but
from support.programs import tape_bytes
from support.servers import Http2World, Proxy, UnixWorld, refusing_url, server_tls
from support.world import World

PASSWORD = "made-up-proxy-password-1"


def with_password(url):
    return url.replace("//", f"//agent:{PASSWORD}@")


def assert_no_password(tape):
    for spelling in (PASSWORD.encode(), base64.b64encode(f"agent:{PASSWORD}".encode())):
        assert spelling not in tape_bytes(tape)


def header_names(exchange):
    exchange.reply(sorted(name.lower() for name in exchange.headers))


def test_tls(client, agree):
    with World(server_tls()) as secure:
        secure.routes["/"] = lambda exchange: exchange.stream([exchange.body, b" and more"])
        _, seen = agree(lambda: client.fetch(secure.url + "/", "POST", body=b"private"), secure)
    assert seen.body == b"private and more"


@pytest.mark.parametrize("tls", [False, True], ids=["forwarding", "CONNECT"])
def test_a_proxy_carries_the_recording_and_is_no_part_of_the_tape(kind, agree, tape, tls):
    def through_proxy():
        with kind(proxy=with_password(proxy.url)) as client:
            return [client.fetch(far.url + "/", "POST", headers={"Content-Type": "a/b"}, body=b"x") for _ in range(2)]

    with World(server_tls() if tls else None) as far, Proxy(far) as proxy:
        far.routes["/"] = header_names
        recorded, _ = agree(through_proxy, far, proxy)
        assert {request.split()[0] for request in proxy.requests} == {"CONNECT" if tls else "POST"}
        assert all(proxy.passwords) or kind is HttpClient
        assert recorded[0].status == 200
        assert b"proxy-authorization" not in recorded[0].body
        with kind() as direct, far.unreached(), sp.episode(tape, mode="replay"):
            seen = direct.fetch(far.url + "/", "POST", headers={"Content-Type": "a/b"}, body=b"x")
    assert seen.body == recorded[0].body
    assert_no_password(tape)


def test_a_live_call_on_replay_goes_through_the_tunnel(kind, tape):
    with World(server_tls()) as far, Proxy(far) as proxy:
        with kind() as direct, sp.episode(tape, mode="record"):
            direct.fetch(far.url + "/taped")
        with kind(proxy=with_password(proxy.url)) as client, sp.episode(tape, mode="replay", live=["http:*/live"]):
            assert [client.fetch(far.url + path).status for path in ("/taped", "/live")] == [200, 200]
        assert far.requests == ["GET /taped", "GET /live"]
        assert len(proxy.requests) == 1


def test_a_proxy_that_refuses_or_is_down(kind, agree, tape):
    def through(url):
        with kind(proxy=with_password(url)) as client:
            return client.fetch(far.url + "/")

    with World(server_tls()) as far, Proxy(far, refuses=True) as proxy, refusing_url() as down:
        _, (refused, unreachable) = agree(lambda: (through(proxy.url), through(down)), far, proxy)
    assert "407" in refused.error
    assert unreachable.error_type
    assert_no_password(tape)


@pytest.mark.parametrize("kind", HTTPX)
def test_http2(kind, agree):
    def visit():
        with kind(http2=True) as client:
            return client.fetch(far.url + "/", "POST", body=iter([b"up", b"load"])), client.fetch(far.url + "/reset")

    with Http2World() as far:
        _, (whole, reset) = agree(visit, far)
    assert (whole.version, whole.chunks, whole.header("x-tag")) == ("HTTP/2", [b"one ", b"two ", b"upload"], ["a", "b"])
    assert reset.error_type


@pytest.mark.parametrize("kind", [Requests, Urllib, Aiohttp])
def test_an_http2_tape_replays_over_http1_and_a_reset_stream_is_not_taken_for_whole(client, tape):
    with Http2World() as far:
        with Httpx2(http2=True) as modern, sp.episode(tape, mode="record"):
            modern.fetch(far.url + "/")
            modern.fetch(far.url + "/reset")
        with far.unreached(), sp.episode(tape, mode="replay"):
            whole, reset = client.fetch(far.url + "/"), client.fetch(far.url + "/reset")
    assert (whole.body, whole.error_type) == (b"one two three", None)
    assert reset.error_type


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="no Unix sockets")
@pytest.mark.parametrize("kind", all_but(Requests, Urllib))
def test_a_unix_socket(kind, agree):
    def visit():
        with kind(unix=local.path) as client:
            return client.fetch(local.url + "/containers")

    with tempfile.TemporaryDirectory() as folder, UnixWorld(folder + "/s") as local:  # its path must be short
        local.routes["/containers"] = lambda exchange: exchange.reply(["web"])
        _, seen = agree(visit, local)
    assert seen.body == b'["web"]'


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="no Unix sockets")
@pytest.mark.parametrize("kind", all_but(Requests, Urllib, HttpClient))
def test_two_unix_sockets_with_one_url_keep_their_answers_in_any_order(kind, tape):
    def visit(server):
        with kind(unix=server.path) as client:
            return client.fetch("http://docker/containers").body

    with tempfile.TemporaryDirectory() as folder, UnixWorld(folder + "/a") as one, UnixWorld(folder + "/b") as other:
        with sp.episode(tape):
            recorded = [visit(one), visit(other)]
        with one.unreached(), other.unreached(), sp.episode(tape):
            assert [visit(other), visit(one)] == recorded[::-1] != recorded
