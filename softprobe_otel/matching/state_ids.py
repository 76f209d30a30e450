"""Finds the ids by which model APIs refer to state that the provider keeps: conversations, responses, files, caches."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# Names are compared in lower case and without `_` or `-`, so `previous_response_id` is also `previousResponseId`.
_HISTORY = re.compile(r"(previous|parent)\w*id|(conversation|thread|session|container|chat|interaction|memory)(id)?")
_HEADER = re.compile(r"\w*(conversation|thread|session|container)id")
_RESOURCE = re.compile(r"file(ids?|uri)|vectorstoreids?|filesearchstorenames|cachedcontent|cacheid|container(id)?")
# Beneath these lie a tool's arguments, results and schemas, and labels. An id there is the program's own data.
_DATA = re.compile(
    r"arg(ument)?s|function(call|response)?|tool(use|result)|\w*schema|parameters|\w*metadata|labels|responseformat|text"
)
_ISSUED_OBJECTS = ("", "response", "interaction", "conversation", "container", "file")
_IN_PATH = re.compile(
    r"/(conversations|threads|sessions|containers|responses|interactions|completions|files|cachedContents|vector_stores)"
    r"/([^/:]+)"
)


class StateId(NamedTuple):
    """An id in a request. One that `holds_history` names state with earlier turns or their effects in it."""

    field: str
    value: str
    holds_history: bool


def ids_in_request(request: Mapping[str, Any]) -> Iterator[StateId]:
    """Yield the ids of server-side state that a model call's canonical request names."""
    for collection, value in _IN_PATH.findall(str(request.get("url", ""))):
        if collection in ("conversations", "threads", "sessions"):
            yield StateId(collection.removesuffix("s"), value, True)
    # A gateway's header is often a mere label, so it counts only as a resource does: if an answer issued it.
    for part, pattern in (("query", _HISTORY), ("headers", _HEADER)):
        for name, value in dict(request.get(part) or {}).items():
            if pattern.fullmatch(_plain(name)):
                yield from (StateId(name, one, False) for one in _strings(value))
    body = request.get("json")
    for name, value in body.items() if isinstance(body, dict) else ():
        if _HISTORY.fullmatch(_plain(name)):
            yield from (StateId(name, one, True) for one in _strings(value))
    for parent, name, value, owner in _fields(body):
        if name == "id" and owner.get("type") == "item_reference":
            yield from (StateId("item_reference", one, True) for one in _strings(value))
        elif _RESOURCE.fullmatch(plain := _plain(name)):
            yield from (StateId(name, one, parent == "tools" and plain == "container") for one in _strings(value))
        elif name in ("uri", "url", "file_url") and isinstance(value, str) and re.search(r"/v1\w*/files/", value):
            yield StateId(name, value, False)


def ids_in_answer(document: Any) -> Iterator[str]:
    """Yield the ids of the state that one JSON document, or one event of a stream, tells of."""
    for parent, name, value, owner in _fields(document):
        plain = _plain(name)
        is_own = name in ("id", "name", "uri") and parent in _ISSUED_OBJECTS
        is_item = name == "id" and parent in ("output", "item") and "type" in owner
        if is_own or is_item or _RESOURCE.fullmatch(plain) or _HISTORY.fullmatch(plain) or plain == "responseid":
            yield from _strings(value)


def ids_in_path(url: str) -> list[str]:
    """Return the ids in a URL such as that of `GET /responses/ID` or `GET /containers/ID/files/ID/content`."""
    return [value for _, value in _IN_PATH.findall(url)]


def creates_state(url: str) -> bool:
    """Return whether a POST to this URL makes a conversation, a file or the like."""
    return bool(_IN_PATH.search(url.rstrip("/") + "/new"))


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _strings(value: Any) -> list[str]:
    """Return the ids in a field's value: a string, a list of them, or an object with an `id`."""
    values = value if isinstance(value, list) else [value.get("id") if isinstance(value, dict) else value]
    return [one for one in values if isinstance(one, str) and one not in ("", "auto")]


def _fields(document: Any) -> Iterator[tuple[str, str, Any, dict[str, Any]]]:
    """Yield each field outside the program's own data: its parent's name, its name, its value and its object."""
    waiting = [("", document)]
    while waiting:
        parent, node = waiting.pop()
        if isinstance(node, list):
            waiting += [(parent, item) for item in node]
        elif isinstance(node, dict):
            for name, value in node.items():
                is_tool_data = name in ("input", "result") and "type" in node
                if not (is_tool_data or _DATA.fullmatch(_plain(name))):
                    yield parent, name, value, node
                    waiting.append((name, value))
