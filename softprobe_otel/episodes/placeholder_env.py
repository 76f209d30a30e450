"""Gives absent secret variables their placeholders during a replay, so that clients start with no key."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from softprobe_otel._util.locks import ForkSafeLock, LockRank
from softprobe_otel.redaction import stand_ins
from softprobe_otel.redaction.exporter_variables import is_exporter_variable
from softprobe_otel.redaction.placeholders import PLACEHOLDER
from softprobe_otel.redaction.secret_names import may_be_secret_variable
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Setup

# A tape may come from a stranger. It can set nothing that steers an interpreter, a loader or a shell.
_STEERING = re.compile(
    r"PYTHON|LD_|DYLD_|OTEL_|SSL|GIT_|NODE_|PERL|RUBY|BASH|XDG_|(SHELL|ENV|IFS|TMP|TEMP|VISUAL)$"
    r"|.*(_PROXY|PATH|HOME|DIR|ASKPASS|_BUNDLE|PAGER|EDITOR|_OPTIONS)$"
)

_lock = ForkSafeLock(LockRank.PLACEHOLDER_VARIABLES)
_users: Counter[str] = Counter()
_lent: dict[str, str] = {}


def placeholder_variables(setup: Setup) -> dict[str, str]:
    """Return the tape's secret variables that a replay may set, each with its placeholder."""
    named = Fields(setup.redact).has_variable
    shapes = stand_ins.shapes_of(setup)
    return {
        name: stand_ins.stand_in(value, shapes[value]) if not shapes.get(value, "bytes").startswith("bytes") else value
        for name, value in setup.environment.items()
        if re.fullmatch(r"[\w.-]+", name)
        and PLACEHOLDER.fullmatch(value)
        and not is_exporter_variable(name)
        and (may_be_secret_variable(name) or (named(name) and not _STEERING.match(name.upper())))
    }


@contextlib.contextmanager
def placeholder_env(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the variables that are absent or empty. Each is taken back when the last episode that needs it ends."""
    with _lock:
        _users.update(variables.keys())
        for name, value in variables.items():
            if not os.environ.get(name):
                _lent[name] = os.environ.get(name, "-")
                os.environ[name] = value
    try:
        yield
    finally:
        with _lock:
            _users.subtract(variables.keys())
            for name in [name for name in _lent if not _users[name]]:
                was_empty = _lent.pop(name) == ""
                if stand_ins.is_made_up(os.environ.get(name, "")):
                    del os.environ[name]
                    os.environ.update({name: ""} if was_empty else {})


@contextlib.contextmanager
def placeholders_withdrawn() -> Iterator[None]:
    """Unset the placeholder variables for a block, so that a loader such as dotenv can set real values."""
    withdrawn = {name: os.environ.pop(name) for name, value in os.environ.copy().items() if stand_ins.is_made_up(value)}
    try:
        yield
    finally:
        os.environ.update({name: value for name, value in withdrawn.items() if not os.environ.get(name)})
