"""One pass over the bytes finds every place where a credential may lie. Only those places are then read."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import unquote

from softprobe_otel._util.lazy_patterns import lazy_pattern
from softprobe_otel.redaction import disguised_text
from softprobe_otel.redaction.documents import Documents, unescaped
from softprobe_otel.redaction.findings import Clue, Finding
from softprobe_otel.redaction.formats import FORMATS, INFIX_FORMATS, Format, InfixFormat, compiled
from softprobe_otel.redaction.judging import Syntax, is_credential
from softprobe_otel.redaction.labelled import LabelReader, is_bearer_token
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.redaction.replacements import LONGEST_MATCH
from softprobe_otel.redaction.scanner import Scanner, escaped
from softprobe_otel.redaction.secret_names import STEMS, Label, label_of
from softprobe_otel.redaction.stores import STORES, read_store
from softprobe_otel.redaction.values import is_example, is_stand_in, is_wording, looks_generated, looks_random

Reader = Callable[[Documents, int], Iterable[Finding]]  # is given where its mark begins

_DECODED = 4096  # bytes on each side of a mark
_LONG_MEMBER = rb'(?i)"(key|token)": ?"[^"]{12}'
_STARTS_WORD = re.compile(
    rb"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=\\u00[0-9a-f]{2})|(?<=\[\d\dm)|(?<=\[0m)"
)
_IN_BASE64 = re.compile(rb"(?<=[A-Za-z0-9+/]{24}[+/])")
_BASE64_LINES = lazy_pattern(rb"(?:[A-Za-z0-9+/]{76}(?:\r?\n|(?:\\r)?\\n)){2}")  # as in mail
_BASE64_URL = re.compile(rb"[\w-]{48}")
_TEXT, _LONG_TEXT = re.compile(rb"[ -~]{8,}"), re.compile(rb"[ -~]{14}")
_CONTROL_BYTES = frozenset(range(1, 32)) - frozenset(b"\t\n\r\x1b")
_SCHEME_ENDS = (b"://", rb":\/\/", rb":\\/\\/")
_USER_INFO = re.compile(
    rb"""(?P<user>[^\s/:@"'\\]*+)(?::(?P<password>(?:[^\s/"'\\?]|\\u00[0-9a-f]{2})*))?@(?=[\w\[])"""
)

_SECOND_OF_PAIR = r"""[^,()]{1,80}, ?\\*['"]([^\s'"\\]+)\\*['"]\)"""
# Credentials in a statement or a command: the name, a mark, the pattern around the mark, and an example with § for it.
STATEMENTS = (
    ("bearer token", "earer ", r"[Bb]earer +([\w.~+/=|:-]{8,}+)(?<![.:])", "send Bearer § with it"),
    (
        "SQL password",
        "IDENTIFIED ",
        r"IDENTIFIED (?:WITH \w+ )?BY \\*['\"]([^'\"\\]+)",
        "ALTER USER a IDENTIFIED BY '§'",
    ),
    ("SQL password", "identified ", r"identified (?:with \w+ )?by \\*'([^'\"\\]+)", "alter user a identified by '§'"),
    (
        "curl password",
        "curl ",
        r"curl [^\n|;]{0,300}?(?<= )(?:-u ?|--user[ =])\\*['\"]?[\w.@-]+:([^\s'\"\\]+)",
        "curl -u a:§ b",
    ),
    ("MySQL password", "mysql", r"mysql\w* [^\n|;]{0,200}?(?<= )-p'?([^\s'\"\\]+)", "mysql -u a -p§ shop"),
    ("sshpass password", "sshpass -p", r"sshpass -p ?\\*['\"]?([^\s'\"\\]+)", "sshpass -p § ssh b"),
    (
        "netrc password",
        "machine ",
        r"machine \S+?(?:\s|\\+[nt])+login \S+?(?:\s|\\+[nt])+password ([^\s'\"\\]+)",
        "machine a\n login b\n password §\n",
    ),
    (
        "docker password",
        "docker login",
        r"docker login[^\n|;]{0,200}? -p +\\*['\"]?([^\s'\"\\]+)",
        "docker login -p § a",
    ),
    ("Redis password", "redis-cli", r"redis-cli[^\n|;]{0,200}? -a +\\*['\"]?([^\s'\"\\]+)", "redis-cli -a § ping"),
    ("auth password", "Auth(", r"(?:Basic|Digest)Auth\(" + _SECOND_OF_PAIR, "HTTPBasicAuth('a', '§')"),
    ("auth password", "auth=(", r"auth=\(" + _SECOND_OF_PAIR, "get(url, auth=(user, '§'))"),
    (
        "PowerShell password",
        "-SecureString ",
        r"ConvertTo-SecureString (?:-\w+ ){0,3}\\*['\"]([^'\"\\]+)",
        "ConvertTo-SecureString '§' -AsPlainText",
    ),
    (
        "URL password",  # in a URL within a URL
        "%3A%2F%2F",
        r"%3A%2F%2F[\w.-]*%3A((?:[\w.~!*-]|%(?!40|2F)[0-9A-F]{2})++)%40",
        "?to=redis%3A%2F%2Fa%3A§%40db",
    ),
    ("DSN password", "@tcp(", r"\w:([^\s:'\"\\]+)@tcp\(", "shop:§@tcp(db:3306)/shop"),
    ("JDBC password", "jdbc:oracle:", r"jdbc:oracle:\w+:\w+/([^\s@'\"\\]+)@", "jdbc:oracle:thin:shop/§@db"),
    ("pgpass password", ":5432:", r":5432:[\w*-]+:[\w*.@-]+:([^\s'\"\\]+)", "db:5432:shop:zoe:§"),
    ("OpenWeather key", "appid", r'\bappid(?:=|\\*": ?\\*")([0-9a-f]{32})\b', "/weather?appid=§"),
    ("function key", "code=", r"[?&]code=([\w%/+-]{40,}(?:==|%3[dD]%3[dD]))", "/api/run?code=§"),
)


def _in_format(row: Format, length: int, documents: Documents, start: int) -> Iterator[Finding]:
    data = documents.data
    if not (row.starts.startswith("/") or _STARTS_WORD.match(data, start)):
        return
    # A JWT may be of any length. One word is read to its end only once, from its start.
    is_whole_word = row.name == "JWT" and data[start - 1 : start] not in (b"-", b"_")
    match = compiled(row.rest).match(data, start + length, len(data) if is_whole_word else start + LONGEST_MATCH)
    if not match or (not match.lastindex and _is_inside_base64(data, start, length)):
        return
    start, end = match.span(1) if match.lastindex else (start, match.end())
    value = data[start:end].decode()
    if row.name == "private key" or (MARK not in value and _is_real_key(match[match.lastindex or 0].decode())):
        yield Finding(start, end, row.name, value, Clue.FORM)


def _is_inside_base64(data: bytes, start: int, length: int) -> bool:
    """Return whether a key's prefix is an accident of a longer encoded text, such as an attachment."""
    if before := _BASE64_URL.fullmatch(data, max(start - 48, 0), start):
        return min(len(re.findall(case, before[0])) for case in (rb"[A-Z]", rb"[a-z]")) >= 8
    if not re.fullmatch(rb"[A-Za-z0-9+/]+", data[start : start + length]):
        return False
    line = max(data.rfind(b"\n", max(start - 80, 0), start), data.rfind(b"\\n", max(start - 80, 0), start))
    is_in_lines = line >= 0 and _BASE64_LINES.search(data, max(line - 78, 0), line + 82)
    return bool(is_in_lines or _IN_BASE64.match(data, start))


def _is_real_key(secret: str) -> bool:
    if is_example(secret) or re.fullmatch(r"(secret|s)_[0-9a-f]+", secret):
        return False
    is_mixed = (
        secret.isalnum() and len(set(secret)) > min(6, len(secret) // 2) and re.search(r"\d|[a-z][A-Z].*[A-Z]", secret)
    )
    return bool(is_mixed) or looks_random(secret)


def _around(row: InfixFormat, documents: Documents, at: int) -> Iterator[Finding]:
    near = max(at - 96, 0)
    window = re.sub(rb"\\[nrt]", b"  ", documents.data[near : at + 256])
    for match in compiled(row.pattern).finditer(window):
        if match.start() <= at - near < match.end() and _is_real_key(match[0].decode()):
            yield Finding(near + match.start(), near + match.end(), row.name, unescaped(match[0]), Clue.FORM)


def _in_statement(name: str, pattern: str, documents: Documents, at: int) -> Iterator[Finding]:
    for match in compiled(pattern).finditer(
        documents.data, max(at - 64, 0), at + (8192 if name == "bearer token" else 384)
    ):
        if match.start() > at:
            return
        if at < match.end():
            value = match[1].decode(errors="replace")
            if name == "bearer token":
                credible = is_bearer_token(value) and looks_random(value)
            else:
                value = unquote(value) if name == "function key" else value
                credible = is_credential(Label.PASSWORD, name, value, Syntax.LITERAL)
            yield Finding(*match.span(1), name, value, Clue.LABEL, credible)


def _in_url(data: bytes, at: int) -> Iterator[Finding]:
    if not (match := _USER_INFO.match(data, at, at + 4096)):
        return
    user, password = match["user"].decode(errors="replace"), unquote(unescaped(match["password"] or b""))
    if (
        re.fullmatch(r"[\w-]{16,}", user)
        and MARK not in user
        and password in ("", "x-oauth-basic")
        and looks_generated(user)
    ):
        yield Finding(*match.span("user"), "URL token", user, Clue.FORM)
    elif password and MARK not in password and not re.fullmatch(r"\d+(#.*|,[\w.-]+:.*)", password):
        is_default = password == user and password.isalpha()  # `guest:guest`; the user's name would give it away
        credible = not (is_default or is_stand_in(password) or (" " in password and is_wording(password)))
        yield Finding(*match.span("password"), "URL password", password, Clue.FORM, credible)


def _in_disguise(decode: disguised_text.Decoder, data: bytes, at: int) -> Iterator[Finding]:
    end = at + 2 * _DECODED
    for text in decode(data[max(at - _DECODED, 0) : end]):
        for found in detect(text, decodes=False):
            is_cut = found.end >= len(text) - 1 and end < len(data) and len(text) > _DECODED // 8
            if found.credible and not is_cut and found.clue is not Clue.BASE64:
                is_field = found.clue is Clue.FIELD
                if not is_field or is_credential(
                    label_of(found.name) or Label.LIKELY, found.name, found.value, Syntax.LITERAL
                ):
                    yield found._replace(start=0, end=0, clue=Clue.DECODED)


def _readers() -> Iterator[tuple[str, Reader]]:
    for row in FORMATS:
        for start in row.starts.split("|"):
            yield start, functools.partial(_in_format, row, len(start))
    for infix in INFIX_FORMATS:
        yield infix.mark, functools.partial(_around, infix)
    for name, mark, pattern, _ in STATEMENTS:
        yield mark, functools.partial(_in_statement, name, pattern)
    for store in STORES:
        yield store.mark, functools.partial(read_store, store)


_READERS = list(_readers())
_DISGUISES = list(disguised_text.marks())
_AT_SIGN = len(_READERS) + len(_DISGUISES)
_MEMBER = _AT_SIGN + 1
_scan = Scanner(
    [
        *(escaped(mark.encode()) for mark, _ in _READERS),
        *(escaped(mark) for mark, _ in _DISGUISES),
        rb"[!-~]@[\w\[]",
        _LONG_MEMBER,
        *map(str.encode, STEMS),
    ]
).scan


def detect(data: bytes, *, decodes: bool = True) -> list[Finding]:
    """Return the values that a name, a form or their place marks as credentials. They may overlap.

    With `decodes`, text in base64, hex or UTF-16 is searched too.
    """
    if not (hits := _scan(data)):
        return []
    found: list[Finding] = []
    documents, decoded_to = Documents(data), 0
    labels = LabelReader(documents)
    for index, end in hits:
        if index > _MEMBER:
            if not (found and found[-1].credible and found[-1].start < end <= found[-1].end):
                found += labels.read(end - 1)
        elif index == _MEMBER:
            found += labels.read(data.rfind(b'":', 0, end - 12) - 1)
        elif index == _AT_SIGN:  # far fewer than URLs
            near = max(end - 1024, 0)
            slashes, length = max((data.rfind(form, near, end), len(form)) for form in _SCHEME_ENDS)
            if slashes >= 0:
                found += _in_url(data, slashes + length)
        elif index >= len(_READERS):
            if decodes and end > decoded_to:
                decoded_to = end + _DECODED
                found += _in_disguise(_DISGUISES[index - len(_READERS)][1], data, end)
        else:
            mark, read = _READERS[index]
            found += read(documents, end - len(mark))
    return [one for one in found if not _is_chance(one, data)]


def _is_chance(found: Finding, data: bytes) -> bool:
    """Return whether a finding is an accident of compressed bytes, in which `pw=` turns up every few megabytes."""
    start = found.start
    if not found.end or _TEXT.fullmatch(data, start, found.end):
        return False
    is_noise = len(_CONTROL_BYTES.intersection(data[max(start - 256, 0) : start + 256])) >= 12
    return is_noise and not _LONG_TEXT.search(data, max(start - 13, 0), start + 13)
