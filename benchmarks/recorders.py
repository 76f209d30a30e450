"""The same HTTP calls under each recorder, in each of its settings that may be the fastest."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import cassetter
import vcr

import softprobe_otel as sp
from benchmarks.harness import Row, side_by_side

Work = Callable[[], object]
Recorder = Callable[[Path], contextlib.AbstractContextManager[object]]
Times = dict[tuple[str, ...], float]  # by client, mode, recorder and setting

MODES = ("record", "replay")


def recorders(client: str) -> Iterator[tuple[str, str, Recorder, dict[str, Recorder]]]:
    """Its name, its file, how it records, and the ways in which it replays."""
    yield "ours", "run.tape", sp.episode, {"": sp.episode}
    for kind in ("toml", "yaml"):
        use = functools.partial(cassetter.use_cassette, intercept=[client])
        replays = {
            matched[-1]: functools.partial(use, record_mode="none", match_on=matched)
            for matched in (["method", "uri"], ["method", "uri", "json_body"])
        }
        yield "cassetter", f"cassette.{kind}", functools.partial(use, record_mode="all"), replays
    use = functools.partial(vcr.use_cassette, serializer="json")
    yield "vcrpy", "cassette.json", use, {"": functools.partial(use, record_mode="none")}


def within(recorder: Recorder, file: Path, work: Work) -> None:
    with recorder(file):
        work()


def compare(clients: dict[str, tuple[Work, Work]], folder: Path) -> Times:
    """Seconds of CPU. Each client's work is given twice: over loopback, and over a null transport."""
    contestants: dict[tuple[str, ...], Work] = {}
    emptied = {}
    for client, (live, null) in clients.items():
        contestants |= {(client, "record"): live, (client, "replay"): null}
        for name, file_name, record, replays in recorders(client):
            file = folder / client / name / file_name.rpartition(".")[2] / file_name
            contestants[client, "record", name, file_name] = recording = functools.partial(within, record, file, live)
            emptied[recording] = file.parent
            for setting, replay in replays.items():
                contestants[client, "replay", name, file_name, setting] = functools.partial(within, replay, file, live)

    def prepare(work: Work) -> None:
        if work in emptied:
            shutil.rmtree(emptied[work], ignore_errors=True)
            emptied[work].mkdir(parents=True)

    def rivals(name: tuple[str, ...]) -> object:
        """Only the fastest peer's figure must be exact."""
        return (*name[:2], "peers") if {"cassetter", "vcrpy"} & {*name} else name

    return side_by_side(contestants, prepare=prepare, rounds=9, rivals=rivals)


def per_call(times: Times, calls: int, *name: str, whole: bool = False) -> float:
    """Microseconds in the fastest setting: the `whole` call, or what it adds to its floor."""
    best = min(taken for setting, taken in times.items() if setting[: len(name)] == name)
    return (best - (0 if whole else times[name[:2]])) / calls * 1e6


def beside_peers(title: str, times: Times, client: str, calls: int, most_ratio: float | None) -> Iterator[Row]:
    """With no target, whole calls are compared: a peer that skips the client's work can beat the floor."""
    whole = most_ratio is None
    for mode in MODES:
        ours = per_call(times, calls, client, mode, "ours", whole=whole)
        for peer in ("cassetter", "vcrpy"):
            theirs = per_call(times, calls, client, mode, peer, whole=whole)
            yield Row(
                f"{title}: {mode}, {'the whole call' if whole else 'per call'}", ours, "µs", peer, theirs, most_ratio
            )
