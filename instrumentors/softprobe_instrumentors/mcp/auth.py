"""Finds out whom an `auth` object speaks for, without running it. What it fetches later exists only in a live run."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from softprobe_otel.redaction import Secrecy, secrecy

ACCOUNT = re.compile(r"(client_id|user(_?(id|name))?|account|subject|email|tenant(_id)?|scopes?|cache_namespace)")
_SDK = ("mcp.", "fastmcp.")
# Attributes in which the SDKs keep what a server has told them, and settings that do not say who asks.
_FETCHED = re.compile(r"(current_|stored_)?tokens|stored_token|client_info|\w+_metadata|values|default_settings|lock")
_DEEPEST = 8


def identity_of(auth: object) -> dict[str, str]:
    """Return the accounts and credentials that an auth object was made with, each under its attribute's name."""
    if isinstance(auth, tuple):
        return {"password": ":".join(map(str, auth))}
    if header := getattr(auth, "_auth_header", None):
        return {"authorization": header}
    found: dict[str, str] = {}
    for name, value in dict.fromkeys(_texts(auth, "", _DEEPEST, set(), is_own=False)):
        found[name if name not in found else f"{len(found)}_{name}"] = value
    return found


def direct_credentials(auth: object) -> dict[str, str]:
    """Return the credentials among an auth object's own arguments, which is all that tapes of key version 0 hold."""
    if isinstance(auth, tuple) or hasattr(auth, "_auth_header"):
        return identity_of(auth)
    given = ((name, revealed(value)) for name, value in _arguments(auth))
    return {name: value for name, value in given if isinstance(value, str) and secrecy(name) is not Secrecy.NONE}


def _texts(value: Any, name: str, depth: int, seen: set[int], *, is_own: bool) -> Iterator[tuple[str, str]]:
    """Yield the telling strings within `value`. In a callback or token store of the program's own, any may tell."""
    value = revealed(value)
    if isinstance(value, str | os.PathLike) or (is_own and type(value) is int and ACCOUNT.fullmatch(name)):
        if value and (is_own or ACCOUNT.fullmatch(name) or secrecy(name) is not Secrecy.NONE):
            yield name, str(value)
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for inner_name, inner in _members(value, name):
            gives_tokens = bool(re.search("token|assertion|stor(e|age)", inner_name)) and not isinstance(inner, str)
            yield from _texts(inner, inner_name, depth - 1, seen, is_own=is_own or gives_tokens)


def _members(value: Any, name: str) -> list[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        return [(name, value.func), *((name, one) for one in value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [(name, value.__self__)]
    if inspect.isfunction(value):
        defaults = [(name, one) for one in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())]
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        # A list or a dictionary in a closure is as often a cache or a log, which only a live run fills.
        held = [(variable, _content(cell)) for variable, cell in cells]
        return [("function", value.__qualname__)] * bool(re.search("token|assertion", name)) + [
            (variable, one) for variable, one in defaults + held if not isinstance(one, list | dict)
        ]
    if isinstance(value, Mapping):
        return [(str(key), one) for key, one in value.items()] if name == "server_settings" else []
    if isinstance(value, list | tuple):
        return [(name, one) for one in value] if ACCOUNT.fullmatch(name) else []
    if not type(value).__module__.startswith(_SDK):
        return _arguments(value)
    slots = (slot for base in type(value).__mro__ for slot in vars(base).get("__slots__", ()) if "__" not in slot)
    held_by_sdk = {slot: getattr(value, slot, None) for slot in slots} | getattr(value, "__dict__", {})
    return [(key.lstrip("_"), one) for key, one in held_by_sdk.items() if not _FETCHED.fullmatch(key.lstrip("_"))]


def _arguments(value: Any) -> list[tuple[str, Any]]:
    """Return the attributes that are named as the parameters of the object's constructor."""
    held, constructor = getattr(value, "__dict__", None), type(value).__init__
    if not isinstance(held, dict) or not inspect.isfunction(constructor):
        return []
    return [(name, held.get(name, held.get(f"_{name}"))) for name in inspect.signature(constructor).parameters]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not yet assigned
        return None


def revealed(value: Any) -> Any:
    """Return the text of a pydantic secret, and any other value as it is."""
    return value.get_secret_value() if hasattr(type(value), "get_secret_value") else value
