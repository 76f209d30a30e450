"""Files that hold credentials. A key file is never taped, and a dotenv file only with placeholders."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import msgspec

from softprobe_otel.filesystem.passthrough import below
from softprobe_otel.redaction.placeholders import MARK, PLACEHOLDER, for_variable, placeholder
from softprobe_otel.redaction.secret_names import hides_variable, is_distinctive, is_opaque, is_secret_variable
from softprobe_otel.redaction.secrets import Secrets

_IN_HOME = (
    ".ssh .aws .azure .gnupg .kube .docker .oci .boto .netrc _netrc .pgpass .npmrc .pypirc .git-credentials "
    ".vault-token .databrickscfg .huggingface .config/gcloud .config/gh .config/anthropic .config/openai"
)
_MOUNTED = ("/run/secrets", "/var/run/secrets")
_NAMED_BY = (
    "GOOGLE_APPLICATION_CREDENTIALS AWS_SHARED_CREDENTIALS_FILE AWS_CONFIG_FILE AWS_WEB_IDENTITY_TOKEN_FILE "
    "AZURE_FEDERATED_TOKEN_FILE KUBECONFIG NETRC SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE"
)
_DOTENV = re.compile(r"\.env(\..*|rc)?|\.flaskenv|.*\.env")
_KEY_FILE = re.compile(
    r".*\.(key|pem|p8|p12|pfx|ppk|jks|keystore|kdbx|token|secret)|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?"
    r"|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|htpasswd)|kubeconfig"
    r"|\.?(credentials|secrets?|token|client_secrets?[\w.-]*|service[_-]?account[\w.-]*)(\.(json|toml|ya?ml|ini|pickle))?"
    r"|\.?(key|token|[\w.-]*(api[_-]?(key|token)|(secret|private|openai|anthropic)[_-]key|access[_-]token))(\.txt)?",
    re.IGNORECASE,
)
_STARTS_AS_KEY = re.compile(rb"\s*-----BEGIN [A-Z ]*PRIVATE KEY")
_KEY_IN_JSON = re.compile(rb'"private_key"\s*:\s*"-----BEGIN')

_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?P<comment>\#+[ \t]*)?(?:export[ \t]+)?['"]?(?P<name>[\w.-]+)['"]?[ \t]*=[ \t]*
    (?: "(?P<double>(?:[^"\\]|\\.)*)" | '(?P<single>[^']*)' | (?P<bare>[^\r\n]*?)(?=[ \t]+\#|[ \t]*\r?$) )""",
    re.MULTILINE | re.VERBOSE | re.DOTALL,
)
_SETTING_NAME = re.compile(
    r"(^|_)(MODELS?|LLM|ENGINE|DEPLOYMENT|URL|URI|BASE|ENDPOINT|HOST|PATH|DIR|FILE|NAME|REGION|VERSION|PROJECT|BUCKET)(_|$)"
)
_GENERATED = re.compile(
    r"(?<![A-Za-z0-9])(?:(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16,}|[A-Za-z0-9]{28,}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
)
_SECRET_PART = re.compile(
    rf"(?<=:)[^\s/:@$]+(?=@[\w\[])|(?i:(?<=password=)|(?<=pwd=)|(?<=key=))[^\s;&$]+|[\w-]*?{_GENERATED.pattern}[\w-]*"
)
_LONG = 20


@functools.lru_cache(maxsize=8)
def _credential_folders(home: str, *named: str) -> tuple[str, ...]:
    return below([*(os.path.join(home, name) for name in _IN_HOME.split()), *_MOUNTED, *filter(os.path.isabs, named)])


def is_credential(path: str) -> bool:
    """Return whether a path lies where cloud libraries look for credentials. Not even its existence is taped."""
    named = (os.environ.get(variable, "") for variable in _NAMED_BY.split())
    return (path + os.sep).startswith(_credential_folders(os.path.expanduser("~"), *named))


def is_dotenv(path: str) -> bool:
    """Return whether a path is named as a dotenv file."""
    return bool(_DOTENV.fullmatch(os.path.basename(path)))


def is_key_file(path: str, data: bytes) -> bool:
    """Return whether a file holds credentials, by its name, its folder or its content."""
    if _KEY_FILE.fullmatch(os.path.basename(path)) or path.startswith(("/proc/", "/etc/")) or is_credential(path):
        return True
    return len(data) < 1 << 15 and bool(_STARTS_AS_KEY.match(data) or _KEY_IN_JSON.search(data))


