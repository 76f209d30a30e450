"""What the program reads from `sys.stdin`. A replay that is given no input of its own gets the recorded one."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO, Any, cast

from softprobe_otel._util import renew_in_forked_children, set_special_method
from softprobe_otel.episodes import OwnEntries, owning_episode
from softprobe_otel.instrumentor import Answer, Call, Category, Episode, call_site
from softprobe_otel.redaction import PASSWORD_ON_STDIN
from softprobe_otel.runs import stdin_identity

_TEXT, _BYTES = "stdin", "stdin.buffer"
_MOST_HELD = 4 << 20
_WITHHELD = "withheld"
_LONGEST_KEY = 4 << 10
# One word, with a letter, that is long or has a digit; not JSON, a URL or a path.
_MAY_BE_SECRET = re.compile(r"(?![\[{\"]|\w+://|[.~]*/)(?=.*[A-Za-z])(?:[!-~]{20,}|(?=.*\d)[!-~]{6,})")
_READS_PASSWORD = re.compile(PASSWORD_ON_STDIN)
_METHODS = {
    _TEXT: ("read", "readline", "readlines"),
    _BYTES: ("read", "readline", "readlines", "read1", "peek", "readinto", "readinto1"),
}
_NEXT = "_softprobe_next"
_is_real_read = ContextVar("softprobe_real_read", default=False)  # the text stream's own reads of its buffer


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Tape the reads of the real stdin, through attributes on the object itself, so that its type and identity stay.

    A stream that the program or a test has put in its place is part of the program.
    """
    text = sys.stdin
    with contextlib.ExitStack() as undo:
        if text is sys.__stdin__ and type(text) is io.TextIOWrapper and type(text.buffer) is io.BufferedReader:
            for stream, operation in ((text, _TEXT), (text.buffer, _BYTES)):
                undo.enter_context(_next_from_instance(type(stream)))
                reader = _Reader(stream, operation)
                methods = {name: functools.partial(reader.call, name) for name in _METHODS[operation]}
                for name, method in {**methods, _NEXT: reader.next_line}.items():
                    if vars(stream).setdefault(name, method) is method:
                        undo.callback(vars(stream).pop, name, None)
        yield


class _NextFromInstance(property):
    """A `__next__` that an instance can override. Other files pay one attribute lookup for it, all in C."""

    def __call__(self, stream: Any) -> Any:
        return getattr(stream, _NEXT)()


@contextlib.contextmanager
def _next_from_instance(kind: Any) -> Iterator[None]:
    original = vars(kind)["__next__"]
    set_special_method(kind, _NEXT, original)
    set_special_method(kind, "__next__", _NextFromInstance(operator.attrgetter(_NEXT)))
    try:
        yield
    finally:
        set_special_method(kind, "__next__", original)


class _RealStream:
    """Calls a stream's own methods, past our attributes on it and on its buffer."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, method: str, *args: Any) -> Any:
        token = _is_real_read.set(True)
        try:
            return getattr(type(self._stream), method)(self._stream, *args)
        finally:
            _is_real_read.reset(token)


class _Reader:
    """Sends the reads of one stream to the episode that owns them."""

    def __init__(self, stream: Any, operation: str) -> None:
        self._real = _RealStream(stream)
        self._input_of = functools.partial(_input_of, operation, cast("IO[Any]", self._real))

    def call(self, method: str, *args: Any) -> Any:
        """Return the result of one of the stream's reading methods."""
        episode = None if _is_real_read.get() else owning_episode()
        if episode is None or (taped := episode.state(self._input_of)) is None:
            return getattr(self._real, method)(*args)
        if "into" not in method:
            return taped.read(method, args)
        with memoryview(*args).cast("B") as view:
            if (data := taped.read(method.replace("into", ""), (len(view),))) is None:
                return None
            view[: len(data)] = data
            return len(data)

    def next_line(self) -> Any:
        """Return the next line, as iteration does."""
        if line := self.call("readline"):
            return line
        raise StopIteration


