"""The variables that the program was given, by its parent or by a dotenv file, and did not set itself."""

from __future__ import annotations

import os
from typing import Any

from softprobe_otel.episodes import running
from softprobe_otel.instrumentor import Episode


def ambient_variables(_: Episode) -> dict[str, str]:
    """Return a copy of the environment, to be kept as the episode's state."""
    return os.environ.copy()


def load_dotenv(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run python-dotenv's loader, and count the variables that it sets as given to the program."""
    before = os.environ.copy()
    try:
        return wrapped(*args, **kwargs)
    finally:
        for episode in list(running):
            episode.state(ambient_variables).update(os.environ.items() - before.items())
