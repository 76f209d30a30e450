"""Files: what a recording learns of the disk, the shadow tree that a replay works in, and seeded workspaces.

The names here are for instrumentors. The core imports each from its module.
"""

from typing import TYPE_CHECKING

from softprobe_otel._util.exports import lazy_exports

if TYPE_CHECKING:
    from softprobe_otel.filesystem.episode_files import (
        EpisodeFiles as EpisodeFiles,
        all_workspaces as all_workspaces,
        files_of_episode as files_of_episode,
    )
    from softprobe_otel.filesystem.native.follower import following_native_code as following_native_code
    from softprobe_otel.filesystem.passthrough import (
        CallerKind as CallerKind,
        classify_caller as classify_caller,
        passing_folders as passing_folders,
    )
    from softprobe_otel.filesystem.paths import real_path as real_path, visible_path as visible_path
    from softprobe_otel.filesystem.places import ancestors as ancestors, is_within as is_within, normal as normal
    from softprobe_otel.filesystem.records import (
        AccessKind as AccessKind,
        Kind as Kind,
        kind_of as kind_of,
        list_kinds as list_kinds,
        status_or_none as status_or_none,
    )
    from softprobe_otel.filesystem.secret_files import is_credential as is_credential
    from softprobe_otel.filesystem.view import PathRequest as PathRequest, ResolvedPath as ResolvedPath, View as View
else:
    __all__, __getattr__ = lazy_exports(
        __name__,
        {
            ".episode_files": "EpisodeFiles all_workspaces files_of_episode",
            ".native.follower": "following_native_code",
            ".records": "AccessKind Kind kind_of list_kinds status_or_none",
            ".passthrough": "CallerKind passing_folders classify_caller",
            ".paths": "real_path visible_path",
            ".places": "ancestors is_within normal",
            ".secret_files": "is_credential",
            ".view": "PathRequest ResolvedPath View",
        },
    )
