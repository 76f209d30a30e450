"""CLIENT spans for requests beneath a tool, which the gate never sees. For httpx, see client_spans.py."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from softprobe_otel.episodes import context
from softprobe_otel.episodes.turns import Live
from softprobe_otel.tape.format import Category
from softprobe_otel.tracing.client_spans import ClientSpans
from softprobe_otel.tracing.conventions import describe_status, is_wrapper

if TYPE_CHECKING:
    from softprobe_otel.tracing.spans import PendingSpan


class AllClientSpans(ClientSpans):
    """Gives CLIENT spans to httpx requests, and to other clients' requests beneath a tool."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for httpx, urllib3, urllib and aiohttp."""
        return {
            **super().patchers(),
            "urllib3.connectionpool": lambda pools: self._try(pools.HTTPConnectionPool, "_make_request", self._urllib3),
            "urllib.request": lambda urllib: self._try(urllib.AbstractHTTPHandler, "do_open", self._urllib),
            "aiohttp.client_reqrep": lambda aiohttp: self._try(aiohttp.ClientResponse, "start", self._aiohttp),
        }

    def _try(self, owner: Any, name: str, wrapper: Any) -> None:
        if hasattr(owner, name):  # a span is not worth failing a run for
            self.wrap(owner, name, wrapper)

    def _urllib3(self, wrapped: Any, pool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _beneath_wrapper() or len(args) < 3:
            return wrapped(*args, **kwargs)
        _, method, target = args[:3]
        host = f"[{pool.host}]" if ":" in pool.host else pool.host
        url = f"{pool.scheme}://{host}:{pool.port or ''}".rstrip(":") + target if target[:1] == "/" else target
        with self._span(method, url) as pending:
            return _answered(pending, wrapped(*args, **kwargs))

    def _urllib(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _beneath_wrapper() or len(args) < 2:
            return wrapped(*args, **kwargs)
        with self._span(args[1].get_method(), args[1].full_url) as pending:
            return _answered(pending, wrapped(*args, **kwargs))

    async def _aiohttp(self, wrapped: Any, response: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _beneath_wrapper():
            return await wrapped(*args, **kwargs)
        with self._span(response.method, str(response.url)) as pending:
            return _answered(pending, await wrapped(*args, **kwargs))

    @contextlib.contextmanager
    def _span(self, method: str, url: str) -> Iterator[PendingSpan | None]:
        observer = self.observer_here()
        pending = observer.start_inner_request() if observer else None
        if observer is None or pending is None:
            yield None
            return
        try:
            yield pending
        except BaseException as error:
            pending.fail(type(error).__qualname__)
            raise
        finally:
            observer.end_inner_request(pending, method, re.sub(r"(?<=://)[^/]*@|[?#].*", "", url))


def _beneath_wrapper() -> bool:
    scope = context.open_scope()
    return isinstance(scope, Live) and (scope.call.category is not Category.HTTP_CLIENT or is_wrapper(scope.call))


def _answered(pending: PendingSpan | None, response: Any) -> Any:
    if pending is not None:
        describe_status(pending, response.status)
    return response
