"""`evaluate()` and `evaluate_async()`. Each takes its place on the tape when it is called, and then runs its course."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Coroutine, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes import context
from softprobe_otel.episodes.calls import Answer, Call, end_for
from softprobe_otel.episodes.turns import Live, Served
from softprobe_otel.errors import ReplayMissError
from softprobe_otel.evaluation import budget, cache
from softprobe_otel.evaluation.order import Order
from softprobe_otel.evaluation.request import Normalised, normalise
from softprobe_otel.evaluation.results import EvaluationResult, decode_result, reused
from softprobe_otel.redaction.placeholders import MARK
from softprobe_otel.tape.format import Category, End, digest_of, encode_sorted

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

Questions = Mapping[str, Mapping[str, Any]]


def evaluate(*, site_id: str, state: Any, questions: Questions, policy: Mapping[str, Any]) -> EvaluationResult:
    """Ask a model typed questions about `state`.

    Whatever the provider does is an outcome. A malformed request raises UsageError, and one that a replayed tape
    lacks raises ReplayMissError.
    """
    return begin(normalise({"site_id": site_id, "state": state, "questions": questions, "policy": policy})).run()


def evaluate_async(
    *, site_id: str, state: Any, questions: Questions, policy: Mapping[str, Any]
) -> Coroutine[Any, Any, EvaluationResult]:
    """Return an awaitable `evaluate`. The request is copied, and takes its place on the tape, at this call."""
    normalised = normalise({"site_id": site_id, "state": state, "questions": questions, "policy": policy})
    try:
        return begin(normalised).run_async()
    except ReplayMissError as miss:
        return _raise(miss)


async def _raise(miss: ReplayMissError) -> EvaluationResult:
    raise miss


def begin(normalised: Normalised) -> Replayed | Fresh:
    """Open the evaluation at the gate, and return the object that runs it."""
    episode = _taping_episode()
    if episode is None:
        return Fresh(normalised, None)
    call = Call(Category.EVALUATION, normalised.request.site_id, normalised.plain, read_only=True, model_call=True)
    if episode.plan.evaluations_only and episode.gate.replaying:
        return Replayed(*episode.state(Order).take(call))
    call.waits_for_turn = True
    turn = episode.gate.open(call)
    return Replayed(turn, None) if isinstance(turn, Served) else Fresh(normalised, turn)


def _taping_episode() -> Episode | None:
    """Return the episode that tapes this evaluation. One with no tape defers to an evaluation tape around it."""
    episode = _episode_of(context.open_scope())
    while episode is not None and not episode.has_tape:
        episode = _episode_of(episode.outer)
        if episode is not None and episode.is_open and episode.plan.evaluations_only:
            return episode
    return context.current_episode(Category.EVALUATION)


def _episode_of(scope: context.Scope | None) -> Episode | None:
    return scope.episode if scope else None


class Replayed:
    """An evaluation that is answered from the tape."""

    def __init__(self, served: Served, pauses: Iterator[float] | None) -> None:
        self._served = served
        self._pauses = pauses or ()

    def run(self) -> EvaluationResult:
        """Wait for this record's turn, and return its result."""
        for pause in self._pauses:
            time.sleep(pause)
        self._served.wait_for_turn()
        return self._result()

    async def run_async(self) -> EvaluationResult:
        """Wait for this record's turn without blocking the event loop, and return its result."""
        for pause in self._pauses:
            import anyio  # as httpx does, so that it runs on asyncio and on trio

            await anyio.sleep(pause)
        await self._served.wait_for_turn_async()
        await self._served.await_cancellation()
        return self._result()

    def _result(self) -> EvaluationResult:
        served = self._served
        if served.response.end != "complete":  # the recorded program never saw this outcome
            raise served.miss()
        try:
            return reused(decode_result(served.read(served.response.body)), "tape")
        except (ValueError, RecursionError) as error:
            raise served.miss(f"it holds no evaluation result ({error})", "unsupported") from None


class Fresh:
    """An evaluation that is answered by the cache or the provider, and taped if there is an episode."""

    def __init__(self, normalised: Normalised, live: Live | None) -> None:
        run = _episode_of(live or context.open_scope()) or next((e for e in context.running if e.holds_process), None)
        self._live = live
        self._head = live.episode.state(Order).head() if live and live.episode.plan.evaluations_only else None
        with unobserved():
            from softprobe_otel.evaluation.attempt import Attempt  # a replay needs no HTTP client

            self._attempt = Attempt(
                normalised.request,
                _evaluation_id(normalised, live),
                run.state(budget.SharedBudget) if run else budget.process_budget,
            )
        self._cache = run.state(cache.Cache) if run and run.plan.options.get("evaluation_cache") else None
        self._key = cache.key_of(normalised) if self._cache else ""
        self._cached: EvaluationResult | None = None
        if live:  # a task may be cancelled before its first step
            live.stays_open(lambda: self._tape("cancelled"))

    def run(self) -> EvaluationResult:
        """Return the cached result, or ask the provider."""
        with self._running() as must_ask:
            if must_ask:
                self._attempt.run()
        return self.result()

    async def run_async(self) -> EvaluationResult:
        """Return the cached result, or ask the provider without blocking the event loop."""
        with self._running() as must_ask:
            if must_ask:
                await self._attempt.run_async()
        return self.result()

    def result(self) -> EvaluationResult:
        """Return the result so far. That of an interrupted evaluation is `cancelled`."""
        return self._cached or self._attempt.result()

    @contextlib.contextmanager
    def _running(self) -> Iterator[bool]:
        self._cached = self._cache.get(self._key) if self._cache else None
        try:
            with self._live or contextlib.nullcontext(), unobserved():
                yield self._cached is None
        except BaseException as error:
            self._tape("interrupted" if isinstance(error, Exception | SystemExit) else end_for(error))
            raise
        if self._cache and self._cached is None:
            self._cache.offer(self._key, self.result())
        self._tape("complete")

    def _tape(self, end: End) -> None:
        if self._live:
            result = self.result()
            self._live.finish(Answer(result.outcome.kind, msgspec.json.encode(result), self._head, end=end))


def _evaluation_id(normalised: Normalised, live: Live | None) -> str:
    """Return the request's digest, taken after scrubbing: a digest of a password would let anyone test guesses."""
    if live and MARK.encode() in live.canonical:
        return digest_of(encode_sorted(live.episode.keys.scrubbed_value(normalised.plain)))
    return digest_of(normalised.encoded)
