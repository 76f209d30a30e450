"""Looks through a tape for anything that a recording made now would have kept off it."""

from __future__ import annotations

from collections.abc import Iterator

from softprobe_otel.http.response_headers import without_credentials
from softprobe_otel.redaction.own_fields import Document, document_of, document_of_attachment
from softprobe_otel.redaction.placeholders import VARIABLE_PLACEHOLDER
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Entry, Payload, encode_sorted
from softprobe_otel.tape.spool import Spool
from softprobe_otel.tape.tape import Tape


def find_leaks(tape: Tape) -> Iterator[str]:
    """Yield the place of each credential, and never its value. This process's secret variables count too."""
    secrets = Secrets(Fields(tape.setup.redact), tape.setup)
    secrets.refresh()
    scrubber = Scrubber(secrets)

    def described(
        place: str, data: bytes, scope: str | None = None, document: Document = Document.PAYLOAD
    ) -> Iterator[str]:
        fit = None if scope else secrets.known.fit
        for start, end, replacement in scrubber.find(data, scope, fit=fit, document=document):
            if data[start:end] != replacement:
                variable = VARIABLE_PLACEHOLDER.search(replacement.decode())
                yield f"{place} holds {f'the value of {variable[1]}' if variable else 'what looks like a credential'}"
                return

    def in_payload(
        place: str, payload: Payload | None, coding: str = "", document: Document = Document.PAYLOAD
    ) -> Iterator[str]:
        if payload is None:
            return
        body = Spool(tape.store.blocks(payload))
        if scrubber.scrub_body(body, coding, document=document).changed:
            yield next(described(place, next(body.blocks())), f"{place} holds what looks like a credential")

    def in_entry(entry: Entry) -> Iterator[str]:
        place, response = f"entry {entry.sequence} ({entry.category})", entry.response
        names = encode_sorted([entry.operation, entry.call_site, entry.causal_parent])
        document = document_of(entry.category, response.runtime_type)
        request = tape.canonical_request(entry)
        in_request = described(f"{place}: the request", request, entry.operation, Document.REQUEST)
        in_names = described(
            f"{place}: the request", names, None, Document.OWN if document is Document.OWN else Document.PAYLOAD
        )
        yield from dict.fromkeys([*in_request, *in_names])
        yield from in_payload(f"{place}: the request's body", entry.request.body)
        yield from described(f"{place}: the response's head", bytes(response.head), None, Document.HEAD)
        yield from described(f"{place}: the response", (response.decoded or "").encode(), None, document)
        lines = response.facts().get("headers")
        if isinstance(lines, list) and without_credentials(list(map(str, lines)), secrets) != lines:
            yield f"{place}: a response header holds a credential"
        yield from in_payload(f"{place}: the response", response.body, response.coding, document)
        for name, payload in ({"error": response.error} | (response.attachments or {})).items():
            yield from in_payload(f"{place}: the response's {name}", payload, "", document_of_attachment(name))

    yield from described("the input", encode_sorted(tape.setup.input))
    for entry in tape.entries:
        yield from in_entry(entry)
