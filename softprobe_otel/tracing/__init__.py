"""Sends episodes to OpenTelemetry. Only this package knows the exporters' variables.

The core calls the functions here. While there is nowhere to send a span, they import nothing.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from softprobe_otel.tracing.variables import export_is_configured, is_configured_endpoint as is_configured_endpoint

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.shared_state.plan import Plan
    from softprobe_otel.tracing.episode_span import EpisodeSpan

__all__ = ["flush"]


def application_provider() -> Any:
    """Return the tracer provider that the application has set, or None."""
    trace = sys.modules.get("opentelemetry.trace")
    provider = getattr(trace, "_TRACER_PROVIDER", None)  # get_tracer_provider() may load one, or give a proxy
    return None if trace is None or provider is None or isinstance(provider, trace.NoOpTracerProvider) else provider


def _may_export() -> bool:
    return export_is_configured() or application_provider() is not None


def start_episode_span(plan: Plan) -> EpisodeSpan | None:
    """Start a run's span, if there is somewhere to send it. Its context goes into `plan`, for every process."""
    if not _may_export():
        return None
    from softprobe_otel.tracing.episode_span import start

    return start(plan)


def follow(episode: Episode) -> None:
    """Give each call of this process's episode a span, until the episode stops."""
    if _may_export():
        from softprobe_otel.tracing.span_observer import attach

        attach(episode)


def flush(timeout: float | None = None) -> bool:
    """Wait for the spans of finished calls and episodes to be sent. Returns whether they all left in time.

    A process that exits normally does this by itself. Call it before one is frozen, or ends by a signal.
    """
    sender = sys.modules.get("softprobe_otel.tracing.sender")
    return sender is None or bool(sender.flush_all(timeout))
