import itertools
import time
from urllib.parse import parse_qs, urlsplit

import pytest


@pytest.fixture
def slow(world):
    """The URL of an answer that takes `seconds`, and is never the same twice. With `pieces`, it is a stream."""
    numbers = itertools.count()

    @world.route("/slow")
    def _(exchange):
        query = {name: values[0] for name, values in parse_qs(urlsplit(exchange.path).query).items()}

        def pieces():
            for _ in range(int(query["pieces"]) or 1):
                time.sleep(float(query["seconds"]))
                yield f"{query['name']}-{next(numbers)};".encode()

        exchange.stream(pieces()) if int(query["pieces"]) else exchange.reply(next(pieces()))

    return lambda name, seconds, pieces=0: f"{world.url}/slow?name={name}&seconds={seconds}&pieces={pieces}"
