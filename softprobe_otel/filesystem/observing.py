"""Looks at the real disk, and says what is news."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from typing import NamedTuple

from softprobe_otel.filesystem import secret_files
from softprobe_otel.filesystem.facts import (
    SIZE_LIMIT,
    AccessKind,
    FileRecord,
    Kind,
    Listing,
    Signature,
    Status,
    kind_of,
    list_kinds,
    signature_of,
    status_or_none,
)
from softprobe_otel.filesystem.state_index import FileStateIndex, Node
from softprobe_otel.redaction.secrets import Secrets


class Observation(NamedTuple):
    fact: FileRecord
    data: bytes | None = None
    listing: Listing | None = None
    signature: Signature | None = None


def digest_of_file(path: str) -> str:
    with open(path, "rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def observe(
    model: FileStateIndex, name: str, path: str, need: AccessKind | None, hidden: Collection[str] = ()
) -> Observation | None:
    """`path` is where `name` is on this disk. A folder on the way to a path has no `need`, and is seldom news.

    A file's content is not read here: the fact only says which part is wanted.
    """
    node, found = model.find(name), status_or_none(path)
    kind = kind_of(found)
    if need is None and kind == "dir" and (node is None or node.kind == "dir"):
        return None
    fact = FileRecord(name, kind, after_write=bool(node and node.written))
    news = node is None or node.kind != kind
    if node is None or news:
        node = Node(kind)
    if found is None or need is None or need in (AccessKind.PLACE, AccessKind.KIND):
        if kind == "link":
            fact.target = os.readlink(path)
        return Observation(fact) if news or fact.target != node.target else None
    listing = None
    if kind == "link":
        fact.target = os.readlink(path)
    elif kind == "file":
        fact.afresh = not node.open and node.signature != signature_of(found)
        if need is AccessKind.CONTENT and (fact.afresh or not (node.known or node.held)):
            fact.content = "start" if node.appending and not fact.afresh else "whole"
    elif kind == "dir" and need is AccessKind.LISTING:
        listing = _listing(model, name, node, {n: k for n, k in list_kinds(path).items() if n not in hidden})
        fact.content = "listed" if listing else ""
    status = Status.of(found)
    if fact.afresh or fact.content == "whole" or (need is AccessKind.STATUS and node.status != status):
        fact.status = status
    if news or fact.status or fact.content or fact.target != node.target:
        return Observation(fact, None, listing, signature_of(found) if kind == "file" else None)
    return None


def _listing(model: FileStateIndex, name: str, node: Node, found: dict[str, Kind]) -> Listing | None:
    expected = {child: model.nodes[os.path.join(name, child)].kind for child in node.children}
    appeared = [(child, kind) for child, kind in found.items() if expected.get(child) != kind]
    gone = sorted(child for child, kind in expected.items() if kind != "missing" and child not in found)
    order = list(found)
    if node.known and not appeared and not gone and arranged(order, node.order) == order:
        return None
    return Listing(order, appeared, gone)


def arranged(names: Collection[str], order: list[str] | None) -> list[str]:
    """In the order that the recording saw, and the others after them."""
    rank = {name: place for place, name in enumerate(order or ())}
    return sorted(names, key=lambda name: (rank.get(name, len(rank)), name))


def with_content(
    finding: Observation, path: str, secrets: Secrets, size: int, *, start: int = 0, spelled: str = ""
) -> Observation:
    """Adds the `size` bytes from `start` on, as a tape may hold them. `spelled` is a link that led to the file."""
    fact = finding.fact
    if size > SIZE_LIMIT:
        fact.content, fact.digest = "pinned", digest_of_file(path)
        return finding
    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(size if fact.content == "start" else -1)
    paths = (spelled or path, path)
    if any(map(secret_files.is_dotenv, paths)):
        return finding._replace(data=secret_files.hide_dotenv(data, secrets))
    if any(secret_files.is_key_file(one, data) for one in paths):
        fact.content = "withheld"
        return finding._replace(data=secret_files.stand_in_for_key(paths[0], data, secrets))
    return finding._replace(data=data)
