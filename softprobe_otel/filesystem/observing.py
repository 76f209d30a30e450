"""Looks at the real disk, and reports what differs from the known state."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from typing import NamedTuple

from softprobe_otel._util.real_os import open_file
from softprobe_otel.filesystem import dotenv_files, key_files, secret_files
from softprobe_otel.filesystem.records import (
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
    """A record of a path, with the content or listing that goes with it."""

    record: FileRecord
    data: bytes | None = None
    listing: Listing | None = None
    signature: Signature | None = None


def digest_of_file(path: str) -> str:
    """Return the SHA-256 digest of a file, as `sha256:…`."""
    with open_file(path) as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def observe(state: FileStateIndex, name: str, path: str, need: AccessKind | None) -> Observation | None:
    """Return what `need` requires of a path and `state` does not know yet, or None if there is nothing.

    `path` is where `name` is on this disk. A folder on the way to a path has no `need`. A file's content is not read
    here: the record only says which part is wanted.
    """
    node, found = state.find(name), status_or_none(path)
    kind = kind_of(found)
    if need is None and kind == "dir" and (node is None or node.kind == "dir"):
        return None
    record = FileRecord(name, kind, after_write=bool(node and node.written))
    is_new = node is None or node.kind != kind
    if node is None or is_new:
        node = Node(kind)
    if found is None or need is None or need in (AccessKind.PLACE, AccessKind.KIND):
        if kind == "link":
            record.target = os.readlink(path)
        return Observation(record) if is_new or record.target != node.target else None
    listing = None
    if kind == "link":
        record.target = os.readlink(path)
    elif kind == "file":
        record.afresh = not node.open and node.signature != signature_of(found)
        if need is AccessKind.CONTENT and (record.afresh or not (node.known or node.held)):
            record.content = "start" if node.appending and not record.afresh else "whole"
    elif kind == "dir" and need is AccessKind.LISTING:
        listing = _listing(state, name, node, list_kinds(path))
        record.content = "listed" if listing else ""
    status = Status.of(found)
    if record.afresh or record.content == "whole" or (need is AccessKind.STATUS and node.status != status):
        record.status = status
    if is_new or record.status or record.content or record.target != node.target:
        return Observation(record, None, listing, signature_of(found) if kind == "file" else None)
    return None


def _listing(state: FileStateIndex, name: str, node: Node, found: dict[str, Kind]) -> Listing | None:
    expected = {child: state.nodes[os.path.join(name, child)].kind for child in node.children}
    appeared = [(child, kind) for child, kind in found.items() if expected.get(child) != kind]
    gone = sorted(child for child, kind in expected.items() if kind != "missing" and child not in found)
    order = list(found)
    if node.known and not appeared and not gone and arranged(order, node.order) == order:
        return None
    return Listing(order, appeared, gone)


def arranged(names: Collection[str], order: list[str] | None) -> list[str]:
    """Return the names in the order that the recording saw, with any others sorted after them."""
    rank = {name: place for place, name in enumerate(order or ())}
    return sorted(names, key=lambda name: (rank.get(name, len(rank)), name))


def with_content(
    observation: Observation, path: str, secrets: Secrets, size: int, *, start: int = 0, link_path: str = ""
) -> Observation:
    """Return the observation with `size` bytes from `start` on, redacted. `link_path` is a link to the file."""
    record = observation.record
    if size > SIZE_LIMIT:
        record.content, record.digest = "pinned", digest_of_file(path)
        return observation
    with open_file(path) as file:
        file.seek(start)
        data = file.read(size if record.content == "start" else -1)
    return with_data(observation, (link_path or path, path), data, secrets)


def with_data(observation: Observation, paths: tuple[str, ...], data: bytes, secrets: Secrets) -> Observation:
    """Return the observation with this content, redacted as a file with any of these paths must be."""
    if any(map(secret_files.is_dotenv, paths)):
        return observation._replace(data=dotenv_files.hide_dotenv(data, secrets))
    if any(secret_files.is_key_file(one, data) for one in paths):
        observation.record.content = "withheld"
        return observation._replace(data=key_files.stand_in_for_key(paths[0], data, secrets))
    return observation._replace(data=data)
