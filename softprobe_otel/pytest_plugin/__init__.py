"""The pytest plugin. Every pytest run loads this module, so the rest is imported only when a test or tape needs it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from softprobe_otel.pytest_plugin.layout import MARKER, is_marked, tape_folders

if TYPE_CHECKING:
    from softprobe_otel.episodes.episode import Episode
    from softprobe_otel.pytest_plugin.summary import Summary

_FOLDERS = pytest.StashKey[list[str]]()
_SUMMARY: pytest.StashKey[Summary] = pytest.StashKey()
_PACKAGES = ("softprobe_otel", "softprobe_instrumentors")
_KEYS, _RUNNER = "softprobe-keys", "softprobe-runner"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    """Add `--softprobe-mode`."""
    # pytest compiles a plugin's whole distribution anew to rewrite its asserts: seconds, wherever it cannot cache that.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).difference_update(_PACKAGES)
    parser.getgroup("softprobe", "softprobe-otel").addoption(
        "--softprobe-mode",
        choices=("record", "replay", "auto"),
        help="For tests marked softprobe. auto replays a tape that exists, and else records it. "
        "Default: auto, or replay when the CI variable is set.",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line("markers", f"{MARKER}(tape=None, **options): record the test on a tape, or replay it.")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    """Set the placeholder keys now, since a conftest.py may import the program and build its clients."""
    folders = early_config.stash[_FOLDERS] = [] if _launchers_episode() else tape_folders(early_config)
    if folders and early_config.known_args_namespace.softprobe_mode != "record":
        from softprobe_otel.pytest_plugin.keys import PlaceholderKeys

        early_config.pluginmanager.register(PlaceholderKeys(early_config, folders), _KEYS)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> Generator[None, object, object]:
    """Find orphaned tapes, and register the per-test hooks if any test is marked."""
    collected = list(items)
    result = yield  # in which other plugins add markers, and deselect
    config = session.config
    # It is loaded as Python starts, if any of our variables is set.
    unlaunched = sys.modules.get("softprobe_otel.bootstrap.unlaunched")
    if unlaunched and (variable := unlaunched.asked_replay()) and not config.option.collectonly:
        for item in itertools.filterfalse(is_marked, items):
            pytest.exit(f"softprobe-otel: {item.nodeid} has no marker. {unlaunched.refusal(variable)}", returncode=2)
    if folders := config.stash.get(_FOLDERS, None):
        from softprobe_otel.pytest_plugin.orphans import orphaned_tapes

        _summary(config).add("orphaned", *orphaned_tapes(session, collected, folders))
    if episode := _launchers_episode():
        _check_secrets_of_markers(items, episode)
    if any(map(is_marked, items)) and not _launchers_episode() and not config.pluginmanager.has_plugin(_RUNNER):
        from softprobe_otel.pytest_plugin.runner import Runner

        keys = config.pluginmanager.get_plugin(_KEYS)
        config.pluginmanager.register(Runner(config, items, _summary(config), keys.variables if keys else {}), _RUNNER)
    return result


@pytest.fixture
def softprobe(request: pytest.FixtureRequest) -> Episode:
    """Return the test's episode, with `tape`, `mode`, `episode_id` and `input`. Asking for it marks the test."""
    if episode := _launchers_episode():
        return episode
    runner = request.config.pluginmanager.get_plugin(_RUNNER)
    if runner is None or runner.test is None:
        pytest.fail(f"mark this test with @pytest.mark.{MARKER}: it is too late to begin its episode", pytrace=False)
    return runner.begin(request)  # type: ignore[no-any-return]


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Send an xdist worker's summary to the controller."""
    if _SUMMARY in session.config.stash and (output := getattr(session.config, "workeroutput", None)) is not None:
        output[MARKER] = _summary(session.config).lines


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Merge the summary of an xdist worker."""
    for topic, lines in getattr(node, "workeroutput", {}).get(MARKER, {}).items():
        _summary(node.config).add(topic, *lines)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Print the plugin's section of the summary."""
    if _SUMMARY in config.stash and (lines := _summary(config).text(everything=config.get_verbosity() > 0)):
        terminalreporter.section("softprobe-otel")
        for line in lines:
            terminalreporter.line(line)


def _summary(config: pytest.Config) -> Summary:
    from softprobe_otel.pytest_plugin.summary import Summary

    return config.stash.setdefault(_SUMMARY, Summary())


def _check_secrets_of_markers(items: list[pytest.Item], episode: Episode) -> None:
    """Refuse to record a test under a launcher that was not told of the secrets which the test's marker names."""
    known = episode.plan.options.get("redact", ())
    for item in items if episode.recorder else ():
        for marker in item.iter_markers(MARKER):
            fields = marker.kwargs.get("redact") or ()
            for field in [fields] if isinstance(fields, str) else fields:
                if field not in known and field not in episode.tape.setup.redact:
                    problem = f"under a launcher, the marker of {item.nodeid} has no effect; add --redact '{field}'"
                    episode.fail(problem)
                    raise pytest.UsageError(f"softprobe-otel: {problem}")


def _launchers_episode() -> Episode | None:
    """Return the launcher's episode, if there is one. The whole session is then on its tape."""
    running: list[Episode] = getattr(sys.modules.get("softprobe_otel.episodes.context"), "running", [])
    return next(
        (one for one in running if one.holds_process and one.mode != "trace" and not one.plan.evaluations_only), None
    )
