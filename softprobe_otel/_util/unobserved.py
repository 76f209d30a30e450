"""Marks the package's own work, so that its patches leave that work alone."""

from contextvars import ContextVar

unobserved_flag: ContextVar[bool] = ContextVar("softprobe_unobserved", default=False)
is_unobserved = unobserved_flag.get


class unobserved:
    """A context manager inside which nothing is taped, served or refused."""

    __slots__ = ("_token",)

    def __enter__(self) -> None:
        self._token = unobserved_flag.set(True)

    def __exit__(self, *_: object) -> None:
        unobserved_flag.reset(self._token)
