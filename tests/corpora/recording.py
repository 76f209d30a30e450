"""Takes samples through a real recording and replay, and says which leaked or were changed."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import httpx

import softprobe_otel as sp
from softprobe_otel.episodes.instrumentation import instrumented
from support.world import World

PIECE = 8  # this many characters of a credential in a row count as a leak
_INSTRUMENTORS = ["files", "httpx"]


@contextlib.contextmanager
def recorder():
    """Yield a Recorder that works in a temporary folder, with a loopback server."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        World() as world,
        instrumented(_INSTRUMENTORS),
        httpx.Client(base_url=world.url, trust_env=False) as client,
    ):
        yield Recorder(world, client, Path(folder))


class Recorder:
    """Records each sample on a tape of its own, so that nothing is known from another."""

    def __init__(self, world, client, folder):
        self._world, self._client, self._folder = world, client, folder
        self.tape = folder / "tapes" / "sample.tape"

    def leaks(self, sample):
        """Return whether a piece of one of the sample's credentials is on its tape."""
        self.record(sample)
        tape = sp.load_tape(self.tape)
        stored = [path.read_bytes() for path in self.tape.parent.rglob("*") if path.is_file()]
        stored += [tape.store.read(payload) for entry in tape.entries for payload in entry.payloads()]
        text = b"\n".join(stored).decode("latin-1")
        text += unquote(text)
        starts = ((one, start) for one in sample.credentials for start in range(max(len(one) - PIECE, 0) + 1))
        return any(one[start : start + PIECE] in text for one, start in starts)

    def changes(self, sample):
        """Return whether the replay gives the program anything else than the recording did."""
        recorded = self.record(sample)
        try:
            with self._world.unreached():
                return self._run(sample, "replay") != recorded
        except sp.ReplayMissError:
            return True

    def record(self, sample):
        """Record the sample at `self.tape`, and return what the program saw."""
        shutil.rmtree(self.tape.parent, ignore_errors=True)
        self.tape.parent.mkdir()
        if sample.route != "file":
            return self._run(sample, "record")
        file = self._path(sample)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(sample.text + "\n", encoding="utf-8")
        try:
            return self._run(sample, "record")
        finally:
            file.unlink()  # so that the replay has only the tape

    def _run(self, sample, mode):
        self._client.cookies.clear()
        variables = dict([sample.text.split("=", 1)]) if sample.route == "variable" else {}
        with mock.patch.dict(os.environ, variables), sp.episode(self.tape, mode=mode, instrument=_INSTRUMENTORS):
            return getattr(self, f"_by_{sample.route}")(sample)

    def _path(self, sample):
        return self._folder / (sample.argument or "notes.txt")

    def _by_file(self, sample):
        return self._path(sample).read_text(encoding="utf-8")

    def _by_tool(self, sample):
        return _tool([], _parsed(sample.text))

    def _by_arguments(self, sample):
        return _tool([json.loads(sample.text)], json.loads(sample.text))

    def _by_variable(self, sample):
        return _tool([], f"It is {sample.text.partition('=')[2]} now.")

    def _by_response(self, sample):
        kind = "text/plain; charset=utf-8" if isinstance(_parsed(sample.text), str) else "application/json"
        return self._request("/", sample.text, [("Content-Type", kind)]).text

    def _by_prompt(self, sample):
        message = {"role": "user", "content": sample.text}
        return self._request("/chat", {"echo": message}, method="POST", json={"messages": [message]}).text

    def _by_url(self, sample):
        return self._request(sample.text, f"Nothing at {sample.text}").text

    def _by_form(self, sample):
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        return self._request("/", _echo(sample), method="POST", content=sample.text, headers=headers).text

    def _by_headers(self, sample):
        return self._request("/", _echo(sample), headers=[sample.text.split(": ", 1)]).text

    def _by_issued(self, sample):
        name, value = sample.text.split(": ", 1)
        response = self._request("/", _echo(sample), [(name, value)])
        return response.headers.get(name), response.text

    def _request(self, url, body, response_headers=(), method="GET", **options):
        self._world.routes = {urlsplit(url).path: lambda exchange: exchange.reply(body, headers=response_headers)}
        return self._client.request(method, url, **options)


def _tool(arguments, answer):
    return sp.wrap_tool_call(operation="look_up", args=arguments, fn=lambda: answer)


def _parsed(text):
    try:
        return json.loads(text) if text.startswith(("{", "[")) else text
    except ValueError:
        return text


def _echo(sample):
    """Return a sentence with the sample's values, and without their names."""
    pairs = sample.text.split(": ", 1)[-1].replace("&", "; ").split("; ")
    return f"It is {' and '.join(sample.credentials or [pair.split('=')[-1] for pair in pairs])} now."
