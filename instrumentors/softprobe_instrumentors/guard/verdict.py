"""Decides whether a connection or process that the guard has caught goes ahead, and reports it."""

import errno
import sys
from collections.abc import Callable
from typing import Any

from softprobe_otel._util import PATCH_LAYER, library_callers, module_of
from softprobe_otel.episodes import running
from softprobe_otel.guard import Rules, refusal
from softprobe_otel.instrumentor import Episode, Wrapper, call_site, current_episode, unobserved

Wrap = Callable[[Any, str, Wrapper], None]
Patcher = Callable[[Wrap, Any], None]

guarded: set[Episode] = set()

# These watch the program, and are no dependency of it.
_OBSERVING_TOOLS = ("debugpy", "pydevd", "_pydevd_")
_SCHEDULERS = frozenset({"asyncio", "concurrent", "contextlib", "runpy", "threading"})


def guarding_episode() -> Episode | None:
    """Return the episode that must check a connection or process made here, or None."""
    if running and not guarded:
        return None
    episode = current_episode()
    return episode if episode in guarded and episode.has_tape else None


def before(check: Callable[..., None]) -> Wrapper:
    """Return a wrapper that first calls `check` with the instance and the arguments."""

    def checked(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check(instance, *args, **kwargs)
        return wrapped(*args, **kwargs)

    return checked


def is_called_from(*places: str) -> bool:
    """Each place is the start of a module's name, or a module and a function."""
    return any(f"{module_of(f)}.{f.f_code.co_name}".startswith(places) for f in library_callers())


def _library() -> str | None:
    """Return the package that the application called, or failing that the one that does the work."""
    packages = [module_of(frame).partition(".")[0] for frame in library_callers()]
    packages = [name for name in dict.fromkeys(packages) if name not in PATCH_LAYER and name != "__main__"]
    installed = [name for name in packages if name not in sys.stdlib_module_names]
    if len(installed) > 1:
        return f"{installed[-1]} (through {installed[0]})"
    return next(reversed(installed or [name for name in packages if name not in _SCHEDULERS] or packages[:1]), None)


def judge(
    episode: Episode, category: str, target: str, rule: str, library: str, cover: Callable[[Rules], bool]
) -> None:
    """Report an untaped connection or process, and raise if it may not go ahead.

    `rule` is one to suggest, and `library` is named when the stack shows none.
    """
    gate = episode.gate
    with unobserved():
        passed = episode.state(_passed)
        if (category, target) in passed or is_called_from(*_OBSERVING_TOOLS):
            return
        episode.redactor.secrets.refresh()
        library, site = _library() or library, call_site()
        operation = f"{target} via {library}"
        provider = episode.policy.for_untaped(cover, replaying=gate.replaying)
        if provider == "live" and episode.plan.out:
            episode.note(f"{operation} cannot be taped, so a replay of the new tape needs the same rule")
        gate.touch(category, operation, provider, site)
        if provider == "live" or not gate.replaying:
            passed.add((category, target))
            return
        if provider == "simulated":  # with no protocol to answer in, the quietest reply is that nobody is there
            raise ConnectionRefusedError(errno.ECONNREFUSED, "muted during a replay")
        name = episode.keys.name
        raise episode.report.record_miss(refusal(category, name(operation), name(site), library, name(rule)))


def _passed(_: Episode) -> set[tuple[str, str]]:
    return set()
