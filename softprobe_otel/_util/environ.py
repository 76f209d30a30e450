"""The process's variables. Each episode reads them all, and `os.environ` decodes each one anew whenever it is read."""

import functools
import os
from typing import Any


def variables() -> dict[str, str]:
    """As `os.environ.copy()`."""
    return dict(map(_decoded, getattr(os.environ, "_data", os.environ).copy().items()))


@functools.lru_cache(maxsize=4096)
def _decoded(variable: tuple[Any, Any]) -> tuple[str, str]:
    return os.fsdecode(variable[0]), os.fsdecode(variable[1])
