"""Keeps a credential out of a span when it is only later seen to be one.

A token may first stand in a URL's path or a file's name, and then be sent as a credential. A tape is scrubbed
again when it is sealed, but a span that has left cannot be. So a span that may hold such a word waits.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import re
import threading
from collections import deque
from collections.abc import Callable

from softprobe_otel._util.forks import renew_in_forked_children
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.late_secrets.digests import DigestMatcher
from softprobe_otel.redaction.placeholders import PLACEHOLDER
from softprobe_otel.redaction.replacements import apply_edits
from softprobe_otel.redaction.values import is_distinctive
from softprobe_otel.shared_state.run_state import Joined, LateSecret
from softprobe_otel.tape import span_names
from softprobe_otel.tracing.spans import PendingSpan

_LONGEST_WAIT_S = 30
_MOST_WAITING = 1000
_ORIGIN = re.compile(r"\w+://[^/\s]*")
_WORD = re.compile(r"[\w.~+%-]{8,}")
_GENERATED = re.compile(r"(?:[A-Za-z]+\d+){2}[A-Za-z]|(?:[a-z]{1,3}[A-Z]+){4}|[A-Za-z\d]{24}|(?=\w*\d)[A-Za-z\d]{16}")
# As a person mixes letters and digits in a password, and not in a version, a date or a file's name.
_CHOSEN = re.compile(r"(?!.*\.[a-z][a-z\d]{1,4}\Z).*?(?<![A-Za-z\d])(?!v\d)(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{6}")


def may_hold_secret(operation: str) -> bool:
    """Return whether an operation has a word that could later turn out to be a credential."""
    return any(map(is_distinctive, re.split(r"[/\s]", _ORIGIN.sub("", operation))))


def mask_generated_words(pending: PendingSpan, operation: str) -> None:
    """Put * for the words of `operation` that look like a token or a password, wherever the span repeats them."""
    for word in _WORD.findall(PLACEHOLDER.sub(" ", _ORIGIN.sub("", operation))):
        if _GENERATED.search(word) or _CHOSEN.match(word):
            _edit(pending, lambda text, word=word: text.replace(word, "*"))  # type: ignore[misc]


def _edit(pending: PendingSpan, edit: Callable[[str], str]) -> None:
    pending.name = edit(pending.name)
    for key, value in pending.attributes.items():
        if type(value) is str and key not in (span_names.DIGEST, span_names.EPISODE_ID):
            pending.attributes[key] = edit(value)


class DelayedSpans:
    """Holds spans back for up to 30 seconds, and scrubs them again before they are sent."""

    def __init__(self, episode: Episode, send: Callable[[PendingSpan], None]) -> None:
        self._episode = episode
        self._send = send
        self._waiting: deque[PendingSpan] = deque()
        self._timer: threading.Timer | None = None
        self._forked = self._closed = False
        renew_in_forked_children(self)

    def renew_after_fork(self) -> None:
        """Forget the parent's spans and timer."""
        self._waiting, self._timer, self._forked = deque(), None, True

    def add(self, pending: PendingSpan) -> None:
        """Hold a finished span back."""
        self._waiting.append(pending)
        if self._closed or len(self._waiting) >= _MOST_WAITING:
            self._release()
        elif self._timer is None:
            self._timer = timer = threading.Timer(_LONGEST_WAIT_S, self._release)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting, and `close` is about to be called
                contextvars.Context().run(timer.start)

    def close(self) -> None:
        """Send the waiting spans, since this process will learn no more secrets."""
        self._closed = True
        if self._waiting:
            episode = self._episode
            alone = not self._forked and episode.run_state.events().count(Joined()) <= 1
            self._release(all_is_known=alone and episode.recorder is not None)

    def _scrubber(self) -> Callable[[str], str]:
        """Return a function that removes the secrets known here and those that other processes have shared."""
        known, late = self._episode.redactor.secrets.scrub_text, []
        with contextlib.suppress(OSError), unobserved():  # the run may be over
            late = [event for event in self._episode.run_state.events() if isinstance(event, LateSecret)]
        if not late:
            return known
        find = DigestMatcher(late).find

        def scrub(text: str) -> str:
            data = known(text).encode(errors="surrogatepass")
            return apply_edits(data, find(data)).decode(errors="surrogatepass")

        return functools.cache(scrub)

    def _release(self, *, all_is_known: bool = False) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()
        scrub = self._scrubber()
        with contextlib.suppress(IndexError):  # the timer may be releasing too
            while True:
                pending = self._waiting.popleft()
                _edit(pending, scrub)
                if not all_is_known:
                    for key in (span_names.OPERATION, "file.path"):
                        mask_generated_words(pending, pending.attributes.get(key, ""))
                self._send(pending)
