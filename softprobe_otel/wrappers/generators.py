"""Builds real generators that hand every step, `send`, `throw` and `close` included, to another object."""

from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Literal, Protocol

from softprobe_otel._util.tracebacks import boundary
from softprobe_otel.serialization.values import key_of

Shape = Literal["value", "awaitable", "generator", "async_generator"]


class Steps(Protocol):
    """The source of a generator's items."""

    def advance(self, sent: Any, thrown: BaseException | None) -> Any:
        """Send or throw into the generator, and return its next item. Raises StopIteration at the end."""


class AsyncSteps(Protocol):
    """The source of an async generator's items."""

    async def advance_async(self, sent: Any, thrown: BaseException | None) -> Any:
        """Send or throw into the generator, and return its next item. Raises StopAsyncIteration at the end."""


def given_to(sent: Any, thrown: BaseException | None) -> Any:
    """Encode what the program sent or threw into a generator's step. None stands for a plain `next`."""
    if thrown is not None:
        return {"thrown": type(thrown).__name__}
    return None if sent is None else {"sent": key_of(sent)}


def generator_over(steps: Steps) -> Generator[Any, Any, Any]:
    """Return a generator whose steps are taken by `steps`."""
    sent, thrown = None, None
    while True:
        try:
            item = steps.advance(sent, thrown)
        except StopIteration as stop:
            return stop.value
        try:
            sent, thrown = (yield item), None
        except BaseException as error:
            sent, thrown = None, error


def async_generator_function(begin: Callable[..., AsyncSteps]) -> Callable[..., AsyncGenerator[Any, Any]]:
    """Return an async generator function whose steps are taken by what `begin` returns.

    There is no `yield from` for async generators, so the loop itself must be the function.
    """

    async def generate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps = begin(*args, **kwargs)
        sent, thrown = None, None
        while True:
            try:
                with boundary:
                    item = await steps.advance_async(sent, thrown)
            except StopAsyncIteration:
                return
            try:
                sent, thrown = (yield item), None
            except BaseException as error:
                sent, thrown = None, error

    return generate


async_generator_over = async_generator_function(lambda steps: steps)


class Delegate:
    """Passes each step on to an async generator, unchanged."""

    def __init__(self, generator: AsyncGenerator[Any, Any]) -> None:
        self._generator = generator

    async def advance_async(self, sent: Any, thrown: BaseException | None) -> Any:
        """Send or throw into the generator, and return its next item."""
        return await (self._generator.asend(sent) if thrown is None else self._generator.athrow(thrown))
