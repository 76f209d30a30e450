"""What a tape holds of a key file: its structure and plain settings, with a placeholder for every other value."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import tomllib
from typing import Any

import msgspec

from softprobe_otel.filesystem.dotenv_files import SECRET_PART, hide_value
from softprobe_otel.redaction import stand_ins
from softprobe_otel.redaction.placeholders import placeholder
from softprobe_otel.redaction.private_keys import PEM_KEY
from softprobe_otel.redaction.secret_names import is_secret_variable, snake_case
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.redaction.values import is_opaque

# Only values under these names stay, so that a credential under any other name is safe.
_SETTING = re.compile(
    r"(^|_)(type|kty|crv|alg|project|email|ur[il]s?|endpoint|domain|host(name)?|port|region|scopes?|user(name)?|account"
    r"|database|dbname|model|version|expiry|expires(_at|_in|_on)?|registry|repository|(client|tenant|project)_id)$"
)
_PUBLIC_BLOCK = re.compile(r"-----BEGIN (CERTIFICATE|(?:RSA )?PUBLIC KEY)-----[A-Za-z0-9\s+/=]+-----END \1-----")
_SECTION = re.compile(r"\s*\[[\w. -]{1,40}\]\s*")
_ASSIGNMENT = re.compile(r"(\s*([A-Za-z_][\w. -]{0,39}?|//[\w./:-]+)\s*=\s*)([^\s=].*?)\s*")
_NETRC_PAIR = re.compile(r"(?m)(?<!\S)(machine|login|password|account)\s+(\S+)|#.*")
_BINARY_SIZES = range(16, 129)


def stand_in_for_key(path: str, data: bytes, secrets: Secrets) -> bytes:
    """Return what a replay reads where a key file is absent. Its secrets are hidden elsewhere too from now on."""
    return _KeyFile(os.path.basename(path), secrets).hide(data)


class _KeyFile:
    def __init__(self, name: str, secrets: Secrets) -> None:
        self._name, self._secrets = name, secrets
        self._keeps_settings = secrets.known.key_version > 0  # an older tape has placeholders for them in requests too

    def hide(self, data: bytes) -> bytes:
        text, whole = data.decode(errors="replace"), placeholder("file", self._name)
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.encode(self._value(msgspec.json.decode(data, type=dict[str, Any])))
        if self._keeps_settings and not text.replace("\n", "").replace("\r", "").replace("\t", "").isprintable():
            text = "\ufffd"
        if self._keeps_settings and "\ufffd" in text and len(data) in _BINARY_SIZES:
            stand_ins.note_shape(self._secrets.known, whole, f"bytes {len(data)}")
            return whole.encode()
        if self._keeps_settings and (structured := self._structured(text)):
            return structured.encode()
        if len(text.split()) == 1 and text != "\ufffd":
            shown = self._value(word := text.strip())
            stand_ins.note_shape(self._secrets.known, shown, stand_ins.word_shape(word))
            return text.replace(word, shown).encode()
        for number, match in enumerate(SECRET_PART.finditer(text) if "-----BEGIN" not in text else ()):
            self._value(match[0], number)
        return whole.encode()

    def _structured(self, text: str) -> str | None:
        name = self._name.lower()
        if text.lstrip().startswith("-----BEGIN") or (name.endswith((".pem", ".key")) and "-----BEGIN" in text):
            return self._pem(text)
        if name.endswith("netrc"):
            return "\n".join(self._netrc(text))
        if name.endswith(".toml"):
            with contextlib.suppress(ValueError, RecursionError):
                table = self._value(tomllib.loads(text))
                return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in table.items())
        if name.endswith((".yaml", ".yml", "kubeconfig")):
            import yaml

            with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
                if isinstance(content := yaml.safe_load(text), dict):
                    return yaml.safe_dump(self._value(content), sort_keys=False)
        return self._ini(text) if name.endswith(("rc", ".ini", "credentials", "secrets")) else None

    def _pem(self, text: str) -> str:
        """Keep certificates and public keys, in their order among the private keys, and nothing between them."""
        blocks = sorted([*PEM_KEY.finditer(text), *_PUBLIC_BLOCK.finditer(text)], key=lambda block: block.start())
        return "".join(
            (self._value(block[0], *[number] * bool(number), is_secret=True) if block.re is PEM_KEY else block[0])
            + "\n"
            for number, block in enumerate(blocks)
        )

    def _netrc(self, text: str) -> list[str]:
        pairs = [pair for pair in _NETRC_PAIR.finditer(text) if pair[1]]
        return [
            f"{pair[1]} {pair[2] if pair[1] == 'machine' else self._value(pair[2], number, pair[1])}"
            for number, pair in enumerate(pairs)
        ]

    def _ini(self, text: str) -> str | None:
        lines, section = [], ""
        for line in text.splitlines():
            if _SECTION.fullmatch(line):
                lines.append(section := line.strip())
            elif assignment := _ASSIGNMENT.fullmatch(line):
                lines.append(assignment[1] + self._value(assignment[3], section, assignment[2]))
            elif line.strip() and not line.lstrip().startswith(("#", ";")):
                return None
        return "\n".join([*lines, ""])

    def _value(self, value: Any, *place: object, is_secret: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: self._value(item, *place, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, *place, index) for index, item in enumerate(value)]
        if self._is_setting(value, next((key for key in reversed(place) if isinstance(key, str)), "")):
            return value
        name = placeholder("file", self._name, *place)
        if not isinstance(value, str):
            return value if isinstance(value, datetime.date | datetime.time) else type(value)()
        if is_secret or not place or is_opaque(value) or is_secret_variable(str(place[-1]), value):
            return hide_value(value, name, self._secrets)
        for number, match in enumerate(SECRET_PART.finditer(value) if self._keeps_settings else ()):
            hide_value(match[0], placeholder("file", self._name, *place, number), self._secrets)
        return name

    def _is_setting(self, value: Any, key: str) -> bool:
        if not self._keeps_settings or isinstance(value, bool):
            return self._keeps_settings
        words = snake_case(key)
        if not _SETTING.search(words) or re.search("hook|secret|private", words):
            return False
        return words.endswith(("_id", "email")) or not SECRET_PART.search(str(value))


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return value.isoformat() if hasattr(value, "isoformat") else msgspec.json.encode(value).decode()
