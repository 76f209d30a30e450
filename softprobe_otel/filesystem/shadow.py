"""The real folder in which a replay's files live. It mirrors the paths of the machine that recorded."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

from softprobe_otel.filesystem.facts import FileRecord, Listing, signature_of
from softprobe_otel.filesystem.layout import shadow_root
from softprobe_otel.filesystem.places import mirrored, normal
from softprobe_otel.filesystem.state_index import FileStateIndex
from softprobe_otel.filesystem.tree import Tree


class Shadow:
    def __init__(self, run_folder: str, model: FileStateIndex) -> None:
        self.root = shadow_root(run_folder)
        self.tree = Tree(self.root)
        self._model = model

    def real(self, name: str) -> str:
        return mirrored(self.root, name)

    def link_target(self, name: str, target: str) -> str:
        """No link in the tree leads out of it. What the program reads back from one comes from the model."""
        return self.real(normal(os.path.join(os.path.dirname(name), target)))

    def apply(
        self, fact: FileRecord, blocks: Iterable[bytes] = (), listing: Listing | None = None, **fields: Any
    ) -> None:
        name, path = fact.at, self.real(fact.at)
        node = self._model.nodes.get(name)
        if fact.kind == "missing":
            self.tree.place(self.real(os.path.dirname(name)), "dir")
        if fact.kind == "file" and fact.content == "whole":
            self.tree.write(path, blocks)
        else:
            self.tree.place(path, fact.kind, self.link_target(name, fact.target) if fact.kind == "link" else "")
        if fact.kind == "file" and fact.content != "whole":
            if fact.afresh:  # an append goes after it, and it takes no room
                os.truncate(path, 0)
                os.truncate(path, fact.status.size if fact.status else 0)
            if fact.content == "start":
                with open(path, "rb") as file:
                    file.seek(fact.status.size if fact.afresh and fact.status else node.hole if node else 0)
                    self.tree.write(path, itertools.chain(blocks, (file.read(),)))
            elif fact.content == "end":
                self.tree.write(path, blocks, append=True)
        if fact.status:
            self.tree.stamp(path, fact.status)
        if listing is not None:
            folder = Tree(path)  # the way to it has just been seen to
            for child, kind in listing.appeared:
                folder.place(inner := os.path.join(path, child), kind, inner)
            for child in listing.gone:
                folder.place(os.path.join(path, child), "missing")
        if fact.kind == "file" and fact.content == "whole":
            fields["signature"] = signature_of(os.lstat(path))
        self._model.learn(name, fact, listing, **fields)
