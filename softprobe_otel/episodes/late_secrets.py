"""Removes from finished entries a secret that was only later seen to be one.

A login may answer {"token": …}, which looks like any other data until the program sends it as a credential.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from softprobe_otel.canonical.bodies import Search, rewrite_body
from softprobe_otel.canonical.edits import Edit, apply_edits, without_overlaps
from softprobe_otel.canonical.fields import Fields
from softprobe_otel.canonical.known import fitted_setup
from softprobe_otel.canonical.scrubber import resorted
from softprobe_otel.canonical.spellings import fitted
from softprobe_otel.episodes.ledger import LateSecret
from softprobe_otel.tape.format import Entry, Payload, check_of, digest_of, encode_sorted
from softprobe_otel.tape.spool import Spool, cut, pack_sizes, unpack_sizes
from softprobe_otel.tape.store import FolderStore
from softprobe_otel.tape.tape import Tape


def scrub_late_secrets(tape: Tape, secrets: Sequence[LateSecret], store: FolderStore, *, one_process: bool) -> None:
    """Changes the tape's entries. In `one_process`, an entry that began after a secret was known cannot hold it."""
    scrubber = _Rewriter(tape, secrets, store)
    if secrets and tape.setup.input is not None:  # a request may hand its handler the token to use
        tape.setup.input = msgspec.json.decode(scrubber.json(encode_sorted(tape.setup.input)))
    last_known = max((secret.known_from_us for secret in secrets), default=-1)
    suspects = [entry for entry in tape.entries if secrets and (entry.start_us <= last_known or not one_process)]
    if any(map(scrubber.holds_secret, suspects)):
        # Every payload is stored afresh, since a clean one may be a delta on one that is not.
        for entry in tape.entries:
            scrubber.rewrite(entry)


class _Rewriter:
    def __init__(self, tape: Tape, secrets: Sequence[LateSecret], store: FolderStore) -> None:
        self._tape = tape
        self._store = store
        self._secrets = list({secret.digest: secret for secret in secrets}.values())
        self._search = Search(self.find, self._fit, in_archives=self.find, in_pieces=self.find)

    def _fit(self, replacement: bytes, length: int) -> bytes:
        self._tape.setup.absorb(fitted_setup(replacement.decode(), length))
        return fitted(replacement.decode(), length).encode()

    def find(self, data: bytes) -> list[Edit]:
        edits = []
        for secret in self._secrets:
            at = data.find(secret.ending, secret.length - len(secret.ending))
            while at >= 0:
                end = at + len(secret.ending)
                if hashlib.sha256(data[end - secret.length : end]).hexdigest() == secret.digest:
                    edits.append((end - secret.length, end, secret.placeholder.encode()))
                at = data.find(secret.ending, at + 1)
        return without_overlaps(edits)

    def holds_secret(self, entry: Entry) -> bool:
        if self.find(encode_sorted(entry)):
            return True
        return any(
            rewrite_body(
                self._spool(payload), entry.response.coding if payload is entry.response.body else "", self._search
            )[1]
            for payload in entry.payloads()
        )

    def rewrite(self, entry: Entry) -> None:
        request, response = entry.request, entry.response
        entry.operation = self._edited(entry.operation.encode()).decode()
        recorded = self._tape.canonical_request(entry)
        if (canonical := self.json(recorded)) != recorded:
            matched = Fields(self._tape.setup.ignore).remove_from(msgspec.json.decode(canonical))
            request.canonical_digest = digest_of(encode_sorted(matched))
        if request.stored:
            request.stored = self._store.put(canonical)
        else:
            request.canonical = Raw(canonical)
        if response.head:
            response.head = Raw(self.json(bytes(response.head)))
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

    def _edited(self, data: bytes) -> bytes:
        return apply_edits(data, self.find(data))

    def json(self, data: bytes) -> bytes:
        return data if (edited := self._edited(data)) is data else resorted(edited)