def _hidden(value: str, name: str, secrets: Secrets) -> str:
    if MARK in (known := secrets.scrub_text(value)) and PLACEHOLDER.fullmatch(known):
        return known
    if is_distinctive(value):
        secrets.adopt(value, name)
    return name


def stand_in_for_key(path: str, data: bytes, secrets: Secrets) -> bytes:
    """Return what a replay reads where a key file is absent: one placeholder, or for JSON one for each value."""
    base, text = os.path.basename(path), data.decode(errors="replace")

    def hide(value: Any, *place: object) -> Any:
        if isinstance(value, dict):
            return {key: hide(item, *place, key) for key, item in value.items()}
        if isinstance(value, list):
            return [hide(item, *place, index) for index, item in enumerate(value)]
        name = placeholder("file", base, *place)
        if isinstance(value, str) and (not place or is_opaque(value) or is_secret_variable(str(place[-1]), value)):
            return _hidden(value, name, secrets)
        return name if isinstance(value, str) else type(value)()

    try:
        return msgspec.json.encode(hide(msgspec.json.decode(data, type=dict[str, Any])))
    except (ValueError, RecursionError):
        if len(text.split()) == 1:
            return text.replace(text.strip(), hide(text.strip())).encode()
    for number, match in enumerate(_SECRET_PART.finditer(text) if "-----BEGIN" not in text else ()):
        hide(match[0], number)
    return placeholder("file", base).encode()


def _value_group(assignment: re.Match[str]) -> str:
    return next(group for group in ("double", "single", "bare") if assignment[group] is not None)


def _with_value(assignment: re.Match[str], value: str) -> str:
    start, end = assignment.span(_value_group(assignment))
    return assignment.string[assignment.start() : start] + value + assignment.string[end : assignment.end()]


def _is_secret(name: str, value: str, secrets: Secrets) -> bool:
    if not value.strip() or re.fullmatch(r"\$\{?\w+\}?", value):
        return False
    if hides_variable(secrets.redact, name, value):
        return True
    is_setting = _SETTING_NAME.search(name.upper()) or "://" in value or value.startswith(("/", "./", "../", "~/"))
    opaque = is_opaque(value) or (re.fullmatch(r"[^\s,]+", value) and re.search(r"\d", value) and "${" not in value)
    return len(value) >= _LONG and bool(opaque) and not is_setting


def hide_dotenv(data: bytes, secrets: Secrets) -> bytes:
    """Return a dotenv file with placeholders for its secrets, which are hidden elsewhere too from now on."""

    def hide(assignment: re.Match[str]) -> str:
        name, value = assignment["name"], assignment[_value_group(assignment)]
        stand_in = placeholder("unused", name) if assignment["comment"] else for_variable(name)
        if MARK in value:
            return assignment[0]
        if _is_secret(name, value, secrets):
            return _with_value(assignment, _hidden(value, stand_in, secrets))
        names = (stand_in if number == 1 else placeholder("env", name, number) for number in range(1, len(value) + 2))
        return _with_value(assignment, _SECRET_PART.sub(lambda part: _hidden(part[0], next(names), secrets), value))

    text = _ASSIGNMENT.sub(hide, data.decode(errors="surrogateescape"))
    text = re.sub(r"#.*", lambda comment: _GENERATED.sub(placeholder("comment"), comment[0]), text)
    return text.encode(errors="surrogateescape")


def _assignments(data: bytes) -> dict[str, str]:
    found = _ASSIGNMENT.finditer(data.decode(errors="surrogateescape"))
    return {one["name"]: one[_value_group(one)] for one in found if not one["comment"]}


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
    """Return the taped dotenv file with the secrets of the real one, which a live call needs."""
    values = _assignments(real)

    def fill(assignment: re.Match[str]) -> str:
        old, new = assignment[_value_group(assignment)], values.get(assignment["name"])
        if assignment["comment"] or MARK not in old or not new or not (parts := _filled(old, new)):
            return assignment[0]
        for value, stand_in in zip(parts.groups(), PLACEHOLDER.findall(old), strict=True):
            _hidden(value, stand_in, secrets)
        return _with_value(assignment, new)

    return _ASSIGNMENT.sub(fill, taped.decode(errors="surrogateescape")).encode(errors="surrogateescape")
