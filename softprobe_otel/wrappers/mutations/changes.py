"""One call's changes as JSON, and how they are made again. docs/tape-format.md describes the form."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container
from typing import Any

from softprobe_otel.serialization.classes import class_name, restore_state
from softprobe_otel.serialization.values import Decoder, Encoder, UnsupportedError, checked_items
from softprobe_otel.wrappers.mutations.contents import (
    ATOMS,
    Contents,
    Inputs,
    changed_keys,
    contents_of,
    dict_base,
    is_applications,
    is_same,
)

Path = tuple[Any, ...]  # an argument's name, and then keys, indexes and attribute names
_COUNTS = (int, float)


class ResourceError(UnsupportedError):
    """A value holds an object of a library, such as a client or a connection."""


class ChangeEncoder(Encoder):
    """Encodes new values. An object that the call was given is named by its path, so that it stays one object.

    A new object that is put in two places is labelled, if it is among `repeated`, which an earlier pass has found.
    """

    def __init__(self, package: str, path_of: Callable[[Any], Path | None], repeated: Container[int] = ()) -> None:
        super().__init__()
        self._package, self._path_of, self._to_label = package, path_of, repeated
        self._labels: dict[int, int] = {}
        self.new: dict[int, Any] = {}  # by id, which stays an object's own while it is kept here
        self.repeated: dict[int, Any] = {}

    def encode(self, value: Any, depth: int = 0) -> Any:
        """Return `value` as JSON values. Raises UnsupportedError."""
        if isinstance(value, tuple) or contents_of(value, self._package) is None:
            return super().encode(value, depth)
        if (path := self._path_of(value)) is not None:
            return {"$at": self.path(path)}
        (self.repeated if id(value) in self.new else self.new)[id(value)] = value
        if id(value) in self._labels:
            return {"$same": self._labels[id(value)]}
        encoded = super().encode(value, depth)
        if id(value) not in self._to_label:
            return encoded
        return {"$labelled": [self._labels.setdefault(id(value), len(self._labels)), encoded]}

    def other(self, value: Any, depth: int) -> Any:
        """Encode an object of no known type, which is possible if the call was given it."""
        if (path := self._path_of(value)) is not None:
            return {"$at": self.path(path)}
        if isinstance(value, BaseException) or is_applications(type(value), self._package):
            return super().other(value, depth)
        raise ResourceError(f"a value of type {class_name(type(value)).replace(':', '.')}")

    def path(self, path: Path) -> list[Any]:
        """Return a path as JSON values."""
        return [Encoder().encode(step) for step in path]

    def change(self, path: Path, before: Contents, after: Contents) -> dict[str, Any]:
        """Return what turns one copy of an object into the other. Raises UnsupportedError."""
        old, new = before.held, after.held
        change: dict[str, Any] = {"at": self.path(path), "kind": before.kind}
        if before.kind == "bytes":
            raise UnsupportedError("an array or a file in memory")
        if before.kind == "items":
            start = _shared(old, new)
            end = _shared(old[start:][::-1], new[start:][::-1])
            items = [self.encode(item) for item in new[start : len(new) - end]]
            return change | {"length": len(old), "start": start, "stop": len(old) - end, "items": items}
        keys = changed_keys(old, new)
        change["set"] = super().encode({key: new[key] for key in keys if key in new})
        if removed := [key for key in keys if key not in new]:
            change["removed"] = super().encode(removed)
        if counts := [[key, old[key]] for key in keys if type(old.get(key)) in _COUNTS and type(key) in ATOMS]:
            change["were"] = Encoder().encode(counts)
        if before.kind == "keys" and (order := list(new)) != [key for key in old | new if key in new]:
            change["order"] = super().encode(order)
        return change


def _shared(one: list[Any], other: list[Any]) -> int:
    """Return how many items two lists have in common at their start."""
    return next((at for at, same in enumerate(map(is_same, one, other)) if not same), min(len(one), len(other)))


class NotAsRecordedError(Exception):
    """An object of this run lacks the part that the recorded call changed."""


class ChangeDecoder(Decoder):
    """Rebuilds what `ChangeEncoder` made, among this run's objects."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs = inputs
        self._labelled: dict[int, Any] = {}
        self._contents: dict[int, Contents | None] = {}

    def tagged(self, tag: str, content: Any) -> Any:
        """Return the value that `{tag: content}` stands for."""
        if tag == "$at":
            return self._find(self.decode(content))
        if tag == "$labelled":
            return self._labelled.setdefault(content[0], self.decode(content[1]))
        return self._labelled[content] if tag == "$same" else super().tagged(tag, content)

    def _contents_of(self, value: Any) -> Contents | None:
        if id(value) not in self._contents:
            self._contents[id(value)] = contents_of(value, self._inputs.package)
        return self._contents[id(value)]

    def _find(self, path: list[Any]) -> Any:
        try:
            value = self._inputs.values[path[0]]
            for step in path[1:]:
                value = (self._contents_of(value) or Contents("keys", {})).held[step]
        except (LookupError, TypeError):
            raise NotAsRecordedError(f"{format_path(path)}, which this run does not have") from None
        return value

    def prepare(self, change: dict[str, Any], note: Callable[[str], None]) -> Callable[[], None]:
        """Return what makes a change. Prepare all of a call's changes first: their paths are those from before."""
        path = checked_items(self.decode(change["at"]))
        target = self._find(path)
        contents = self._contents_of(target)
        if contents is None or contents.kind != change["kind"] or isinstance(target, tuple):
            raise NotAsRecordedError(f"{format_path(path)}, which is now a {type(target).__name__}")
        if contents.kind == "items":
            span, length = slice(change["start"], change["stop"]), len(contents.held)
            if change["start"] == change["length"]:  # appending means the same for any length
                span = slice(length, length)
            elif change["length"] != length:
                raise NotAsRecordedError(f"{format_path(path)} when it had {change['length']} items, and not {length}")
            items = checked_items(self.decode(change["items"]))
            return lambda: _replace_items(target, span, items)
        added = checked_items(self.decode(change["set"]), dict)
        removed, order, were = (
            checked_items(self.decode(change.get(name, []))) for name in ("removed", "order", "were")
        )
        for key, number in were:
            if contents.held.get(key) != number:
                note(format_path([*path, key]))
        if contents.kind == "attributes":
            return lambda: _set_attributes(target, added, [name for name in removed if name in contents.held])
        if contents.kind == "members":
            return lambda: (set.difference_update(target, removed), set.update(target, added))[0]
        return lambda: _set_keys(target, added, removed, order)


