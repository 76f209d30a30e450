"""The hooks around each test. They are registered only for a session that has a marked test."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from softprobe_otel._util.tracebacks import hide_own_frames
from softprobe_otel._util.unobserved import unobserved
from softprobe_otel.episodes.context import running
from softprobe_otel.episodes.episode import Episode
from softprobe_otel.episodes.instrumentation import instrumented
from softprobe_otel.errors import SoftprobeError
from softprobe_otel.pytest_plugin.held_report import HeldReport
from softprobe_otel.pytest_plugin.layout import FIXTURE, is_marked
from softprobe_otel.pytest_plugin.marked import MarkedTest
from softprobe_otel.pytest_plugin.settings import OptionSources
from softprobe_otel.pytest_plugin.shared_fixtures import watched
from softprobe_otel.pytest_plugin.summary import Summary

Hook = Generator[None, Any, Any]
_PLUMBING = ("_pytest.tmpdir", "_pytest.fixtures", "_pytest.cacheprovider", "pytest_asyncio.", "anyio.", "xdist.")


class Runner:
    """A plugin that runs each marked test in an episode."""

    def __init__(self, config: pytest.Config, items: list[pytest.Item], summary: Summary, keys: dict[str, str]) -> None:
        self.test: MarkedTest | None = None
        self._passed: HeldReport  # of the marked test that is running
        self._summary = summary
        self._keys = keys
        self._refusal = ""  # why the marked test that is due cannot be run
        self._needed = {name for item in items if is_marked(item) for name in getattr(item, "fixturenames", ())}
        self._held = contextlib.ExitStack()
        self._holds: list[Sequence[str] | None] = []  # the `instrument` that it has switched on, if any
        try:
            self._sources: OptionSources | SoftprobeError = OptionSources(config, items)
        except SoftprobeError as error:  # told by each test, since xdist hides a worker's usage error
            self._sources = error
        config.add_cleanup(self._held.close)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: Any, nextitem: pytest.Item | None) -> Hook:
        """Hold back a marked test's report until its episode has been judged."""
        if not is_marked(item):
            return (yield)
        self._passed = HeldReport(item)
        try:
            return (yield)
        finally:
            self._finish()  # after an interruption
            self._passed.close()
            if nextitem is None or not is_marked(nextitem):
                self._held.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: Any) -> Hook:
        """Work out a marked test's options, and put the episode ahead of its other fixtures."""
        if not is_marked(item):
            return (yield)
        try:
            if isinstance(self._sources, SoftprobeError):
                raise self._sources
            item.fixturenames = _with_episode_first(item)
            self.test = MarkedTest(item, self._sources.settings_for(item))
        except SoftprobeError as error:
            self._refusal = f"softprobe-otel: {error}"
        if not self._refusal:
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(item, "fixturenames", [], raising=False)  # with no episode they would run live
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Hook:
        """Fail a test that could not be given an episode, before it runs."""
        if self._refusal:
            pytest.fail(self._refusal, pytrace=False)
        return (yield)

    def begin(self, request: pytest.FixtureRequest) -> Episode:
        """Start the current test's episode, or fail the test."""
        assert self.test is not None
        try:
            self._hold(self.test.settings.instrument)
            return self.test.begin(request)
        except SoftprobeError as error:
            raise pytest.fail.Exception(f"softprobe-otel: {error}", pytrace=False) from None

    def _hold(self, instrument: Sequence[str] | None) -> None:
        """Keep the instrumentors on from one marked test to the next: patching costs more than a short test."""
        if self._holds == [instrument]:
            return
        with contextlib.ExitStack() as wanted, unobserved():
            wanted.enter_context(instrumented(instrument))
            self._held.close()
            self._holds.append(instrument)
            wanted.callback(self._holds.clear)
            self._held.push(wanted.pop_all())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> Hook:
        """Guard the setup and teardown of a fixture whose scope is wider than one test."""
        is_wide = request.scope != "function" and (self.test is not None or fixturedef.argname in self._needed)
        if not is_wide or (fixturedef.func.__module__ or "").startswith(_PLUMBING):
            return (yield)
        name = f"{request.scope}-scoped fixture {fixturedef.argname}"
        settings = self.test.settings if self.test else None
        watch = functools.partial(watched, name, settings, self._keys, self._summary)
        teardown = contextlib.ExitStack()

        def watch_teardown() -> None:
            self._held.close()
            teardown.enter_context(watch())

        fixturedef.addfinalizer(teardown.close)  # finalizers run last to first, so these two enclose the fixture's own
        self._held.close()
        episodes = len(running)
        try:
            with watch():
                return (yield)
        except pytest.fail.Exception as error:  # the fixture may have caught its miss; no later test may trust it
            fixturedef.cached_result = (None, fixturedef.cache_key(request), _cached(error))  # type: ignore[arg-type]
            raise
        finally:
            if len(running) <= episodes:  # or else the fixture is inside an episode of its own until its end
                fixturedef.addfinalizer(watch_teardown)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Hook:
        """Fail the report of a test that had a miss, and finish its episode after teardown."""
        with unobserved():
            if self.test and call.excinfo and isinstance(error := call.excinfo.value, Exception):
                hide_own_frames(error)
                call.excinfo = pytest.ExceptionInfo.from_exception(error) if error.__traceback__ else call.excinfo
            report = yield
            if test := self.test:
                if call.when == "call" or not (report.passed or (call.when == "teardown" and self._passed.report)):
                    _fail(report, test.new_misses(call.excinfo.value if call.excinfo and report.failed else None))
                test.failed |= report.failed
                test.passed = report.passed if call.when == "call" else test.passed  # a subtest reports before its test
                if call.when != "teardown":
                    is_held = call.when == "call" and report.passed and test.settings.replays
                    self._passed.report = report if is_held else None
            if call.when == "teardown":
                _fail((test and self._passed.report) or report, self._finish())
            return report

    def _finish(self) -> str:
        test, self.test, self._refusal = self.test, None, ""
        return test.finish(self._summary) if test else ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self) -> Hook:
        """Keep reporters and the debugger, which run while the episode is open, off the tape."""
        with unobserved():
            return (yield)

    pytest_exception_interact = pytest_runtest_logreport


def _with_episode_first(item: Any) -> list[str]:
    """Return the test's fixtures in order: those of wider scope, then the episode, then the rest."""
    if not hasattr(item, "_fixtureinfo"):
        raise SoftprobeError(f"{item.nodeid} takes no fixtures, so it cannot be run in an episode")
    definitions = item._fixtureinfo.name2fixturedefs
    if item.session._fixturemanager.getfixturedefs(FIXTURE, item)[-1].func.__module__ != __package__:
        raise SoftprobeError(f"another fixture named {FIXTURE} hides the one that begins the episode; rename it")
    wide = [name for name in item.fixturenames if name in definitions and definitions[name][-1].scope != "function"]
    return list(dict.fromkeys([*wide, FIXTURE, *item.fixturenames]))


def _cached(error: BaseException) -> Any:
    return (error, error.__traceback__) if pytest.version_tuple >= (8, 3) else error


def _fail(report: pytest.TestReport, cause: str) -> None:
    """Make a report a failure, whether the test passed, was skipped, or failed as expected."""
    if not cause:
        return
    if report.failed and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("softprobe-otel", cause)  # type: ignore[union-attr]
    else:
        report.longrepr = f"{report.longrepr}\n{cause}" if report.failed else cause
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)
