"""urllib3, and with it requests and boto3, at one attempt: beneath retries, redirects and cookies."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel.instrumentor import Instrumentor, require


class Urllib3Instrumentor(Instrumentor):
    """Records and replays the requests of urllib3."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for `urllib3`."""
        return {"urllib3": self._patch}

    def _patch(self, urllib3: Any) -> None:
        from softprobe_instrumentors.urllib3 import patches

        names = tuple(inspect.signature(urllib3.HTTPConnectionPool._make_request).parameters)[1:]
        if "response_conn" not in names:
            raise AttributeError("urllib3 2.0 or later is needed")
        require(urllib3.HTTPConnectionPool, "_raise_timeout")
        require(importlib.import_module("urllib3.connection").HTTPConnection, "_has_connected_to_proxy")
        require(urllib3.HTTPResponse, "_original_response", "_pool", "_connection", "_body")
        self.wrap(urllib3.HTTPConnectionPool, "_make_request", functools.partial(patches.make_request, names))
        self.wrap(urllib3.HTTPSConnectionPool, "_prepare_proxy", patches.defer_tunnel)
