import contextvars
import multiprocessing
import os
import shutil
import subprocess
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import softprobe_otel as sp
from support.disks import fill, state_of
from support.manual import examples_of
from support.programs import tape_bytes

FILES = {"README": "seeded text", "src/app.py": "print(1)", "src/gone.py": ""}


@pytest.fixture
def seed(tmp_path):
    return fill(tmp_path / "seed", FILES)


@pytest.fixture
def workspace(seed, tmp_path):
    return sp.create_workspace(seed_root=seed, episode_root=tmp_path / "episode")


def mess_up(root):
    (root / "README").write_text("SEEDED TEXT")
    shutil.rmtree(root / "src")
    (root / "src").write_text("now a file")
    fill(root / "new/deep", {"file": "new"})


def test_checkpoints_and_reset(workspace, seed):
    first = workspace.checkpoint()
    mess_up(workspace.root)
    messy, second = state_of(workspace.root), workspace.checkpoint()
    for checkpoint, state in ((first, state_of(seed)), (second, messy), (first, state_of(seed)), (second, messy)):
        workspace.restore(checkpoint)
        assert state_of(workspace.root) == state
    sp.reset_environment(workspace)
    assert state_of(workspace.root) == state_of(seed) == state_of(fill(seed.with_name("again"), FILES))


def test_reset_rewrites_only_what_changed(workspace):
    untouched = (workspace.root / "src/app.py").stat().st_ctime_ns
    (workspace.root / "README").chmod(0o700)
    sp.reset_environment(workspace)
    assert (workspace.root / "src/app.py").stat().st_ctime_ns == untouched
    assert (workspace.root / "README").stat().st_mode == (workspace.seed_root / "README").stat().st_mode


def test_the_digest_follows_content_alone(workspace, tmp_path):
    def digest(files):
        return sp.create_workspace(seed_root=fill(tmp_path / str(len(os.listdir(tmp_path))), files)).seed_digest

    assert digest(FILES) == workspace.seed_digest != digest(FILES | {"README": "other"})
    assert workspace.seed_digest.startswith("sha256:")


def test_links_in_the_seed_lead_into_the_copy(seed, tmp_path):
    os.symlink(seed / "README", seed / "absolute")
    os.symlink("../../seed/README", seed / "src/roundabout")
    os.link(seed / "README", seed / "hard")
    before = state_of(seed)
    workspace = sp.create_workspace(seed_root=seed, episode_root=tmp_path / "episode")
    for name in ("absolute", "src/roundabout", "hard"):
        (workspace.root / name).write_text("changed")
    assert state_of(seed) == before


def test_an_episode_cannot_write_to_the_seed(workspace, seed, tape):
    root, before = workspace.root, state_of(seed)
    ways = [
        lambda: (root / "../../seed/README").write_text("x"),
        lambda: (root / "door").symlink_to(seed) or (root / "door/README").write_text("x"),
        lambda: os.link(seed / "README", root / "hard"),
        lambda: os.rename(root / "README", seed / "moved"),
        lambda: sp.wrap_fs(operation="write", path=seed, fn=lambda: (seed / "README").write_text("x")),
    ]
    with sp.episode(tape):
        for way in ways:
            with pytest.raises(PermissionError):
                way()
    assert state_of(seed) == before


def test_reset_deletes_nothing_outside_its_root(workspace, tmp_path):
    precious = fill(tmp_path / "precious", {"app.py": "mine", "extra": "mine"})
    (tmp_path / "episode/beside").write_text("mine")
    shutil.rmtree(workspace.root / "src")
    (workspace.root / "src").symlink_to(precious)
    (workspace.root / "README").unlink()
    os.link(precious / "extra", workspace.root / "README")
    sp.reset_environment(workspace)
    workspace.root.rename(tmp_path / "episode/aside")
    workspace.root.symlink_to(precious)
    with pytest.raises(sp.UsageError, match="no longer the folder"):
        sp.reset_environment(workspace)
    assert state_of(precious) == {"app.py": b"mine", "extra": b"mine"}
    assert (tmp_path / "episode/beside").exists()


