"""Credentials that text gives away by a label: settings, logs, reprs, markup, command lines and JSON within JSON."""

import functools
import re
from collections.abc import Iterator
from urllib.parse import unquote

from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.secret_names import (
    Secrecy,
    is_distinctive,
    is_example,
    is_opaque,
    is_password,
    is_secret_variable,
    looks_generated,
    secrecy,
    snake_case,
)

Found = tuple[int, int, str, bool]  # start, end, the secret, and whether a person chose it

ENDINGS = ("key", "token", "secret", "password", "passwd", "phrase", "ization", "ssertion", "cookie", "ature", "ntial")
_MORE_ENDINGS = ("pass", "pwd", "_pat", "auth")
_LONGEST_NAME = 64
_TAIL = 3  # so many letters rule out nearly every other name, before the endings are tried one by one


def _after_name(sign: bytes, *gaps: bytes) -> bytes:
    """A pattern starts at a literal and looks back for the name, since the engine skips quickly to a literal.

    Each gap, between the name and the sign, has one width.
    """
    endings = [ending.encode() for ending in ENDINGS + _MORE_ENDINGS]
    tails = [case[-_TAIL:] for ending in endings for case in (ending, ending.upper())]
    last = b"".join(b"[%b]" % bytes(sorted(set(letters))) for letters in zip(*tails, strict=True))
    name = b"%b(?i:%b)" % (last, b"|".join(b"(?<=%b)" % ending for ending in endings))
    ways = (b"(?<=%b%b%b)" % (name, gap, sign) for gap in gaps)
    return b"%b(?:%b)" % (sign, b"|".join(ways))


