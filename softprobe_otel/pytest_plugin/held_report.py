"""Holds back a passed test's report until its teardown is over, since only then can its replay be judged."""

from __future__ import annotations

from typing import Any

import pytest


class HeldReport:
    """Stands in for the hooks of one test, through which pytest logs its reports."""

    def __init__(self, item: pytest.Item) -> None:
        self.report: pytest.TestReport | None = None
        self._hooks, self._session, self._path = item.ihook, item.session, item.path
        self._is_due = False
        real = item.session.gethookproxy
        vars(self._session)["gethookproxy"] = lambda path: self if path == self._path else real(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Hold back the passed report. Log any other, after the one that is held."""
        if report is self.report:
            self._is_due = True
        else:
            self._log_held()
            self._hooks.pytest_runtest_logreport(report=report)

    def _log_held(self) -> None:
        if self._is_due:
            self._is_due, report, self.report = False, self.report, None
            self._hooks.pytest_runtest_logreport(report=report)

    def close(self) -> None:
        """Restore the hooks, and log the report if it is still held."""
        vars(self._session).pop("gethookproxy", None)
        self._log_held()
