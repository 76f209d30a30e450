"""Commands: subprocess, the processes of asyncio and anyio, os.system and os.popen. See docs/commands.md.

start.py sends each to capture.py, which follows the real one, or to player.py, which plays its recording.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_instrumentors.subprocess import ambient, hooks, registry
from softprobe_instrumentors.subprocess.hooks import when_followed
from softprobe_otel.instrumentor import Episode, Instrumentor


class SubprocessInstrumentor(Instrumentor):
    """Records and replays the commands that the program starts."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for the ways to start a command and to wait for one. POSIX only."""
        if os.name != "posix":
            return {}  # the guard refuses what is not taped
        return {
            "os": self._patch_os,
            "subprocess": self._patch_subprocess,
            "asyncio.subprocess": self._patch_streams,
            "asyncio.base_subprocess": self._patch_transport,
            "select": lambda select: self.wrap(select, "select", hooks.select),
            "selectors": self._patch_selectors,
            "threading": self._patch_threading,
            "queue": self._patch_queue,
            "uvloop": self._patch_uvloop,
            "dotenv.main": lambda main: self.wrap(main.DotEnv, "set_as_environment_variables", ambient.load_dotenv),
        }

    def attached_to(self, episode: Episode) -> contextlib.AbstractContextManager[object]:
        """Note the environment at the episode's start, and finish its commands at its end."""
        episode.state(ambient.ambient_variables)
        episode.at_end.callback(functools.partial(_wind_up, episode))
        return contextlib.nullcontext()

    def _patch_os(self, os: Any) -> None:
        self.wrap(os, "system", hooks.system)
        self.wrap(os, "read", hooks.read)
        for name in ("wait", "waitpid", "wait3", "wait4"):
            self.wrap(os, name, hooks.wait_for_process)
        for name in ("kill", "killpg"):
            self.wrap(os, name, hooks.kill)

    def _patch_subprocess(self, subprocess: Any) -> None:
        self.wrap(subprocess.Popen, "_execute_child", hooks.execute_child)
        self.wrap(subprocess.Popen, "_handle_exitstatus", hooks.handle_exit_status)
        self.wrap(subprocess.Popen, "_communicate", when_followed("communicate_step"))
        for name in ("poll", "wait", "communicate"):
            self.wrap(subprocess.Popen, name, when_followed(name))
        if hasattr(subprocess.select, "poll"):  # only now, or `selectors` would keep the wrapper in a class
            self.wrap(subprocess.select, "poll", hooks.poll)

    def _patch_selectors(self, selectors: Any) -> None:
        for name in ("SelectSelector", "_PollLikeSelector", "EpollSelector", "KqueueSelector"):
            if hasattr(selectors, name):
                self.wrap(getattr(selectors, name), "select", hooks.selector_select)

    def _patch_threading(self, threading: Any) -> None:
        self.wrap(threading.Event, "wait", hooks.thread_wait(lambda _, outcome: outcome is False))
        self.wrap(
            threading.Thread, "join", hooks.thread_wait(lambda thread, outcome: outcome is None and thread.is_alive())
        )

    def _patch_queue(self, queue: Any) -> None:
        self.wrap(queue.Queue, "get", hooks.thread_wait(lambda _, outcome: outcome is queue.Empty, timeout_at=1))

    def _patch_uvloop(self, uvloop: Any) -> None:
        for name in ("subprocess_exec", "subprocess_shell"):
            self.wrap(uvloop.Loop, name, functools.partial(hooks.uvloop_process, name))

    def _patch_transport(self, module: Any) -> None:
        self.wrap(module.BaseSubprocessTransport, "_wait", when_followed("wait_async", _popen_of))

    def _patch_streams(self, module: Any) -> None:
        def popen_behind(holder: Any) -> Any:
            return _popen_of(holder._transport)

        self.wrap(module.Process, "communicate", when_followed("communicate_async", popen_behind))
        self.wrap(module.SubprocessStreamProtocol, "pipe_connection_lost", when_followed("lose_pipe", popen_behind))
        self.wrap(module.SubprocessStreamProtocol, "connection_made", _connection_made)


def _popen_of(transport: Any) -> Any:
    return getattr(transport, "_proc", None)


def _connection_made(wrapped: Any, protocol: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return when_followed("connect_readers", lambda _: _popen_of(*args, **kwargs))(wrapped, protocol, args, kwargs)


def _wind_up(episode: Episode) -> None:
    for running in list(registry.by_pid.values()):
        if running.episode is episode:
            running.wind_up()