def _replace_items(target: Any, span: slice, items: list[Any]) -> None:
    if not isinstance(target, collections.deque):
        (list if isinstance(target, list) else bytearray).__setitem__(target, span, items)
        return
    whole = list(target)
    whole[span] = items
    collections.deque.clear(target)
    collections.deque.extend(target, whole)


def _set_keys(target: dict[Any, Any], added: dict[Any, Any], removed: list[Any], order: list[Any]) -> None:
    base = dict_base(target)
    for key in removed:
        base.pop(target, key, None)
    for key, value in added.items():
        base.__setitem__(target, key, value)
    for key in order:
        if dict.__contains__(target, key):
            base.__setitem__(target, key, base.pop(target, key))


def _set_attributes(target: Any, added: dict[str, Any], removed: list[str]) -> None:
    """No property, validator or `__setattr__` runs."""
    if any(name.startswith("__") and not name.startswith("__pydantic_") for name in (*added, *removed)):
        raise UnsupportedError("a change to a special attribute")
    for name in removed:
        (type if isinstance(target, type) else object).__delattr__(target, name)
    if not isinstance(target, type):
        restore_state(target, added)
        return
    for name, value in added.items():
        type.__setattr__(target, name, value)


def format_path(path: Path | list[Any]) -> str:
    """Return a path as it would be written in Python, more or less."""
    steps = (f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step!r}]" for step in path[1:])
    return (f"args[{path[0]}]" if str(path[0]).isdigit() else str(path[0])) + "".join(steps)