def test_bad_input(workspace, seed, tmp_path):
    other = sp.create_workspace(seed_root=seed, episode_root=tmp_path / "episode")
    assert other.root != workspace.root
    (workspace.root / "README").write_text("work")
    (seed / "README").write_text("edited meanwhile")
    os.symlink("..", fill(tmp_path / "leaky", {}) / "up")
    for call, message in (
        (lambda: sp.create_workspace(seed_root=tmp_path / "absent"), "not a folder"),
        (lambda: sp.create_workspace(seed_root=seed, episode_root=seed / "inner"), "inside its seed"),
        (lambda: sp.create_workspace(seed_root=tmp_path / "leaky"), "could be written to"),
        (lambda: workspace.restore(other.checkpoint()), "checkpoint of the workspace"),
        (lambda: sp.reset_environment(seed), "what create_workspace gave"),
        (lambda: sp.reset_environment(workspace), "has changed since"),
    ):
        with pytest.raises(sp.UsageError, match=message):
            call()
    assert (workspace.root / "README").read_text() == "work"


def agent(root):
    (root / "notes").write_text((root / "README").read_text().upper())
    subprocess.run("rm src/gone.py; mv src lib; echo $$ > lib/pid", shell=True, cwd=root, check=True)
    sp.wrap_fs(operation="write", path=root / "tool", fn=lambda: (root / "tool").write_text(os.urandom(4).hex()))
    return state_of(root)


@pytest.mark.parametrize("inside", [False, True])
def test_a_replay_in_another_workspace_ends_as_the_recording_did(seed, tape, tmp_path, folder, inside):
    folder("elsewhere")
    states = []
    for mode in ("record", "replay"):
        made = None if inside else sp.create_workspace(seed_root=seed, episode_root=tmp_path / mode)
        with sp.episode(tape, mode=mode) as episode:
            made = made or sp.create_workspace(seed_root=seed, episode_root=tmp_path / mode)
            states += [agent(made.root)]
        states += [state_of(made.root)]
    assert all(state == states[0] for state in states)
    assert b"seeded text" not in tape_bytes(tape)
    assert "seeded" in {dependency.provider for dependency in sp.build_closure_report(episode).dependencies}


def test_the_option_runs_in_a_private_copy(seed, tape, tmp_path, folder):
    start, before = folder("elsewhere"), state_of(seed)
    with sp.episode(tape, workspace=seed):
        recorded = agent(Path.cwd())
    with sp.episode(tape, workspace=seed, keep_files=tmp_path / "kept"):
        assert agent(Path.cwd()) == recorded
    assert (Path.cwd(), state_of(start), state_of(seed)) == (start, {}, before)
    assert (tmp_path / "kept/lib/pid").read_bytes() == recorded["lib/pid"]
    (seed / "README").write_text("another seed")
    for options, message in (({}, "give the same seed"), ({"workspace": seed}, "not as it was")):
        with pytest.raises(sp.UsageError, match=message), sp.episode(tape, **options):
            pass


