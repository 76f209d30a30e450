"""Notices a file that was edited since the recording. It may be a prompt."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from typing import TYPE_CHECKING

from softprobe_otel.filesystem import secret_files
from softprobe_otel.filesystem.facts import SIZE_LIMIT, Signature, signature_of
from softprobe_otel.filesystem.places import Places
from softprobe_otel.filesystem.state_index import FileStateIndex
from softprobe_otel.redaction.placeholders import MARK, PLACEHOLDER
from softprobe_otel.tape.format import digest_of

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.shared_state.plan import Plan

MADE = "made"  # in place of a digest: the recording made the file, so it is no input
_PLACEHOLDER = re.compile(PLACEHOLDER.pattern.encode())
_ANY_SECRET = rb"(?:-----BEGIN[^-]+-----[^-]+-----END[^-]+-----|\S+?)"


def read_small(path: str) -> bytes | None:
    """A plain file's content. Of one that is too large for a tape, enough to tell that."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(SIZE_LIMIT + 1)
    return None


def fingerprint(path: str, data: bytes, episode: Episode) -> str:
    """A file's secrets do not count: they could be guessed from the digest."""
    data = secret_files.hide_dotenv(data, episode.redactor.secrets) if secret_files.is_dotenv(path) else data
    return digest_of(_PLACEHOLDER.sub(b"", episode.redactor.scrubber.scrub(data)))


def what_was_left(model: FileStateIndex, places: Places, episode: Episode) -> dict[str, str]:
    """Of the files that the recording read or found missing, those that are otherwise at its end."""
    left = {}
    for name, kind in model.originals.items():
        node = model.nodes.get(name)
        if kind == "missing":
            if places.is_own(name) and os.path.lexists(name):
                left[places.portable(name)] = MADE
        elif (node is None or node.written or node.open or _is_changed(name, node.signature)) and (
            data := read_small(name)
        ) is not None:
            left[places.portable(name)] = fingerprint(name, data, episode)
    return {episode.redactor.scrubber.scrub_text(name): digest for name, digest in left.items()}


def _is_changed(path: str, signature: Signature | None) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return signature != signature_of(found)


def is_as_taped(path: str, taped: bytes, real: bytes, episode: Episode) -> bool:
    """Whether the two differ in secrets at most."""
    if taped == real:
        return True
    if secret_files.is_dotenv(path):
        return secret_files.same_settings(taped, real, episode.redactor.secrets)
    if episode.redactor.scrubber.is_taped_as(real, taped):
        return True
    if MARK.encode() not in taped:
        return False
    real = episode.redactor.scrubber.scrub_json_paths(real)
    first, *pieces = _PLACEHOLDER.split(taped)
    at = len(first) if real.startswith(first) else -1
    for piece in pieces:  # piece by piece, so that a tape cannot make the search backtrack for ever
        found = re.compile(_ANY_SECRET + (re.escape(piece) or rb"(?!\S)")).match(real, at)
        if at < 0 or found is None:
            return False
        at = found.end()
    return at == len(real)


def tests_todays_agent(plan: Plan) -> bool:
    return plan.under_pytest or any(plan.given.get(option) for option in ("live", "fallback", "strict"))


def remedies_for(shown: str) -> list[str]:
    rule = shlex.quote(f"file:{shown}")
    return [f"read the file as it is now with --live {rule}", f"keep to the recorded one with --pin {rule}"]
