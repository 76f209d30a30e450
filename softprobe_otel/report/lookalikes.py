"""Finds random strings that could be credentials, though no name or format proves it.

The scrubber must leave these alone, since replacing an id would change the replay. So `verify` shows them to a person.
This search shares no rule with the scrubber, or it would share its blind spots.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from softprobe_otel.redaction.placeholders import is_encoded_placeholder
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import encode_sorted
from softprobe_otel.tape.tape import Tape

_SHORTEST, _SHORTEST_UNNAMED, _LONGEST_UNNAMED = 12, 20, 128  # a longer string is taken for encoded data
_LONGEST_PREFIXED_ID = 29  # what follows `chatcmpl-`, `call_` or `cus_`. Most keys with a prefix are longer.
_OVERLAP = 1024
_RUN = re.compile(rf"[A-Za-z0-9+/_-]{{{_SHORTEST},}}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CAPITALISED = re.compile(r"[A-Z][a-z]{2,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_ESCAPE = re.compile(r"\\(?:[nrt]|u[0-9a-f]{4}|x[0-9a-f]{2})|%(?!2[BF])[0-9A-F]{2}")
_WRAPPED_BASE64 = re.compile(
    r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{60,76}+(?:\s++[A-Za-z0-9+/]{60,76}+)++\s*+[A-Za-z0-9+/]*+"
)
_NAME_BACKWARDS = re.compile(r"([\s\"'`\\:=>\[(*]*+)((?!\.)[\w.-]*+|)")
_URL_BACKWARDS = re.compile(r"[^\s\"'<>]*?//:[a-z]")
_FILE_NAME = re.compile(r"\.(?:c|go|html|js|json|md|py|rs|ts|txt|ya?ml)$")  # what follows one is its digest
_ID_PREFIX = re.compile(r"[a-z]{2,10}[_-]")
_KEY_PREFIX = re.compile(r"(?:[a-z]{2,12}[_-])?(?:api|live|pat|sk|secret|tok|token)[_-][A-Za-z0-9]{20}")
_PLACEHOLDER = re.compile(r"__secret_|\bs(?:ecret)?_[0-9a-f]+")

# fmt: off
_CREDENTIAL_WORDS = frozenset({
    "apikey", "auth", "authorization", "bearer", "cookie", "cred", "credential", "credentials", "creds", "key", "keys",
    "licence", "license", "pass", "passcode", "passphrase", "passwd", "password", "pat", "pw", "pwd", "secret",
    "secrets", "session", "sig", "token", "tokens",
})
_ORDINARY_WORDS = frozenset({
    "address", "arn", "base", "boundary", "cache", "checksum", "commit", "continuation", "cursor", "dedup",
    "deltatoken", "digest", "etag", "fingerprint", "gclid", "hash", "id", "idempotency", "ids", "integrity", "kid",
    "marker", "match", "md", "name", "next", "nonce", "page", "pagination", "partition", "previous", "progress",
    "public", "request", "resume", "sha", "skiptoken", "slug", "sort", "sync", "uid", "uuid",
})
# fmt: on
# A checksum, a form's boundary, public keys, a JWT's header or claims, an address, and a temporary path.
_PUBLIC_PREFIX = re.compile(r"sha\d+-|-*WebKit|AAAA[BCE]|MCow|MFkw|eyJ|0x|/tmp/")


class Lookalike(NamedTuple):
    """A random string, described without any of its characters."""

    length: int
    name: str  # its field's name, or "" if there is none that is safe to show


def find_lookalikes(tape: Tape) -> Iterator[str]:
    """Yield a sentence for each lookalike, which gives its place and never its value."""
    finder = LookalikeFinder()
    for place, blocks in _parts(tape):
        for length, name in finder.find(blocks):
            yield f"{place} holds {length:,} random characters" + (f" under `{name}`" if name else "")


def _parts(tape: Tape) -> Iterator[tuple[str, Iterable[bytes]]]:
    yield "the input", [encode_sorted(tape.setup.input)]
    for entry in tape.entries:
        place, response = f"entry {entry.sequence} ({entry.category})", entry.response
        yield f"{place}: the request", [tape.canonical_request(entry)]
        if entry.request.body:
            yield f"{place}: the request's body", tape.store.blocks(entry.request.body)
        yield f"{place}: the response's head", [bytes(response.head)]
        if response.body:
            yield f"{place}: the response", codings.decode_leniently(tape.store.blocks(response.body), response.coding)
        for name, payload in ({"error": response.error} | (response.attachments or {})).items():
            if payload:
                yield f"{place}: the response's {name}", tape.store.blocks(payload)


class LookalikeFinder:
    """Searches one tape. A string is reported once, and not at all after it has been seen under an id's name."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def find(self, blocks: Iterable[bytes]) -> Iterator[Lookalike]:
        """Yield the lookalikes in a body."""
        tail, decided = "", 0
        for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
            text = tail + (block or b"").decode("latin-1")
            # What starts near a block's end is left for the next round, which sees it whole and with its name.
            end = len(text) if following is None else max(len(text) - _OVERLAP, decided)
            yield from self._find_in(text, decided, end)
            tail, decided = text[max(end - _OVERLAP, 0) :], min(end, _OVERLAP)

    def _find_in(self, text: str, start: int, end: int) -> Iterator[Lookalike]:
        for noise in (_ESCAPE, _WRAPPED_BASE64):
            text = noise.sub(lambda found: " " * len(found[0]), text)
        for run in _RUN.finditer(text):
            value = run[0]
            if not start <= run.start() < end or hash(value) in self._seen or not _is_random(value[:_OVERLAP]):
                continue
            before = text[max(run.start() - 200, 0) : run.start()][::-1]
            separator, name = (part[::-1] for part in _NAME_BACKWARDS.findall(before)[0])
            words = ["name"] if _FILE_NAME.search(name) else [word.lower() for word in _WORD.findall(name)]
            if _is_ordinary_name(words):
                self._seen.add(hash(value))
            elif _could_be_credential(value, set(words), before):
                self._seen.add(hash(value))
                yield Lookalike(len(value), name if _is_field_name(name, separator) else "")


