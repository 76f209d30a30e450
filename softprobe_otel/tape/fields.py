"""The FIELD notation of `ignore` and `redact`: header:NAME, query:NAME, json:PATH, text:REGEX and env:NAME."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from softprobe_otel.errors import UsageError
from softprobe_otel.tape.patterns import TimeBudget, UserPattern

IGNORE_KINDS = ("header", "query", "json", "text")
REDACT_KINDS = (*IGNORE_KINDS, "env")
# The part of a canonical request that json:PATH starts from.
CONTENT_KEYS = ("json", "form", "multipart", "args", "params")

Path = Sequence[str | int]

_STEP = re.compile(r'(\.\.)|\[(-?\d+|\*)]|\[("(?:[^"\\]|\\.)*")]|\.?([^.\[\]]+)')
_ANY, _ANY_DEPTH = "*", "**"
_MOST_STEPS = 64


def parse_path(text: str) -> Path:
    """Parse a path such as `a.b[0].c`, with `*` or `[*]` for any one step and `..` for any depth."""
    steps: list[str | int] = []
    at = 1 if text.startswith(("$.", "$[")) else 0
    while at < len(text):
        step = _STEP.match(text, at)
        if step is None:
            raise UsageError(f"json:{text} is not a path; write it like json:messages[0].content")
        deep, index, quoted, name = step.groups()
        steps.append(_ANY_DEPTH if deep else json.loads(quoted) if quoted else index or name)
        at = step.end()
    if len(steps) > _MOST_STEPS:
        raise UsageError(f"json:{text[:200]} has over {_MOST_STEPS} steps")
    return steps


def format_path(path: Path) -> str:
    """Return a path in the notation that `parse_path` reads."""

    def format_step(step: str | int) -> str:
        if isinstance(step, int):
            return f"[{step}]"
        return f".{step}" if re.fullmatch(r"[\w$@-]+", step) else f"[{json.dumps(step)}]"

    return "".join(map(format_step, path)).removeprefix(".")


def places(node: Any, path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield each (container, key) that `path` reaches below `node`, once. A step never visits a node twice."""
    nodes = [node] if path else []
    for position, step in enumerate(map(str, path), 1):
        containers = {id(one): one for one in nodes if isinstance(one, dict | list)}
        if step == _ANY_DEPTH:
            nodes = list(containers.values()) if position < len(path) else []
            for one in nodes:  # which grows meanwhile
                for child in one.values() if isinstance(one, dict) else one:
                    if isinstance(child, dict | list) and id(child) not in containers:
                        containers[id(child)] = child
                        nodes.append(child)
            continue
        reached = [(one, key) for one in containers.values() for key in _keys(one, step)]
        if position == len(path):
            yield from reached
        nodes = [one[key] for one, key in reached] if position < len(path) else []


def _keys(container: dict[str, Any] | list[Any], step: str) -> Iterable[Any]:
    if isinstance(container, dict):
        return list(container) if step == _ANY else [step] if step in container else []
    if step == _ANY:
        return range(len(container))
    return [int(step)] if re.fullmatch(r"-?\d{1,18}", step) and -len(container) <= int(step) < len(container) else []


def content_of(request: dict[str, Any]) -> Any:
    """Return the part of a canonical request that json:PATH starts from."""
    return next((request[key] for key in CONTENT_KEYS if key in request), None)


class Fields:
    """A parsed list of fields."""

    def __init__(self, fields: Iterable[str], kinds: Sequence[str] = REDACT_KINDS) -> None:
        self.raw = list(dict.fromkeys(fields))
        by_kind: dict[str, list[str]] = {kind: [] for kind in REDACT_KINDS}
        for field in self.raw:
            kind, _, value = field.partition(":")
            if kind not in kinds or not value:
                raise UsageError(f"unknown field {field!r}; a field starts with {', '.join(k + ':' for k in kinds)}")
            by_kind[kind].append(value)
        self._headers = [name.strip().lower() for name in by_kind["header"]]
        self._queries = [name.strip() for name in by_kind["query"]]
        self._variables = [name.strip() for name in by_kind["env"]]
        self.paths = [parse_path(path.strip()) for path in by_kind["json"]]
        self.budget = TimeBudget()
        self.patterns = [UserPattern(pattern, self.budget) for pattern in by_kind["text"]]

    def __bool__(self) -> bool:
        return bool(self.raw)

    def has_header(self, lowercase_name: str) -> bool:
        """Return whether a header:NAME field covers this header."""
        return _matches(lowercase_name, self._headers)

    def has_query(self, name: str) -> bool:
        """Return whether a query:NAME field covers this parameter."""
        return _matches(name, self._queries)

    def has_variable(self, name: str) -> bool:
        """Return whether an env:NAME field covers this variable."""
        return _matches(name, self._variables)

    def has_name(self, name: str) -> bool:
        """Return whether a header:, query: or env: field covers this name."""
        return self.has_header(name.lower()) or self.has_query(name) or self.has_variable(name)

    def remove_from(self, request: dict[str, Any]) -> Any:
        """Return the canonical request without these fields. Changes `request`."""
        for part, listed in (("headers", self.has_header), ("query", self.has_query)):
            if isinstance(request.get(part), dict):
                request[part] = {name: value for name, value in request[part].items() if not listed(name)}
                if not request[part]:
                    del request[part]
        if "form" in request and self.has_header("content-type"):  # which is all that tells a form from JSON strings
            request["json"] = request.pop("form")
        if [_ANY] in self.paths:  # with nothing left of it, it does not count whether there was a body
            request.pop("json", None)
        for path in self.paths:
            for container, key in list(places(content_of(request), path)):
                if isinstance(container, dict):
                    container.pop(key, None)
                else:
                    container[key] = None  # the items after it keep their positions
        return self._without_patterns(request) if self.patterns else request

    def _without_patterns(self, node: Any) -> Any:
        if isinstance(node, str):
            for pattern in self.patterns:
                node = pattern.removed_from(node)
        elif isinstance(node, dict):
            return {key: self._without_patterns(value) for key, value in node.items()}
        elif isinstance(node, list):
            return [self._without_patterns(item) for item in node]
        return node


def _matches(name: str, globs: list[str]) -> bool:
    return bool(globs) and any(_matches_one(name, glob) for glob in globs)


def _matches_one(name: str, glob: str) -> bool:
    if glob.startswith("!(") and glob.endswith(")"):  # all but these, as a shell writes it
        return not any(name == one or fnmatch.fnmatchcase(name, one) for one in glob[2:-1].split("|"))
    return name == glob or fnmatch.fnmatchcase(name, glob)
