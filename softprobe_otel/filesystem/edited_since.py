"""Notices a file that was edited since the recording. It may be a prompt."""

from __future__ import annotations

import contextlib
import shlex
from typing import TYPE_CHECKING

from softprobe_otel._util.real_os import open_file, os
from softprobe_otel.filesystem import dotenv_files, secret_files
from softprobe_otel.filesystem.records import SIZE_LIMIT
from softprobe_otel.redaction.placeholders import MARK

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode

MADE, CHANGED = "made", "changed"  # in a tape's `files_left`: the recording wrote the file, so it is no input


def read_small(path: str) -> bytes | None:
    """Return a regular file's content, up to one byte over the size limit, or None if it cannot be read."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open_file(path) as file:
                return file.read(SIZE_LIMIT + 1)
    return None


def is_as_taped(path: str, taped: bytes, real: bytes, episode: Episode) -> bool:
    """Return whether the real content differs from the taped one in secrets at most."""
    if taped == real:
        return True
    if secret_files.is_dotenv(path):
        return dotenv_files.same_settings(taped, real, episode.redactor.secrets)
    if episode.redactor.scrubber.is_taped_as(real, taped):
        return True
    if MARK.encode() not in taped:
        return False
    return secret_files.secrets_in(episode.redactor.scrubber.scrub_json_paths(real), taped) is not None


def remedies_for(shown: str) -> list[str]:
    """Return the two remedies for an edited file: `--live` and `--pin`."""
    rule = shlex.quote(f"file:{shown}")
    return [f"read the file as it is now with --live {rule}", f"keep to the recorded one with --pin {rule}"]
