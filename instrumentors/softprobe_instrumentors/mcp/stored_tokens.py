"""The tokens that the program has put in an `auth` object's store, or in a global that its callback reads.

They say who asks. Those that appear while a session is open do not: a login fetched them, and a replay has none.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from softprobe_instrumentors.mcp.auth import ACCOUNT, revealed

Held = tuple[str, str]  # a name, and its value

_TOKEN_NAME = re.compile(r"(\w+_)?token")
_IN_JSON = re.compile(r'"(access_token)":\s*"([^"]+)"')
_LEADS_TO_TOKENS = re.compile(r"token|stor(e|age)")
_USER = re.compile(r"(\d+_)?(user(_?(id|name))?|account|subject|email)")
_DEEPEST, _WIDEST = 8, 100

_open: weakref.WeakSet[StoredTokens] = weakref.WeakSet()
_replaced: dict[bytes, list[Held]] = {}  # by the digest of a fetched token: the program's own that it took the place of


class StoredTokens:
    """Follows the tokens of one session's `auth` object."""

    def __init__(self, auth: object) -> None:
        for other in list(_open):
            other._note_fetched()
        self._auth = auth
        self._held = _held_by(auth)
        _open.add(self)

    def identity(self, known: Mapping[str, str]) -> dict[str, str]:
        """Return what the tokens add to the `known` identity. A store that is asked by user holds others' too."""
        if any(map(_USER.fullmatch, known)):
            return {}
        own = [(name, value) for name, value in _given(self._held) if value not in known.values()]
        return {f"stored_{number}_{name}": value for number, (name, value) in enumerate(own)}

    def close(self) -> None:
        """Note what the session has fetched."""
        if self in _open:
            self._note_fetched()
            _open.discard(self)

    def _note_fetched(self) -> None:
        before, self._held = self._held, _held_by(self._auth)
        gone = _given([one for one in before if one not in self._held])
        for one in self._held:
            if one not in before:
                _replaced[_digest(one)] = gone


def _digest(held: Held) -> bytes:
    return hashlib.sha256(held[1].encode(errors="replace")).digest()


def _given(held: list[Held]) -> list[Held]:
    return list(dict.fromkeys(given for one in held for given in _replaced.get(_digest(one), [one])))


def _held_by(auth: object) -> list[Held]:
    return list(dict.fromkeys(_tokens(auth, "", _DEEPEST, set(), in_store=False)))


def _tokens(value: Any, name: str, depth: int, seen: set[int], *, in_store: bool) -> Iterator[Held]:
    if isinstance(value := revealed(value), str):
        if in_store and value and (_TOKEN_NAME.fullmatch(name) or name == "caller") and name != "refresh_token":
            yield ("caller" if name == "caller" else "access_token"), value
        elif in_store:
            yield from _IN_JSON.findall(value)
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for inner_name, inner in _members(value, name)[:_WIDEST]:
            leads = not isinstance(inner, str) and bool(_LEADS_TO_TOKENS.search(inner_name))
            if inner_name != "current_tokens" and (in_store or leads or inner_name == "context"):
                yield from _tokens(inner, inner_name, depth - 1, seen, in_store=in_store or leads)


def _members(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        return [(name, value.func)]
    if inspect.ismethod(value):
        return [(name, value.__self__), (name, value.__func__)]
    if inspect.isfunction(value):
        read = [(one.lower().lstrip("_"), value.__globals__.get(one)) for one in value.__code__.co_names]
        texts = [(key, one) for key, one in read if isinstance(one, str)]
        return [("caller" if ACCOUNT.fullmatch(key.removeprefix("current_")) else key, one) for key, one in texts]
    if isinstance(value, dict):
        return [(str(key).lower(), one) for key, one in list(value.items())]
    if isinstance(value, list | tuple):
        return [(name, one) for one in value]
    if inspect.ismodule(value) or isinstance(value, type):
        return []
    slots = (slot for base in type(value).__mro__ for slot in vars(base).get("__slots__", ()) if "__" not in slot)
    held = {slot: getattr(value, slot, None) for slot in slots} | dict(getattr(value, "__dict__", {}))
    return [(key.lstrip("_"), one) for key, one in held.items()]
