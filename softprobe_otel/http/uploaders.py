"""Empties the queues of telemetry libraries before a replay ends. Sent later, what they hold would go live."""

import logging
import sys
from collections.abc import Callable
from typing import Any

_TIMEOUT_S = 2

# Each uses only a client that the program has already made.
_FLUSHES: dict[str, Callable[[Any], object]] = {
    "agents.tracing.processors": lambda module: module._global_processor and module._global_processor.force_flush(),
    "langsmith.run_trees": lambda module: module._CLIENT and module._CLIENT.flush(timeout=_TIMEOUT_S),
    "sentry_sdk": lambda module: module.flush(timeout=_TIMEOUT_S),
    "posthog": lambda module: module.default_client and module.default_client.flush(),
}
UPLOADER_PACKAGES = {name.partition(".")[0] for name in _FLUSHES}


def flush_uploaders() -> None:
    """Make each telemetry library that is in use send what it has queued."""
    for name, flush in _FLUSHES.items():
        if module := sys.modules.get(name):
            try:
                flush(module)
            except Exception:
                logging.getLogger(__name__).warning("the queue of %s could not be emptied", name, exc_info=True)
