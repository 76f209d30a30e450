"""Describes a command as a request for the gate."""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Iterator
from typing import Any

from softprobe_instrumentors.subprocess.ambient import ambient_variables
from softprobe_instrumentors.subprocess.credentials import Credentials
from softprobe_instrumentors.subprocess.spawn import Spawn
from softprobe_instrumentors.subprocess.variables import Variables
from softprobe_otel.episodes import current_strand
from softprobe_otel.instrumentor import Call, Category, Episode, call_site
from softprobe_otel.tape import BLOCK

_LARGEST_COPIED_FILE = 8 << 20
# JSON cannot hold a byte that is not UTF-8, so each becomes a character of a private-use plane.
_STRAY_BYTES = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}


def json_safe(text: str) -> str:
    """Return `text` with each undecodable byte replaced by a character that JSON can hold."""
    return text if text.isascii() else text.translate(_STRAY_BYTES)


class Command:
    """The request for one command: its arguments, folder, variables and input, with credentials removed."""

    def __init__(self, episode: Episode, spawn: Spawn, folder: str) -> None:
        self.episode = episode
        self.source = spawn.source()
        self.is_untapeable = self.source == "terminal" or spawn.passes_channels()
        self.site = call_site()
        self.strand = current_strand(episode).name  # now, since a background thread may pick its entry
        self.edits: dict[str, str] | None = None
        self.given = b""  # the input that it starts with
        episode.redactor.secrets.refresh()
        words, shell = spawn.words()
        self._scope = json_safe(os.path.basename(words[0].strip().partition(" ")[0] if shell else words[0]))
        self._scope = "python" if self._scope.startswith("python") else "sh" if "=" in self._scope else self._scope
        self.credentials = Credentials(episode, self._scope)
        self.variables = Variables(episode.state(ambient_variables), spawn.arguments["env"], self.credentials)
        words = list(map(json_safe, self.credentials.in_arguments(words)))
        self.operation = self._line(words, shell)
        self.params: dict[str, Any] = {"shell" if shell else "argv": words, "cwd": json_safe(folder)}
        self.params |= spawn.destinations()
        if spawn.passes_channels():
            self.params["pass_fds"] = "pipe"
        if executable := spawn.executable():
            self.params["executable"] = json_safe(executable)
        self.params |= {name: spawn.arguments[name] for name in ("uid", "gid") if spawn.arguments[name] is not None}
        if chosen := self.variables.chosen:
            self.params["env"] = {json_safe(name): value and json_safe(value) for name, value in chosen.items()}
        if self.source != "inherited":
            self.params["stdin"] = self.source
        if self.source in ("given", "stream"):
            self.give(spawn.given_input or b"")
        elif self.source == "file":
            self._add_file(spawn.number("stdin"))

    def _line(self, words: list[str], shell: bool) -> str:
        # Names are cleaned before they are quoted: whether a path needs quotes depends on the checkout.
        names = [self.episode.keys.name(word) for word in words]
        if shell:
            return " ".join(names)
        bare = (name.replace("<cwd>", "a").replace("<project>", "a").replace("<python>", "a") for name in names)
        return " ".join(name if shlex.quote(b) == b else shlex.quote(name) for name, b in zip(names, bare, strict=True))

    def _add_file(self, number: int) -> None:
        start, end = os.lseek(number, 0, os.SEEK_CUR), os.fstat(number).st_size
        blocks: Iterator[bytes] = (os.pread(number, BLOCK, offset) for offset in range(start, end, BLOCK))
        try:
            if end - start <= _LARGEST_COPIED_FILE:
                self.give(b"".join(blocks))
                return
            digest = hashlib.sha256()
            for block in blocks:
                digest.update(block)
            self.params["input_digest"] = f"sha256:{digest.hexdigest()}"
        except OSError:  # it is open for writing only, so the command cannot read it either
            self.params["input"] = ""

    def give(self, data: bytes) -> None:
        """Set the input that the command has from its start."""
        self.given, self.params["input"] = data, self.input_text(data)

    def input_text(self, data: bytes, *, is_start: bool = True, line: int = 0) -> str:
        """Return input as a request holds it: with no credentials, and none of this checkout's paths."""
        keys, scrubber = self.episode.keys, self.episode.redactor.scrubber
        if is_start:
            data = self.credentials.in_first_line(self.operation, data)
        data = self.credentials.in_answers(data, line)
        self.credentials.learn_settings((data,))
        data = scrubber.scrub(scrubber.scrub_json_paths(data), self._scope)
        return keys.name(json_safe(data.decode(errors="surrogateescape")))

    def call(self, streamed: bytes | None = None) -> Call:
        """Return the call for the gate. `streamed` is the input that came after the start."""
        params = self.params if streamed is None else {**self.params, "input": self.input_text(streamed)}
        return Call(
            Category.CHILD_PROCESS,
            self.operation,
            {"params": params},
            self.site,
            scope=self._scope,
            edits=self.edits,
            waits_for_turn=True,
            strand=self.strand,
        )
