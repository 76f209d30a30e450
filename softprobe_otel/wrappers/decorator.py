"""The `@tool` decorator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

from softprobe_otel._util.tracebacks import boundary
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.context import current_episode
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.errors import UsageError
from softprobe_otel.tape.format import Category
from softprobe_otel.wrappers.arguments import Arguments
from softprobe_otel.wrappers.generators import Delegate, Shape, async_generator_function
from softprobe_otel.wrappers.invoke import invoke
from softprobe_otel.wrappers.mutations.contents import Inputs

F = TypeVar("F", bound=Callable[..., Any])

_TOOL_CALL = Category.TOOL_CALL


@overload
def tool(name: F, /) -> F: ...
@overload
def tool(name: str | None = None, *, read_only: bool = False) -> Callable[[F], F]: ...
def tool(name: Any = None, *, read_only: bool = False) -> Any:
    """Tape a function's calls by their arguments. On replay it does not run. Outside an episode it is unchanged.

    `name` is the function's qualified name by default. `read_only` says that a call changes nothing in the world.
    """
    if name is None or isinstance(name, str):
        return lambda function: _decorated(function, name, read_only)
    return _decorated(name, None, read_only)


def _decorated(function: Any, name: str | None, read_only: bool) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_decorated(function.__func__, name, read_only))
    if not callable(function) or not (name or hasattr(function, "__qualname__")):
        raise UsageError(f"@tool needs a function with a name, not {function!r}; put it nearest to the `def`")
    operation = name or function.__qualname__.rpartition("<locals>.")[2]
    arguments = Arguments(function)
    shape = _declared_shape(function)
    # A bound method may be a library's, such as `session.get`, whose object is its own affair.
    package = str(function.__module__).partition(".")[0] if inspect.isfunction(function) else ""

    def call(*args: Any, **kwargs: Any) -> Any:
        with boundary:
            episode = current_episode()
            return function(*args, **kwargs) if episode is None else taped(episode, args, kwargs)

    def taped(episode: Episode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            key, values = arguments.read(args, kwargs)
        except TypeError:
            if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
                # Its signature may be borrowed, so the call may be valid after all.
                key, values = Arguments(lambda *args, **kwargs: None).read(args, kwargs)
            else:
                return function(*args, **kwargs)  # raises Python's own TypeError before the body runs
        run = functools.partial(function, *args, **kwargs)
        site = call_site() if episode.gate.needs_sites else None  # from here the search is shortest
        inputs = Inputs(values, function, package)
        return invoke(episode, Call(_TOOL_CALL, operation, {"args": key}, site, None, read_only), run, inputs, shape)

    return functools.wraps(function)(_shaped(call, shape))


def _declared_shape(function: Any) -> Shape | None:
    if inspect.iscoroutinefunction(function):
        return "awaitable"
    if inspect.isgeneratorfunction(function):
        return "generator"
    return "async_generator" if inspect.isasyncgenfunction(function) else None


def _shaped(call: Callable[..., Any], shape: Shape | None) -> Callable[..., Any]:
    """Wrap `call` in a function of the tool's own kind, since frameworks ask `inspect` what kind a tool is."""

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        with boundary:
            return await call(*args, **kwargs)

    def generating(*args: Any, **kwargs: Any) -> Any:
        with boundary:
            return (yield from call(*args, **kwargs))

    if shape == "async_generator":
        return async_generator_function(lambda *args, **kwargs: Delegate(call(*args, **kwargs)))
    return {"awaitable": awaiting, "generator": generating}.get(shape or "", call)
