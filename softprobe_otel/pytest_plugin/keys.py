"""Sets the tapes' placeholder keys while tests are imported, so that a client built at import needs no real one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator

import pytest

from softprobe_otel.episodes.instrumentation import instrumented
from softprobe_otel.episodes.placeholder_env import placeholder_env, placeholder_variables, placeholders_withdrawn
from softprobe_otel.pytest_plugin.layout import FIXTURE, folder_of, tapes_in
from softprobe_otel.tape.reader import peek_setup


@contextlib.contextmanager
def placeholders_set(variables: dict[str, str]) -> Iterator[None]:
    """Set placeholder variables for a while. A value from dotenv or os.environ.setdefault replaces one for good."""
    setdefault = os.environ.setdefault

    def setdefault_over_placeholder(key: str, value: str) -> str:
        with placeholders_withdrawn():
            return setdefault(key, value)

    with instrumented(["dotenv"]), placeholder_env(variables), pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(os.environ), "setdefault", setdefault_over_placeholder)
        yield


class PlaceholderKeys:
    """A plugin that keeps the placeholder keys set until collection ends."""

    def __init__(self, config: pytest.Config, folders: list[str]) -> None:
        self.variables: dict[str, str] = {}
        for tape in (tape for folder in folders for tape in tapes_in(folder)):
            self.variables |= placeholder_variables(peek_setup(tape))
        self._active = contextlib.ExitStack()
        config.add_cleanup(self._active.close)
        self._set(self.variables)

    def _set(self, variables: dict[str, str]) -> None:
        self._active.close()
        if variables:
            self._active.enter_context(placeholders_set(variables))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        """Withhold a key from a module that has no marked test and names it, as in `skipif`."""
        if not self.variables or not isinstance(collector, pytest.Module) or folder_of(collector.path).is_dir():
            return (yield)
        source = collector.path.read_bytes()
        kept = {name: value for name, value in self.variables.items() if name.encode() not in source}
        if kept == self.variables or FIXTURE.encode() in source:
            return (yield)
        self._set(kept)
        try:
            return (yield)
        finally:
            self._set(self.variables)

    def pytest_collection_finish(self) -> None:
        """Remove the placeholders."""
        self._active.close()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        """Remove the placeholders, which workers would inherit for good. Each sets its own."""
        self._active.close()
