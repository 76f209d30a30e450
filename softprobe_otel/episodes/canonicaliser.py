"""Turns an episode's calls, and its tape's entries, into the keys that they are matched by."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import msgspec

from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.index import Key
from softprobe_otel.matching.difference import differences
from softprobe_otel.matching.folders import Folders
from softprobe_otel.matching.keys import RequestKeys
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.format import READINGS, Entry
from softprobe_otel.tape.tape import Tape

_FIELDS_NAMED = 5


class Canonicaliser:
    """Cleans calls of credentials and local paths, and keys them. `replayed` is empty unless the run is a replay."""

    def __init__(self, keys: RequestKeys, secrets: Secrets, replayed: Tape) -> None:
        self.keys, self._secrets, self._tape = keys, secrets, replayed
        recorded = replayed.setup
        self._recorded_folders = Folders(recorded.folders, *recorded.later_folders)
        self._cleaned = functools.lru_cache(4096)(lambda text, secrets_known: keys.name(text))
        # Entries are keyed afresh only if this run leaves out or hides more than the recording did.
        self._hides_more = len(secrets.redact.raw) > len(set(recorded.redact))
        self._rekeys = self._hides_more or len(keys.ignore.raw) > len(set(recorded.ignore))
        if not keys.ignore and not self._hides_more:
            keys.recorded = {entry.request.canonical_digest for entry in replayed.entries}

    def canonicalise(self, call: Call, *, with_site: bool = True) -> bytes:
        """Return the call's canonical request. Also clean its names, and fill in its call site."""
        self._secrets.refresh()
        canonical = self.keys.canonical(call.request, call.scope or call.operation)
        self.clean_names(call, with_site=with_site)
        return canonical

    def clean_names(self, call: Call, *, with_site: bool = True) -> None:
        """Remove credentials and local paths from the call's operation, site and parent."""
        if not (call.category in READINGS and call.piecewise):  # whose names are the tape's own
            call.operation = self.clean(call.operation)
        if with_site or call.call_site:
            call.call_site = self.clean(call.call_site or call_site())
        call.causal_parent = call.causal_parent and self.clean(call.causal_parent)

    def alternatives(self, call: Call, canonical: bytes) -> Iterator[tuple[bytes, dict[str, str]]]:
        """Yield the other canonical forms that the recording may have given a call.

        Each comes with the words that it takes for secrets, and their placeholders.
        """
        # Text that happens to equal this run's folder, such as /app, was no path in the recording.
        yield self.keys.canonical(call.request, call.scope or call.operation, self._recorded_folders), {}
        for request in call.alternatives() if call.alternatives else ():
            yield self.keys.canonical(request, call.scope or call.operation), {}
        for recognised in self._secrets.recognise(canonical):
            replaced = canonical
            for word in sorted(recognised, key=len, reverse=True):
                replaced = replaced.replace(word.encode(), recognised[word].encode())
            yield replaced, recognised

    def adopt(self, recognised: dict[str, str]) -> None:
        """Learn the secrets of an alternative that has matched an entry."""
        for word, placeholder in recognised.items():
            self._secrets.adopt(word, placeholder)

    def scrub_again(self, call: Call, canonical: bytes) -> bytes:
        """Clean a call of the secrets that were learnt since it was canonicalised."""
        call.operation = self.clean(call.operation)
        return self._secrets.scrub_text(canonical.decode()).encode()

    def site_of(self, call: Call) -> str:
        """Return where the call was made. The stack is searched on demand, so ask during the call."""
        call.call_site = call.call_site or self.clean(call_site())
        return call.call_site

    def clean(self, text: str) -> str:
        """Return an operation or a call site with no credential and no local path."""
        return self._cleaned(text, len(self._secrets.known.literals.replacements))

    def key(self, call: Call, canonical: bytes) -> Key:
        """Return the key of a canonicalised call."""
        return call.category, self.keys.matched_name(call.operation), self.keys.digest(canonical)

    def key_of(self, entry: Entry) -> Key:
        """Return the key of an entry, under this run's `ignore` and `redact`."""
        digest = self.keys.digest(self.canonical_of(entry)) if self._rekeys else entry.request.canonical_digest
        return entry.category, self.keys.matched_name(entry.operation), digest

    def ignored_differences(self, entry: Entry, call: Call, canonical: bytes | None) -> list[str]:
        """Return the first few ignored fields in which a call differs from the entry that matches it."""
        if not self.keys.ignore:
            return []
        canonical, recorded = canonical or self.canonicalise(call), self.canonical_of(entry)
        if canonical == recorded:
            return [] if call.operation == entry.operation else ["operation"]
        if self.keys.digest(canonical) != self.key_of(entry)[2]:  # its instrumentor chose it, by a request in part
            return []
        found = differences(msgspec.json.decode(recorded), msgspec.json.decode(canonical))
        return [difference.field for difference in itertools.islice(found, _FIELDS_NAMED)]

    def canonical_of(self, entry: Entry) -> bytes:
        """Return an entry's request, less the secrets that only this run was told of."""
        canonical = self._tape.canonical_request(entry)
        if not self._hides_more:
            return canonical
        request = self.keys.hide_fields(msgspec.json.decode(canonical), entry.operation)
        return self.keys.canonical(request, entry.operation)
