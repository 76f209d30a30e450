"""Between the path that the program sees and the place where the file really is. They differ only on replay."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from softprobe_otel.filesystem.episode_files import files_of_episode

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode


def real_path(episode: Episode, path: str | os.PathLike[str] = ".") -> str:
    """Return the absolute path at which a live command finds what the program calls `path`."""
    files = files_of_episode.get(episode)
    return files.real_path(os.fspath(path)) if files else os.path.abspath(path)


def visible_path(real: str) -> str:
    """Return the program's name for an absolute path from the system, such as the target of /proc/self/fd/N."""
    for files in list(files_of_episode.values()):
        if (visible := files.visible_path(real)) != real:
            return visible
    return real
