"""The real folder in which a replay's files live. It mirrors the paths of the machine that recorded."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

from softprobe_otel._util.real_os import open_file
from softprobe_otel.filesystem.layout import shadow_root
from softprobe_otel.filesystem.places import mirrored, normal
from softprobe_otel.filesystem.records import FileRecord, Listing, signature_of
from softprobe_otel.filesystem.state_index import FileStateIndex
from softprobe_otel.filesystem.tree import Tree


class Shadow:
    """A run's shadow tree, kept in step with its `FileStateIndex`."""

    def __init__(self, run_folder: str, state: FileStateIndex) -> None:
        self.root = shadow_root(run_folder)
        self.tree = Tree(self.root)
        self.new_stubs: list[str] | None = None  # is given each file that is placed without its content
        self._state = state

    def real(self, name: str) -> str:
        """Return where a name of the recording lies in the shadow tree."""
        return mirrored(self.root, name)

    def link_target(self, name: str, target: str) -> str:
        """Return a link's target inside the tree. What the program reads back comes from the state index."""
        return self.real(normal(os.path.join(os.path.dirname(name), target)))

    def apply(
        self, record: FileRecord, blocks: Iterable[bytes] = (), listing: Listing | None = None, **fields: Any
    ) -> None:
        """Make the tree and the state index agree with a record. `blocks` are the file's content."""
        name, path = record.at, self.real(record.at)
        node = self._state.nodes.get(name)
        if record.kind == "missing":
            self.tree.place(self.real(os.path.dirname(name)), "dir")
        if record.kind == "file" and record.content == "whole":
            self.tree.write(path, blocks)
        else:
            self.tree.place(path, record.kind, self.link_target(name, record.target) if record.kind == "link" else "")
        if record.kind == "file" and record.content != "whole":
            if record.afresh:  # an append goes after it, and it takes no room
                os.truncate(path, 0)
                os.truncate(path, record.status.size if record.status else 0)
            if record.content == "start":
                with open_file(path) as file:
                    file.seek(record.status.size if record.afresh and record.status else node.hole if node else 0)
                    self.tree.write(path, itertools.chain(blocks, (file.read(),)))
            elif record.content == "end":
                self.tree.write(path, blocks, append=True)
        if record.status:
            self.tree.stamp(path, record.status)
        if listing is not None:
            folder = Tree(path)  # the way to it has just been seen to
            for child, kind in listing.appeared:
                folder.place(inner := os.path.join(path, child), kind, inner)
            for child in listing.gone:
                folder.place(os.path.join(path, child), "missing")
        if record.kind == "file" and record.content == "whole":
            fields["signature"] = signature_of(os.lstat(path))
        self._state.learn(name, record, listing, **fields)
        if self.new_stubs is not None:
            nodes = self._state.nodes
            placed = [name, *(os.path.join(name, child) for child, _ in (listing.appeared if listing else ()))]
            self.new_stubs += [one for one in placed if nodes[one].kind == "file" and not nodes[one].known]
