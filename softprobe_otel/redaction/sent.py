"""Which placeholder a credential in a request gets, and when it may replay in another's place."""

from __future__ import annotations

import base64
import re

from softprobe_otel.redaction import jwts, placeholders
from softprobe_otel.redaction.known import KnownSecrets
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.secret_names import is_password
from softprobe_otel.redaction.values import is_distinctive, is_distinctive_cookie, is_opaque, looks_generated
from softprobe_otel.tape.format import Setup

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,30}")
_JWT_LESS_SIGNATURE = re.compile(rf"{jwts.UNSIGNED}\.{placeholders.PLACEHOLDER.pattern}")
_ONE_PARAMETER = re.compile(r'[a-z_]+="?([\w.+/-]+=*)"?')  # as in `Token token=…`
_SIGNED_BY = re.compile(r'(?:Credential=|oauth_token="|oauth_consumer_key="|username=")([^/",\s]+)')


class SentCredentials:
    """Chooses the placeholders of the credentials in requests."""

    def __init__(self, known: KnownSecrets) -> None:
        self._known = known
        self._sink = known.sink
        self._slots = known.recorded.credentials
        self._chosen: dict[tuple[str, str, str, bool], str] = {}

    def choose_afresh(self) -> None:
        """Forget the choices so far, since a value may now have a better name."""
        self._chosen.clear()

    def placeholder(self, scope: str, name: str, value: str, *, exact: bool = False) -> str:
        """Return the placeholder of a credential that is sent to `scope` (a host, a tool) in the field `name`.

        Where an `exact` one was recorded, no other value replays in its place.
        """
        key = (scope, name, value, exact)
        if (known := self._chosen.get(key)) is None:
            slot = f"{self._known.scrub_text(scope)} {name.lower()}"
            if name.lower().endswith("authorization"):
                known = self._authorization(slot, value)
            elif name.lower() == "cookie":
                pairs = (pair.strip().partition("=") for pair in value.split(";"))
                known = "; ".join(sorted(f"{n}={self._one(f'{slot} {n}', v, cookie=True)}" for n, _, v in pairs if n))
            else:
                known = self._one(slot, value, guessable=is_password(name))
                exact = exact or (is_password(name) and self._is_hard_coded(value, known))
                if is_password(name):
                    self._tie_to_variable(slot, value, known)
            if exact:
                self._admit_no_other(slot, known)
            self._chosen[key] = known
        return known

    def _is_hard_coded(self, password: str, shown: str) -> bool:
        """Return whether a password is written in the program's source, and so is part of the request."""
        if not self._sink or not password or MARK in password or placeholders.NAMED_FOR_SOURCE.search(shown):
            return False
        from softprobe_otel.redaction.source_text import is_hard_coded

        return is_hard_coded(password)

    def _tie_to_variable(self, slot: str, password: str, shown: str) -> None:
        """Have a password that came from a variable come from it again, whatever its value is then."""
        if self._sink and placeholders.VARIABLE_PLACEHOLDER.fullmatch(shown) and MARK not in password:
            from softprobe_otel.redaction.source_text import is_hard_coded

            self._sink.remember(Setup(credentials={f"{slot} exactly": [shown]}))
            if is_hard_coded(password):  # as `postgres` may be, while some variable happens to hold it too
                literal = placeholders.for_literal(password, guessable=True)
                self._sink.remember(Setup(credentials={f"{slot} as {literal}": [shown]}))

    def _admit_no_other(self, slot: str, shown: str) -> None:
        if self._sink and not placeholders.NAMED_FOR_SOURCE.search(shown):
            self._sink.remember(Setup(credentials={f"{slot} exactly": placeholders.PLACEHOLDER.findall(shown)}))

    def _authorization(self, slot: str, value: str) -> str:
        scheme, _, rest = value.strip().partition(" ")
        if not rest or not _SCHEME.fullmatch(scheme) or looks_generated(scheme):
            return value if scheme.lower() == "bearer" else self._one(slot, value)
        if scheme.lower() == "basic" and (pair := _basic_pair(rest)):
            user, password = pair
            key_is_user = len(password) <= 1 or (is_opaque(user) and not is_distinctive(password))
            user = self._one(f"{slot} user", user) if key_is_user else user
            hidden = self._one(slot, password, guessable=True)
            if not (key_is_user or looks_generated(password)) and self._is_hard_coded(password, hidden):
                self._admit_no_other(slot, hidden)
            if not key_is_user:
                self._tie_to_variable(slot, password, hidden)
            shown = f"{self._known.scrub_text(user)}:{hidden}"
            encoded = placeholders.placeholder("basic", *placeholders.PLACEHOLDER.findall(shown)).replace(
                "_secret_", "_"
            )
            self._known.learn(rest, MARK + encoded.lstrip("_"), everywhere=is_distinctive(rest))
            return f"{scheme} {shown}"
        if signers := _SIGNED_BY.findall(rest):  # a signature differs each time; who signed does not
            return " ".join([scheme, *(self._one(f"{slot} {n}", signer) for n, signer in enumerate(signers))])
        shown = self._one(slot, rest.strip())
        if (parameter := _ONE_PARAMETER.fullmatch(rest.strip())) and is_opaque(parameter[1]) and MARK not in rest:
            self._known.learn(parameter[1], shown, everywhere=True, late=True)
        return f"{scheme} {shown}"

    def _one(self, slot: str, value: str, *, guessable: bool = False, cookie: bool = False) -> str:
        value = value.strip('"') if cookie else value
        names = self._known.names.get(value)
        for name in names or [value]:
            if taken_over := self._slots.get(f"{slot} as {name}"):
                return taken_over[0]
        if not value or placeholders.PLACEHOLDER.fullmatch(value):
            return value
        recorded = self._slots.get(slot, [])
        if names is None and (token := self._issued_token(value, recorded)):
            return token
        if names is None and (MARK in value or placeholders.NAMED_FOR_SOURCE.search(self._known.scrub_text(value))):
            names = [self._known.around_known(value)]
            if names[0] == self._known.scrub_text(value):
                return names[0]
        if names is None:
            issued = self._sink.shared_placeholder(value, issued_as=None) if self._sink else None
            names = [issued or placeholders.for_literal(value, guessable=guessable)]
        chosen = next((name for name in names if name in recorded), None)
        chosen = chosen or next(iter(self._slots.get(f"{slot} as {names[0]}", ())), None)
        if chosen is None and guessable and (same := placeholders.for_literal(value, guessable=True)) in recorded:
            chosen = same  # the password has moved from the code to a variable
        if chosen is None:
            # A cookie that the program sets itself is as often a preference, which changes the answer.
            exchangeable = len(recorded) == 1 and (not cookie or is_opaque(value))
            exchangeable = exchangeable and f"{slot} exactly" not in self._slots
            chosen = recorded[0] if exchangeable and self._takes_over(names, recorded[0]) else names[0]
        self._known.learn(
            value,
            chosen,
            everywhere=is_distinctive_cookie(slot.rpartition(" ")[2], value) if cookie else is_distinctive(value),
            late=True,
        )
        if self._sink:
            self._sink.remember(Setup(credentials={slot: [chosen]}))
            if chosen != names[0]:  # a replay of the `out` tape will send this one's own placeholder
                self._sink.remember(Setup(credentials={f"{slot} as {names[0]}": [chosen]}))
        return chosen

    def _issued_token(self, value: str, recorded: list[str]) -> str | None:
        """Return a JWT as the answer that gave it is taped, with a placeholder for its signature alone."""
        if not value.startswith("eyJ") or placeholders.for_literal(value, guessable=False) in recorded:
            return None
        return shown if _JWT_LESS_SIGNATURE.fullmatch(shown := self._known.scrub_text(value)) else None

    def _takes_over(self, names: list[str], recorded: str) -> bool:
        """Whether a credential that the tape does not know replays as the only one that it knows in this place."""
        if self._known.on_tape.intersection(names):
            return False
        return not any(known == recorded or known.endswith(f" {recorded}") for known in self._chosen.copy().values())


def _basic_pair(encoded: str) -> tuple[str, str] | None:
    try:
        user, colon, password = base64.b64decode(encoded, validate=True).decode(errors="replace").partition(":")
    except ValueError:
        return None
    return (user, password) if colon else None
