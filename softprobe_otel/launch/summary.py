"""The one screen that a launcher prints to stderr when the program has ended."""

from collections import Counter
from pathlib import Path

from softprobe_otel._util.text import counted, inert, short_path
from softprobe_otel.episodes.outcome import Outcome
from softprobe_otel.shared_state.closure import Dependency
from softprobe_otel.tape.files import PARTIAL_SUFFIX

_LISTED = 5
_NAMED = 20
_READINGS = {"CLOCK": "clock readings", "RANDOM": "random draws"}


def summarise(outcome: Outcome, tape: Path | None, status: int) -> str:
    """Return the summary of a run whose program ended with `status`."""
    recorded = [dependency for dependency in outcome.closure.dependencies if dependency.provider == "recorded"]
    readings = [name for kind, name in _READINGS.items() if any(d.category == kind for d in recorded)]
    recorded = [dependency for dependency in recorded if dependency.category not in _READINGS]
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(d.category for d in recorded).most_common())
    calls = counted(len(recorded), "call") + (f" ({kinds})" if kinds else "")
    calls += f", with {' and '.join(readings)}," if readings else ""
    if outcome.mode == "replay":
        failed = outcome.misses_fail or outcome.failures or (outcome.unused and status == 0)
        unused = outcome.entries - len(recorded)
        lines = [f"{'replay FAILED: served' if failed else 'replayed'} {calls} from {short_path(tape or Path())}"]
        lines[0] += f"; {counted(unused, 'entry', 'entries')} unused" if unused else ""
    elif outcome.mode == "record":
        lines = _recording(outcome, calls, status)
    else:
        lines = ["ran live, with no tape"]
    if outcome.out:
        kept = "; the run failed, so it replaces no tape" if outcome.out.name.endswith(PARTIAL_SUFFIX) else ""
        lines.append(f"wrote this run to {short_path(outcome.out)}{kept}")
    for provider, label in (("live", "ran live"), ("unsupported", "not taped, and refused on replay")):
        operations = Counter(d.operation for d in outcome.closure.dependencies if d.provider == provider)
        lines += _listed([f"{label}: {operation}" for operation in operations])
    if continued := {d.operation: None for d in outcome.closure.dependencies if _is_continued(d, outcome)}:
        lines.append(f"read more than the tape holds, so simulated or seeded: {', '.join(continued)}")
    if outcome.replaced and outcome.kept_at:
        more = f", and {len(outcome.replaced) - _NAMED:,} more" if len(outcome.replaced) > _NAMED else ""
        lines.append(f"replaced as secrets: {', '.join(outcome.replaced[:_NAMED])}{more}")
    lines += _listed(outcome.notes) + _listed([f"error: {failure}" for failure in outcome.failures])
    if outcome.misses:
        allowed = "" if outcome.misses_fail else ", allowed by --allow-misses"
        first = "; the first:" if len(outcome.misses) > 1 else ":"
        lines += [
            f"{counted(len(outcome.misses), 'miss', 'misses')}{allowed}{first}",
            *str(outcome.misses[0]).splitlines(),
        ]
    elif outcome.unused:
        lines.append(outcome.unused.detail)
    return inert("softprobe-otel: " + "\n  ".join(lines))


def _is_continued(dependency: Dependency, outcome: Outcome) -> bool:
    is_made_up = dependency.provider in ("simulated", "seeded")
    return outcome.mode == "replay" and dependency.category in _READINGS and is_made_up


def _recording(outcome: Outcome, calls: str, status: int) -> list[str]:
    if outcome.kept_at is None:
        return ["recording FAILED"]
    lines = [f"recorded {calls} to {short_path(outcome.kept_at)}"]
    if outcome.kept_at.name.endswith(PARTIAL_SUFFIX):
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        cause = "the recording is not whole" if outcome.failures else f"the program {ending}"
        cause = outcome.unsettled or cause
        name = outcome.kept_at.name.removesuffix(PARTIAL_SUFFIX)
        kept = "was left as it was" if outcome.kept_at.with_name(name).exists() else "was not made"
        lines.append(f"{cause}, so {name} {kept}; show and replay also read the {PARTIAL_SUFFIX} file")
    return lines


def _listed(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _LISTED + 1 else [*lines[:_LISTED], f"and {len(lines) - _LISTED:,} more like these"]
