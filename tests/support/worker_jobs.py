"""Work for other processes, which import it by name."""

import os
import urllib.request

import softprobe_otel as sp


@sp.tool("draw")
def draw(url, label):
    with urllib.request.urlopen(f"{url}/{label}") as response:
        return response.read().decode()


def draw_into(results, url, label):
    try:
        results.put(draw(url, label))
    except sp.ReplayMissError as error:
        results.put(error.diagnostic.reason)


def draw_on_request(take, give, url):
    while (label := take()) is not None:
        try:
            give(draw(url, label))
        except sp.ReplayMissError as error:
            give(error.diagnostic.operation)


def pass_on(take, give):
    while (label := take()) is not None:
        give(label)
    give(None)


def draw_at_start(url):
    os.environ["DRAWN_AT_START"] = draw(url, "start")


def drawn_at_start():
    return os.environ["DRAWN_AT_START"]


@sp.tool("count")
def count():
    yield from (os.urandom(4).hex() for _ in range(3))


_left_open = []


def leave_a_stream_open(results):
    _left_open.append(stream := count())
    results.put(next(stream))


def episode_id():
    try:
        return sp.get_episode_context().episode_id
    except sp.UsageError:
        return None
