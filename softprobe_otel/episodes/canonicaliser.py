"""Turns an episode's calls, and its tape's entries, into the keys that they are matched by."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.index import Key
from softprobe_otel.matching.folders import Folders, current_folders
from softprobe_otel.matching.keys import RequestKeys
from softprobe_otel.matching.prefix_cache import Conversations
from softprobe_otel.redaction.scrubber import Scrubber
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Entry, Setup

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.episodes.recorder import Recorder

_recorded_key: Callable[[Entry], Key] = attrgetter("category", "operation", "request.canonical_digest")


class Canonicaliser:
    def __init__(self, episode: Episode, recorder: Recorder | None) -> None:
        plan, options = episode.plan, episode.plan.options
        self._episode = episode
        recorded = episode.tape.setup if plan.mode == "replay" else Setup()
        self.secrets = Secrets(Fields([*recorded.redact, *options.get("redact", ())]), recorded, recorder)
        self.scrubber = Scrubber(self.secrets)
        self.conversations = Conversations()
        self.folders = folders = plan.folders or current_folders(plan.workspace.get("root")) | plan.more_folders
        if recorder:
            recorder.scrubber = self.scrubber
            is_elsewhere = recorded.folders not in ({}, folders)
            recorder.remember(Setup(later_folders=[folders]) if is_elsewhere else Setup(folders=folders))
        self._recorded_folders = Folders(recorded.folders, *recorded.later_folders)
        ignore = Fields([*recorded.ignore, *options.get("ignore", ())])
        self.keys = RequestKeys(
            self.scrubber, Folders(recorded.folders or folders, *recorded.later_folders, folders), ignore
        )
        self._known, clean = self.secrets.literals.replacements, self.keys.name
        self._cleaned = functools.lru_cache(4096)(lambda text, secrets_known: clean(text))
        self.secrets.refresh()
        # Entries are keyed afresh only if this run leaves out or hides more than the recording did.
        self._hides_more = len(self.secrets.redact.spelled) > len(set(recorded.redact))
        self._rekeys = self._hides_more or len(ignore.spelled) > len(set(recorded.ignore))
        if plan.mode == "replay" and not ignore and not self._hides_more:
            self.keys.recorded = {entry.request.canonical_digest for entry in episode.tape.entries}
        self.key_of = self._key_afresh if self._rekeys or ignore.patterns else _recorded_key

    def _key_afresh(self, entry: Entry) -> Key:
        digest = self.keys.digest(self.canonical_of(entry)) if self._rekeys else entry.request.canonical_digest
        return entry.category, self.keys.matched_name(entry.operation), digest

    def canonical_of(self, entry: Entry) -> bytes:
        """An entry's request, less the secrets that only this run was told of."""
        canonical = self._episode.tape.canonical_request(entry)
        if not self._hides_more:
            return canonical
        return self.keys.canonical(
            self.keys.hide_fields(msgspec.json.decode(canonical), entry.operation), entry.operation
        )

    def canonicalise(self, call: Call, *, with_site: bool = True) -> bytes:
        """The call's canonical request. Also cleans its names, and fills in its call site."""
        self.secrets.refresh()
        canonical = self.keys.canonical(call.request, call.scope or call.operation)
        known = len(self._known)
        call.operation = self._cleaned(call.operation, known)
        if with_site or call.call_site:
            call.call_site = self._cleaned(call.call_site or call_site(), known)
        call.causal_parent = call.causal_parent and self._cleaned(call.causal_parent, known)
        return canonical

    def site_of(self, call: Call) -> str:
        """A plain replay seldom needs a call's site, so the stack is searched only on this demand, during the call."""
        call.call_site = call.call_site or self._name(call_site())
        return call.call_site

    def _name(self, text: str) -> str:
        return self._cleaned(text, len(self._known))

    def key(self, call: Call, canonical: bytes) -> Key:
        return call.category, self.keys.matched_name(call.operation), self.keys.digest(canonical)
