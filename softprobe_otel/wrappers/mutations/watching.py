"""Finds what a call that runs for real does to its inputs, by comparing them with copies from its start.

Calls that overlap share those copies, and a change goes to the first call that ends after it. Calls end in the same
order on replay, so each change is made once, and in its turn.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import types
from collections import deque
from collections.abc import Awaitable, Collection, Container, Generator, Iterable, Iterator
from typing import Any

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel._util.stack import is_library, thread_stacks
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.serialization.values import UnsupportedError
from softprobe_otel.wrappers.mutations.changes import ChangeEncoder, Path, ResourceError, format_path
from softprobe_otel.wrappers.mutations.code_names import CodeNames
from softprobe_otel.wrappers.mutations.contents import (
    ATOMS,
    Contents,
    Inputs,
    changed_keys,
    contents_of,
    is_applications,
    is_unchanged,
)
from softprobe_otel.wrappers.mutations.final_totals import FinalTotals

_REMEDY = "Return what the caller needs, or set it before the call"
_NO_KEYS: frozenset[Any] = frozenset()
_WHOLE = object()  # stands for all of a list, whose items have no names


class MutationError(Exception):
    """A call made a change that cannot be replayed. The message says which."""


class _Node:
    """One object that calls are watching."""

    __slots__ = ("changed_by_program", "last_change", "package", "seen", "taped", "value", "watchers")

    def __init__(self, value: Any, contents: Contents, package: str) -> None:
        self.value, self.package = value, package
        self.taped = contents  # with every change that is accounted for
        self.seen = contents  # as it was when a call last ran
        self.watchers: set[Watch] = set()
        self.changed_by_program = _NO_KEYS
        self.last_change: tuple[int, int] | None = None  # the number of its call, and that call's thread

    def now(self) -> Contents:
        return contents_of(self.value, self.package) or self.taped


class _Watched:
    """All that one episode's calls are watching."""

    def __init__(self, _: Episode) -> None:
        self.lock = ForkSafeLock(LockRank.WATCHED_OBJECTS)
        self.nodes: dict[int, _Node] = {}
        self.numbers = itertools.count(1)


