"""`episode()`: a context manager, an async one and a decorator."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

from softprobe_otel._util.io_patchers import exempt_our_io, real_file_system
from softprobe_otel._util.tracebacks import boundary, hide_own_frames
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.config.defaults import with_project_secrets
from softprobe_otel.config.options import Options, PathLike, checked
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.instrumentation import instrumentor_names
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.errors import RecordingError, ReplayMissError, SoftprobeError, UnusedEntriesError, UsageError
from softprobe_otel.runs.owned import OwnedEpisode
from softprobe_otel.tape.tape import Tape

if TYPE_CHECKING:
    from softprobe_otel.filesystem.workspaces.forking import Subject

F = TypeVar("F", bound=Callable[..., Any])


def episode(
    tape: PathLike | Tape | None = None,
    *,
    instrument: bool | Sequence[str] = True,
    subject: Subject | None = None,
    **options: Unpack[Options],
) -> EpisodeScope:
    """Record the calls made inside on `tape`, or replay them from it.

    `instrument` names the ambient instrumentors to switch on: all by default, and none with False.
    `subject` exports and imports the agent's own state, which lets the episode be forked.
    On leaving, a replay that had a miss raises it, even if the program caught it.
    """
    if callable(tape):
        raise UsageError('as a decorator, episode needs its brackets: @sp.episode("run.tape")')
    exempt_our_io()
    with real_file_system():
        names = instrumentor_names(instrument)
    if "input" in options:
        _check_input(options["input"])
    if subject is not None and not all(
        callable(getattr(subject, f"{way}_state", None)) for way in ("export", "import")
    ):
        raise UsageError(f"a subject needs export_state() and import_state(state), and {subject!r} lacks one")
    return EpisodeScope(functools.partial(_running, tape, checked(options), names, subject))


def _check_input(value: object) -> None:
    from softprobe_otel.serialization.values import UnsupportedError, check_expansion  # few episodes need the codec

    try:
        check_expansion(value)
    except UnsupportedError as error:
        raise UsageError(f"bad value for input: {error}") from None


class EpisodeScope:
    """What `episode()` returns: a context manager, an async one and a decorator."""

    def __init__(self, begin: Callable[[], contextlib.AbstractContextManager[Episode]]) -> None:
        self._begin = begin
        self._entered: contextlib.AbstractContextManager[Episode] | None = None

    def __enter__(self) -> Episode:
        if self._entered is not None:
            raise UsageError("this episode is already running; call episode() again for another")
        entering = self._begin()
        running = entering.__enter__()
        self._entered = entering
        return running

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        entered, self._entered = self._entered, None
        try:
            if entered is not None:
                entered.__exit__(kind, error, trace)
        except SoftprobeError as verdict:
            hide_own_frames(verdict)
            if (first := verdict.__traceback__) and first.tb_frame.f_globals is vars(contextlib):  # it ran `_running`
                verdict.__traceback__ = first.tb_next
            raise  # which, being bare, does not add this frame again
        if error is not None:
            hide_own_frames(error)

    async def __aenter__(self) -> Episode:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, trace)

    def __call__(self, function: F) -> F:
        """Run each call of `function` in an episode of its own."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function) or inspect.isclass(function):
            raise UsageError(f"episode() decorates plain and async functions; use `with` inside {function.__name__}")

        async def in_async_episode(*args: Any, **kwargs: Any) -> Any:
            with boundary, EpisodeScope(self._begin):
                return await function(*args, **kwargs)

        def in_episode(*args: Any, **kwargs: Any) -> Any:
            with boundary, EpisodeScope(self._begin):
                return function(*args, **kwargs)

        return cast(
            F, functools.wraps(function)(in_async_episode if inspect.iscoroutinefunction(function) else in_episode)
        )


@contextlib.contextmanager
def _running(
    tape: PathLike | Tape | None, options: Options, instrument: list[str] | None, subject: Subject | None
) -> Iterator[Episode]:
    with unobserved(), real_file_system():
        options = with_project_secrets(options)
    owned = OwnedEpisode(tape, options, instrument, subject=subject)
    error: BaseException | None = None
    try:
        yield owned.episode
    except BaseException as raised:
        error = raised
        raise
    finally:
        owned.stop()
        succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
        if outcome := owned.finish(succeeded=succeeded, error_type=type(error).__qualname__):
            _raise_verdict(outcome, owned.episode, error, succeeded)


def _raise_verdict(outcome: Outcome, running: Episode, error: BaseException | None, succeeded: bool) -> None:
    if isinstance(error, KeyboardInterrupt) or (outcome.misses_fail and error in running.report.raised_misses):
        return
    if outcome.misses_fail:
        first = outcome.misses[0]
        raise next((miss for miss in running.report.raised_misses if miss.diagnostic == first), ReplayMissError(first))
    if outcome.failures and (succeeded or isinstance(error, SystemExit)):  # whose notes Python never prints
        raise RecordingError("; ".join(outcome.failures))
    if outcome.failures and error is not None:
        error.add_note("softprobe-otel: " + "; ".join(outcome.failures))
    if outcome.unused and succeeded:
        raise UnusedEntriesError(outcome.unused)
