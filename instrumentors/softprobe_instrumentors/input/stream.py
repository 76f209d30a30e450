"""What the program reads from `sys.stdin`. A replay that is given no input of its own gets the recorded one."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

from softprobe_otel._util import renew_in_forked_children
from softprobe_otel.episodes import OwnEntries
from softprobe_otel.instrumentor import Answer, Call, Category, Episode, call_site
from softprobe_otel.readings import owning_episode
from softprobe_otel.runs import stdin_identity

_TEXT, _BYTES = "stdin", "stdin.buffer"
_MOST_HELD = 4 << 20
_WITHHELD = "withheld"
_LONGEST_KEY = 4 << 10
# One word, with a letter, that is long or has a digit; not JSON, a URL or a path.
_MAY_BE_SECRET = re.compile(r"(?![\[{\"]|\w+://|[.~]*/)(?=.*[A-Za-z])(?:[!-~]{20,}|(?=.*\d)[!-~]{6,})")
_READS_PASSWORD = re.compile(r"--(pass\w*|token)-stdin|--with-token")


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """A stream that the program or a test has put there is part of the program."""
    real = sys.stdin
    if real is not sys.__stdin__ or type(real) is not io.TextIOWrapper:
        yield
        return
    stand_in = _Text(real)
    vars(sys).update(stdin=stand_in, __stdin__=stand_in)
    try:
        yield
    finally:
        vars(sys).update({name: real for name in ("stdin", "__stdin__") if getattr(sys, name) is stand_in})


class _Stream:
    """Unlike a general proxy it has no `__len__` or `__getitem__`, by which libraries tell a file from other things."""

    def __init__(self, real: Any, operation: str) -> None:
        self._real = real
        self._input_of = functools.partial(_input_of, operation, real)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def __repr__(self) -> str:
        return repr(self._real)

    def _read(self, method: str, args: tuple[Any, ...]) -> Any:
        if (episode := owning_episode()) is None or (taped := episode.state(self._input_of)) is None:
            return getattr(self._real, method)(*args)
        return taped.read(method, args)

    def read(self, *size: Any) -> Any:
        return self._read("read", size)

    def readline(self, *size: Any) -> Any:
        return self._read("readline", size)

    def readlines(self, *hint: Any) -> Any:
        return self._read("readlines", hint)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        if line := self._read("readline", ()):
            return line
        raise StopIteration

    def __enter__(self) -> Any:
        self._real.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._real.__exit__(*error)


class _Bytes(_Stream):
    def read1(self, *size: Any) -> Any:
        return self._read("read1", size)

    def peek(self, *size: Any) -> Any:
        return self._read("peek", size)

    def readinto(self, buffer: Any) -> int | None:
        return self._fill("read", buffer)

    def readinto1(self, buffer: Any) -> int | None:
        return self._fill("read1", buffer)

    def _fill(self, method: str, buffer: Any) -> int | None:
        with memoryview(buffer).cast("B") as view:
            if (data := self._read(method, (len(view),))) is None:
                return None
            view[: len(data)] = data
            return len(data)


class _Text(_Stream):
    def __init__(self, real: Any) -> None:
        super().__init__(real, _TEXT)
        self._buffer = _Bytes(real.buffer, _BYTES)

    @property
    def buffer(self) -> Any:
        return self._buffer if self._real.buffer is not None else None


def _input_of(operation: str, real: IO[Any], episode: Episode) -> _Input | None:
    """A pipe from another process of the run is part of the program, and is filled again on replay."""
    return _Input(episode, operation, real) if episode.has_tape and episode.plan.stdin == stdin_identity() else None


class _Input:
    """It is taped in stretches, each before the next call ends, so that a line does not cost an entry."""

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
