"""The failures of a connection before a response begins."""

from __future__ import annotations

import errno
from typing import Any, NoReturn

from softprobe_otel.http import WIRE_CLIENT, FailureKind, HttpRecording, HttpReplay, failure_kind, tls_error

_CONNECTING: dict[str, FailureKind] = {"TimeoutError": "connect_timeout", "SSLError": "tls", "OSError": "connect"}
_SENDING: dict[str, FailureKind] = {"TimeoutError": "write_timeout", "SSLError": "tls", "OSError": "broken"}
_WAITING: dict[str, FailureKind] = {
    "TimeoutError": "read_timeout",
    "RemoteDisconnected": "disconnected",
    "HTTPException": "disconnected",
    "OSError": "broken",
}


def note_failure(recording: HttpRecording, error: BaseException, connection: Any, *, sending: bool) -> None:
    """Record an error that came before the response began."""
    kind = failure_kind(error, _WAITING if not sending else _CONNECTING if connection.sock is None else _SENDING)
    if sending:
        recording.note(while_sending=True)
    recording.fail(error, "proxy" if kind == "connect" and connection._tunnel_host else kind, WIRE_CLIENT)


def raise_failure(replay: HttpReplay) -> NoReturn:
    """Raise a recorded failure that came while connecting or sending."""
    replay.wait_for_the_end()
    raise replay.ending(WIRE_CLIENT, _error_for) or ConnectionResetError()


def _error_for(kind: FailureKind, message: str) -> BaseException:
    if kind.endswith("timeout"):
        return TimeoutError("timed out")
    if kind == "connect":
        return ConnectionRefusedError(errno.ECONNREFUSED, message)
    if kind == "tls":
        return tls_error(message)
    return OSError(message)
