"""A dotenv file is taped with placeholders for its secrets. It is read as python-dotenv reads it."""

from __future__ import annotations

import re
from collections.abc import Callable

from softprobe_otel.redaction.placeholders import MARK, PLACEHOLDER, PLACEHOLDER_BYTES, for_variable, placeholder
from softprobe_otel.redaction.secret_names import hides_variable
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.redaction.values import is_distinctive, is_opaque, is_to_be_filled_in

# One statement. After a quote that is never closed, or text after a closing one, python-dotenv skips to the line's end.
_STATEMENT = re.compile(
    r"""(?:^|(?<=\A\ufeff))[ \t]*+(?:export[ \t]+)?['"]?(?P<name>[\w.-]++)['"]?[ \t]*+=(?:[ \t]++(?!\#))?+
    (?: (?: "(?P<double>(?:[^"\\]|\\.)*+)" | '(?P<single>(?:[^'\\]|\\.)*+)' ) (?=[ \t]*+(?:\#|\r|$))
      | (?P<skipped>(?: "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' | ["'] )[^\r\n]*)
      | (?P<bare>[^\r\n]*?)(?=[ \t]+\#|[ \t]*\r?$) )""",
    re.MULTILINE | re.VERBOSE | re.DOTALL,
)
_COMMENTED_OUT = re.compile(r"(?m)^([ \t]*#+[ \t]*)(.*)")
_SKIPPED_LINE = re.compile(r"""(?m)^((?:[ \t]*(?:export[ \t]+)?([A-Za-z_][\w.-]*)[ \t]*=(?!=|\r?$))?)(.*)""")
_SETTING_NAME = re.compile(
    r"(^|_)(MODELS?|LLM|ENGINE|DEPLOYMENT|URL|URI|BASE|ENDPOINT|HOST|PATH|DIR|FILE|NAME|REGION|VERSION|PROJECT|BUCKET)(_|$)"
)
_GENERATED = re.compile(
    r"(?<![A-Za-z0-9])(?:(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16,}|[A-Za-z0-9]{28,}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
)
SECRET_PART = re.compile(
    rf"(?<=:)[^\s/:@$]+(?=@[\w\[])|(?i:(?<=password=)|(?<=pwd=)|(?<=key=))[^\s;&$]+|[\w-]*?{_GENERATED.pattern}[\w-]*"
)
_LONG = 20


def hide_value(value: str, name: str, secrets: Secrets) -> str:
    """Return the placeholder that a secret has already, or else give it `name`."""
    if MARK in (known := secrets.scrub_text(value)) and PLACEHOLDER.fullmatch(known):
        return known
    if is_distinctive(value):
        secrets.adopt(value, name)
    return name


def _value_group(statement: re.Match[str]) -> str:
    return next(group for group in ("double", "single", "skipped", "bare") if statement[group] is not None)


def _edited(text: str, edit: Callable[[re.Match[str], str], str]) -> str:
    """Replace each statement's value by `edit(statement, value)`."""

    def replace(statement: re.Match[str]) -> str:
        start, end = statement.span(_value_group(statement))
        return text[statement.start() : start] + edit(statement, text[start:end]) + text[end : statement.end()]

    return _STATEMENT.sub(replace, text)


def _is_secret(name: str, value: str, secrets: Secrets) -> bool:
    if not value.strip() or re.fullmatch(r"\$\{?\w+\}?", value):
        return False
    if is_to_be_filled_in(value) and not secrets.redact.has_variable(name):
        return False
    if hides_variable(secrets.redact, name, value):
        return True
    is_setting = _SETTING_NAME.search(name.upper()) or "://" in value or value.startswith(("/", "./", "../", "~/"))
    opaque = is_opaque(value) or (re.fullmatch(r"[^\s,]+", value) and re.search(r"\d", value) and "${" not in value)
    return len(value) >= _LONG and bool(opaque) and not is_setting


def hide_dotenv(data: bytes, secrets: Secrets) -> bytes:
    """Return a dotenv file with placeholders for its secrets, which are hidden elsewhere too from now on."""
    settings = _assignments(data)

    def in_value(name: str, value: str, *, is_used: bool) -> str:
        kind = "env" if is_used else "unused"
        if MARK in value:
            return value
        if _is_secret(name, value, secrets):
            return hide_value(value, for_variable(name) if is_used else placeholder(kind, name), secrets)
        names = (placeholder(kind, name, *[number] * (number > 1)) for number in range(1, len(value) + 2))
        return SECRET_PART.sub(lambda part: hide_value(part[0], next(names), secrets), value)

    def in_statement(statement: re.Match[str], value: str, *, is_used: bool = True) -> str:
        name = statement["name"]
        if statement["skipped"] is None:
            return in_value(name, value, is_used=is_used)

        # Its quotes stay, so it is skipped on replay too. It may have swallowed other lines, which name their values.
        def in_line(line: re.Match[str]) -> str:
            nonlocal name
            name = line[2] or name
            used = is_used and name not in settings  # another reader than python-dotenv may take it
            return line[1] + re.sub(r"""[^"'\\\r]+""", lambda run: in_value(name, run[0], is_used=used), line[3])

        return _SKIPPED_LINE.sub(in_line, value)

    def in_comment(comment: re.Match[str]) -> str:
        return comment[1] + _edited(comment[2], lambda statement, value: in_statement(statement, value, is_used=False))

    text = _COMMENTED_OUT.sub(in_comment, _edited(data.decode(errors="surrogateescape"), in_statement))
    text = re.sub(r"#.*", lambda comment: _GENERATED.sub(placeholder("comment"), comment[0]), text)
    return text.encode(errors="surrogateescape")


def _assignments(data: bytes) -> dict[str, str]:
    found = _STATEMENT.finditer(data.decode(errors="surrogateescape"))
    return {one["name"]: one[_value_group(one)] for one in found if one["skipped"] is None}


def _filled(taped: str, real: str) -> re.Match[str] | None:
    return re.fullmatch("(.*)".join(map(re.escape, PLACEHOLDER.split(taped))), real, re.DOTALL)


def same_settings(taped: bytes, real: bytes, secrets: Secrets) -> bool:
    """Return whether two dotenv files differ in their secrets and comments at most."""
    old, new = _assignments(taped), _assignments(real)
    return all(
        _filled(old[name], new.get(name, "")) if name in old else _is_secret(name, new[name], secrets)
        for name in old.keys() | new.keys()
    )


def with_real_secrets(taped: bytes, real: bytes, secrets: Secrets) -> bytes:
    """Return the taped dotenv file with the secrets of the real one."""
    values = _assignments(real)

    def fill(statement: re.Match[str], old: str) -> str:
        new = values.get(statement["name"])
        if statement["skipped"] or MARK not in old or not new or not (parts := _filled(old, new)):
            return old
        for value, stand_in in zip(parts.groups(), PLACEHOLDER.findall(old), strict=True):
            hide_value(value, stand_in, secrets)
        return new

    filled = _edited(taped.decode(errors="surrogateescape"), fill).encode(errors="surrogateescape")
    # What is left may be in comments and skipped lines.
    is_real = _assignments(filled) == values and _without_secrets(real, secrets) == PLACEHOLDER_BYTES.sub(b"", taped)
    return real if is_real else filled


def _without_secrets(data: bytes, secrets: Secrets) -> bytes:
    return PLACEHOLDER_BYTES.sub(b"", hide_dotenv(data, secrets))
