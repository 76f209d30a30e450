"""Transport failures by kind, so that one recorded with one client replays in another's own terms."""

from collections.abc import Mapping
from typing import Literal

FailureKind = Literal[
    "connect",
    "connect_timeout",
    "tls",
    "proxy",
    "write_timeout",
    "read_timeout",
    "disconnected",  # the server closed the connection before the response was whole
    "broken",  # the connection failed, as on a reset
    "other",
]
BEFORE_RESPONSE: frozenset[FailureKind] = frozenset({"connect", "connect_timeout", "tls", "proxy", "write_timeout"})


def failure_kind(error: BaseException, kinds: Mapping[str, FailureKind]) -> FailureKind:
    """Return the kind of the first of the error's classes whose name is in `kinds`."""
    return next((kinds[base.__name__] for base in type(error).__mro__ if base.__name__ in kinds), "other")


def tls_error(message: str) -> OSError:
    """Return the `ssl` exception that a recorded TLS failure's message describes."""
    import ssl

    kind = ssl.SSLCertVerificationError if "CERTIFICATE_VERIFY_FAILED" in message else ssl.SSLError
    return kind(ssl.SSL_ERROR_SSL, message)
