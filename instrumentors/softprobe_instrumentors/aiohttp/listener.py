"""Records a response from its bytes, before aiohttp decompresses them."""

from __future__ import annotations

import asyncio
import re
from typing import Any

import aiohttp

from softprobe_instrumentors.aiohttp.errors import note_failure
from softprobe_otel.http import HttpRecording

_END_OF_HEAD = re.compile(rb"\n\r?\n")


class Listener:
    """Records a response by wrapping the protocol's parser, and then the timer that the body's reader waits under."""

    def __init__(self, recording: HttpRecording, request: Any, connection: Any) -> None:
        self._recording = recording
        self.live = recording.live
        self._request = request
        self._protocol = protocol = connection.protocol
        self._parser, protocol._parser = protocol._parser, self
        self._before_body: bytes | None = b""
        self._content: Any = None
        self._wants_more = False
        connection.add_callback(self._released)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> Any:
        """Record bytes from the socket, and pass them to the real parser."""
        if self._before_body is None:
            self._recording.feed_wire(bytes(data))  # first, because the parser tells the program of the end
            return self._parser.feed_data(data)
        parsed = self._parser.feed_data(data)
        rest = self._before_body + data
        for message, content in parsed[0]:
            rest = _END_OF_HEAD.split(rest.lstrip(b"\r\n"), maxsplit=1)[-1]
            if message.code >= 200 or message.code == 101:
                self._begin(message, content, rest)
                return parsed
        self._before_body = rest
        return parsed

    def _begin(self, message: Any, content: Any, first_bytes: bytes) -> None:
        recording, self._before_body = self._recording, None
        recording.begin(message.code, message.reason, "HTTP/{}.{}".format(*message.version), message.raw_headers)
        recording.mark_read()
        recording.feed_wire(first_bytes)
        if not recording.live.is_open:
            return
        if content is aiohttp.EMPTY_PAYLOAD:  # read_until_eof is off
            recording.end()
        else:
            self._content, self._timer, content._timer = content, content._timer, self

    def feed_eof(self) -> Any:
        """Record the end of the connection, and pass it to the real parser."""
        if self._protocol.transport is None:  # the program closed its session
            self._released()
        elif self._recording.ends_with_connection:
            self._recording.end()
        elif self._content is not None:
            self._protocol._loop.call_soon(self._note_error)  # by then it is set, and the program has yet to wake
        return self._parser.feed_eof()

    def _note_error(self) -> None:
        if error := self._content.exception():
            note_failure(self._recording, error, self._request)

    def _released(self) -> None:
        if self._content is not None and isinstance(self._content.exception(), TimeoutError):
            self._note_error()
        elif self._wants_more:
            self._recording.abandon()
        elif self._before_body is None:  # or else `start` is about to raise
            self._recording.close()

    def assert_timeout(self) -> None:
        """Note a read that did not have to wait, and check the real timer."""
        self._wants_more = False
        self._timed(self._timer.assert_timeout)
        self._recording.mark_read()

    def __enter__(self) -> None:
        self._recording.mark_read()
        self._timed(self._timer.__enter__)
        self._wants_more = True

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        result = self._timed(self._timer.__exit__, kind, error, traceback)
        # A cancelled read leaves the stream as it was, and the program may read on.
        if error is None:
            self._wants_more = False
            self._recording.mark_read()
        elif not isinstance(error, asyncio.CancelledError):
            note_failure(self._recording, error, self._request)
        return result

    def _timed(self, step: Any, *args: object) -> Any:
        try:
            return step(*args)
        except TimeoutError as error:
            note_failure(self._recording, error, self._request)
            raise