_VALUE = (
    rb"""(?P<gap>[ \t]*)(?P<quote>(?:b?\\{0,3}["'])?)(?P<scheme>(?i:bearer|basic|token) )?"""
    rb"""(?P<value>[^\s\0"'\\`]{6,4096}+)"""
)
_UNDONE = rb'(?! ?"(?:\w+ )?__secret_\w+?__")'
AT_COLON = re.compile(_after_name(b":", b"[\"']", b"", rb'(?:\\"|"\s)') + _UNDONE)
_NAME = re.compile(rb"""(?:\\[nrt]|\\u00[0-9a-f]{2}|(?<![\w.\\-]))([\w.-]+)\\?["']? ?\Z""")
_QUERY_START = re.compile(rb"(?:\A|[?&#]|\\u0026|&amp;)\Z")
_LINE_START = re.compile(rb"""(?:\A|[\n\0"']|\\n|\\u0000)(?:[-+] ?|\s+- |export |declare -x |ENV )?\Z""")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[].*|[A-Za-z_]\w*(\.[A-Za-z_]\w*)+|.*[,;:]|[A-Z_]+|[a-z_]+|.*\$[{(].*|[~.]*/.*")
_DOTTED = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+")
_NUMBERED_NAME = re.compile(r"(?i)(\w*(pass|pw)\w*|bytes|str\w*|u?int|utf-?|base|sha-?|argon|pbkdf)\d+")
_ALSO_CREDENTIALS = re.compile(r"(\w+_)?(secret|account_key)|pwd|pass")
_NO_VALUE = re.compile(r"[A-Za-z_][\w.]*[(\[]|https?://|[\w.]+(Private|Secret|Signing)Key\Z")
_COLON_VALUE = re.compile(AT_COLON.pattern + _VALUE)
_EQUALS_VALUE = re.compile(_after_name(b"=", b"", b" ") + _VALUE)
_ELEMENT_VALUE = re.compile(_after_name(b">", b"") + rb"(?P<gap>)(?P<quote>)(?P<scheme>)(?P<value>[^\s<]{6,4096}+)</")
_OPTION_VALUE = re.compile(
    rb'--(?!-)(?P<name>[a-z-]{0,24}(?:password|token|api-key|secret))(?: |", ?"|\\", ?\\")' + _VALUE
)
_EQUALS, _ANGLE, _DASH = b"=>-"


def after_colons(data: bytes) -> Iterator[Found]:
    return _credentials(_COLON_VALUE, data)


def elsewhere(data: bytes) -> list[Found]:
    found: list[Found] = []
    if _EQUALS in data:
        found += _credentials(_EQUALS_VALUE, data)
    if _ANGLE in data:
        found += _credentials(_ELEMENT_VALUE, data)
    if _DASH in data and _OPTION_VALUE.search(data):
        for match in _OPTION_VALUE.finditer(data):
            value, name = match["value"].decode(errors="replace"), match["name"].decode()
            if secrecy(name) is not Secrecy.NONE and _is_credential(name, value, is_literal=not _CODE.fullmatch(value)):
                found.append((*match.span("value"), value, is_password(name)))
    return found


def _credentials(pattern: re.Pattern[bytes], data: bytes) -> Iterator[Found]:
    at = 0
    while match := pattern.search(data, at):
        at = match.start() + 1  # an ordinary value may hold the next label
        earliest = max(match.start() - _LONGEST_NAME, 0)
        named = _NAME.search(data, max(data.rfind(b'"', earliest, match.start() - 2), earliest), match.start())
        if not named or not _may_label(name := named[1].decode()):
            continue
        if found := _judge(match, name, data[max(named.start(1) - 16, 0) : named.start(1)]):
            yield found


@functools.lru_cache(maxsize=4096)
def _may_label(name: str) -> bool:
    """Unlike the `key` or `token` that a listing has in every item."""
    return name.isupper() or secrecy(name) is Secrecy.CERTAIN or bool(_ALSO_CREDENTIALS.fullmatch(snake_case(name)))


def _is_of(match: re.Match[bytes], pattern: re.Pattern[bytes]) -> bool:
    return match.re.pattern == pattern.pattern


def _judge(match: re.Match[bytes], name: str, before: bytes) -> Found | None:
    start, spelled = match.start("value"), match["value"]
    is_tight = _is_of(match, _EQUALS_VALUE) and not match["gap"]
    is_variable = name.isupper() and "-" not in name
    is_setting = is_tight and is_variable and bool(_LINE_START.search(before))
    if not (match["quote"] or is_setting):
        spelled = re.split(rb"[&<>#;,)\]}]", spelled)[0]
    value = spelled.decode(errors="replace")
    is_expression = _is_of(match, _EQUALS_VALUE) and match["gap"] and not match["quote"] and _DOTTED.fullmatch(value)
    is_certain = secrecy(name) is Secrecy.CERTAIN and not name.lower().endswith("cookie")
    if is_tight and is_certain and not (match["quote"] or is_setting) and _QUERY_START.search(before):
        value = unquote(value)
        found = is_opaque(value) and MARK not in value and not is_example(value) and not _CODE.fullmatch(value)
    elif not (is_certain or is_expression or is_variable) and _ALSO_CREDENTIALS.fullmatch(snake_case(name)):
        found = (
            MARK not in value
            and not is_example(value)
            and is_opaque(value)
            and value[0] != "/"
            and looks_generated(value)
        )
    elif is_expression or not (is_certain or (is_variable and is_secret_variable(name, value))):
        return None
    elif is_setting and not _CODE.fullmatch(value):
        found = MARK not in value and is_distinctive(value) and not is_example(value)
    else:
        is_whole = not match["quote"] or match.string[match.end() : match.end() + 1] in b"\"'\\"
        is_literal = bool(match["quote"] or _is_of(match, _ELEMENT_VALUE)) or not _CODE.fullmatch(value)
        found = is_whole and _is_credential(name, value, is_literal=is_literal)
    return (start, start + len(spelled), value, is_password(name)) if found else None


def _is_credential(name: str, value: str, *, is_literal: bool) -> bool:
    """Source code and documentation put names, expressions and examples after the same labels."""
    if MARK in value or is_example(value) or _NO_VALUE.match(value):
        return False
    if looks_generated(value):
        return True
    is_mixed = re.search(r"[A-Za-z]", value) and re.search(r"\d", value) and not re.search(r"[{}%]", value)
    return is_literal and is_password(name) and bool(is_mixed) and not _NUMBERED_NAME.fullmatch(value)
