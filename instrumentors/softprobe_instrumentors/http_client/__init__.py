"""http.client, and with it urllib.request, xmlrpc.client and httplib2, at the methods of a connection."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel.http import flush_uploaders
from softprobe_otel.instrumentor import Episode, Instrumentor


class HttpClientInstrumentor(Instrumentor):
    """Records and replays the requests of `http.client`."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for `http.client`."""
        return {"http.client": self._patch}

    def attached_to(self, episode: Episode) -> contextlib.AbstractContextManager[object]:
        """Have telemetry queues emptied before a replay ends, since their uploads would go live after it."""
        if episode.mode == "replay" and not episode.holds_process:
            episode.at_end.callback(flush_uploaders)
        return contextlib.nullcontext()

    def _patch(self, module: Any) -> None:
        from softprobe_instrumentors.http_client import patches

        connection = module.HTTPConnection
        for name in ("endheaders", "send", "getresponse", "close"):
            self.wrap(connection, name, getattr(patches, name))
        covered: set[type] = set()

        def cover(kind: type) -> None:
            """A subclass may open its socket with no call to the `connect` of its base."""
            for base in kind.__mro__:
                if base not in covered:
                    covered.add(base)
                    if "connect" in vars(base):
                        self.wrap(base, "connect", patches.connect)

        def made(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if type(instance) not in covered:
                with self._lock:
                    cover(type(instance))
            wrapped(*args, **kwargs)

        self.wrap(connection, "__init__", made)
        kinds = [connection]
        for kind in kinds:
            cover(kind)
            kinds += kind.__subclasses__()
