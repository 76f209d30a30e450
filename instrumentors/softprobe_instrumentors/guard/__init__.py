"""The guard: a connection, name lookup or process that no instrumentor served and no rule allows.

On replay it is refused as a miss. While recording it goes ahead, and is reported as `unsupported`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from softprobe_instrumentors.guard import clients, native, postgres, processes, sockets
from softprobe_instrumentors.guard.kernel_allowlist import registered_with_supervisor
from softprobe_instrumentors.guard.verdict import guarded
from softprobe_otel._util import listen_to_audit_events
from softprobe_otel.guard import guarding_leftover_work
from softprobe_otel.instrumentor import Episode, Instrumentor


class GuardInstrumentor(Instrumentor):
    """Checks the connections, name lookups and processes that no other instrumentor handles."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for Python's sockets and processes, and for known native clients."""
        patchers = sockets.PATCHERS | processes.PATCHERS | native.PATCHERS | postgres.PATCHERS | clients.PATCHERS
        return {"sys": lambda _: _add_audit_hook()} | {
            name: functools.partial(patch, self.wrap) for name, patch in patchers.items()
        }

    @contextlib.contextmanager
    def attached_to(self, episode: Episode) -> Iterator[None]:
        """Guard an episode while it runs."""
        guarded.add(episode)
        try:
            with registered_with_supervisor(episode), guarding_leftover_work(episode):
                yield
        finally:
            guarded.discard(episode)


@functools.cache
def _add_audit_hook() -> None:
    """Add the audit hook, which cannot be removed. Between episodes it stops only work that a replay left behind."""
    listen_to_audit_events(sockets.EVENTS | processes.EVENTS)
