"""open, os, sqlite3 and all that is built on them. docs/files.md says what is taped."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from softprobe_instrumentors.files import (
    calls,
    imports,
    leftover_work,
    listing,
    opening,
    routing,
    shelves,
    working_folder,
)
from softprobe_instrumentors.files.patching import Patches
from softprobe_otel.filesystem import EpisodeFiles, files_of_episode
from softprobe_otel.guard import BROKERED_CALLS, has_write_broker, with_broker_fallback
from softprobe_otel.instrumentor import Category, Episode, Instrumentor, Wrapper
from softprobe_otel.tape import Setup


def _with_write_broker(wrapper: Wrapper) -> Wrapper:
    if not has_write_broker():
        return wrapper
    with_fallback = functools.lru_cache(with_broker_fallback)
    return lambda wrapped, instance, args, kwargs: wrapper(with_fallback(wrapped), instance, args, kwargs)


class FilesInstrumentor(Instrumentor):
    """Records what the program finds on the disk, and replays it in a shadow tree."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for os, imports, sqlite3, dbm and the few libraries that open files natively."""
        return {
            "os": self._patch_python,
            "importlib._bootstrap_external": self._patch_imports,
            "sqlite3": self._patch_sqlite,
            "subprocess": self._patch_subprocess,
            "ctypes": lambda ctypes: self.wrap(ctypes, "_dlopen", working_folder.load_library),
            "dbm.gnu": lambda gnu: self.wrap(gnu, "open", opening.dbm_open(("",))),
            "dbm.ndbm": lambda ndbm: self.wrap(ndbm, "open", opening.dbm_open((".db", ".dir", ".pag"))),
            "dbm.dumb": self._patch_dumb_database,
            "ssl": self._patch_ssl,
            "atexit": lambda atexit: self.wrap_in_place(atexit.register, "register", leftover_work.registering),
            "weakref": lambda weakref: self.wrap(weakref.finalize, "__init__", leftover_work.finalize),
        }

    def _patch_python(self, os: Any) -> None:
        import builtins
        import io

        patches = Patches(self)
        for name, wrapper in {**calls.WRAPPERS, **listing.WRAPPERS, **working_folder.WRAPPERS}.items():
            if hasattr(os, name):
                patches.wrap(os, name, _with_write_broker(wrapper) if name in BROKERED_CALLS else wrapper)
        patches.wrap(os, "open", _with_write_broker(opening.os_open))
        patches.wrap(builtins, "open", opening.builtin_open)
        patches.wrap(io, "open", opening.io_open)
        patches.wrap(io, "FileIO", opening.file_io)
        patches.wrap(io, "open_code", working_folder.open_code)
        patches.patch_early_bindings()
        self.wrap(sys.modules[os.name], "getcwd", working_folder.getcwd)  # which imports use
        for name in ("execv", "execve"):
            self.wrap(os, name, working_folder.from_real_folder)
        for name in ("system", "posix_spawn", "posix_spawnp", "fork"):
            if hasattr(os, name):
                self.wrap(os, name, routing.starts_process)

    def _patch_imports(self, machinery: Any) -> None:
        self.wrap(machinery.PathFinder, "find_spec", imports.find_spec)
        self.wrap(machinery.SourceLoader, "get_code", imports.get_code)
        self.wrap(machinery.FileLoader, "get_data", imports.get_data)
        self.wrap(machinery.SourceFileLoader, "path_stats", imports.path_stats)
        self.wrap(machinery, "_write_atomic", imports.write_byte_code)

    def _patch_sqlite(self, sqlite3: Any) -> None:
        from softprobe_otel._util import set_special_method

        kind = sqlite3.Connection
        self.on_removal(functools.partial(set_special_method, kind, "__init__", kind.__init__))
        set_special_method(kind, "__init__", opening.connecting(kind.__init__))
        patches = Patches(self)
        patches.wrap(sqlite3, "connect", opening.connect)
        patches.patch_early_bindings()

    def _patch_subprocess(self, subprocess: Any) -> None:
        self.wrap(subprocess.Popen, "__init__", working_folder.popen)

    def _patch_dumb_database(self, dumb: Any) -> None:
        self.wrap(dumb._Database, "__init__", shelves.initialise)
        for name in ("__setitem__", "__delitem__"):
            self.wrap(dumb._Database, name, shelves.change)

    def _patch_ssl(self, ssl: Any) -> None:
        for name in ("load_cert_chain", "load_verify_locations"):
            self.wrap(ssl.SSLContext, name, opening.load_certificates)

    @contextlib.contextmanager
    def attached_to(self, episode: Episode) -> Iterator[None]:
        """Set up the episode's files, and enter its workspace or shadow tree."""
        with contextlib.ExitStack() as stack:
            files = files_of_episode[episode] = stack.enter_context(contextlib.closing(episode.state(EpisodeFiles)))
            stack.callback(routing.refresh)
            stack.callback(functools.partial(files_of_episode.pop, episode))
            routing.refresh()
            episode.gate.observers.insert(0, files)  # before any that reads a finished answer
            if episode.mode != "replay" and episode.recorder:
                episode.recorder.remember(Setup(stored_functions=True, files_version=1))
            stack.enter_context(working_folder.entered(files))
            if not episode.holds_process:
                from softprobe_instrumentors.files import early_handles, stored

                stack.enter_context(stored.patched_in_place())
                if episode.has_tape and episode.accepts(Category.FILESYSTEM):
                    early_handles.watch(files)
                if episode.plan.is_isolated:
                    leftover_work.listen()
            yield
