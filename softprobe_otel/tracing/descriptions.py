"""Fills in the spans of one episode. Whatever the program chose is scrubbed on its way in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes.calls import Answer, Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.redaction.secret_names import Secrecy, secrecy
from softprobe_otel.tape import span_names
from softprobe_otel.tape.format import Category
from softprobe_otel.tracing import genai
from softprobe_otel.tracing.conventions import convention_for, describe_answer, describe_status, is_wrapper
from softprobe_otel.tracing.delayed_spans import mask_generated_words
from softprobe_otel.tracing.spans import PendingSpan

if TYPE_CHECKING:
    from softprobe_otel.tracing.client_spans import Hop

_CAPTURED_HEADERS = ("http.request.header.", "http.response.header.")


class SpanDescriber:
    """Sets the scrubbed names and attributes of one episode's spans."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._scrub = episode.redactor.scrub_text
        self._identity = {span_names.EPISODE_ID: self._scrub(episode.episode_id), span_names.EPISODE_MODE: episode.mode}

    def live(self, pending: PendingSpan, live: Live, answer: Answer | None) -> None:
        """Describe a call that ran for real."""
        episode, call = self._episode, live.call
        provider = "live" if episode.mode == "replay" or episode.recorder is None else "recorded"
        self._call(pending, call, episode.keys.digest(live.canonical), provider)
        if answer is not None:
            describe_answer(pending, call.category, answer)
            if call.model_call:
                pending.attributes |= self._scrubbed(genai.response_attributes(answer))

    def served(self, pending: PendingSpan, call: Call, served: Served) -> None:
        """Describe a call that the tape answered."""
        response = served.response
        self._episode.gate.site_of(call)
        self._call(pending, call, served.entry.request.canonical_digest, "recorded")
        error, body = b"" if response.error else None, (response.body and response.body.text) or ""
        answer = Answer(response.runtime_type, body.encode(), served.head(), error=error, end=response.end)
        describe_answer(pending, call.category, answer)

    def miss(self, pending: PendingSpan, diagnostic: MissDiagnostic) -> None:
        """Describe a call that was refused."""
        self._dependency(pending, diagnostic, diagnostic.canonical_request_digest, "unsupported")
        pending.attributes[span_names.MISS_REASON] = diagnostic.reason
        pending.fail("ReplayMissError", f"replay miss: {diagnostic.reason}")

    def inner_request(self, pending: PendingSpan, method: str, url: str) -> None:
        """Describe a request beneath a tool. No gate has read its credentials, so token-like words are masked."""
        self._episode.redactor.secrets.refresh()
        operation = self._episode.keys.name(f"{method} {url}")
        convention = convention_for(Category.HTTP_CLIENT, operation)
        pending.name = convention.name
        pending.attributes |= {**convention.attributes, **self._identity}
        mask_generated_words(pending, operation)

    def hop(self, pending: PendingSpan, hop: Hop) -> None:
        """Add a request's status and captured headers.

        The official instrumentation's URL is left out: it holds keys.
        """
        if hop.status:
            describe_status(pending, hop.status)
        if hop.error_type:
            pending.fail(hop.error_type, pending.error or "")
        for key, values in hop.reported.items():
            if key.startswith(_CAPTURED_HEADERS):
                name = key.split(".", 3)[3].replace("_", "-")
                shown = secrecy(name) is Secrecy.NONE and not self._episode.redactor.secrets.redact.has_header(name)
                pending.attributes[key] = [self._scrub(value) if shown else "[REDACTED]" for value in values]

    def _dependency(self, pending: PendingSpan, call: Call | MissDiagnostic, digest: str, provider: str) -> None:
        convention = convention_for(call.category, call.operation)
        pending.name = convention.name
        identity = span_names.dependency_attributes(call, digest, provider, *self._identity.values())
        pending.attributes = {**identity, **convention.attributes}

    def _call(self, pending: PendingSpan, call: Call, digest: str, provider: str) -> None:
        self._dependency(pending, call, digest, provider)
        if is_wrapper(call):
            pending.attributes[span_names.OPERATION] = call.operation
        if call.category is Category.FILESYSTEM and isinstance(path := call.request.get("path"), str):
            pending.attributes["file.path"] = self._episode.keys.name(path)
        if call.model_call:
            name, attributes = genai.request_attributes(call)
            pending.name = self._scrub(name)
            pending.attributes |= self._scrubbed(attributes)

    def _scrubbed(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {key: self._scrub(value) if type(value) is str else value for key, value in attributes.items()}
