"""What the program reads from `sys.stdin`. A replay that is given no input of its own gets the recorded one."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any

import wrapt

from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.context import unobserved
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.observer import Observer
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.forks import renew_in_forked_children
from softprobe_otel.lazy import lazy_pattern
from softprobe_otel.readings.strands import owning_episode
from softprobe_otel.tape.format import Category

_TEXT, _BYTES = "stdin", "stdin.buffer"
_MOST_HELD = 4 << 20
_READS_PASSWORD = lazy_pattern(r"--(pass\w*|token)-stdin|--with-token")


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


class _Stream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    _self_operation: str

    def _self_read(self, method: str, *args: Any) -> Any:
        # Libraries read nothing in order to learn whether a stream gives text.
        if (method == "read" and args == (0,)) or (episode := owning_episode()) is None or not episode.has_tape:
            return getattr(self.__wrapped__, method)(*args)
        return episode.state(_Inputs).of(self._self_operation, self.__wrapped__).read(method, args)

    def read(self, *size: Any) -> Any:
        return self._self_read("read", *size)

    def readline(self, *size: Any) -> Any:
        return self._self_read("readline", *size)

    def readlines(self, *hint: Any) -> Any:
        return self._self_read("readlines", *hint)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    def __enter__(self) -> Any:
        self.__wrapped__.__enter__()
        return self


class _Bytes(_Stream):
    _self_operation = _BYTES

    def read1(self, *size: Any) -> Any:
        return self._self_read("read1", *size)


class _Text(_Stream):
    _self_operation = _TEXT

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self._self_buffer = _Bytes(real.buffer)

    @property
    def buffer(self) -> Any:
        return self._self_buffer if self.__wrapped__.buffer is not None else None


class _Inputs:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._inputs: dict[str, _Input] = {}

    def of(self, operation: str, real: IO[Any]) -> _Input:
        if operation not in self._inputs:
            self._inputs[operation] = _Input(self._episode, operation, real)
        return self._inputs[operation]


class _Input(Observer):
    """It is taped in stretches, each before the next call ends, so that a line does not cost an entry."""

    def __init__(self, episode: Episode, operation: str, real: IO[Any]) -> None:
        self._episode, self._operation, self._site = episode, operation, call_site()
        self._source = real
        self._on_tape = self._recorded() if episode.mode == "replay" else None
        # `input()` is always served, and so takes no line from a real stream.
        self._is_served = self._on_tape is not None and (
            real.isatty() or any(entry.operation == "input" for entry in episode.tape.entries)
        )
        self._is_decided = self._is_served or self._on_tape is None
        self.renew_after_fork()
        renew_in_forked_children(self)
        if episode.gate.recorder:
            episode.gate.observers.append(self)
            episode.at_end.callback(self._flush)

    def renew_after_fork(self) -> None:
        self._held: list[bytes] = []
        self._size = 0
        self._lock = threading.RLock()

    def _call(self) -> tuple[Call, bytes]:
        call = Call(Category.USER_TURN, self._operation, {}, self._site)
        return call, self._episode.gate.canonicalise(call)

    def _recorded(self) -> IO[Any] | None:
        episode, gate = self._episode, self._episode.gate
        places = gate.index.places(gate.key(*self._call()))
        if not places:
            return None
        entries = [episode.tape.entries[place] for place in places if episode.ledger.claim(place)]
        served = (Served(episode, entry) for entry in entries)
        data = b"".join(one.read(one.response.body) for one in served)
        return io.BytesIO(data) if self._operation == _BYTES else io.StringIO(data.decode(errors="surrogateescape"))

    def read(self, method: str, args: tuple[Any, ...]) -> Any:
        result = None if self._is_served else getattr(self._source, method)(*args)
        if not self._is_decided:
            self._is_served, self._is_decided = not result, True
        if self._is_served:
            result = getattr(self._on_tape, method)(*args)
        if self._episode.gate.recorder and result is not None:
            for piece in (result or [b""]) if isinstance(result, list) else [result]:
                self._held.append(piece.encode(errors="surrogateescape") if isinstance(piece, str) else piece)
                self._size += len(piece)
            if self._size > _MOST_HELD:
                self._flush()
        return result

    def finishing(self, live: Live, answer: Answer | None) -> None:
        if self._held and live.call.operation != self._operation:
            self._flush()

    def _flush(self) -> None:
        with self._lock, unobserved():
            pieces, self._size = self._held[:], 0
            del self._held[: len(pieces)]
            if pieces:
                data = b"".join(pieces)
                if any(map(_READS_PASSWORD.fullmatch, sys.argv)):
                    data = self._episode.gate.secrets.typed(data.decode(errors="replace").rstrip()).encode() + b"\n"
                self._episode.gate.begin(*self._call()).finish(Answer("bytes", data))
