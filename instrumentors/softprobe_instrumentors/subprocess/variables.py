"""The variables that a program set for a command, as distinct from those that the machine happens to have."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Collection, Mapping
from typing import Any

from softprobe_instrumentors.subprocess.ambient import ambient_variables
from softprobe_instrumentors.subprocess.credentials import Credentials
from softprobe_otel.instrumentor import Episode
from softprobe_otel.redaction import is_made_up
from softprobe_otel.runs import as_text
from softprobe_otel.tape import Setup

Chosen = dict[str, str | None]  # None: the program took it away

_VOLATILE = re.compile(r"(OTEL|SOFTPROBE)_.*|PYTEST_CURRENT_TEST|(OLD)?PWD|SHLVL|_|TRACE(PARENT|STATE)|BAGGAGE")
# Programs often set these to the value that one machine has already, and another has not.
_COMMON = re.compile(
    r"LANG(UAGE)?|LC_[A-Z]+|TZ|CI|TERM|(GIT_|GH_|MAN)?(PAGER|EDITOR)|(NO|FORCE)_COLOR|CLICOLOR|DEBIAN_FRONTEND"
    r"|GIT_TERMINAL_PROMPT|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|IOENCODING|UTF8|HASHSEED)"
)


def name_hash(name: str) -> str:
    """Return what a tape holds in place of the name of a variable that the machine had."""
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def remember_names(episode: Episode) -> None:
    """Put on the tape which variables there are to inherit. Use it through `episode.state`, which runs it once."""
    if episode.recorder and episode.mode != "replay":
        names = (name for name in episode.state(ambient_variables) if not _VOLATILE.fullmatch(name))
        episode.recorder.remember(Setup(variables=sorted(map(name_hash, names))))


class Variables:
    """Works out which variables the program set or removed for a command.

    `ambient` is the environment that the program was given. `env` is Popen's argument.
    """

    def __init__(self, ambient: Mapping[str, str], env: Mapping[Any, Any] | None, credentials: Credentials) -> None:
        self._ambient = ambient
        self._credentials = credentials
        self._child_env = {name: value for name, value in as_text(env).items() if not _VOLATILE.fullmatch(name)}
        changed = (name for name, value in self._child_env.items() if ambient.get(name) != value)
        self.chosen: Chosen = {name: value for name in changed if (value := self._as_matched(name)) is not None}
        self._removed = removed = [
            name for name in ambient if name not in self._child_env and not _VOLATILE.fullmatch(name)
        ]
        # What a short list of allowed names leaves out says more about the machine than about the program.
        self.are_few = len(removed) > len(self._child_env)
        self.chosen |= {name: None for name in removed if not self.are_few or name == "PATH"}
        self.inherited = {} if env is None else self._common_and_unchanged()

    def _common_and_unchanged(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self._child_env.items()
            if name not in self.chosen and _COMMON.fullmatch(name)
        }

    def _as_matched(self, name: str) -> str | None:
        value = self._child_env[name]
        if value == os.environ.get(name) and is_made_up(value):
            return None  # the replay has set it, and not the program
        if hidden := self._credentials.in_variable(name, value):
            return None if value == os.environ.get(name) else hidden  # the program's own key, whenever it was loaded
        if name.endswith("PATH"):
            ambient = self._ambient.get(name, "").split(os.pathsep)
            return os.pathsep.join(entry for entry in value.split(os.pathsep) if entry and entry not in ambient) or None
        return value

    def taken_away_since(self, chosen: Chosen, recorded_names: Collection[str]) -> list[str]:
        """Return the variables that a recording's command inherited, and that this program keeps from it."""
        return [name for name in self._removed if name not in chosen and name_hash(name) in recorded_names]

    def agree_with(self, chosen: Chosen, inherited: Mapping[str, str]) -> bool:
        """Return whether the command gets the variables that a recording's got, whatever each machine had set."""
        same = all(
            self._child_env.get(name) == value or (name in self.chosen and self.chosen[name] == value)
            for name, value in chosen.items()
        )
        # A variable that is taken away here may never have existed there. PATH did.
        extra = ((name, value) for name, value in self.chosen.items() if name not in chosen)
        return same and all(name != "PATH" if value is None else value == inherited.get(name) for name, value in extra)
