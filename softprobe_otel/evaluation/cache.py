"""The answers that one run may reuse. They stay in memory."""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel.evaluation.endpoints import base_url_of
from softprobe_otel.evaluation.request import Normalised
from softprobe_otel.evaluation.results import EvaluationResult, decode_result, reused
from softprobe_otel.tape.format import digest_of

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

MAX_ANSWERS = 1024


def key_of(normalised: Normalised) -> str:
    """Return a request's cache key. It includes the base URL: two servers may give one name to different models."""
    return digest_of(normalised.encoded + base_url_of(normalised.request.policy.provider).encode(errors="replace"))


class Cache:
    """A least-recently-used cache of one run's results."""

    def __init__(self, _: Episode) -> None:
        self._lock = ForkSafeLock(LockRank.EVALUATION_CACHE)
        self._results: OrderedDict[str, bytes] = OrderedDict()  # encoded, so that no caller can change one

    def get(self, key: str) -> EvaluationResult | None:
        """Return the cached result with a new, cost-free receipt, or None."""
        with self._lock:
            if key not in self._results:
                return None
            self._results.move_to_end(key)
            return reused(decode_result(self._results[key]), "cache")

    def offer(self, key: str, result: EvaluationResult) -> None:
        """Store the result if it holds answers. Failures are not cached."""
        if result.outcome.kind in ("answered", "low_confidence"):
            with self._lock:
                self._results.setdefault(key, msgspec.json.encode(result))
                if len(self._results) > MAX_ANSWERS:
                    self._results.popitem(last=False)
