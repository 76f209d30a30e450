"""The places where commands take and show credentials, beyond those that every entry is searched for."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from softprobe_instrumentors.subprocess import passwords
from softprobe_instrumentors.subprocess.passwords import START, VALUE
from softprobe_otel.instrumentor import Category, Episode
from softprobe_otel.redaction import (
    MARK,
    Secrecy,
    for_literal,
    hides_variable,
    is_distinctive,
    is_opaque,
    is_stand_in,
    secrecy,
)

_OPTION = re.compile(rf"{START}--?(?P<name>[A-Za-z][\w.-]+)(?:=|\0| +){VALUE}")
_SWITCH = re.compile(r"(no|ask|prompt|show|skip|with|without)-")  # what follows one is not its value
_ASSIGNMENT = re.compile(rf"(?<![\w.?&/-])(?P<name>[A-Za-z_][\w.]*)={VALUE}")
_HEADER = re.compile(r"""(?<=[\0"'=])(?P<name>[A-Za-z][\w-]*): *(?P<a>[^\0"'\n]+)""")
_READS_PASSWORD = re.compile(passwords.READS_PASSWORD)
_SETTING_LINE = re.compile(rb"""(?m)^[-+ ]?(?:export |declare -x )?([A-Za-z_]\w*) ?= ?["']?([^\s"']{8,})["']?\r?$""")


class Credentials:
    """Replaces the credentials of one command with placeholders. `scope` is the program that receives them."""

    def __init__(self, episode: Episode, scope: str) -> None:
        self.asked_for: set[int] = set()  # the lines of its input that it was seen to read as passwords
        self._episode = episode
        self._secrets = secrets = episode.redactor.secrets
        self._scope = scope
        self._is_secret_variable = functools.partial(hides_variable, secrets.redact)

    def in_arguments(self, words: list[str]) -> list[str]:
        """Return the arguments with each credential replaced."""
        text = "\0".join(words)
        for program, pattern in [("", _HEADER), ("", _OPTION), ("", _ASSIGNMENT), *passwords.patterns_for(text)]:
            text = pattern.sub(functools.partial(self._replace, program=program), text)
        return text.split("\0")

    def _placeholder(self, name: str, value: str) -> str:
        return self._episode.redactor.for_request_credential(self._scope, name, value)

    def _replace(self, match: re.Match[str], program: str) -> str:
        groups = match.groupdict()
        group = next(group for group in "abcd" if groups.get(group))
        name, value = groups.get("name") or f"{program} password".lstrip(), match[group]
        if program and (not passwords.is_run(match) or self._is_taped_openly(name, value)):
            return match[0]
        if not self._is_credential(name, value, match.re):
            return match[0]
        before, after = match.string[match.start() : match.start(group)], match.string[match.end(group) : match.end()]
        if secrecy(name) is Secrecy.AMBIGUOUS and match.re is _OPTION and not name.endswith("token"):
            return (
                before + self._episode.redactor.mask_here(value) + after
            )  # a --key may name an object, so it must still count
        return before + self._placeholder(name, value) + after

    def _is_taped_openly(self, name: str, value: str) -> bool:
        """Return whether the tape holds the value as it is, because an older release did not know this program."""
        if self._episode.mode != "replay" or f"{self._scope} {name}" in self._secrets.known.recorded.credentials:
            return False
        commands = (entry for entry in self._episode.tape.entries if entry.category is Category.CHILD_PROCESS)
        return any(value in entry.operation.replace("'\"'\"'", "'") for entry in commands)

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
        """Return the placeholder for a variable's value, or None if it is no secret."""
        return self._placeholder(name, value) if self._is_secret_variable(name, value) else None

    def in_first_line(self, operation: str, data: bytes) -> bytes:
        """Return the input with its first line replaced, if the command line says that it is a password."""
        line, newline, rest = data.partition(b"\n")
        if not line or not _READS_PASSWORD.search(operation):
            return data
        return self._placeholder("password", line.decode(errors="replace")).encode() + newline + rest

    def in_answers(self, data: bytes, first: int) -> bytes:
        """Return the input with the answers to password prompts replaced.

        `data` begins in the line numbered `first`. A replay knows a password by its line number and its name.
        """
        wanted = self.asked_for | self._answered.keys()
        if not wanted:
            return data
        lines = data.split(b"\n")
        for number in wanted.intersection(range(first, first + len(lines))):
            value = (raw := lines[number - first].rstrip(b"\r")).decode(errors="replace")
            names = self._secrets.known.names.get(value) or [for_literal(value, guessable=True)]
            if value and (number in self.asked_for or set(names).intersection(self._answered[number])):
                shown = self._placeholder(f"password in line {number}", value)
                lines[number - first] = shown.encode() + lines[number - first][len(raw) :]
        return b"\n".join(lines)

    @functools.cached_property
    def _answered(self) -> dict[int, list[str]]:
        start = f"{self._scope} password in line "
        slots = ((slot.removeprefix(start), names) for slot, names in self._secrets.known.recorded.credentials.items())
        return {int(number): names for number, names in slots if number.isdecimal() and len(number) < 10}

    def learn_settings(self, blocks: Iterable[bytes]) -> None:
        """Register the secrets in lines such as API_KEY=…, which `env`, `cat .env` and `git credential` print."""
        unfinished = b""
        for block in blocks:
            for match in _SETTING_LINE.finditer(unfinished + block) if b"=" in unfinished + block else ():
                name, value = match[1].decode(), match[2].decode(errors="replace")
                if self._is_secret_variable(name, value) and _looks_generated(value):
                    self._placeholder(name, value)
            unfinished = block[block.rfind(b"\n") + 1 :][-4096:]


def _looks_generated(value: str) -> bool:
    """Return whether the value looks random, unlike a name or an expression in source code."""
    is_code = re.search(r"[(\[{]", value) or not re.search(r"\d", value)
    return is_distinctive(value) and not is_code and not is_stand_in(value)
