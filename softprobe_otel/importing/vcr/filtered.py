"""Which parts of a request a cassette cannot vouch for.

vcrpy's filters drop or replace a field without saying so, and by default it matches on no header. So a field counts
on the tape only where the cassette shows what was sent.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from softprobe_otel.episodes.calls import Call
from softprobe_otel.importing.vcr.cassette import Interaction
from softprobe_otel.redaction.secret_names import Secrecy, secrecy
from softprobe_otel.tape.fields import format_path

_NEVER_FILTERED = ("range", "if-*")  # they change the answer, so a run that starts to send one must miss
_OFTEN_FILTERED = ("access_token", "api-key", "api_key", "apiKey", "apikey", "client_secret", "password")
_REPLACEMENT = re.compile(r"(?i:\W*(dummy|filtered|redacted|scrubbed)\W*)|X{3,}|\*{3,}|<[A-Z_-]+>")
_WITH_BODY = ("POST", "PUT", "PATCH")
_PARTS = {"headers": "header", "query": "query", "json": "json", "form": "json"}

Sent = dict[str, set[str]]  # host: the values that a field had there


def fields_to_ignore(interactions: Sequence[Interaction], calls: Sequence[Call]) -> list[str]:
    """Return `ignore` rules for the fields that the cassette may have filtered.

    `calls` are the interactions' requests as a recording describes them.
    """
    seen: dict[tuple[str, str], Sent] = defaultdict(lambda: defaultdict(set))
    for call in calls:
        for part, kind in _PARTS.items():
            for name, value in fields.items() if isinstance(fields := call.request.get(part), dict) else ():
                if isinstance(value, str) or kind == "query":
                    seen[kind, name][call.scope or ""].add(str(value))
    unsure = {field for field, sent in seen.items() if not _counts(*field, sent)}
    unsure |= {(kind, name) for kind in ("query", "json") for name in _OFTEN_FILTERED} - seen.keys()
    if any(call.scope and call.scope.endswith(".googleapis.com") for call in calls):
        unsure |= {("query", "key")} if _is_one_caller(seen.get(("query", "key"), {})) else set()
    if not any(name.lower() == b"set-cookie" for one in interactions for name, _ in one.headers):
        unsure.add(("header", "cookie"))  # the answers that set them were filtered
    if any(map(_lacks_content_type, interactions)):
        unsure.add(("header", "content-type"))
    headers = sorted(name for kind, name in seen.keys() - unsure if kind == "header" and re.fullmatch(r"[\w.-]+", name))
    others = [f"{kind}:{format_path([name]) if kind == 'json' else name}" for kind, name in unsure if kind != "header"]
    return [f"header:!({'|'.join([*headers, *_NEVER_FILTERED])})", *sorted(others)]


def _counts(kind: str, name: str, sent: Sent) -> bool:
    level = secrecy(name)
    if level is Secrecy.CERTAIN or (level is Secrecy.AMBIGUOUS and kind == "header"):
        return not _is_one_caller(sent)
    return kind == "json" or not all(_REPLACEMENT.fullmatch(value) for values in sent.values() for value in values)


def _is_one_caller(sent: Sent) -> bool:
    """Return whether each host got one credential, which may as well be a filter's replacement."""
    return all(len(values) == 1 for values in sent.values())


def may_have_lost_body(interaction: Interaction) -> bool:
    """Return whether vcrpy may have left out the request's body.

    Older vcrpy leaves out aiohttp's `json=`. Other clients state a length even for an empty body.
    """
    request = interaction.request
    return request.method in _WITH_BODY and not interaction.sent and not request.header(b"content-length")


def _lacks_content_type(interaction: Interaction) -> bool:
    """Return whether the Content-Type is missing. aiohttp and urllib add theirs after vcrpy has looked."""
    request = interaction.request
    return (bool(interaction.sent) or request.method in _WITH_BODY) and not request.header(b"content-type")
