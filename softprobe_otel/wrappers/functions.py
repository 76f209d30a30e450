"""The `wrap_*` functions: tape one call, where a decorator does not fit."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, cast

from softprobe_otel._util.tracebacks import boundary
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.context import current_episode
from softprobe_otel.errors import UsageError
from softprobe_otel.serialization.values import key_of
from softprobe_otel.tape.format import Category
from softprobe_otel.wrappers.invoke import invoke
from softprobe_otel.wrappers.mutations.contents import Inputs

T = TypeVar("T")
Args = Sequence[Any] | Mapping[str, Any]


class Wrapper(Protocol):
    """The signature that the `wrap_*` functions share."""

    def __call__(
        self,
        *,
        operation: str,
        args: Args = (),
        fn: Callable[[], T],
        call_site: str | None = None,
        causal_parent: str | None = None,
        read_only: bool = False,
    ) -> T: ...


def _wrap(call: Call, args: Args, fn: Callable[[], T]) -> T:
    if not callable(fn):
        raise UsageError(f"{call.operation}: fn must be a function with no arguments, such as `lambda: search(query)`")
    if inspect.iscoroutinefunction(fn):
        return cast(T, _wrap_when_awaited(call, args, fn))
    return cast(T, _through_gate(call, args, fn))


async def _wrap_when_awaited(call: Call, args: Args, fn: Callable[[], Any]) -> Any:
    with boundary:
        return await _through_gate(call, args, fn)


def _through_gate(call: Call, args: Args, fn: Callable[[], Any]) -> Any:
    episode = current_episode()
    if episode is None:
        return fn()
    if isinstance(args, Mapping):
        values = {str(name): value for name, value in args.items()}
        call.request["args"] = {name: key_of(value) for name, value in values.items()}
    else:
        values = {str(at): value for at, value in enumerate(args if isinstance(args, list | tuple) else [args])}
        call.request["args"] = [key_of(value) for value in values.values()]
    if isinstance(args, dict | list):
        values.setdefault("args", args)
    if inspect.ismethod(fn):
        values.setdefault("self", fn.__self__)
    return invoke(episode, call, fn, Inputs(values, fn), "awaitable" if inspect.iscoroutinefunction(fn) else None)


def _wrapper(name: str, category: Category) -> Wrapper:
    def wrap(
        *,
        operation: str,
        args: Args = (),
        fn: Callable[[], T],
        call_site: str | None = None,
        causal_parent: str | None = None,
        read_only: bool = False,
    ) -> T:
        with boundary:
            return _wrap(Call(category, operation, {}, call_site, causal_parent, read_only), args, fn)

    wrap.__name__ = wrap.__qualname__ = name
    wrap.__doc__ = (
        f"Tape what `fn()` gives as a {category} entry, matched by `operation` and `args`.\n\n"
        "On replay `fn` does not run. If it is async, await the result. With no episode this just calls it."
    )
    return wrap


wrap_tool_call = _wrapper("wrap_tool_call", Category.TOOL_CALL)
wrap_http_client = _wrapper("wrap_http_client", Category.HTTP_CLIENT)
wrap_mcp_call = _wrapper("wrap_mcp_call", Category.MCP_CALL)
wrap_child_process = _wrapper("wrap_child_process", Category.CHILD_PROCESS)


def wrap_fs(
    *,
    operation: str,
    path: str | os.PathLike[str],
    args: Args = (),
    fn: Callable[[], T],
    call_site: str | None = None,
    causal_parent: str | None = None,
    read_only: bool = False,
) -> T:
    """Tape what `fn()` gives as a FILESYSTEM entry, matched by `operation`, `path` and `args`."""
    request = {"path": key_of(os.fspath(path))}
    with boundary:
        return _wrap(Call(Category.FILESYSTEM, operation, request, call_site, causal_parent, read_only), args, fn)
