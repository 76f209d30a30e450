"""aiohttp, at one attempt: beneath middlewares, redirects and cookies, and above any kind of connector."""

from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel.instrumentor import Instrumentor, require


class AiohttpInstrumentor(Instrumentor):
    """Records and replays the requests of aiohttp's client."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for `aiohttp`."""
        return {"aiohttp": self._patch}

    def _patch(self, aiohttp: Any) -> None:
        from softprobe_instrumentors.aiohttp import patches

        if not hasattr(aiohttp.Payload, "write_with_length"):
            raise AttributeError("aiohttp 3.12 or later is needed")
        require(aiohttp.BaseConnector, "_loop", "_acquired")
        require(aiohttp.BytesPayload, "_value")
        require(aiohttp.ClientRequest, "_body", "_get_content_length", "_traces")
        require(aiohttp.ClientResponse, "_timer", "_continue", "_writer")
        require(aiohttp.StreamReader, "_timer", "_waiter")
        require(aiohttp.client_proto.ResponseHandler, "_parser", "_payload")
        require(aiohttp.http.StreamWriter, "_protocol")
        self.wrap(aiohttp.BaseConnector, "connect", patches.connect)
        self.wrap(aiohttp.ClientRequest, "send", patches.send)
        self.wrap(aiohttp.ClientRequest, "write_bytes", patches.write_bytes)
        for name in ("_write", "_writelines"):
            self.wrap(aiohttp.http.StreamWriter, name, patches.write)
        self.wrap(aiohttp.ClientResponse, "start", patches.start)
