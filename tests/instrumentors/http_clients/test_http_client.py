"""What only http.client and the libraries on it can do."""

import contextlib
import http.client
import socket
import urllib.error
import urllib.request
import xmlrpc.client

import pytest
import requests

import softprobe_otel as sp
from support.servers import CHUNKED, Stall, refusing_url

pytestmark = pytest.mark.interpreter


def connection(url, kind=http.client.HTTPConnection):
    return contextlib.closing(kind(url.removeprefix("http://")))


class OwnSocket(http.client.HTTPConnection):
    """As httplib2's, it connects with no help from its base."""

    def connect(self):
        self.sock = socket.create_connection((self.host, self.port))


@pytest.mark.parametrize("kind", [http.client.HTTPConnection, OwnSocket])
def test_a_request_made_step_by_step(world, agree, kind):
    world.routes["/"] = lambda exchange: exchange.reply(exchange.body.upper())

    def by_hand():
        with connection(world.url, kind) as server:
            server.connect()
            server.sock.settimeout(30)
            answers = []
            for _ in range(2):
                server.putrequest("POST", "/")
                server.putheader("Content-Length", 11)
                server.endheaders(b"one")
                server.send(bytearray(b" two"))
                server.send([b" a", b"nd"])
                answers.append(server.getresponse().read())
            return answers

    assert agree(by_hand)[1] == [b"ONE TWO AND"] * 2


def test_connecting_succeeds_and_fails_as_it_did(world, agree, tape):
    def reachable(url):
        with connection(url) as server:
            try:
                server.connect()
            except ConnectionRefusedError:
                return False
            server.request("GET", "/")  # so that the server has counted this connection
            return server.getresponse().status == 200

    with refusing_url() as down:
        assert agree(lambda: [reachable(world.url), reachable(down)])[1] == [True, False]
    with refusing_url() as unknown, pytest.raises(sp.ReplayMissError, match="CONNECT"), sp.episode(tape, mode="replay"):
        reachable(unknown)


def test_using_the_socket_itself_is_a_miss(world, tape):
    with sp.episode(tape, mode="record"), connection(world.url) as server:
        server.request("GET", "/")
        server.getresponse().read()
    missing = pytest.raises(sp.ReplayMissError, match="socket of an HTTP connection")
    with world.unreached(), missing, sp.episode(tape, mode="replay"), connection(world.url) as server:
        server.connect()
        server.sock.sendall(b"DELETE / HTTP/1.0\r\n\r\n")


def test_a_request_whose_answer_is_never_read(world, round_trip):
    def ping():
        with connection(world.url) as server:
            server.request("POST", "/ping", b"hello")

    with Stall() as stall:
        world.routes["/ping"] = stall
        waits = iter([lambda: stall.reached.acquire(timeout=60), lambda: True])
        assert round_trip(lambda: ping() or next(waits)()) == (True, True)


def test_the_next_response_waits_until_the_last_is_read(world, agree):
    world.routes["/"] = lambda exchange: exchange.reply(exchange.path)

    def pipelined():
        with connection(world.url) as server:
            server.request("GET", "/?1")
            first = server.getresponse()
            first.peek()  # or its buffer could swallow the next response too
            server.request("GET", "/?2")
            with pytest.raises(http.client.ResponseNotReady):
                server.getresponse()
            return first.read(), server.getresponse().read()

    assert agree(pipelined)[1] == (b"/?1", b"/?2")


def test_lines_of_a_stream_up_to_a_timeout(world, round_trip):
    def listen():
        lines = []
        with pytest.raises(TimeoutError), urllib.request.urlopen(world.url + "/", timeout=0.3) as reply:
            lines.extend(reply)
        return lines

    with Stall(CHUNKED + b"7\r\none\ntwo\r\n4\r\n\nend\r\n") as world.routes["/"]:
        recorded, replayed = round_trip(listen)
    assert replayed == recorded


def test_peeking(world, agree):
    world.routes["/"] = lambda exchange: exchange.stream([b"<html>", b"rest"])

    def sniff():
        with urllib.request.urlopen(world.url + "/") as left, urllib.request.urlopen(world.url + "/") as read:
            return left.peek()[:1], read.peek()[:1], read.read(2), read.peek()[:1], read.read()

    assert agree(sniff)[1] == (b"<", b"<", b"<h", b"t", b"tml>rest")


class Answering(urllib.request.HTTPBasicAuthHandler):
    def http_error_401(self, request, challenge, *args):
        with challenge:  # which urllib would leave open
            return super().http_error_401(request, challenge, *args)


def test_urllib_answers_a_challenge_and_raises_for_a_status(world, agree):
    @world.route("/")
    def guarded(exchange):
        if exchange.headers.get("Authorization"):
            exchange.reply("not here", 404)
        else:
            exchange.reply("", 401, [("WWW-Authenticate", 'Basic realm="shop"')])

    def visit():
        handler = Answering()
        handler.add_password("shop", world.url, "agent", "made-up-password-1")
        with pytest.raises(urllib.error.HTTPError) as raised:
            urllib.request.build_opener(handler).open(world.url + "/")
        with raised.value as error:
            return error.code, error.read()

    assert agree(visit)[1] == (404, b"not here")


def test_xmlrpc(world, agree):
    @world.route("/RPC2")
    def add(exchange):
        exchange.reply(xmlrpc.client.dumps((sum(xmlrpc.client.loads(exchange.body)[0]),), methodresponse=True))

    def call():
        with xmlrpc.client.ServerProxy(world.url) as server:
            return server.add(1, 2), server.add(3, 4)

    assert agree(call)[1] == (3, 7)


def test_requests_is_taped_beneath_when_only_this_instrumentor_is_on(world, tape):
    results = []
    with requests.Session() as session:
        for mode in ("record", "replay"):
            with sp.episode(tape, mode=mode, instrument=["http.client"]):
                results.append([session.post(world.url, data=b"x").text for _ in range(2)])
    assert results[0] == results[1]
    assert len(world.requests) == 2
