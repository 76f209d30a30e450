"""One HTTP request and its response, at the gate. Each client's instrumentor translates to and from these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import unquote

from msgspec.structs import replace

from softprobe_otel._util.unobserved import is_unobserved
from softprobe_otel.episodes import context
from softprobe_otel.episodes.calls import Call
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.http.client_certificates import absent_keys
from softprobe_otel.http.recording import HttpRecording
from softprobe_otel.http.replay import HttpReplay
from softprobe_otel.http.request import Headers, HttpRequest, describe_request
from softprobe_otel.http.server_state import ServerState
from softprobe_otel.http.telemetry import is_telemetry
from softprobe_otel.redaction import outgoing
from softprobe_otel.tape.format import Category
from softprobe_otel.tape.spool import Spool

Exchange = HttpReplay | HttpRecording
T = TypeVar("T")

_LONGEST_FIELD = 512
_TAPED_COOKIE = b"__secret_issued_"


def episode_for(translate: Callable[[T], HttpRequest], given: T) -> Episode | None:
    """Return the episode that handles a request, or None. `translate(given)` builds the request when it is needed.

    It differs from `current_episode()` in that a shared uploader's thread need not belong to one of several episodes.
    """
    running = context.running
    if len(running) > 1 and context.open_scope() is None and not is_unobserved():
        request = translate(given)
        for episode in list(running):
            if episode.gate.replaying and _muted_call(episode, request):
                return episode
    current = context.current_episode()
    # A tool that a rule lets run for real makes requests of its own, with the keys that the replay has lent.
    if current is None and isinstance(live := context.open_scope(), Live) and not is_unobserved():
        gate = live.episode.gate
        if gate.replaying and live.call.category is not Category.HTTP_CLIENT:
            gate.check_credentials(live.call, _placeholders_in_head(translate(given)))
    return current


def open_exchange(episode: Episode, request: HttpRequest, body: bytes | Spool) -> Exchange:
    """Decide a request whose whole body is at hand, and return its replay or recording. Raises ReplayMissError."""
    gate = episode.gate
    call = _muted_call(episode, request) or describe_request(episode, request, body)
    placeholders = functools.partial(_placeholders, request, body, call)
    if not (gate.replaying and episode.policy.live_and_fallback):
        return _exchange(gate.open(call, placeholders), request)
    state = episode.state(ServerState)
    follows_live = state.follows_live_call(call)
    turn = gate.open(call, placeholders, follows_live=follows_live, before_live=lambda: state.refuse_taped_ids(call))
    exchange = _exchange(turn, request)
    if isinstance(exchange, HttpRecording):
        state.watch(exchange, follows_live=follows_live)
    return exchange


def open_upload(episode: Episode, request: HttpRequest) -> Exchange | None:
    """Decide a request whose body can be read only once.

    Given a recording, send the body through its `watch`. Given None, read it all and call `open_exchange`.
    """
    gate = episode.gate
    if muted := _muted_call(episode, request):
        return None if gate.replaying else _exchange(gate.open(muted), request)
    call = describe_request(episode, request, None)
    if not gate.replaying:
        live = gate.open(call)
        return HttpRecording(live, request, uploading=True) if isinstance(live, Live) else None
    # An attempt that failed before the body was read left it for the retry, and so must its replay.
    if failed := gate.candidates(call):
        name = episode.keys.matched_name
        attempts = [entry for entry in episode.tape.entries if name(entry.operation) == name(call.operation)]
        if gate.candidates(call, attempts)[:1] == failed[:1] and (served := gate.serve_entry(failed[0], call)):
            return HttpReplay(served, request)
    return None


def open_connection(episode: Episode, origin: HttpRequest) -> Exchange | None:
    """Decide a connection that is opened before any request. None leaves the decision to the requests that follow."""
    gate = episode.gate
    if not gate.replaying:
        return open_exchange(episode, origin, b"")
    call = describe_request(episode, origin, b"")
    if served := gate.serve(call):
        served.wait_for_turn()
        return HttpReplay(served, origin)
    # Whether a client has to connect again depends on when the server hangs up, so once on the tape is enough.
    site = " " + call.operation.partition(" ")[2]
    if gate.mutes(call) or any(site in entry.operation for entry in episode.tape.entries):
        return None
    return None if episode.policy.live_and_fallback else open_exchange(episode, origin, b"")


def _muted_call(episode: Episode, request: HttpRequest) -> Call | None:
    """Return the request's call if it is muted.

    Only its address names it: a credential learnt from it, at a moment that varies, could rename another's.
    """
    telemetry = is_telemetry(request)
    if not telemetry and not episode.policy.mute:
        return None
    call = describe_request(
        episode, replace(request, target=request.target.partition("?")[0], headers=(), tls=None), b""
    )
    call.telemetry = telemetry
    return call if episode.gate.mutes(call) else None


def _exchange(turn: Served | Live, request: HttpRequest) -> Exchange:
    return HttpReplay(turn, request) if isinstance(turn, Served) else HttpRecording(turn, request)


def _placeholders_in_head(request: HttpRequest) -> Iterator[str]:
    yield from absent_keys(request.tls)
    yield from outgoing.placeholders_in_header(unquote(request.target))
    for _, value in request.headers:
        yield from outgoing.placeholders_in_header(value.decode("latin-1"))


def _without_taped_cookies(headers: Headers) -> Iterator[tuple[bytes, bytes]]:
    """Yield the headers without cookies that a served answer set. A model is called with a key, and needs none."""
    for name, value in list(headers):
        if name.lower() != b"cookie" or _TAPED_COOKIE not in value:
            yield name, value
        elif rest := [pair.strip() for pair in value.split(b";") if _TAPED_COOKIE not in pair]:
            yield name, b"; ".join(rest)


def _placeholders(request: HttpRequest, body: bytes | Spool, call: Call) -> Iterator[str]:
    if call.model_call and request.editable and isinstance(request.headers, list):
        request.headers[:] = _without_taped_cookies(request.headers)
    yield from _placeholders_in_head(request)
    if call.model_call:
        yield from outgoing.placeholders_in_model_request(call.request["json"])
        return
    tail = b""
    for block in body.blocks() if isinstance(body, Spool) else (body,):
        yield from outgoing.placeholders_in_text((tail + block).decode("latin-1"))
        tail = block[-_LONGEST_FIELD:]
