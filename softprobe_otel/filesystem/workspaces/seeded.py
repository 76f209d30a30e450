"""A workspace: a private copy of a seed folder, in which an agent may do as it likes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from softprobe_otel._util.fs import remove
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.diagnostics import MissDiagnostic
from softprobe_otel.episodes import context
from softprobe_otel.episodes.call_site import call_site
from softprobe_otel.episodes.misses import RECORD_AGAIN
from softprobe_otel.errors import UsageError
from softprobe_otel.filesystem.episode_files import all_workspaces, files_of_episode
from softprobe_otel.filesystem.observing import digest_of_file
from softprobe_otel.filesystem.places import encode_name, is_within
from softprobe_otel.filesystem.records import kind_of, status_or_none
from softprobe_otel.filesystem.workspaces.seed_manifest import SeedManifest, changed_extras, digest_of_extra
from softprobe_otel.filesystem.workspaces.snapshots import Item, Snapshots, State, scan, stamp_of
from softprobe_otel.shared_state.temp_dirs import temporary_folder
from softprobe_otel.tape.format import Category, Setup

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

PathLike = str | os.PathLike[str]
# Python and git rewrite these on their own, and they say nothing that the other files do not.
_NOT_IN_DIGEST = (f"{os.sep}__pycache__{os.sep}", f"{os.sep}.git{os.sep}index{os.sep}")


class Checkpoint:
    """A state of a workspace, for `restore`."""

    def __init__(self, root: Path, state: State) -> None:
        self._root = root
        self._state = state


class Workspace:
    """Made by `create_workspace`. `root` is the copy, and `seed_digest` names the seed's content."""

    def __init__(self, root: Path, seed_root: Path, manifest: SeedManifest, seed: State | None) -> None:
        self.root = root
        self.seed_root = seed_root
        self.seed_digest = manifest.digest
        self._manifest = manifest
        self._seed = seed
        self._inode = os.lstat(root).st_ino
        self._snapshots: Snapshots | None = None
        all_workspaces[str(root)] = self

    @classmethod
    def joined(cls, described: Mapping[str, str]) -> Workspace:
        """Return the workspace that another process made for this run."""
        manifest = msgspec.json.decode(described["manifest"], type=SeedManifest)
        return cls(Path(described["root"]), Path(described["seed_root"]), manifest, None)

    def described(self, seed_digest: str | None = None) -> dict[str, str]:
        """Return what another process needs for `joined`. `seed_digest` is an earlier release's name for the seed."""
        manifest = msgspec.json.encode(SeedManifest(seed_digest or self.seed_digest, self._manifest.files)).decode()
        return {"root": str(self.root), "seed_root": str(self.seed_root), "manifest": manifest}

    def was_named(self, seed_digest: str) -> bool:
        """Return whether 0.2.0 gave the seed this digest, which covered folders and ignored files too."""
        return seed_digest == self._digest_of_all

    @functools.cached_property
    def _digest_of_all(self) -> str:
        with contextlib.suppress(OSError):
            return _digest_of(self._seed or _read_seed(str(self.seed_root), None))
        return ""

    def digest_on(self, setup: Setup) -> str | None:
        """Return the digest by which a tape knows this seed, or None."""
        recorded = setup.workspaces.values()
        if self.seed_digest in recorded:
            return self.seed_digest
        return next((one for one in recorded if one not in setup.seed_files and self.was_named(one)), None)

    def mismatch(self, setup: Setup) -> str:
        """Return how the seed differs from those that a tape was recorded with, or "" if it is one of them."""
        if not setup.workspaces:
            return ""
        if (digest := self.digest_on(setup)) is None:
            names = self._manifest.differences(setup)
        elif not (names := changed_extras(str(self.seed_root), setup.seed_extras.get(digest, {}))):
            return ""
        return f"the seed {self.seed_root} is not as it was in the recording" + (names and f": {names}")

    def note_read(self, episode: Episode, path: str) -> None:
        """Make a file of the seed count though git ignores it, since the program has read it."""
        name = path[len(str(self.root)) + 1 :]
        is_extra = encode_name(name) not in self._manifest.files
        if episode.recorder and is_extra and (digest := digest_of_extra(str(self.seed_root), name)):
            shown = episode.redactor.secrets.scrub_text(encode_name(name))
            episode.recorder.remember(Setup(seed_extras={self.seed_digest: {shown: digest}}))

    def checkpoint(self) -> Checkpoint:
        """Return the present state. It can be restored any number of times, and in any order with others."""
        with unobserved():
            return Checkpoint(self.root, self._checked_snapshots().take())

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go back to a checkpoint of this workspace."""
        if not isinstance(checkpoint, Checkpoint) or checkpoint._root != self.root:
            raise UsageError(f"restore needs a checkpoint of the workspace {self.root}, not {checkpoint!r}")
        with unobserved():
            self._checked_snapshots().restore(checkpoint._state)

    def reset(self) -> None:
        """Go back to the seed."""
        with unobserved():
            if self._seed is None:
                self._seed = _read_seed(str(self.seed_root), None)
            self._checked_snapshots().restore(self._seed)

    def changes(self) -> Iterator[tuple[str, bool]]:
        """Yield the files that differ from the seed, each with whether it is still there."""
        if self._snapshots is not None and self._seed is not None and os.path.isdir(self.root):
            yield from self._snapshots.changes(self._seed)

    def digest_of_edits(self) -> str:
        """Return a digest of how the workspace differs from its seed, outside .git, or "" if it does not."""
        snapshots = self._checked_snapshots()
        if self._seed is None:
            self._seed = _read_seed(str(self.seed_root), None)
        edits = {name: item for name, item in snapshots.differences(self._seed) if ".git" not in name.split(os.sep)}
        seeds = {name: self._seed[name] for name in edits if name in self._seed}
        # A file that was written again with the content that it had is no edit.
        changed = [
            name for name, item in edits.items() if _digest_of({name: item}) != _digest_of({name: seeds.get(name)})
        ]
        return _digest_of({name: edits[name] for name in sorted(changed)}) if changed else ""

    def _checked_snapshots(self) -> Snapshots:
        found = status_or_none(root := str(self.root))
        if found is None and os.path.realpath(root) == root:
            os.makedirs(root)
            self._inode = os.lstat(root).st_ino
        elif kind_of(found) != "dir" or os.path.realpath(root) != root or found is None or found.st_ino != self._inode:
            raise UsageError(f"{root} is no longer the folder that create_workspace made, so nothing in it is touched")
        if self._snapshots is None:
            store = temporary_folder()
            weakref.finalize(self, _remove_as_owner, store, os.getpid())
            self._snapshots = Snapshots(root, store)
        return self._snapshots

    def register_with(self, episode: Episode) -> None:
        """Record the seed's digest, or on replay check it. The workspace's own files are not taped."""
        gate, scrub = episode.gate, episode.redactor.secrets.scrub_text
        gate.touch(Category.FILESYSTEM.value, "workspace", "seeded", call_site(), self.seed_digest)
        if episode.recorder:
            episode.recorder.remember(
                Setup(
                    workspaces={str(self.root): self.seed_digest},
                    seed_files={self.seed_digest: {scrub(name): one for name, one in self._manifest.files.items()}},
                    started_in_workspace=bool(episode.plan.workspace),
                    workspace_edits=episode.plan.workspace.get("edits", ""),
                )
            )
        if gate.replaying and (mismatch := self.mismatch(episode.tape.setup)):
            diagnostic = MissDiagnostic(
                category=Category.FILESYSTEM.value,
                operation="workspace",
                call_site=call_site(),
                canonical_request_digest=self.seed_digest,
                canonical_request={"seed_digest": self.seed_digest},
                reason="differs",
                detail=mismatch,
                remedies=["put the recorded seed back", RECORD_AGAIN],
            )
            raise episode.report.record_miss(diagnostic)

    def __repr__(self) -> str:
        return f"<Workspace {self.root}, from {self.seed_root}>"


def create_workspace(*, seed_root: PathLike, episode_root: PathLike | None = None) -> Workspace:
    """Copy `seed_root` to a new folder in `episode_root`, or to a temporary one that is removed when Python exits."""
    with unobserved():
        workspace = copy_seed(seed_root, episode_root)
        if episode_root is None:
            weakref.finalize(Workspace, _remove_as_owner, str(workspace.root.parent), os.getpid())
        for files in list(files_of_episode.values()):
            files.add_workspace(workspace)
    for episode in context.candidate_episodes()[:1]:
        if own := files_of_episode.get(episode):
            with unobserved():
                own.use(workspace)
    return workspace


def reset_environment(workspace: Workspace) -> None:
    """Make the workspace equal to its seed again."""
    if not isinstance(workspace, Workspace):
        raise UsageError(f"reset_environment needs what create_workspace gave, not {workspace!r}")
    workspace.reset()


def copy_seed(
    seed_root: PathLike, episode_root: PathLike | None, skips: Callable[[str], bool] | None = None
) -> Workspace:
    """Return a new workspace from the seed, without the paths that `skips` accepts. Raises UsageError."""
    seed = os.path.realpath(seed_root)
    if not os.path.isdir(seed):
        raise UsageError(f"the seed {os.fspath(seed_root)} is not a folder")
    if is_within(os.path.realpath(tempfile.gettempdir() if episode_root is None else episode_root), seed):
        raise UsageError(f"the workspace would lie inside its seed {seed}, which is never written to; put it elsewhere")
    with contextlib.ExitStack() as undo:
        try:
            if episode_root is None:
                undo.callback(remove, episode_root := tempfile.mkdtemp(prefix="softprobe-"))
            undo.callback(remove, root := _new_root(os.path.realpath(episode_root)))
            state = _read_seed(seed, skips)
            workspace = Workspace(Path(root), Path(seed), SeedManifest.of(seed, state), state)
            workspace.reset()
        except OSError as error:
            raise UsageError(f"the seed {seed} could not be copied: {error}") from None
        undo.pop_all()
    return workspace


def _new_root(parent: str) -> str:
    os.makedirs(parent, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            os.mkdir(root := os.path.join(parent, "workspace" if number == 1 else f"workspace-{number}"))
            break
    return root


def _read_seed(seed: str, skips: Callable[[str], bool] | None) -> State:
    state = {}
    for name, found in scan(seed, skips):
        path, kind, mode = os.path.join(seed, name), kind_of(found), stat.S_IMODE(found.st_mode)
        if kind == "link":
            state[name] = Item(kind, mode, _target_in_copy(path, seed))
        elif kind == "file":
            state[name] = Item(kind, mode, path, found.st_mtime_ns, stamp_of(found))
        elif kind == "dir":
            state[name] = Item(kind, mode)
    return dict(sorted(state.items()))


def _target_in_copy(link: str, seed: str) -> str:
    """Return a link's target for the copy. One into the seed leads into the copy; any other stays."""
    target, folder = os.readlink(link), os.path.dirname(link)
    resolved = os.path.realpath(link)
    if is_within(resolved, seed):
        steps = itertools.accumulate(target.split(os.sep), os.path.join, initial=folder)
        stays_inside = not os.path.isabs(target) and all(is_within(os.path.realpath(step), seed) for step in steps)
        return target if stays_inside else os.path.relpath(resolved, folder)
    if is_within(seed, resolved):
        raise UsageError(f"{link} leads to {resolved}, through which the seed could be written to; remove that link")
    return target if os.path.isabs(target) else resolved


def _digest_of(state: Mapping[str, Item | None]) -> str:
    """Return a digest of names, contents, link targets and executable bits."""
    digest = hashlib.sha256()
    for name, item in state.items():
        if not any(part in f"{os.sep}{name}{os.sep}" for part in _NOT_IN_DIGEST):
            item = item or Item("missing", 0)  # noqa: PLW2901
            content = f"{item.mode & 0o100} {digest_of_file(item.source)}" if item.kind == "file" else item.source
            digest.update(os.fsencode(f"{name.replace(os.sep, '/')}\0{item.kind}\0{content}\0"))
    return "sha256:" + digest.hexdigest()


def _remove_as_owner(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        with unobserved(), contextlib.suppress(OSError):
            remove(folder)