class Watch:
    """Watches the inputs of one call, or of one step of a generator, from now until `finish`."""

    def __init__(self, episode: Episode, inputs: Inputs) -> None:
        self._episode, self._inputs = episode, inputs
        self.notes: list[str] = []  # on changes that are left out
        self._shared = episode.state(_Watched)
        self._nodes: dict[int, _Node] = {}
        self._threads = threading.active_count()
        self._is_suspended = self._was_suspended = False
        self._left_out: set[_Node] = set()
        self._contested: _Node | None = None
        self._between_steps: list[_Node] | None = None
        self._unreadable = ""
        with self._undisturbed(), self._shared.lock:
            self._hold(list(inputs.values.values()))
            self._pass_over_program(node for node in self._nodes.values() if len(node.watchers) > 1)

    def _hold(self, waiting: list[Any]) -> None:
        nodes = self._shared.nodes
        while waiting:
            value = waiting.pop()
            if type(value) in ATOMS or (at := id(value)) in self._nodes:
                continue
            if (node := nodes.get(at)) is None:
                if (contents := contents_of(value, self._inputs.package)) is None:
                    continue
                node = nodes[at] = _Node(value, contents, self._inputs.package)
            node.watchers.add(self)
            self._nodes[at] = node
            waiting += _values(node.taped)

    @functools.cached_property
    def _names(self) -> CodeNames:
        objects = [node.value for node in self._nodes.values() if not isinstance(node.value, type | tuple)]
        return CodeNames(self._inputs, objects)

    def _paths(self, names: Container[str] | None = None) -> dict[int, Path]:
        """Return the shortest path to each object, by its id. With `names`, only through attributes with those."""
        paths: dict[int, Path] = {}
        waiting: deque[tuple[Path, Any]] = deque(((name,), value) for name, value in self._inputs.values.items())
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in paths:
                paths[id(value)] = path
                if node := self._nodes.get(id(value)):
                    held = node.taped.held
                    for key, inner in enumerate(held) if node.taped.kind == "items" else held.items():
                        if type(inner) not in ATOMS and self._may_use(node, key, names):
                            waiting.append(((*path, key), inner))
        return paths

    def _may_use(self, node: _Node, key: Any, names: Container[str] | None) -> bool:
        if names is None or node.taped.kind != "attributes" or key in names:
            return True
        # A library's code, whose names are not known, may work on what the tool has found for it.
        is_input = any(node.value is value for value in self._inputs.values.values())
        is_input = is_input and not isinstance(node.value, Collection)  # which is changed through its methods
        return not (is_input or isinstance(node.value, type) or is_applications(type(node.value), node.package))

    @types.coroutine
    def awaiting(self, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await the call. What other tasks change while it is suspended is not its own."""
        steps, sent, thrown = _awaited(awaitable), None, None
        while True:
            try:
                waited_for = steps.send(sent) if thrown is None else steps.throw(thrown)
            except StopIteration as stop:
                return stop.value
            with self._undisturbed():
                self._suspend()
            try:
                sent, thrown = (yield waited_for), None
            except BaseException as error:
                sent, thrown = None, error
            with self._undisturbed(), self._shared.lock:
                self._pass_over_program(self._between_steps or ())
                self._is_suspended = False

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Keep from the program what its objects raise when they are read, such as an error in a key's `__eq__`."""
        try:
            yield
        except MutationError:
            raise
        except Exception as error:
            self._unreadable = repr(error)

    def _suspend(self) -> None:
        with self._shared.lock:
            if self._between_steps is None:
                self._between_steps = [self._nodes[at] for at in self._paths(self._names) if at in self._nodes]
            for node in self._between_steps:
                node.seen = node.now()
            self._is_suspended = self._was_suspended = True

    def _pass_over_program(self, nodes: Iterable[_Node]) -> None:
        """Account for what has changed while every call that could have changed it was suspended."""
        for node in list(nodes):
            calls = [one for one in node.watchers if one is not self or one._is_suspended]
            if not calls or not all(one._is_suspended and not one._names.starts_work for one in calls):
                continue
            if is_unchanged(node.seen, now := node.now()):
                continue
            keys = _differing(node.seen, now)
            if not set(keys).isdisjoint(_differing(node.taped, node.seen)):
                for one in calls:
                    one._contested = node
            node.changed_by_program |= frozenset(keys if node.taped.kind != "members" else ())
            self._account(node, _with(node.taped, now, keys))
            node.seen = now

    def _account(self, node: _Node, contents: Contents) -> None:
        node.taped = contents
        for watcher in list(node.watchers):
            watcher._hold(_values(contents))
            watcher._between_steps = watcher._between_steps and list(watcher._nodes.values())

    def finish(self, result: Any = None, *, goes_on: bool = False) -> dict[str, Any] | None:
        """Stop watching, and return the call's changes as JSON values, if it made any. Raises MutationError.

        A call that `goes_on` later leaves the objects that others are watching to the first that ends.
        """
        with self._undisturbed(), self._shared.lock:
            try:
                if not self._unreadable:
                    return self._changes(
                        result, [one for one in self._nodes.values() if not goes_on or len(one.watchers) == 1]
                    )
            finally:
                for at, node in self._nodes.items():
                    node.watchers.discard(self)
                    if not node.watchers:
                        del self._shared.nodes[at]
                self._nodes = {}
        raise MutationError(f"was given an object that cannot be checked for changes: {self._unreadable}")

    def _changes(self, result: Any, nodes: list[_Node]) -> dict[str, Any] | None:
        changed = {node: now for node in nodes if not is_unchanged(node.taped, now := node.now())}
        if not changed and not self._contested and id(result) not in self._nodes:
            return None
        paths = self._paths()
        other_threads = bool(changed) and self._other_threads_ran()
        if other_threads or (changed and self._was_suspended):
            changed = dict(self._own(changed))
        changed = {node: now for node, now in changed.items() if id(node.value) in paths}
        for node, now in changed.items():
            if not node.changed_by_program.isdisjoint(_differing(node.taped, now)):
                self._contested = node
        if self._contested:
            where = format_path(paths.get(id(self._contested.value), ("an argument",)))
            raise MutationError(
                f"and another task both changed {where} during the call, in an order that cannot be replayed. {_REMEDY}"
            )
        encoder = ChangeEncoder(self._inputs.package, lambda value: paths.get(id(value)))
        encoded = self._encode(encoder, changed, paths, result)
        if repeated := encoder.repeated:
            encoder = ChangeEncoder(self._inputs.package, lambda value: paths.get(id(value)), repeated)
            encoded = self._encode(encoder, changed, paths, result)
        if other_threads or (changed and self._was_suspended and self._names.starts_work):
            encoded |= self._in_doubt(changed, paths, encoder)
        return (encoded | self._take(changed)) or None

    def _in_doubt(
        self, changed: dict[_Node, Contents], paths: dict[int, Path], encoder: ChangeEncoder
    ) -> dict[str, Any]:
        """Return the label, path and counters of each object that would be wrong if a change were made twice."""
        totals, found = self._episode.state(FinalTotals), []
        for node, now in changed.items():
            keys = _differing(node.taped, now) if now.kind != "items" else []
            counters = [key for key in keys if type(key) in (str, int) and type(now.held.get(key)) is int]
            if (counters or now.kind == "items") and node not in self._left_out:
                label, path = totals.label_for(node.value), paths[id(node.value)]
                found.append([label, {"$at": encoder.path(path)}, counters])
                totals.add(label, node.value, node.package, format_path(path), counters)
        return {"in_doubt": found} if found else {}

    def _other_threads_ran(self) -> bool:
        """Return whether another thread may have run the application's code during the call."""
        if threading.active_count() < self._threads:
            return True
        others = (stack for thread, stack in thread_stacks().items() if thread != threading.get_ident())
        return any(not is_library(one.f_code.co_filename) for stack in others for one in stack)

    def _own(self, changed: dict[_Node, Contents]) -> Iterator[tuple[_Node, Contents]]:
        """Leave out the changes to attributes that the tool's code never names."""
        reachable = self._paths(self._names)
        for node, now in changed.items():
            keys = _differing(node.taped, now)
            usable = [key for key in keys if self._may_use(node, key, self._names)]
            if id(node.value) in reachable and (usable or not keys):
                yield node, now if usable == keys else _with(node.taped, now, usable)

    def _encode(
        self, encoder: ChangeEncoder, changed: dict[_Node, Contents], paths: dict[int, Path], result: Any
    ) -> dict[str, Any]:
        changes = []
        for node, now in changed.items():
            path = paths[id(node.value)]
            # Each attribute by itself, since one that is private may be left out.
            for key in _differing(node.taped, now) if now.kind == "attributes" else [_WHOLE]:
                where = path if key is _WHOLE else (*path, key)
                try:
                    changes.append(encoder.change(path, node.taped, _with(node.taped, now, [key])))
                except (UnsupportedError, RuntimeError) as error:  # the second, if another thread is changing it
                    if not isinstance(error, ResourceError) or not _is_private(where, node.value):
                        problem = f"changed {format_path(where)}, and {error} cannot be taped. {_REMEDY}"
                        raise MutationError(problem) from None
                    self._left_out.add(node)
                    self.notes.append(f"sets {format_path(where)} to {error}, which a replay leaves as it was")
        encoded: dict[str, Any] = {"changes": changes} if changes else {}
        if not isinstance(result, tuple) and (id(result) in self._nodes or id(result) in encoder.new):
            with contextlib.suppress(UnsupportedError):  # it lies under a key that cannot be taped
                encoded["result"] = encoder.encode(result)
        return encoded

    def _take(self, changed: dict[_Node, Contents]) -> dict[str, Any]:
        """Account for the changes. Returns their place among those that other threads make to the same objects."""
        mine = next(self._shared.numbers), threading.get_ident()
        earlier = {node.last_change[0] for node in changed if node.last_change and node.last_change[1] != mine[1]}
        order: dict[str, Any] = {"after": sorted(earlier)} if earlier else {}
        for node, now in changed.items():
            if len(node.watchers) > 1:
                node.last_change, node.seen, order["number"] = mine, node.now(), mine[0]
                self._account(node, now)
        return order


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _values(contents: Contents) -> list[Any]:
    return list(contents.held if contents.kind == "items" else contents.held.values())


def _differing(before: Contents, after: Contents) -> list[Any]:
    if before.kind == "items":
        return [] if is_unchanged(before, after) else [_WHOLE]
    return changed_keys(before.held, after.held)


def _with(before: Contents, after: Contents, keys: list[Any]) -> Contents:
    """Return `before` with these keys as they are in `after`."""
    if _WHOLE in keys:
        return after
    held = before.held | {key: after.held[key] for key in keys if key in after.held}
    for key in keys:
        if key not in after.held:
            held.pop(key, None)
    return Contents(before.kind, held)


def _is_private(path: Path, holder: Any) -> bool:
    """Return whether a value is kept only for the object's own use: under a name with `_`, or by `cached_property`."""
    if any(isinstance(step, str) and step.startswith("_") and not step.startswith("__") for step in path[1:]):
        return True
    return "__pydantic_private__" in path or isinstance(
        getattr(type(holder), str(path[-1]), None), functools.cached_property
    )
