"""The RULE notation: which calls an option applies to."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from softprobe_otel._util.ports import DEFAULT_PORTS
from softprobe_otel.errors import UsageError
from softprobe_otel.tape.format import Category

RULE_FORMS = "model, http:HOST[/PATH], tool:NAME, mcp:NAME, process:COMMAND, file:PATH or socket:HOST[:PORT]"
_HTTP_OPERATION = re.compile(r"\S+ (\w+)://([^/]*)(.*)", re.DOTALL)


def _same(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def _within(path: str, glob: str) -> bool:
    """Return whether a path is the one that `glob` matches, or lies below it."""
    return _same(path, glob) or fnmatchcase(path, glob.rstrip("/") + "/*")


def _same_address(address: str, glob: str) -> bool:
    """Return whether `host:port` matches a glob. A glob with no port matches every port."""
    host = address.rpartition(":")[0].lower()
    return any(_same(name, glob.lower()) for name in (address.lower(), host, host.strip("[]")))


def _http(operation: str, glob: str) -> bool:
    url = _HTTP_OPERATION.fullmatch(operation)
    if url is None:
        return _same(operation, glob)
    scheme, address, path = url.groups()
    if not re.search(r":\d+$", address):
        address += f":{DEFAULT_PORTS.get(scheme, '')}"
    host_glob, slash, path_glob = re.sub(r"^\w+://", "", glob).partition("/")
    return _same_address(address, host_glob) and (not slash or _within(path, slash + path_glob))


def _mcp(operation: str, glob: str) -> bool:
    return _same(operation, glob) or any(_same(word, glob) for word in operation.split())


def _process(operation: str, glob: str) -> bool:
    program, space, arguments = operation.partition(" ")
    name = "python" if program == "<python>" else os.path.basename(program)  # the stand-in for sys.executable
    commands = (operation, name + space + arguments)
    return any(_same(command, glob) or fnmatchcase(command, glob + " *") for command in commands)


_KINDS: dict[str, Callable[[str, str], bool]] = {
    "http": _http,
    "tool": _same,
    "mcp": _mcp,
    "process": _process,
    "file": _within,
    "socket": _same_address,
}
KIND_OF_CATEGORY = {
    Category.HTTP_CLIENT: "http",
    Category.TOOL_CALL: "tool",
    Category.MCP_CALL: "mcp",
    Category.CHILD_PROCESS: "process",
    Category.FILESYSTEM: "file",
}


class Rules:
    """A parsed list of rules. `also` covers, for a kind of rule, the targets that a function accepts."""

    def __init__(self, rules: Iterable[str], also: Mapping[str, Callable[[str], bool]] | None = None) -> None:
        self._also = also or {}
        self.given = list(rules)
        self._model = "model" in self.given
        self._globs: dict[str, list[str]] = {}
        for rule in self.given:
            if rule.startswith(("http://", "https://")):
                rule = f"http:{rule}"  # noqa: PLW2901
            kind, _, glob = rule.partition(":")
            if rule != "model" and (kind not in _KINDS or not glob.strip()):
                raise UsageError(f"unknown rule {rule!r}; a rule is {RULE_FORMS}")
            self._globs.setdefault(kind, []).append(glob.strip())

    def __bool__(self) -> bool:
        return bool(self.given)

    def cover(self, category: Category, operation: str, model_call: bool = False) -> bool:
        """Return whether a rule applies to a call."""
        if not (self.given or self._also):
            return False
        return (model_call and self._model) or self.cover_target(KIND_OF_CATEGORY.get(category, ""), operation)

    def cover_target(self, kind: str, target: str) -> bool:
        """Return whether a rule of this kind, such as `socket`, matches the target."""
        if kind in self._also and self._also[kind](target):
            return True
        return any(_KINDS[kind](target, glob) for glob in self._globs.get(kind, ()))


def rule_for(category: Category, operation: str, model_call: bool = False) -> str | None:
    """Return a narrow rule that covers a call, to suggest in a message."""
    if model_call:
        return "model"
    if category is Category.HTTP_CLIENT and (url := _HTTP_OPERATION.fullmatch(operation)):
        return f"http:{url[2]}{url[3]}"
    kind = KIND_OF_CATEGORY.get(category)
    return f"{kind}:{operation}" if kind else None
