"""httpx and httpx2, at their connection pools: beneath redirects, cookies, authentication and OpenTelemetry's spans."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel.instrumentor import Instrumentor, Wrapper


class HttpxInstrumentor(Instrumentor):
    core = "httpcore"

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        return {self.core: self._patch}

    def _patch(self, core: Any) -> None:
        from softprobe_instrumentors.httpx.patches import Seam

        seam = Seam(core)
        self._wrap_pool(core.ConnectionPool, "handle_request", seam.handle)
        self._wrap_pool(core.AsyncConnectionPool, "handle_async_request", seam.handle_async)

    def _wrap_pool(self, pool: type, name: str, wrapper: Wrapper) -> None:
        """respx may have replaced the method already. Its routes are part of the program, so we go beneath them."""
        method = getattr(pool, name)
        for cell in method.__closure__ if getattr(method, "__module__", None) == "respx.mocks" else ():
            if getattr(real := cell.cell_contents, "__name__", None) == name:
                holder = type(pool.__name__, (), {name: real})
                self.wrap(holder, name, wrapper)
                cell.cell_contents = vars(holder)[name]
                self.on_removal(functools.partial(setattr, cell, "cell_contents", real))
                return
        self.wrap(pool, name, wrapper)


class Httpx2Instrumentor(HttpxInstrumentor):
    _instance = None
    core = "httpcore2"
