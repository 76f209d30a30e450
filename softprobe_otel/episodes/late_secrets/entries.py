"""Removes from finished entries a secret that was only later seen to be one.

A login may answer {"token": …}, which looks like any other data until the program sends it as a credential.
"""

from __future__ import annotations

import functools
from typing import Any

import msgspec
from msgspec import Raw

from softprobe_otel.episodes.late_secrets.digests import DigestMatcher
from softprobe_otel.redaction.bodies import Search, rewrite_body
from softprobe_otel.redaction.encoded import Fit
from softprobe_otel.redaction.encoded_variants import same_length_placeholder
from softprobe_otel.redaction.known import same_length_setup
from softprobe_otel.redaction.replacements import apply_edits
from softprobe_otel.redaction.scrubber import resorted
from softprobe_otel.shared_state.run_state import LateSecret
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Entry, Payload, check_of, digest_of, encode_sorted
from softprobe_otel.tape.spool import Spool, cut, pack_sizes, unpack_sizes
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape


def scrub_late_secrets(tape: Tape, secrets: list[LateSecret], store: FolderStore, *, one_process: bool) -> None:
    """Remove the secrets from the tape's entries, in place.

    In `one_process`, an entry that began after a secret was known cannot hold it.
    """
    scrubber = Rewriter(tape, secrets, store)
    tape.setup.input = scrubber.value(tape.setup.input)  # a request may hand its handler the token to use
    last_known = max(secret.known_from_us for secret in secrets)
    suspects = [entry for entry in tape.entries if entry.start_us <= last_known or not one_process]
    if any(map(scrubber.holds_secret, suspects)):
        # Every payload is stored afresh, since a clean one may be a delta on one that is not.
        for entry in tape.entries:
            scrubber.rewrite(entry)


class Rewriter:
    """Removes secrets from entries, and stores their payloads afresh in `store`."""

    def __init__(self, tape: Tape, secrets: list[LateSecret], store: FolderStore) -> None:
        self._tape = tape
        self._store = store
        self._find = DigestMatcher(secrets).find
        in_answers = functools.partial(self._find, fit=self._fit)
        self._search = Search(in_answers, self._fit, in_archives=in_answers, in_pieces=in_answers)

    def _fit(self, replacement: bytes, length: int) -> bytes:
        self._tape.setup.absorb(same_length_setup(replacement.decode(), length))
        return same_length_placeholder(replacement.decode(), length).encode()

    def holds_secret(self, entry: Entry) -> bool:
        """Return whether an entry or one of its payloads holds one of the secrets."""
        if self._find(encode_sorted(entry)):
            return True
        return any(
            rewrite_body(
                self._spool(payload), entry.response.coding if payload is entry.response.body else "", self._search
            )[1]
            for payload in entry.payloads()
        )

    def rewrite(self, entry: Entry) -> None:
        """Remove the secrets from an entry, and bring its digest and check up to date."""
        request, response = entry.request, entry.response
        entry.operation = self._edited(entry.operation.encode(), None).decode()
        recorded = self._tape.canonical_request(entry)
        if (canonical := self._json(recorded, None)) != recorded:
            matched = Fields(self._tape.setup.ignore).remove_from(msgspec.json.decode(canonical))
            request.canonical_digest = digest_of(encode_sorted(matched))
        if request.stored:
            request.stored = self._store.put(canonical)
        else:
            request.canonical = Raw(canonical)
        if response.head:
            response.head = Raw(self._json(bytes(response.head), self._fit))
        if response.body:
            body = Spool(cut(self._tape.store.blocks(response.body), unpack_sizes(response.chunks or ())))
            body, changed, response.decoded = rewrite_body(body, response.coding, self._search)
            response.body, response.redacted = self._store.put(body), response.redacted or changed
            response.chunks = response.chunks and pack_sizes(body.sizes)
        request.body = request.body and self._payload(request.body)
        response.error = response.error and self._payload(response.error)
        if response.attachments:
            response.attachments = {name: self._payload(payload) for name, payload in response.attachments.items()}
        entry.check = check_of(entry)

    def _spool(self, payload: Payload) -> Spool:
        return Spool(self._tape.store.blocks(payload))

    def _payload(self, payload: Payload) -> Payload:
        return self._store.put(rewrite_body(self._spool(payload), "", self._search).body)

    def _edited(self, data: bytes, fit: Fit | None) -> bytes:
        return apply_edits(data, self._find(data, fit))

    def _json(self, data: bytes, fit: Fit | None) -> bytes:
        return data if (edited := self._edited(data, fit)) is data else resorted(edited)

    def value(self, value: Any) -> Any:
        """Return a JSON value without the secrets: the same object if it had none."""
        data = encode_sorted(value)
        return value if (edited := self._json(data, self._fit)) is data else msgspec.json.decode(edited)
