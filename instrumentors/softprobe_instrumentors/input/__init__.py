"""What a person types at `input()` or `getpass()`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from softprobe_instrumentors.input.stream import watched
from softprobe_otel._util import CONSOLES, callers, module_of
from softprobe_otel.instrumentor import (
    Answer,
    Call,
    Category,
    Episode,
    Function,
    Instrumentor,
    Served,
    current_episode,
    dump_exception,
)


class InputInstrumentor(Instrumentor):
    """Records and replays `input()`, `getpass()` and reads of `sys.stdin`."""

    def patchers(self) -> Mapping[str, Callable[[Any], None]]:
        """Return the patchers for builtins and getpass."""
        return {"builtins": self._patch_python, "getpass": self._patch}

    def _patch_python(self, builtins: Any) -> None:
        self.wrap_in_place(builtins.input, "input", _input)
        self._undo.enter_context(watched())

    def _patch(self, getpass: Any) -> None:
        for name in ("unix_getpass", "win_getpass", "fallback_getpass"):
            self.wrap_in_place(getattr(getpass, name), name, _getpass)


def _input(original: Function) -> Function:
    def ask(*args: Any) -> Any:
        if len(args) > 1 or _is_debugging() or (episode := current_episode()) is None:
            return original(*args)
        prompt = str(args[0]) if args else ""
        as_taped = functools.partial(_hide_if_asked_for, episode, prompt)
        return _through_gate(episode, "input", prompt, functools.partial(original, *args), _echo, as_taped)

    return ask


def _getpass(original: Function) -> Function:
    def ask(prompt: str = "Password: ", stream: Any = None, **more: Any) -> Any:
        if (episode := current_episode()) is None:
            return original(prompt, stream, **more)
        real = functools.partial(original, prompt, stream, **more)
        echo = functools.partial(_echo_hidden, stream or sys.stderr)
        return _through_gate(episode, "getpass", str(prompt), real, echo, episode.redactor.secrets.for_typed_password)

    return ask


def _is_debugging() -> bool:
    """Return whether a debugger is prompting. Its input is never recorded or replayed."""
    return any(module_of(frame) in CONSOLES for frame in callers())


def _through_gate(
    episode: Episode,
    operation: str,
    prompt: str,
    ask: Callable[[], str],
    echo: Callable[[str, str], None],
    as_taped: Callable[[str], str],
) -> str:
    printable = prompt.encode(errors="backslashreplace").decode()
    verdict = episode.gate.open(Call(Category.USER_TURN, operation, {"prompt": printable}))
    if isinstance(verdict, Served):
        answer = verdict.read(verdict.response.body).decode(errors="surrogateescape")
        echo(prompt, answer)
        if verdict.response.runtime_type == "KeyboardInterrupt":
            raise KeyboardInterrupt  # at a prompt, this is the person's answer
        if verdict.response.error:
            raise verdict.error()
        return answer
    try:
        with verdict:
            answer = ask()
    except BaseException as error:
        verdict.finish(Answer(type(error).__name__, error=dump_exception(error)))
        raise
    verdict.finish(Answer("str", as_taped(answer).encode(errors="surrogateescape")))
    return answer


def _echo(prompt: str, answer: str) -> None:
    """Print the prompt, and the answer too if stdout is a terminal, which would have shown it."""
    with contextlib.suppress(AttributeError):
        print(prompt, end=f"{answer}\n" if sys.stdout.isatty() else "", flush=True)


def _echo_hidden(stream: Any, prompt: str, _: str) -> None:
    print(prompt, file=stream, flush=True)


def _hide_if_asked_for(episode: Episode, prompt: str, answer: str) -> str:
    from softprobe_otel.redaction import is_secret_answer

    return episode.redactor.secrets.for_typed_password(answer) if is_secret_answer(prompt, answer) else answer
