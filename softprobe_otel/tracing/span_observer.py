"""Gives each call of an episode a span."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.instrumentation.utils import is_instrumentation_enabled
from opentelemetry.trace import SpanKind, get_current_span, set_span_in_context

from softprobe_otel._util.clock import wall_ns
from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes import context
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.observer import Observer
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.tape import span_names
from softprobe_otel.tape.format import READINGS, Category
from softprobe_otel.tracing.client_spans import Hop, current_hop
from softprobe_otel.tracing.conventions import HTTP_MARKS, convention_for, is_wrapper
from softprobe_otel.tracing.delayed_spans import DelayedSpans
from softprobe_otel.tracing.descriptions import SpanDescriber
from softprobe_otel.tracing.episode_span import EpisodeSpan, context_of
from softprobe_otel.tracing.inner_requests import AllClientSpans
from softprobe_otel.tracing.pipeline import Pipeline, current_pipeline
from softprobe_otel.tracing.sender import flush_all
from softprobe_otel.tracing.settings import never_raising
from softprobe_otel.tracing.spans import PendingSpan

_MOST_FILE_SPANS = 200

_client_spans = AllClientSpans()
_observers: dict[Episode, SpanObserver] = {}
_lock = ForkSafeLock(LockRank.TRACING)
_claimed_client_spans: weakref.WeakSet[Any] = weakref.WeakSet()


def _observer_here() -> SpanObserver | None:
    here = context.PropagatedContext.here(ends_with_replay=False)
    if here.is_ours:
        return None
    if here.within is not None:
        return _observers.get(here.within.episode)
    return _observers.get(context.running[0]) if len(context.running) == 1 else None


@never_raising
def attach(episode: Episode) -> None:
    """Give an episode's calls spans, or switch them to the provider that the application has just set."""
    pipeline = current_pipeline()
    if pipeline is None:
        return
    with _lock:
        observer = _observers.get(episode)
        if observer is None:
            observer = _observers[episode] = SpanObserver(episode, pipeline)
            episode.gate.observers.append(observer)
            episode.on_stop(observer._detach)
        observer._use(pipeline)
        if episode.plan.instrument != []:
            _client_spans.observer_here = _observer_here
            _client_spans.instrument()


