"""The one audit hook. Python calls every hook for every event, even `id()`, and none can be removed."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

_Listeners = dict[str, tuple[Callable[..., object], ...]]
_listeners: _Listeners = {}


def listen_to_audit_events(listeners: Mapping[str, Callable[..., object]]) -> None:
    """Register listeners by audit event, for the life of the process.

    Each is called with its event's arguments. One that raises stops the audited operation.
    """
    _add_hook()
    for event, listener in listeners.items():
        _listeners[event] = (*_listeners.get(event, ()), listener)


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...], listeners: _Listeners = _listeners) -> None:
    # Bound as a default, since Python clears a module's globals while events still come.
    if event in listeners:
        for listener in listeners[event]:
            listener(*arguments)