def _input_of(operation: str, real: IO[Any], episode: Episode) -> _Input | None:
    """Return the episode's taped input, or None for a pipe from another process of the run, which replays itself."""
    return _Input(episode, operation, real) if episode.has_tape and episode.plan.stdin == stdin_identity() else None


class _Input:
    """One episode's reads of a stream. They are taped in batches, before the next call ends, not an entry a line."""

    def __init__(self, episode: Episode, operation: str, real: IO[Any]) -> None:
        self._episode, self._operation, self._site = episode, operation, call_site()
        self._source = real
        self._is_first = True
        self._is_whole = True  # on the tape
        self._on_tape = self._recorded() if episode.mode == "replay" else None
        # `input()` is always served, and so takes no line from a real stream.
        self._is_served = self._on_tape is not None and (
            real.isatty() or any(entry.operation == "input" for entry in episode.tape.entries)
        )
        self._is_decided = self._is_served or self._on_tape is None
        self.renew_after_fork()
        renew_in_forked_children(self)
        if episode.recorder:
            self._entries = OwnEntries.of(episode)
            self._entries.add_buffer(self._flush_before)
            episode.at_end.callback(self._flush)

    def renew_after_fork(self) -> None:
        self._held: list[Any] = []
        self._size = 0

    def _call(self) -> Call:
        return Call(Category.USER_TURN, self._operation, {}, self._site, piecewise=True)

    def _recorded(self) -> IO[Any] | None:
        gate, call = self._episode.gate, self._call()
        if not (entries := gate.recorded(call)):
            return None
        served = [one for entry in entries if (one := gate.serve_entry(entry, call))]
        self._is_whole = all(one.response.runtime_type != _WITHHELD for one in served)
        data = b"".join(one.read(one.response.body) for one in served)
        if self._operation == _BYTES:
            return io.BufferedReader(io.BytesIO(data))
        return io.StringIO(data.decode(errors="surrogateescape"))

    def read(self, method: str, args: tuple[Any, ...]) -> Any:
        result = None if self._is_served else getattr(self._source, method)(*args)
        if not self._is_decided and args != (0,):
            self._is_served, self._is_decided = not result, True
        if self._is_served:
            if not self._is_whole:
                raise self._lacking()
            result = getattr(self._on_tape, method)(*args)
        if self._episode.recorder and result is not None and method != "peek":
            piece = result if method != "readlines" else ("" if self._operation == _TEXT else b"").join(result)
            self._held.append(piece)
            self._size += len(piece)
            if self._size > _MOST_HELD:
                self._flush()
        return result

    def _lacking(self) -> Exception:
        detail = "the recorded input may have been a key or a password, so it is not on the tape"
        remedies = ["give the replay that input, as the recording was given it"]
        return self._episode.gate.refuse(self._call(), "unsupported", detail, remedies)

    def _flush_before(self, call: Call) -> None:
        # Though nothing is held, another thread may still be writing what this call depends on.
        if (self._held or self._entries.writers) and call.operation != self._operation:
            self._flush()

    def _flush(self) -> None:
        with self._entries.writing():
            pieces, self._size = self._held[:], 0
            del self._held[: len(pieces)]
            if pieces:
                data = (
                    "".join(pieces).encode(errors="surrogateescape") if self._operation == _TEXT else b"".join(pieces)
                )
                self._entries.tape(self._call(), self._as_taped(data))
                self._is_first = False

    def _as_taped(self, data: bytes) -> Answer:
        secrets = self._episode.redactor.secrets
        if any(map(_READS_PASSWORD.fullmatch, sys.argv)):
            return Answer("bytes", secrets.for_typed_password(data.decode(errors="replace").rstrip()).encode() + b"\n")
        word = data.decode(errors="replace").strip() if self._is_first and len(data) <= _LONGEST_KEY else ""
        # It may as well be an order's number, which a placeholder would mangle wherever it stands.
        if _MAY_BE_SECRET.fullmatch(word) and secrets.scrub_text(word) == word:
            return Answer(_WITHHELD, b"")
        return Answer("bytes", data)
