"""httpx and httpx2, at their connection pools: beneath redirects, cookies, authentication and OpenTelemetry's spans."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_otel.instrumentor import Instrumentor, Wrapper


class HttpxInstrumentor(Instrumentor):
    """Records and replays the requests of httpx."""

    core = "httpcore"

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patcher for the library's connection pools."""
        return {self.core: self._patch}

    def _patch(self, core: Any) -> None:
        from softprobe_instrumentors.httpx.patches import PoolPatches

        patches = PoolPatches(core)
        self._wrap_pool(core.ConnectionPool, "handle_request", patches.handle)
        self._wrap_pool(core.AsyncConnectionPool, "handle_async_request", patches.handle_async)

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
    """Records and replays the requests of httpx2."""

    _instance = None
    core = "httpcore2"
