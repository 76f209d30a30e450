"""The one request and response model that all HTTP clients share.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.http.client_certificates import (
        forget_certificates as forget_certificates,
        load_tls_file as load_tls_file,
    )
    from softprobe_otel.http.exchange import (
        Exchange as Exchange,
        episode_for as episode_for,
        open_connection as open_connection,
        open_exchange as open_exchange,
        open_upload as open_upload,
    )
    from softprobe_otel.http.failures import (
        FailureKind as FailureKind,
        failure_kind as failure_kind,
        tls_error as tls_error,
    )
    from softprobe_otel.http.framing import Unchunker as Unchunker
    from softprobe_otel.http.recording import HttpRecording as HttpRecording, as_bytes as as_bytes
    from softprobe_otel.http.replay import HttpReplay as HttpReplay
    from softprobe_otel.http.request import (
        HttpRequest as HttpRequest,
        describe_request as describe_request,
    )
    from softprobe_otel.http.uploaders import UPLOADER_PACKAGES as UPLOADER_PACKAGES, flush_uploaders as flush_uploaders
    from softprobe_otel.http.wire import (
        WIRE_CLIENT as WIRE_CLIENT,
        TapeSocket as TapeSocket,
        Wire as Wire,
        record_response as record_response,
    )
    from softprobe_otel.matching.volatile import HEADERS as HEADERS
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".client_certificates": "forget_certificates load_tls_file",
            ".exchange": "Exchange episode_for open_connection open_exchange open_upload",
            ".failures": "FailureKind failure_kind tls_error",
            ".framing": "Unchunker",
            ".recording": "HttpRecording as_bytes",
            ".replay": "HttpReplay",
            ".request": "HttpRequest describe_request",
            ".uploaders": "UPLOADER_PACKAGES flush_uploaders",
            ".wire": "TapeSocket WIRE_CLIENT Wire record_response",
            "softprobe_otel.matching.volatile": "HEADERS",
        },
    )
