"""The placeholder for each secret, by where it was met: in a variable, a request, an answer or any text."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from urllib.parse import quote, unquote

from softprobe_otel.redaction import fingerprints, placeholders
from softprobe_otel.redaction.encoded_variants import raw_bytes, same_length_placeholder
from softprobe_otel.redaction.exporter_variables import exporter_header_values, is_exporter_variable
from softprobe_otel.redaction.known import KnownSecrets, SecretSink
from softprobe_otel.redaction.older_tapes import OlderTape
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.replacements import Literals, apply_edits, without_overlaps
from softprobe_otel.redaction.secret_names import (
    Label,
    hides_variable,
    is_password,
    is_secret_variable,
    label_of,
)
from softprobe_otel.redaction.sent import SentCredentials
from softprobe_otel.redaction.values import (
    has_credential_form,
    is_distinctive,
    is_distinctive_cookie,
    is_session_cookie,
    is_stand_in,
    is_wording,
    looks_generated,
)
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Setup

_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
_WEBHOOK_KEY = re.compile(r"\Ahttps?://[^/]+/(?:\S*[/=])?((?=[\w-]*[\dA-Z])[\w-]{20,})/?\Z")
_SOURCE = re.compile(r"__secret_(?:basic_)?(?:env|file|password_in)_(\w+?)__")
_MOST_NOTED = 200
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

    def __init__(
        self,
        redact: Fields,
        recorded: Setup | None = None,
        sink: SecretSink | None = None,
        *,
        ordinary: Fields | None = None,
        older: OlderTape | None = None,
    ) -> None:
        self.known = KnownSecrets(recorded or Setup(), sink, older)
        self.redact = redact
        self.ordinary = Fields(self.known.recorded.ordinary) if ordinary is None else ordinary
        self.on_unsearched: Callable[[str], object] = lambda _: None  # is told of data that could not be searched
        self.ordinary_values: set[str] = set()
        self.redacted: set[bytes] = set()  # the placeholders that only `redact` has given
        self._sent = SentCredentials(self.known)
        self._environment: object = None
        self._variables: dict[str, str] = {}
        self._masked = Literals()  # from each stand-in back to its value
        self._guessable: dict[bytes, str] = {}  # by placeholder, the secrets that a program's own text may have too
        self._reversible: set[str] = set()
        self._noted: set[str] = set()

    def recognise(self, request: bytes) -> list[dict[str, str]]:
        """Return each way to take words of a request for secrets whose fingerprints are on the tape."""
        return fingerprints.recognise(self.known, request)

    def note(self, name: str) -> None:
        """List the name of something that was replaced, for the recording's summary."""
        if self.known.sink and name not in self._noted and len(self._noted) < _MOST_NOTED:
            self._noted.add(name)
            words = re.sub(r"[A-Za-z0-9]{16,}", lambda word: "…" if looks_generated(word[0]) else word[0], name)
            self.known.sink.remember(Setup(replaced=[self.scrub_text(words).strip("-")[:64]]))

    def note_replaced(self, shown: set[bytes], *, in_request: bool) -> None:
        """Take note of the placeholders that known secrets have just been given in some data."""
        for placeholder in shown if self.known.sink else ():
            for source in _SOURCE.findall(placeholder.decode(errors="replace")):
                self.note(source)
            if in_request and (value := self._guessable.get(placeholder)):
                self._note_in_text(value, placeholder.decode())

    def _note_in_text(self, value: str, placeholder: str) -> None:
        """A replay that is not given the secret can then still tell it in text that the program wrote itself."""
        if self.known.sink:
            self.known.sink.remember(Setup(credentials={fingerprints.text_slot(value): [placeholder]}))

    def _learn(self, value: str, placeholder: str, *, everywhere: bool, late: bool = False) -> None:
        self.known.learn(value, placeholder, everywhere=everywhere, late=late)
        if not looks_generated(value) and placeholders.NAMED_FOR_SOURCE.match(placeholder):
            self._guessable[placeholder.encode()] = value

    def for_request_credential(self, scope: str, name: str, value: str, *, exact: bool = False) -> str:
        """Return the placeholder for a credential that the program sends to `scope`, such as a host, as `name`.

        Where an `exact` one was recorded, no other takes its place.
        """
        known = self.known
        if known.older and not self.was_credential(scope, name, value) and (shown := self._as_recorded(value)):
            return shown
        if self.is_ordinary(name, value) and not self.was_credential(scope, name, value):
            return value
        scheme, _, token = value.partition(" ")
        if name.lower().endswith("authentication") and scheme.lower() in ("bearer", "token") and token:
            shown = f"{scheme} {self._sent.placeholder(scope, name, token, exact=exact)}"
        else:
            shown = self._sent.placeholder(scope, name, value, exact=exact)
        if known.sink and shown != value:
            for source in _SOURCE.findall(shown) or [name]:
                self.note(source)
        return shown

    def is_ordinary(self, name: str, value: str) -> bool:
        """Return whether the user, in this run or in the recording, has declared a request's field ordinary."""
        fields = self.ordinary
        if fields.has_name(name) or [name] in fields.paths or ["**", name] in fields.paths:
            self.ordinary_values.add(value)
            return True
        return bool(self.known.recorded.ordinary) and self.known.is_open(value)

    def was_credential(self, scope: str, name: str, value: str) -> bool:
        """Return whether a value is a known secret, or an older tape has a credential in this place of a request."""
        older = self.known.older
        return value in self.known.names or bool(older and older.has_slot(f"{self.scrub_text(scope)} {name.lower()}"))

    def _as_recorded(self, value: str) -> str | None:
        """Return what an older tape has for a value that this run has not met: a placeholder, or the value itself."""
        shown = self.known.older.as_recorded(value) if self.known.older and MARK not in value else None
        if shown and shown != value:
            self.known.learn(value, shown, everywhere=is_distinctive(value))
        return shown

    def if_known(self, name: str, value: str, *, in_request: bool = False) -> str:
        """Return a known secret's placeholder, for a value that follows a credential's name but looks like none."""
        known, slots = self.known, self.known.recorded.credentials
        if not (names := known.names.get(value)):
            if in_request and slots and len(value) > 2 and (taped := slots.get(fingerprints.text_slot(value))):
                return taped[0]
            is_hidden = known.older and len(value) >= 4 and not is_stand_in(value) and not known.older.holds(value)
            return (is_hidden and self._as_recorded(value)) or value
        own = placeholders.for_variable(name)
        is_plain = is_stand_in(value) or is_wording(value) or label_of(name) in (Label.LIKELY, Label.UNCLEAR)
        if (is_plain and own not in names) or (known.older and known.older.holds(value)):
            return value
        shown = own if own in names else names[0]
        if in_request and known.recorded.episode_id and not known.older and not self._was_in_text(shown):
            return value  # in the recording this was no secret
        self.note_replaced({shown.encode()}, in_request=False)
        if in_request:
            self._note_in_text(value, shown)
        return shown

    def _was_in_text(self, placeholder: str) -> bool:
        slots = self.known.recorded.credentials
        return any(placeholder in names for slot, names in slots.items() if slot.startswith("in text "))

    def adopt(self, value: str, placeholder: str) -> None:
        """Replace `value` with `placeholder` wherever it appears from now on."""
        self._learn(value, placeholder, everywhere=True)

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
        named, placeholder = self.redact.has_variable(name), self.known.recorded.environment.get(name)
        whole = whole or bool(placeholder and value.strip() and not parts)  # under the rules that made the tape
        if MARK in value or not (whole or parts) or (self.ordinary.has_variable(name) and not named):
            return None
        if self.known.older and whole and not (placeholder or named or parts) and self._as_recorded(value.strip()):
            return None  # under the tape's rules this variable was no secret
        placeholder = placeholder or placeholders.for_variable(name)
        for secret in [value.strip()] if whole else parts:
            self._learn(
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
            self._reversible.add(after + value)
            for variant in {value, quote(value), quote(value, safe="")}:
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
        if value not in self.known.names or (cookie and not is_distinctive(value)):
            is_declared = self.ordinary.has_name("set-cookie" if cookie else name)
            if is_declared or (cookie and not is_session_cookie(name, value)) or self.known.is_open(value):
                return value
        if value not in self.known.names:
            self.note(f"cookie {name}" if cookie else name)
            if placeholders.NAMED_FOR_SOURCE.search(self.scrub_text(value)):
                self.known.learn(value, self.known.around_known(value), everywhere=True)
                return self.known.names[value][0]
            agreed = self.known.sink.shared_placeholder(value, issued_as=name) if self.known.sink else None
            placeholder = agreed or placeholders.for_literal(value, guessable=is_password(name))
            self._learn(
                value,
                placeholder,
                everywhere=is_distinctive_cookie(name, value) if cookie else has_credential_form(value),
            )
        return self.known.names[value][0]

    def for_typed_password(self, password: str) -> str:
        """Return the placeholder for what a person typed at a prompt. A plain word is a secret too here."""
        placeholder = self.for_response_credential("password", password)
        for variant in {password, password.strip()}:
            if len(variant) >= _SHORTEST_TYPED and placeholder != password:
                self.adopt(variant, placeholder)
        return placeholder

    def for_pattern_match(self, value: str, *, name: str = "", guessable: bool = False) -> str:
        """Return the placeholder for a secret that its form gave away, in a request or an answer alike."""
        if MARK in value:
            return self.scrub_text(value)
        if value not in self.known.names:
            if shown := self._as_recorded(value):
                return shown
            self.note(name or "--redact")
            self._learn(value, placeholders.for_literal(value, guessable=guessable), everywhere=is_distinctive(value))
        return self.known.names[value][0]

    def for_redacted(self, value: str) -> str:
        """Return the placeholder for a value that one of the user's `redact` fields has reached."""
        if MARK in value:
            return self.scrub_text(value)
        if value not in self.known.names:
            self.note("--redact")
            self.redacted.add((shown := placeholders.for_literal(value, guessable=False)).encode())
            self._learn(value, shown, everywhere=is_distinctive(value))
        return self.known.names[value][0]

    def for_labelled_value(self, value: str, *, name: str, guessable: bool) -> str:
        """Return the placeholder for a secret that its label gave away. Earlier entries are searched for it."""
        if value not in self.known.names:
            if self._reversible & {value, f"{name}={value}"}:  # its echo gets a stand-in, which replay turns back
                return value
            if shown := self._as_recorded(value):
                return shown
            shown = placeholders.for_literal(value, guessable=guessable and not looks_generated(value))
            self.note(name)
            self._learn(value, shown, everywhere=has_credential_form(value), late=True)
            if self.known.sink:
                self.known.sink.remember(Setup(credentials={"labelled": [shown]}))
        return self.known.names[value][0]
