"""A pytest plugin that keeps tests from being skipped unnoticed: the `kernel` mark and `--require-tools`."""

import pytest

from support import kernel


def pytest_addoption(parser):
    parser.addoption(
        "--require-tools",
        action="store_true",
        help="fail a test that calls pytest.skip() or pytest.importorskip(), as it does when a tool is not installed",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "kernel(*features): skipped if the kernel lacks one, and never otherwise")


def _features(item):
    return [feature for mark in item.iter_markers("kernel") for feature in mark.args]


def pytest_collection_modifyitems(items):
    for item in items:
        for feature in _features(item):
            if not kernel.offers(feature):
                item.add_marker(pytest.mark.skip(reason=f"this kernel does not offer {feature}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        is_by_mark = call.excinfo.traceback[-1].path.parts[-2:] == ("_pytest", "skipping.py")
        if _features(item) and all(map(kernel.offers, _features(item))):
            _fail(report, f"the kernel offers {' and '.join(_features(item))}")
        elif item.config.option.require_tools and not is_by_mark:
            _fail(report, "--require-tools is given")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and collector.config.option.require_tools:
        _fail(report, "--require-tools is given")
    return report


def _fail(report, why):
    report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}; but no skip is allowed, since {why}"
