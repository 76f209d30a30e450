"""Plays a cassette into a recording, so that its calls are keyed and scrubbed as live ones are."""

from __future__ import annotations

import calendar
import contextlib
import email.utils
import http.client
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.turns import Live
from softprobe_otel.errors import TapeError
from softprobe_otel.http.framing import is_bodiless
from softprobe_otel.http.logins import Logins
from softprobe_otel.http.recording import HttpRecording
from softprobe_otel.http.request import Headers, describe_request
from softprobe_otel.http.response_headers import last_header
from softprobe_otel.http.telemetry import is_telemetry
from softprobe_otel.importing.vcr.cassette import Interaction, read_cassette
from softprobe_otel.importing.vcr.filtered import fields_to_ignore, may_have_lost_body
from softprobe_otel.importing.vcr.key_variables import key_sent, key_variables
from softprobe_otel.redaction.placeholders import for_variable
from softprobe_otel.redaction.values import is_opaque
from softprobe_otel.runs import api
from softprobe_otel.tape import codings
from softprobe_otel.tape.format import Setup
from softprobe_otel.tape.limits import Expansion, declared_coding
from softprobe_otel.tape.tape import Tape, empty_tape

_LOST_BODY = (
    "{}, interaction {} has no request body, and older vcrpy drops aiohttp's json=. If the program sends one, "
    "record it afresh, or replay with --ignore 'json:*' to match on no JSON body at all"
)
_TEXT = re.compile(rb"[\t\n\r -~]*")


def tape_from(cassette: Path, ignore: Sequence[str], redact: Sequence[str]) -> tuple[Tape, str]:
    """Return the cassette as a tape, and a caveat if there is one. Raises a SoftprobeError."""
    interactions = [one for one in _with_resent_bodies(read_cassette(cassette)) if not is_telemetry(one.request)]
    _refuse_swelling(cassette, interactions)
    with api.episode(empty_tape(), mode="record", instrument=False) as rehearsal:
        calls = [describe_request(rehearsal, one.request, one.sent) for one in interactions]
    ignore = list(dict.fromkeys([*fields_to_ignore(interactions, calls), *ignore]))
    dates = _dates(interactions)
    name = cassette.stem.encode(errors="replace").decode()
    with api.episode(
        empty_tape(), mode="record", instrument=False, episode_id=name, ignore=ignore, redact=redact
    ) as recording:
        _name_variables(recording, interactions, redact)
        for interaction, date in zip(interactions, dates, strict=True):
            recording.state(Logins).imported_at = date
            _play(recording, interaction, f"{name}{cassette.suffix}:{interaction.number}")
    doubtful = None if "json:*" in ignore else next(filter(may_have_lost_body, interactions), None)
    return _dated(recording.tape, dates), _LOST_BODY.format(cassette, doubtful.number) if doubtful else ""


def _refuse_swelling(cassette: Path, interactions: list[Interaction]) -> None:
    """Before the scrubber has to read all that a body expands to."""
    expansion = Expansion()
    for one in interactions:
        for headers, body in ((one.request.headers, one.sent), (one.headers, one.received)):
            named = (value.decode("latin-1") for name, value in headers if name.lower() == b"content-encoding")
            coding = declared_coding(named) or ("gzip" if body.startswith(codings.GZIP_MAGIC) else "")
            try:
                expansion.count((body,), len(body), coding)
            except TapeError as error:
                raise TapeError(f"{cassette}, interaction {one.number}: {error}") from None


def _with_resent_bodies(interactions: list[Interaction]) -> Iterator[Interaction]:
    """Under aiohttp, vcrpy leaves the body off a request that follows a redirect, though 307 and 308 resend it."""
    before = None
    for one in interactions:
        resent = before and before.status in (307, 308) and before.request.method == one.request.method
        before = one._replace(sent=before.sent) if before and resent and not one.sent else one
        yield before


def _name_variables(episode: Episode, interactions: list[Interaction], redact: Sequence[str]) -> None:
    """A replay sets each variable that the tape names to its placeholder."""
    names = [field[4:].strip() for field in redact if field.startswith("env:") and field[4:].strip().isidentifier()]
    keys: dict[str, set[str]] = defaultdict(set)
    for interaction in interactions:
        if variables := key_variables(interaction.request):
            names += variables
            keys[variables[0]].add(key_sent(interaction.request))
    for name, (key, *others) in keys.items():
        if not others and is_opaque(key):
            episode.redactor.secrets.adopt(key, for_variable(name))
    if episode.recorder:
        episode.recorder.remember(Setup(environment={name: for_variable(name) for name in names}, http_only=True))


def _play(episode: Episode, interaction: Interaction, site: str) -> None:
    call = describe_request(episode, interaction.request, interaction.sent)
    call.call_site = site
    live = episode.gate.open(call)
    assert isinstance(live, Live)  # nothing is served while recording
    recording = HttpRecording(live, interaction.request)
    status, reason = interaction.status, interaction.reason
    reason = http.client.responses.get(status, "") if reason is None else reason
    recording.begin(status, reason, interaction.version, _true_headers(interaction))
    recording.feed(interaction.received)
    recording.end()


def _true_headers(interaction: Interaction) -> Headers:
    """Some clients decompress a body before vcrpy sees it, and filters edit it, while its headers stay as they were."""
    if is_bodiless(interaction.request.method, interaction.status):
        return interaction.headers
    body = interaction.received
    return [
        (name, b"%d" % len(body) if name.lower() == b"content-length" else value)
        for name, value in interaction.headers
        if name.lower() != b"content-encoding" or _is_in_coding(body, value.decode("latin-1"))
    ]


def _is_in_coding(body: bytes, content_encoding: str) -> bool:
    if not (coding := codings.known_coding(content_encoding)):
        return True
    if _TEXT.fullmatch(body[:256]):  # deflate and brotli have no signature, and some text is valid in them
        return False
    try:
        return any(list(itertools.islice(codings.decode((body,), coding), 4)))
    except codings.UndecodableError:
        return False


def _dates(interactions: list[Interaction]) -> list[int]:
    """Return when each was answered, in seconds since 1970, by the `Date` headers. All are 0 if there is none."""
    dates = [0] * len(interactions)
    for index, one in enumerate(interactions):
        with contextlib.suppress(ValueError, OverflowError):
            date = email.utils.parsedate_to_datetime(last_header(one.headers, b"date").decode("latin-1"))
            age = last_header(one.headers, b"age")  # a cache keeps the Date of the answer that it stored
            seconds = calendar.timegm(date.utctimetuple()) + (int(age) if age.isdigit() else 0)
            dates[index] = seconds if 0 < seconds < 1 << 32 else 0
    first = next(filter(None, dates), 0)
    return list(itertools.accumulate(dates, max, initial=first))[1:]


def _dated(tape: Tape, dates: list[int]) -> Tape:
    """Give the tape the cassette's times in place of the import's own, so that its cookies and tokens are fresh."""
    first = min(dates, default=0)
    tape.setup.started_us = first * 10**6 or tape.setup.started_us
    for entry, date in zip(tape.entries, dates, strict=True):
        entry.start_us, entry.duration_us = (date - first) * 10**6, 0
    return tape
