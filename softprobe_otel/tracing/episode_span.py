"""The span of a whole run. Its owner makes it, so under a launcher it is sent however the program ends."""

from __future__ import annotations

import os
from collections import Counter
from typing import TYPE_CHECKING

from opentelemetry import context as otel_context
from opentelemetry.trace import SpanKind, get_current_span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from softprobe_otel._util.clock import wall_ns
from softprobe_otel.errors import TapeError
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape import span_names
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tracing.pipeline import Pipeline, current_pipeline
from softprobe_otel.tracing.sender import flush_all
from softprobe_otel.tracing.settings import logger, never_raising

if TYPE_CHECKING:
    from softprobe_otel.episodes.outcome import Outcome
    from softprobe_otel.shared_state.plan import Plan
    from softprobe_otel.tape.tape import Tape

_W3C = TraceContextTextMapPropagator()


@never_raising
def start(plan: Plan) -> EpisodeSpan | None:
    """Start a run's span and put its context in `plan`. Returns None if there is nowhere to send it."""
    pipeline = current_pipeline()
    if pipeline is None:
        return None
    span = EpisodeSpan(plan, pipeline)
    _W3C.inject(plan.trace_context, set_span_in_context(span.pending.span))
    return span


def context_of(plan: Plan) -> otel_context.Context:
    """Return the context in which the run's span is current."""
    return _W3C.extract(plan.trace_context)


class EpisodeSpan:
    """The root span of a run."""

    def __init__(self, plan: Plan, pipeline: Pipeline) -> None:
        self._plan = plan
        self._pipeline = pipeline
        self._outside: otel_context.Context | None = None
        beneath = otel_context.get_current()
        if not get_current_span(beneath).get_span_context().is_valid:  # a CI job hands on its span this way
            beneath = _W3C.extract({name: os.environ.get(name.upper(), "") for name in _W3C.fields}, beneath)
        self.pending = pipeline.start("episode", SpanKind.INTERNAL, beneath, plan.started_wall_ns)

    @property
    def wants_tape(self) -> bool:
        """Whether a run with no tape must keep one after all, to send it."""
        return self.pending.sampled and bool(self._plan.options.get("export_payloads"))

    def enter(self) -> None:
        """Make it current until it ends. A launcher does not: a server's requests would all become one trace."""
        self._outside = otel_context.get_current()
        otel_context.attach(set_span_in_context(self.pending.span))

    @never_raising
    def end(self, outcome: Outcome | None = None, tape: Tape | None = None, error: str = "") -> None:
        """End the span, and send the tape if payloads are exported.

        `error` is the class of the exception that ended the program, or how its process ended.
        """
        if self._outside is not None:
            otel_context.attach(self._outside)  # a token would refuse a fixture that leaves in another context
        pending, plan = self.pending, self._plan
        if not pending.sampled:
            return
        pending.end_ns = wall_ns()
        secrets = Secrets(Fields(plan.options.get("redact", ())))
        secrets.refresh()
        pending.attributes = {
            span_names.EPISODE_ID: Scrubber(secrets).scrub_text(plan.episode_id),
            span_names.EPISODE_MODE: plan.mode,
            span_names.PAYLOADS: self._send(outcome, tape),
        }
        if error:
            pending.fail(error)
        if outcome is not None:
            self._describe(outcome)
        self._pipeline.end(pending)
        for sender in self._pipeline.senders:
            sender.wake()
        if self._outside is None:
            flush_all(exiting=True)

    def _describe(self, outcome: Outcome) -> None:
        pending = self.pending
        pending.attributes |= {span_names.RUN_LEVEL: outcome.closure.run_level, span_names.MISSES: len(outcome.misses)}
        if self._plan.journal or outcome.mode == "replay":
            pending.attributes[span_names.ENTRIES] = outcome.entries
            taped = Counter(d.category for d in outcome.closure.dependencies if d.provider == "recorded")
            pending.attributes |= {span_names.CALLS + category.lower(): count for category, count in taped.items()}
            providers = [dependency.provider for dependency in outcome.closure.dependencies]
            pending.attributes[span_names.UNTAPED] = providers.count("unsupported")
        if outcome.misses_fail or outcome.unused:
            pending.fail("ReplayMissError" if outcome.misses_fail else "UnusedEntriesError")
        elif outcome.failures and outcome.mode != "trace" and pending.error is None:
            pending.fail("RecordingError")

    def _send(self, outcome: Outcome | None, tape: Tape | None) -> str:
        """Send the tape if it should be. Returns SENT, or the reason that `import` will give for its absence."""
        if self._plan.mode == "replay":
            return "it is a replay, whose tape exists already"
        if not self._plan.options.get("export_payloads"):
            return "export_payloads was off"
        if outcome is None or tape is None:
            return "the run's owner had nowhere to send them; name the endpoint in the environment"
        if outcome.failures:
            logger.warning("softprobe-otel: %s has no payloads: %s", self._plan.episode_id, outcome.failures[0])
            return "its recording was not whole; the program's log says why"
        try:
            self._pipeline.send_tape(tape, self.pending)
        except (OSError, TapeError) as error:
            logger.warning("softprobe-otel: %s has no payloads: %s", self._plan.episode_id, error)
            return "they could not be copied for sending; the program's log says why"
        return span_names.SENT