class SpanObserver(Observer):
    """Starts and ends a span for each call of one episode."""

    def __init__(self, episode: Episode, pipeline: Pipeline) -> None:
        self._episode = episode
        self._open: dict[Live, tuple[PendingSpan, Hop | None]] = {}
        self._files = itertools.count()
        self._delayed = DelayedSpans(episode, lambda pending: self._pipeline.end(pending))  # noqa: PLW0108 - it may change
        self._describe = SpanDescriber(episode)
        # The owner has made the episode's span, unless only this process has somewhere to send one.
        self._own_span = None if episode.plan.trace_context else EpisodeSpan(episode.plan, pipeline)
        self._root = self._own_span.pending.span if self._own_span else get_current_span(context_of(episode.plan))
        self._pipeline = pipeline
        self.captures_response_headers = pipeline.settings.captures_response_headers
        self._forked = False
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget the open spans, which the parent ends."""
        self._open, self._own_span, self._forked = {}, None, True  # the parent ends its own spans

    def _use(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        if pipeline.application:
            pipeline.application.before_shutdown.append(self._release_spans)
        for sender in pipeline.senders:
            sender.start()

    def _detach(self) -> None:
        if self._pipeline.application:
            self._pipeline.application.before_shutdown.remove(self._release_spans)
        with _lock:
            del _observers[self._episode]
            if not _observers:
                _client_spans.uninstrument()

    @never_raising
    def began(self, live: Live) -> None:
        """Start the span of a real call."""
        call = live.call
        if self._is_shown(call.category):
            pending, hop = self._open[live] = self._start(call.category, call.operation, wrapper=is_wrapper(call))
            if hop is None:
                live.within = pending
            live.watched |= pending.sampled and call.model_call

    @never_raising
    def finishing(self, live: Live, answer: Answer | None) -> None:
        """End the span of a real call."""
        pending, hop = self._open.pop(live, (None, None))
        if pending is not None and pending.sampled:
            self._describe.live(pending, live, answer)
            self._end(pending, hop)

    @never_raising
    def served(self, call: Call, served: Served) -> None:
        """Send a span for a call that the tape answered."""
        if self._is_shown(call.category):
            pending, hop = self._start(call.category, call.operation, wrapper=is_wrapper(call))
            self._describe.served(pending, call, served)
            self._end(pending, hop, from_tape=True)

    @never_raising
    def missed(self, diagnostic: MissDiagnostic) -> None:
        """Send a failed span for a miss."""
        pending, hop = self._start(diagnostic.category, diagnostic.operation)
        self._describe.miss(pending, diagnostic)
        self._end(pending, hop)

    @never_raising
    def wound_up(self) -> None:
        """End the spans that are still open, and flush them if the process is ending."""
        for live in list(self._open):
            self.finishing(live, Answer("", end="interrupted"))
        self._release_spans()
        if self._episode.holds_process or self._forked:
            flush_all(exiting=True)

    def _release_spans(self) -> None:
        self._delayed.close()
        own_span, self._own_span = self._own_span, None
        if own_span is not None:
            own_span.end()

    def _is_shown(self, category: Category) -> bool:
        if category in READINGS or not is_instrumentation_enabled():
            return False
        return category is not Category.FILESYSTEM or next(self._files) < _MOST_FILE_SPANS

    def _beneath(self) -> otel_context.Context:
        current = otel_context.get_current()
        has_span = get_current_span(current).get_span_context().is_valid
        return current if has_span else set_span_in_context(self._root, current)

    def _start(self, category: str, operation: str, *, wrapper: bool = False) -> tuple[PendingSpan, Hop | None]:
        hop = current_hop.get()
        if hop is not None and hop.pending and hop.under_way and not hop.claimed and category == Category.HTTP_CLIENT:
            hop.claimed = True
            return hop.pending, hop
        convention = convention_for(category, operation)
        kind = convention.kind
        if convention.marks and (wrapper or _has_client_span(convention.marks)):
            kind = SpanKind.INTERNAL
        name = category.lower() if convention.may_hold_secret else convention.name
        return self._pipeline.start(name, kind, self._beneath(), wall_ns()), None

    def start_client_span(self) -> PendingSpan:
        """Start a CLIENT span for an HTTP request."""
        return self._pipeline.start("HTTP", SpanKind.CLIENT, self._beneath(), wall_ns())

    def _end(self, pending: PendingSpan, hop: Hop | None, *, from_tape: bool = False) -> None:
        if hop is not None and hop.under_way:  # the official instrumentation has yet to report
            hop.then = functools.partial(self._end, pending, hop, from_tape=from_tape)
            return
        pending.end_ns = wall_ns()
        attributes = pending.attributes
        if hop is not None:
            self._describe.hop(pending, hop)
        if (
            not from_tape
            and convention_for(attributes[span_names.CATEGORY], attributes[span_names.OPERATION]).may_hold_secret
        ):
            self._delayed.add(pending)
        else:
            self._pipeline.end(pending)

    @never_raising
    def hop_ended(self, hop: Hop, request: Any) -> None:
        """End an httpx request's span, unless its call at the gate is still open."""
        pending = hop.pending
        if hop.then is not None:
            then, hop.then = hop.then, None
            then()
        elif pending is not None and pending.sampled and not hop.claimed:
            self._describe.hop(pending, hop)
            url = request.url
            self.end_inner_request(pending, request.method, f"{url.scheme}://{url.netloc.decode()}{url.path}")

    @never_raising
    def start_inner_request(self) -> PendingSpan | None:
        """Start a span for a request beneath a tool, unless another instrumentation has made one."""
        wanted = is_instrumentation_enabled() and not _has_client_span(HTTP_MARKS)
        return self.start_client_span() if wanted else None

    @never_raising
    def end_inner_request(self, pending: PendingSpan, method: str, url: str) -> None:
        """End the span of a request beneath a tool."""
        self._describe.inner_request(pending, method, url)
        pending.end_ns = wall_ns()
        self._pipeline.end(pending)


def _has_client_span(marks: tuple[str, ...]) -> bool:
    """Return whether another instrumentation's current span is for this request. Each span counts only once."""
    span: Any = get_current_span()
    attributes = getattr(span, "attributes", None) or {}
    if getattr(span, "kind", None) is not SpanKind.CLIENT or not any(mark in attributes for mark in marks):
        return False
    is_first = span not in _claimed_client_spans
    _claimed_client_spans.add(span)
    return is_first
