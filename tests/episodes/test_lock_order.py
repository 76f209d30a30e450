"""Locks are taken in the stated order, observers run outside them, and busy thread pools finish."""

import json
import sys
import textwrap

import pytest

from support.programs import run

POOL = """
    import pathlib, sqlite3, sys, tempfile, time, uuid
    from concurrent.futures import ThreadPoolExecutor
    import softprobe_otel as sp

    @sp.tool("stamp")
    def stamp(number):
        return number

    def job(number):
        uuid.uuid4(), time.time()
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "note.txt").write_text("text")
        pathlib.Path(f"{number}.txt").write_text("text")
        return stamp(number)

    def in_pool(work, jobs):
        sys.setswitchinterval(1e-5)
        with sqlite3.connect("memory.db"), ThreadPoolExecutor(6) as pool:
            return sum(pool.map(work, range(jobs)))
"""

# It wraps each lock that the package makes, so it has to run before the package is imported.
CHECKER = """
    import sys, threading

    faults, taken, heard, held = set(), set(), set(), threading.local()

    def holding():
        return vars(held).setdefault("locks", [])

    class Checked:
        def __init__(self, lock, maker):
            self.lock, self.rank = lock, getattr(maker.f_locals.get("self"), "rank", None)
            self.name = self.rank.name if self.rank else maker.f_globals["__name__"]

        def acquire(self):
            taken.add(self.name)
            for outer in [] if self in holding() else holding():
                if not (outer.rank and self.rank and outer.rank < self.rank):
                    faults.add(f"{self.name} was taken under {outer.name}")
            self.lock.acquire()
            holding().append(self)

        def release(self, *_):
            holding().remove(self)
            self.lock.release()

        def _is_owned(self):
            return self.lock._is_owned()

        __enter__, __exit__ = acquire, release

    def checking(make):
        def made():
            maker = sys._getframe(1)
            return Checked(make(), maker) if maker.f_globals["__name__"].startswith("softprobe_") else make()
        return made

    threading.RLock = checking(threading.RLock)
"""

EVERY_KIND = """
    import json, subprocess
    from softprobe_otel.episodes.observer import Observer

    def hear(event, kind):
        heard.add(f"{event} {kind}")
        faults.update(f"{event} {kind} under {lock.name}" for lock in holding() if lock.name != "COMMAND")

    class Probe(Observer):
        def began(self, live):
            hear("began", live.call.category.value)

        def finishing(self, live, answer):
            hear("finishing", live.call.category.value)

        def served(self, call, served):
            hear("served", call.category.value)

        def missed(self, diagnostic):
            hear("missed", diagnostic.category)

    def mixed(number):
        sys.stdin.readline(), time.time()
        subprocess.run(["echo", str(number)], capture_output=True, check=True)
        return job(number)

    tape, options = sys.argv[1], json.loads(sys.argv[2])
    with sp.episode(tape, **options):
        sp.get_episode_context().gate.observers.append(Probe())
        total = in_pool(mixed, 12)
        if options["mode"] == "replay":
            try:
                open("never-recorded.txt")
            except sp.ReplayMissError:
                pass
    print(json.dumps({"total": total, "faults": sorted(faults), "taken": sorted(taken), "heard": sorted(heard)}))
"""


@pytest.mark.slow
def test_locks_are_taken_in_order_and_are_free_when_observers_run(tmp_path, tape):
    script = tmp_path / "app" / "app.py"
    script.parent.mkdir()
    script.write_text(textwrap.dedent(CHECKER + POOL + EVERY_KIND))

    def checked(folder, **options):
        lines = "a line\n" * 12
        result = run(sys.executable, script, tape, json.dumps(options), cwd=tmp_path / folder, input=lines, timeout=40)
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout)
        assert (found["faults"], found["total"]) == ([], 66)
        return {*found["taken"], *found["heard"]}

    kinds = ("FILESYSTEM", "TOOL_CALL", "USER_TURN", "CHILD_PROCESS")
    recorded = checked("record", mode="record")
    assert recorded >= {"FILE_STATE", "OWN_ENTRIES", "COMMAND", *(f"finishing {kind}" for kind in kinds)}
    replayed = checked("replay", mode="replay", allow_misses=True)
    assert replayed >= {"REPLAYED_READINGS", "missed FILESYSTEM", *(f"served {kind}" for kind in kinds)}
    rerouted = checked("live", mode="replay", allow_misses=True, live=["tool:stamp"], out=str(tmp_path / "out.tape"))
    assert rerouted >= {"WRITE_HISTORY", "EDITED_FILES", "OWN_ENTRIES", "finishing TOOL_CALL"}


@pytest.mark.slow
def test_a_pool_with_temporary_files_uuids_a_tool_and_a_database_is_recorded_to_its_end(program):
    app = program(
        POOL
        + """
    import faulthandler
    faulthandler.dump_traceback_later(40, exit=True)
    print(in_pool(job, 200))
    """
    )
    recorded = app.record()
    assert (recorded.returncode, recorded.stdout) == (0, "19900\n"), recorded.stderr
