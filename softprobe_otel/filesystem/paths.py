"""Between the path that the program sees and the place where the file really is. They differ only on replay."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from softprobe_otel.filesystem.episode_files import files_of_episode

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode


def real_path(episode: Episode, path: str | os.PathLike[str] = ".") -> str:
    """The absolute path at which a command that runs for real finds what the program calls `path`."""
    around = files_of_episode.get(episode)
    return around.real_path(os.fspath(path)) if around else os.path.abspath(path)


def visible_path(real: str) -> str:
    """What the program calls an absolute path that the system gave, such as the target of /proc/self/fd/N."""
    for around in list(files_of_episode.values()):
        if (visible := around.visible_path(real)) != real:
            return visible
    return real
