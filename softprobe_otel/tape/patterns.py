"""The regular expressions of `ignore` and `redact`. A tape may hold any, so each has a limit on its time and size."""

from __future__ import annotations

from collections.abc import Callable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from softprobe_otel._util.clock import real_time
from softprobe_otel.errors import UsageError

_FREE_S = 2.0
_S_PER_CHARACTER = 2e-6  # dozens of times what a plain pattern takes
_S_PER_SEARCH = 50e-6
_LARGEST = 100_000  # steps, once repeats are written out, as the engine does


class TimeBudget:
    """The time that a list of patterns may take in all. It grows with the text that they search."""

    def __init__(self) -> None:
        self.left_s = _FREE_S
        self.steps = 0
        self.on_spent: Callable[[str], object] = lambda _: None  # fails the run, should the program catch the error


class UserPattern:
    """A pattern in the syntax of `re`, run by the `regex` package, which can be stopped."""

    def __init__(self, source: str, budget: TimeBudget) -> None:
        self.source, self._budget = source, budget
        try:
            budget.steps += 100 + _size(_parser.parse(source))
            if budget.steps > _LARGEST:
                raise UsageError(f"text:{source[:200]} is too large a regular expression, or one of too many")
            import regex  # few runs have a pattern

            self._compiled = regex.compile(source, regex.VERSION0)
        except UsageError:
            raise
        except Exception as error:  # each parser has its own errors, and both may recurse too deeply
            raise UsageError(f"text:{source[:200]} is not a regular expression: {error}") from None

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Return the span of each match, or of its first group if that took part. Raises UsageError."""
        groups = self._compiled.groups
        return [match.span(1 if groups and match[1] else 0) for match in self._matches(text)]

    def removed_from(self, text: str) -> str:
        """Return the text without the matches. Raises UsageError."""
        edges = [0, *(edge for match in self._matches(text) for edge in match.span()), len(text)]
        return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))

    def _matches(self, text: str) -> list[Any]:
        budget = self._budget
        if budget.left_s > 0:
            budget.left_s += _S_PER_SEARCH + len(text) * _S_PER_CHARACTER
            began = real_time.thread_time()  # a busy machine must not use the budget up
            try:
                return list(self._compiled.finditer(text, timeout=budget.left_s, concurrent=False))
            except (TimeoutError, MemoryError):
                budget.left_s = 0
            finally:
                budget.left_s = min(budget.left_s - (real_time.thread_time() - began), _FREE_S)
        problem = (
            f"text:{self.source[:200]} was stopped, because it takes too long; write it without a repeat inside a"
            " repeat, and with no `.*` at its start"
        )
        budget.on_spent(problem)
        raise UsageError(problem)


def _size(node: Any) -> int:
    """Return the number of steps in a parsed pattern, with each repeat counted as often as it must match."""
    if isinstance(node, tuple) and node and str(node[0]).endswith("_REPEAT"):
        least, _, body = node[1]
        return (int(least) + 1) * _size(body) if least > 1 else 2 * _size(body)
    if isinstance(node, tuple) and node and node[0] is _parser.IN:
        return 1
    if isinstance(node, tuple | list | _parser.SubPattern):
        return max(sum(map(_size, node)), 1)
    return 0
