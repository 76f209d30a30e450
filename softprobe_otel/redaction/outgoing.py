"""Finds the placeholders that a live call would send out in place of credentials."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from softprobe_otel.redaction.placeholders import PLACEHOLDER, VARIABLE_PLACEHOLDER
from softprobe_otel.redaction.secret_names import Secrecy, secrecy
from softprobe_otel.redaction.signatures import signings_in
from softprobe_otel.redaction.stand_ins import placeholders_behind

# What a model is told may quote a taped answer. A placeholder there is text, and stands in for nothing that it needs.
_CONVERSATION = {"messages", "input", "contents", "prompt", "system", "instructions", "systemInstruction", "inputText"}
_NAMED = re.compile(rf'([\w.-]{{1,64}})(?:=|"\r\n\r\n|"\s*:\s*"|>)(?:\w+ )?({PLACEHOLDER.pattern})')


def placeholders_in_header(value: str) -> Iterator[str]:
    """Yield the placeholders in a header's value, those inside Basic credentials included."""
    yield from placeholders_behind(value)
    yield from _signing_keys(value)
    if value[:6].lower() == "basic ":
        with contextlib.suppress(ValueError):
            yield from placeholders_behind(base64.b64decode(value[6:]).decode("latin-1"))


def placeholders_in_text(text: str) -> Iterator[str]:
    """Yield the placeholders of variables and of stand-ins, and any other that follows a credential's name."""
    yield from placeholders_behind(PLACEHOLDER.sub("", plain := unquote(text)))
    yield from _signing_keys(plain)
    for found in PLACEHOLDER.finditer(text):
        named = _NAMED.search(text, max(found.start() - 96, 0), found.end())
        is_credential = named and named.end() == found.end() and secrecy(named[1]) is not Secrecy.NONE
        if is_credential or VARIABLE_PLACEHOLDER.fullmatch(found[0]):
            yield found[0]


def _signing_keys(text: str) -> Iterator[str]:
    """Yield the placeholders that were the keys of the signatures in `text`."""
    for signing in signings_in(text):
        yield from placeholders_behind(" ".join(signing.key_texts()))


def placeholders_in_value(value: Any) -> Iterator[str]:
    """Yield the placeholders anywhere in parsed JSON."""
    if isinstance(value, str):
        yield from placeholders_behind(value)
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from placeholders_in_value(inner)


def placeholders_in_model_request(body: dict[str, Any]) -> Iterator[str]:
    """Yield the placeholders in a model request, apart from those in its conversation."""
    return placeholders_in_value([value for name, value in body.items() if name not in _CONVERSATION])


def what_is_missing(placeholders: Iterable[str]) -> tuple[str, list[str]] | None:
    """Return the detail and the remedies for refusing a call that would send these, or None if there are none."""
    found = list(dict.fromkeys(placeholders))
    lead = "a rule lets this call run for real, but"
    if names := [match[1] for match in map(VARIABLE_PLACEHOLDER.fullmatch, found) if match]:
        named = " and ".join(names)
        return f"{lead} it needs {named}, which {'is' if len(names) == 1 else 'are'} not set", [f"set {named}"]
    if not found:
        return None
    remedy = "let the call or file that gives the program this credential run for real too, with --live"
    return f"{lead} it would send {found[0]}, which stands for a credential that the tape does not hold", [remedy]
