"""The placeholder for each secret, by where it was met: in a variable, a request, an answer or any text."""

from __future__ import annotations

import functools
import os
import re
from urllib.parse import quote, unquote

from softprobe_otel._util.environ import variables
from softprobe_otel._util.lazy import lazy_pattern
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

_URL_PASSWORD = lazy_pattern(r"://[^\s/:@]*:([^\s/]+)@")
_WEBHOOK_KEY = lazy_pattern(r"\Ahttps?://[^/]+/(?:\S*[/=])?((?=[\w-]*[\dA-Z])[\w-]{20,})/?\Z")
_SHORTEST_TYPED = 4  # a shorter one is hidden only in its own place
_RESTORABLE = lazy_pattern(r"[\w.~+=-][\w.~+/=-]{11,}", re.ASCII)


def _secret_parts(name: str, value: str) -> list[str]:
    parts = [unquote(match[1]) for match in _URL_PASSWORD.finditer(value)] + exporter_header_values(name, value)
    return parts + (_WEBHOOK_KEY.findall(value) if "HOOK" in name.upper() else [])


@functools.lru_cache(maxsize=4096)
def _holds_secret(variable: tuple[str, str]) -> bool:
    """With no `redact`. Each episode asks this of the same variables."""
    return is_secret_variable(*variable) or bool(_secret_parts(*variable))


class Secrets(KnownSecrets):
    def __init__(self, redact: Fields, recorded: Setup | None = None, notary: SecretSink | None = None) -> None:
        super().__init__(recorded or Setup(), notary)
        self.redact = redact
        self._sent = SentCredentials(self)
        self.sent = self._sent.placeholder
        self._environment: object = None
        self._variables: dict[str, str] = {}
        self._withheld = Literals()  # from each stand-in back to its value

    recognise = fingerprints.recognise

    def refresh(self) -> None:
        """Take in variables that were set since the last call, by dotenv for one."""
        current = getattr(os.environ, "_data", os.environ)  # comparing the raw table costs a fraction of a microsecond
        if current == self._environment:
            return
        first, snapshot = self._environment is None, dict(current)
        listed = {}
        news = variables().items() - self._variables.items()
        for name, value in sorted(news if self.redact.spelled else filter(_holds_secret, news)):
            if placeholder := self._take_variable(name, value, late=not first):
                listed[name] = placeholder
        self._variables.update(news)
        if listed and self.notary:
            self.notary.remember(Setup(environment=listed))
        self._environment = snapshot

    def _take_variable(self, name: str, value: str, *, late: bool) -> str | None:
        """Learn the secrets in a variable. Returns its placeholder if the whole value is one."""
        parts = _secret_parts(name, value)
        whole = hides_variable(self.redact, name, value)
        if MARK in value or not (whole or parts):
            return None
        placeholder = self.recorded.environment.get(name) or placeholders.for_variable(name)
        named = self.redact.has_variable(name)
        for secret in [value.strip()] if whole else parts:
            self.learn(secret, placeholder, everywhere=is_distinctive(secret) or (named and len(secret) > 3), late=late)
        for part in parts if whole else ():
            self.learn(part, placeholders.placeholder("password_in", name), everywhere=is_distinctive(part), late=late)
        self._sent.choose_afresh()
        return self.names[value.strip()][0] if whole and not is_exporter_variable(name) else None

    def hidden(self, value: str) -> str:
        """What stands for a value that may or may not be a credential. It is hidden in this place only."""
        scrubbed = self.scrub_text(value)
        return scrubbed if MARK in scrubbed else placeholders.for_literal(value, guessable=False)

    def withheld(self, value: str, *, after: str = "") -> str:
        """As `hidden`, and its echoes are hidden too: all, or those `after` a label.

        A replay must send the same value, so it can `restore` them, and an id that is no secret comes to no harm.
        """
        value = self._withheld.replacements.get(raw_bytes(value), b"").decode() or value
        shown = self.hidden(value)
        if _RESTORABLE.fullmatch(value) and MARK not in self.scrub_text(value) and looks_generated(value):
            for spelling in {value, quote(value, safe="")} if after else {value}:
                stand_in = same_length_placeholder(shown, len(spelling))
                self._withheld.add(stand_in.encode(), spelling.encode())
                self.literals.add(raw_bytes(after + spelling), raw_bytes(after + stand_in))
        return shown

    def restore(self, answer: bytes) -> bytes:
        """A recorded answer with what was `withheld` from it. Its length stays the same."""
        if not self._withheld.replacements:
            return answer
        return apply_edits(answer, without_overlaps(self._withheld.find(answer)))

    def issued(self, name: str, value: str, *, cookie: bool = False) -> str:
        """What stands for a credential that an answer hands to the program."""
        if not value or MARK in value:
            return value
        if value not in self.names:
            if placeholders.NAMED_FOR_SOURCE.search(self.scrub_text(value)):
                self.learn(value, self.around_known(value), everywhere=True)
                return self.names[value][0]
            agreed = self.notary.shared_placeholder(value, issued_as=name) if self.notary else None
            placeholder = agreed or placeholders.for_literal(value, guessable=is_password(name))
            self.learn(value, placeholder, everywhere=is_distinctive_cookie(value) if cookie else is_distinctive(value))
        return self.names[value][0]

    def typed(self, password: str) -> str:
        """For one that a person typed. A plain word is a secret too here, and keys get pasted with a space."""
        placeholder = self.issued("password", password)
        for spelling in {password, password.strip()}:
            if len(spelling) >= _SHORTEST_TYPED and placeholder != password:
                self.adopt(spelling, placeholder)
        return placeholder

    def spotted(self, value: str, *, guessable: bool = False) -> str:
        """What stands for a secret that was recognised by its form, in a request or in an answer alike."""
        if MARK in value:
            return self.scrub_text(value)
        if value not in self.names:
            self.learn(value, placeholders.for_literal(value, guessable=guessable), everywhere=is_distinctive(value))
        return self.names[value][0]

    def labelled(self, value: str, *, guessable: bool) -> str:
        """As `spotted`, for one that only its label gave away, and that earlier entries may therefore hold."""
        if value not in self.names:
            name = placeholders.for_literal(value, guessable=guessable and not looks_generated(value))
            self.learn(value, name, everywhere=is_distinctive(value), late=True)
            if self.notary:
                self.notary.remember(Setup(credentials={"labelled": [name]}))
        return self.names[value][0]
