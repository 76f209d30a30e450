"""Lends the tapes' placeholder keys while tests are imported, so that a client built at import needs no real one."""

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
def on_loan(variables: dict[str, str]) -> Iterator[None]:
    """A value from dotenv or os.environ.setdefault wins over a placeholder, and so outlasts the loan."""
    setdefault = os.environ.setdefault

    def setdefault_over_placeholder(key: str, value: str) -> str:
        with placeholders_withdrawn():
            return setdefault(key, value)

    with instrumented(["dotenv"]), placeholder_env(variables), pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(os.environ), "setdefault", setdefault_over_placeholder)
        yield


class Keys:
    def __init__(self, config: pytest.Config, folders: list[str]) -> None:
        self.variables: dict[str, str] = {}
        for tape in (tape for folder in folders for tape in tapes_in(folder)):
            self.variables |= placeholder_variables(peek_setup(tape))
        self._loan = contextlib.ExitStack()
        config.add_cleanup(self._loan.close)
        self._lend(self.variables)

    def _lend(self, variables: dict[str, str]) -> None:
        self._loan.close()
        if variables:
            self._loan.enter_context(on_loan(variables))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        """A module with no marked test that names a key, as in `skipif`, must not take the placeholder for one."""
        if not self.variables or not isinstance(collector, pytest.Module) or folder_of(collector.path).is_dir():
            return (yield)
        source = collector.path.read_bytes()
        kept = {name: value for name, value in self.variables.items() if name.encode() not in source}
        if kept == self.variables or FIXTURE.encode() in source:
            return (yield)
        self._lend(kept)
        try:
            return (yield)
        finally:
            self._lend(self.variables)

    def pytest_collection_finish(self) -> None:
        self._loan.close()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        """A worker would inherit them for good. It borrows its own."""
        self._loan.close()