def _is_random(value: str) -> bool:
    """Return whether it has too few vowels for words, or changes too often between cases and digits."""
    if _UUID.fullmatch(value):
        return len(set(value)) > 4
    longest = max(re.split(r"[+/_-]", value), key=len)
    changes, syllables = len(_SYLLABLE.findall(longest)), _SYLLABLE.findall(value)
    if len("".join(_CAPITALISED.findall(longest))) > 0.7 * len(longest):
        return False  # a class's name
    if len(longest) >= 20 and changes >= 4 and sum(map(longest.lower().count, "aeiou")) < len(longest) / 5:
        return True
    return len(longest) >= 10 and changes >= 4 and len("".join(syllables)) < 3.2 * len(syllables)


def _is_ordinary_name(words: list[str]) -> bool:
    """Return True for `secret_id` and `next_token`, and False for `cache_password`."""
    if {"password", "secret"}.intersection(words[-1:]):
        return False
    return words in (["x"], ["y"]) or not _ORDINARY_WORDS.isdisjoint(words)  # a public key's coordinates


def _could_be_credential(value: str, name_words: set[str], before: str) -> bool:
    """Judge a random string by the words of its name, and by the text before it, which is given backwards."""
    if _PLACEHOLDER.search(value) or is_encoded_placeholder(value):
        return False
    if _PUBLIC_PREFIX.match(value) or before.startswith((":1h", '"/W', '"\\/W')):
        return False  # the last are the marks of a Go module's checksum and a weak ETag
    url = _URL_BACKWARDS.match(value[:_OVERLAP][::-1] + before)
    if url and "?" not in url[0]:
        return "hook" in url[0][::-1].lower() and not _is_hex_with_words(value)  # any other path holds ids
    if url and not name_words & _CREDENTIAL_WORDS and "code" not in name_words:
        return False
    has_both_cases = value != value.lower() and value != value.upper()
    if name_words & _CREDENTIAL_WORDS:
        return has_both_cases or not name_words <= {"key", "primary"}  # a `key` in hex is most often a record's
    if _KEY_PREFIX.match(value):
        return True
    prefix = _ID_PREFIX.match(value)
    if prefix and len(value) - prefix.end() <= _LONGEST_PREFIXED_ID:
        return False
    longest = 4 * _LONGEST_UNNAMED if value.isalnum() else _LONGEST_UNNAMED  # so much base64 would have a + or a /
    return has_both_cases and _SHORTEST_UNNAMED <= len(value) <= longest and not _is_hex_with_words(value)


def _is_hex_with_words(value: str) -> bool:
    """Return whether only a digest or a UUID makes it look random, as in `Report-Q3-5f2b…`."""
    return not _is_random(re.sub(r"[0-9a-f-]{12,}|[0-9A-F-]{12,}", "-", value))


def _is_field_name(name: str, separator: str) -> bool:
    """Return whether the word may be printed. Any other word before a credential could be a part of it."""
    is_assigned = bool(re.search(r"[\"']\s*[:=]|: |=", separator))
    return is_assigned and bool(re.fullmatch(r"[A-Za-z_.-]{1,40}", name)) and not _is_random(name)