def test_a_secret_that_is_committed_in_a_workspace_stays_off_the_tape(seed, tape, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-key-123456")
    with sp.episode(tape, workspace=seed):
        subprocess.run("git init -q; echo $SHOP_API_KEY > saved; git add saved README", shell=True, check=True)
    recorded = sp.load_tape(tape)
    attached = recorded.entries[-1].response.attachments
    objects = [zlib.decompress(recorded.store.read(attached[name])) for name in attached if "/objects/" in name]
    assert objects == [b"blob 11\0seeded text"]


def test_the_docs_examples_run(folder):
    folder("project", {"fixtures/repo/README": ""})
    with examples_of("workspaces.md", "python") as examples:
        for example in examples:
            exec(example, {})


class Agent:
    def __init__(self):
        self.messages = []

    def export_state(self):
        return self.messages

    def import_state(self, state):
        self.messages = state


draw = sp.tool("draw")(lambda: os.urandom(4).hex())


def test_a_fork_needs_a_subject(tape):
    with sp.episode(tape), pytest.raises(sp.UnsupportedForkError, match="subject="):
        sp.get_episode_context().fork()
    with pytest.raises(sp.UsageError, match="import_state"):
        sp.episode(tape, subject=object())


def test_a_fork_restores_the_agent_the_files_and_the_place_on_the_tape(workspace, tape, folder):
    def step():
        subject.messages.append((draw(), (workspace.root / "README").read_text(), Path("outside").read_text()))
        (workspace.root / "README").write_text(subject.messages[-1][0])
        Path("outside").write_text(subject.messages[-1][0])

    folder("project", {"outside": "start"})
    with sp.episode(tape, subject=(subject := Agent())):
        step(), step(), step()
    recorded = subject.messages
    sp.reset_environment(workspace)
    with sp.episode(tape, subject=(subject := Agent()), strict=True) as episode:
        step()
        fork = episode.fork()
        for _ in range(2):
            step(), step()
            assert subject.messages == recorded
            fork.restore()
            assert subject.messages == recorded[:1]


def test_branches_that_were_recorded_each_get_their_own_answers(tape):
    def explore():
        with sp.episode(tape, subject=Agent()) as episode:
            with episode.fork():
                first = draw()
            return first, draw()

    recorded = explore()
    assert explore() == recorded
    assert recorded[0] != recorded[1]


def test_a_workspace_as_the_option_is_worked_in_and_left_there(seed, tape, tmp_path):
    def action():
        Path("README").write_text(Path("README").read_text() + ", edited")
        subprocess.run("echo $$ > made", shell=True, check=True)
        (seed / "by-the-seeds-path").touch()
        return Path.cwd()

    start, before, states = Path.cwd(), state_of(seed), []
    workspaces = [sp.create_workspace(seed_root=seed, episode_root=tmp_path / "episodes") for _ in range(2)]
    for mode, workspace in zip(("record", "replay"), workspaces, strict=True):
        with sp.episode(tape, mode=mode, workspace=workspace, keep_files=tmp_path / mode):
            assert action() == workspace.root
        states.append(state_of(workspace.root))
        assert (tmp_path / mode / "README").read_text() == "seeded text, edited"
    assert states[0] == states[1] != before
    assert (Path.cwd(), state_of(seed)) == (start, before)
    with sp.episode(tape, mode="replay", workspace=seed):
        action()


def test_a_workspace_must_start_the_replay_as_it_started_the_recording(workspace, tape):
    def run(mode):
        with sp.episode(tape, mode=mode, workspace=workspace):
            Path("README").write_text(Path("README").read_text() + Path("task").read_text())

    def prepare(task):
        sp.reset_environment(workspace)
        (workspace.root / "task").write_text(task)
        (workspace.root / "src/app.py").write_text(FILES["src/app.py"])

    (workspace.root / "task").write_text("one")
    run("record")
    with pytest.raises(sp.UsageError, match="not as they were when the recording began"):
        run("replay")
    prepare("two")
    with pytest.raises(sp.UsageError, match="not as they were when the recording began"):
        run("replay")
    prepare("one")
    run("replay")
    assert (workspace.root / "README").read_text() == "seeded textone"


@pytest.mark.parametrize("first_has_it", [True, False])
def test_no_other_episode_runs_beside_the_option(first_has_it, seed):
    def begin(has_it):
        with sp.episode(sp.empty_tape(), workspace=seed if has_it else None):
            pass

    start = Path.cwd()
    with sp.episode(sp.empty_tape(), workspace=seed if first_has_it else None):
        here = Path.cwd()
        with pytest.raises(sp.UsageError, match="no other episode can run beside it"):
            contextvars.Context().run(begin, not first_has_it)
        begin(not first_has_it)  # one inside the other is not beside it
        assert Path.cwd() == here
    assert Path.cwd() == start


@pytest.mark.slow
def test_a_spawned_worker_shares_a_workspace_that_is_younger_than_it(seed, tape, tmp_path):
    for mode in ("record", "replay"):
        with sp.episode(tape, mode=mode), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(int).result()
            root = (_kept := sp.create_workspace(seed_root=seed, episode_root=tmp_path / "episodes")).root
            pool.submit(shutil.copy, root / "README", root / "copy").result()
            assert (root / "copy").read_text() == "seeded text"
