"""The places where commands take and show credentials, beyond those that every entry is searched for."""

from __future__ import annotations

import re
from collections.abc import Iterable

from softprobe_otel.canonical.placeholders import MARK
from softprobe_otel.canonical.secret_names import (
    Secrecy,
    is_distinctive,
    is_opaque,
    is_stand_in,
    secrecy,
)
from softprobe_otel.canonical.secrets import Secrets

# Arguments are searched as one text, with NUL between them. A value is a whole argument, is quoted, or is one word.
_VALUE = r"""(?:(?<=\0)(?!-)(?P<a>[^\0]+)|"(?P<b>[^"\0]+)"|'(?P<c>[^'\0]+)'|(?!-)(?P<d>[^\s\0"';&|<>()]+))"""
_START = r"""(?<![^\s\0"';&|(])"""
_OPTION = re.compile(rf"{_START}--?(?P<name>[A-Za-z][\w.-]+)(?:=|\0| +){_VALUE}")
_SWITCH = re.compile(r"(no|ask|prompt|show|skip|with|without)-")  # what follows one is not its value
_ASSIGNMENT = re.compile(rf"(?<![\w.?&/-])(?P<name>[A-Za-z_][\w.]*)={_VALUE}")
_HEADER = re.compile(r"""(?<=[\0"'=])(?P<name>[A-Za-z][\w-]*): *(?P<a>[^\0"'\n]+)""")
_IN_SAME_COMMAND = r"\b[^;&|\n]*?[\s\0]"
_PASSWORDS = [
    re.compile(pattern)
    for pattern in (
        rf"""\bcurl{_IN_SAME_COMMAND}(?:-[A-Za-z]*[uU]|--user|--proxy-user)[\s\0=]*["']?[^\s\0:"']*:{_VALUE}""",
        rf"\b(?:mysql\w*|mariadb[\w-]*){_IN_SAME_COMMAND}-p{_VALUE}",
        rf"\b(?:sshpass|(?:docker|podman|az|oc|helm){_IN_SAME_COMMAND}login)(?:{_IN_SAME_COMMAND})-p[\s\0]?{_VALUE}",
        rf"\bredis-cli{_IN_SAME_COMMAND}-a[\s\0]{_VALUE}",
        rf"{_START}pass:{_VALUE}",
    )
]
_READS_PASSWORD = re.compile(r"--(?:pass\w*|token)-stdin|--with-token|--passphrase-fd[ =]0|\bsudo (?:-\w+ )*-\w*S\b")
_SETTING_LINE = re.compile(rb"""(?m)^[-+ ]?(?:export |declare -x )?([A-Za-z_]\w*) ?= ?["']?([^\s"']{8,})["']?\r?$""")


class Credentials:
    """Those of one command. `scope` is the program that receives them."""

    def __init__(self, secrets: Secrets, scope: str) -> None:
        self._secrets = secrets
        self._scope = scope
        self._is_secret_variable = secrets.redact.hides_variable

    def in_arguments(self, words: list[str]) -> list[str]:
        text = "\0".join(words)
        for pattern in (_HEADER, _OPTION, _ASSIGNMENT, *_PASSWORDS):
            text = pattern.sub(self._replace, text)
        return text.split("\0")

    def _replace(self, match: re.Match[str]) -> str:
        groups = match.groupdict()
        group = next(group for group in "abcd" if groups.get(group))
        name, value = groups.get("name") or "password", match[group]
        if not self._is_credential(name, value, match.re):
            return match[0]
        before, after = match.string[match.start() : match.start(group)], match.string[match.end(group) : match.end()]
        if secrecy(name) is Secrecy.AMBIGUOUS and match.re is _OPTION and not name.endswith("token"):
            return before + self._secrets.hidden(value) + after  # a --key may name an object, so it must still count
        return before + self._secrets.sent(self._scope, name, value) + after

    def _is_credential(self, name: str, value: str, pattern: re.Pattern[str]) -> bool:
        if "$" in value[:1] or " $" in value or value.startswith(("/", "./", "~/", "@", "`")):
            return False  # it only says where the secret is
        if pattern is _OPTION and _SWITCH.match(name):
            return False
        if pattern is _ASSIGNMENT and name.isupper():
            return self._is_secret_variable(name, value)
        if pattern is _HEADER and self._secrets.redact.has_header(name.lower()):
            return True
        level = secrecy(name)
        if pattern is _ASSIGNMENT or (pattern is _HEADER and not re.search("-|^authorization|^cookie", name.lower())):
            # As likely a line of code, or a message: hiding `password=None` would make two scripts look alike.
            return level is Secrecy.CERTAIN and _looks_generated(value)
        return level is Secrecy.CERTAIN or (level is Secrecy.AMBIGUOUS and (is_opaque(value) or MARK in value))

    def in_variable(self, name: str, value: str) -> str | None:
        """Its placeholder, if it is a secret."""
        return self._secrets.sent(self._scope, name, value) if self._is_secret_variable(name, value) else None

    def in_first_line(self, operation: str, data: bytes) -> bytes:
        """Of the input to a command that says it reads a password there."""
        line, newline, rest = data.partition(b"\n")
        if not line or not _READS_PASSWORD.search(operation):
            return data
        return self._secrets.sent(self._scope, "password", line.decode(errors="replace")).encode() + newline + rest

    def learn_settings(self, blocks: Iterable[bytes]) -> None:
        """From lines such as API_KEY=…, which `env`, `cat .env` and `git credential` print."""
        unfinished = b""
        for block in blocks:
            for match in _SETTING_LINE.finditer(unfinished + block) if b"=" in unfinished + block else ():
                name, value = match[1].decode(), match[2].decode(errors="replace")
                if self._is_secret_variable(name, value) and _looks_generated(value):
                    self._secrets.sent(self._scope, name, value)
            unfinished = block[block.rfind(b"\n") + 1 :][-4096:]


def _looks_generated(value: str) -> bool:
    """Unlike a name or an expression in source code."""
    is_code = re.search(r"[(\[{]", value) or not re.search(r"\d", value)
    return is_distinctive(value) and not is_code and not is_stand_in(value)
