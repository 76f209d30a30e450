"""The placeholder for each secret, by where it was met: in a variable, a request, an answer or any text."""

from __future__ import annotations

import functools
import os
import re
from urllib.parse import quote, unquote

from softprobe_otel.redaction import fingerprints, placeholders
from softprobe_otel.redaction.encoded_variants import raw_bytes, same_length_placeholder
from softprobe_otel.redaction.exporter_variables import exporter_header_values, is_exporter_variable
from softprobe_otel.redaction.known import KnownSecrets, SecretSink
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.replacements import Literals, apply_edits, without_overlaps
from softprobe_otel.redaction.secret_names import (
    hides_variable,
    is_distinctive,
    is_distinctive_cookie,
    is_password,
    is_secret_variable,
    looks_generated,
)
from softprobe_otel.redaction.sent import SentCredentials
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Setup

_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
_WEBHOOK_KEY = re.compile(r"\Ahttps?://[^/]+/(?:\S*[/=])?((?=[\w-]*[\dA-Z])[\w-]{20,})/?\Z")
_SHORTEST_TYPED = 4  # a shorter one is hidden only in its own place
_RESTORABLE = re.compile(r"[\w.~+=-][\w.~+/=-]{11,}", re.ASCII)


def _secret_parts(name: str, value: str) -> list[str]:
    parts = [unquote(match[1]) for match in _URL_PASSWORD.finditer(value)] + exporter_header_values(name, value)
    return parts + (_WEBHOOK_KEY.findall(value) if "HOOK" in name.upper() else [])


@functools.lru_cache(maxsize=4096)
def _holds_secret(variable: tuple[str, str]) -> bool:
    """Return whether a variable holds a secret by the default rules. Each episode asks about the same ones."""
    return is_secret_variable(*variable) or bool(_secret_parts(*variable))


class Secrets:
    """Chooses the placeholder for each secret, by where it was met."""

    def __init__(self, redact: Fields, recorded: Setup | None = None, sink: SecretSink | None = None) -> None:
        self.known = KnownSecrets(recorded or Setup(), sink)
        self.redact = redact
        self._sent = SentCredentials(self.known)
        self.for_request_credential = self._sent.placeholder
        self._environment: object = None
        self._variables: dict[str, str] = {}
        self._masked = Literals()  # from each stand-in back to its value

    def recognise(self, request: bytes) -> dict[str, str]:
        """Return the words of a request whose fingerprints are on the tape, each with its placeholder."""
        return fingerprints.recognise(self.known, request)

    def adopt(self, value: str, placeholder: str) -> None:
        """Replace `value` with `placeholder` wherever it appears from now on."""
        self.known.adopt(value, placeholder)

    def scrub_text(self, text: str) -> str:
        """Return `text` with placeholders for the secrets that are already known."""
        return self.known.scrub_text(text)

    def refresh(self) -> None:
        """Take in variables that were set since the last call, by dotenv for one."""
        current = getattr(os.environ, "_data", os.environ)  # comparing the raw table costs a fraction of a microsecond
        if current == self._environment:
            return
        first, snapshot = self._environment is None, dict(current)
        listed = {}
        news = os.environ.copy().items() - self._variables.items()
        for name, value in sorted(news if self.redact.raw else filter(_holds_secret, news)):
            if placeholder := self._take_variable(name, value, late=not first):
                listed[name] = placeholder
        self._variables.update(news)
        if listed and self.known.sink:
            self.known.sink.remember(Setup(environment=listed))
        self._environment = snapshot

    def _take_variable(self, name: str, value: str, *, late: bool) -> str | None:
        """Learn the secrets in a variable. Returns its placeholder if the whole value is one."""
        parts = _secret_parts(name, value)
        whole = hides_variable(self.redact, name, value)
        if MARK in value or not (whole or parts):
            return None
        placeholder = self.known.recorded.environment.get(name) or placeholders.for_variable(name)
        named = self.redact.has_variable(name)
        for secret in [value.strip()] if whole else parts:
            self.known.learn(
                secret, placeholder, everywhere=is_distinctive(secret) or (named and len(secret) > 3), late=late
            )
        for part in parts if whole else ():
            self.known.learn(
                part, placeholders.placeholder("password_in", name), everywhere=is_distinctive(part), late=late
            )
        self._sent.choose_afresh()
        return self.known.names[value.strip()][0] if whole and not is_exporter_variable(name) else None

    def mask_here(self, value: str) -> str:
        """Return a placeholder for a value that may be a credential. Its other occurrences are left alone."""
        scrubbed = self.scrub_text(value)
        return scrubbed if MARK in scrubbed else placeholders.for_literal(value, guessable=False)

    def mask_reversibly(self, value: str, *, after: str = "") -> str:
        """Return what `mask_here` does, and hide the value's echoes too: all, or those `after` a label.

        A replay must send the same value, so it can `restore` them, and an id that is no secret comes to no harm.
        """
        value = self._masked.replacements.get(raw_bytes(value), b"").decode() or value
        shown = self.mask_here(value)
        if _RESTORABLE.fullmatch(value) and MARK not in self.scrub_text(value) and looks_generated(value):
            for variant in {value, quote(value, safe="")} if after else {value}:
                stand_in = same_length_placeholder(shown, len(variant))
                self._masked.add(stand_in.encode(), variant.encode())
                self.known.literals.add(raw_bytes(after + variant), raw_bytes(after + stand_in))
        return shown

    def restore(self, answer: bytes) -> bytes:
        """Return a recorded answer with what `mask_reversibly` took out of it. Its length stays the same."""
        if not self._masked.replacements:
            return answer
        return apply_edits(answer, without_overlaps(self._masked.find(answer)))

    def for_response_credential(self, name: str, value: str, *, cookie: bool = False) -> str:
        """Return the placeholder for a credential that an answer hands to the program."""
        if not value or MARK in value:
            return value
        if value not in self.known.names:
            if placeholders.NAMED_FOR_SOURCE.search(self.scrub_text(value)):
                self.known.learn(value, self.known.around_known(value), everywhere=True)
                return self.known.names[value][0]
            agreed = self.known.sink.shared_placeholder(value, issued_as=name) if self.known.sink else None
            placeholder = agreed or placeholders.for_literal(value, guessable=is_password(name))
            self.known.learn(
                value, placeholder, everywhere=is_distinctive_cookie(value) if cookie else is_distinctive(value)
            )
        return self.known.names[value][0]

    def for_typed_password(self, password: str) -> str:
        """Return the placeholder for what a person typed at a prompt. A plain word is a secret too here."""
        placeholder = self.for_response_credential("password", password)
        for variant in {password, password.strip()}:
            if len(variant) >= _SHORTEST_TYPED and placeholder != password:
                self.adopt(variant, placeholder)
        return placeholder

    def for_pattern_match(self, value: str, *, guessable: bool = False) -> str:
        """Return the placeholder for a secret that its form gave away, in a request or an answer alike."""
        if MARK in value:
            return self.scrub_text(value)
        if value not in self.known.names:
            self.known.learn(
                value, placeholders.for_literal(value, guessable=guessable), everywhere=is_distinctive(value)
            )
        return self.known.names[value][0]

    def for_labelled_value(self, value: str, *, guessable: bool) -> str:
        """Return the placeholder for a secret that its label gave away. Earlier entries are searched for it."""
        if value not in self.known.names:
            name = placeholders.for_literal(value, guessable=guessable and not looks_generated(value))
            self.known.learn(value, name, everywhere=is_distinctive(value), late=True)
            if self.known.sink:
                self.known.sink.remember(Setup(credentials={"labelled": [name]}))
        return self.known.names[value][0]
