"""Tells whose code is running."""

import functools
import os
from pathlib import PurePath

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


_INSTALLED = {"site-packages", "dist-packages", "softprobe_otel", "softprobe_instrumentors"}


@functools.cache
def is_library(filename: str) -> bool:
    """Whether code is Python's own, an installed package's or ours, and so not the application's."""
    path = PurePath(filename)
    if path.parts[-3:-1] == ("softprobe_otel", "demo"):
        return False
    return filename.startswith((_STANDARD_LIBRARY, "<frozen ")) or not _INSTALLED.isdisjoint(path.parts)
