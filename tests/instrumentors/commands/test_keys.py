import os
import platform
import subprocess
import sys
from subprocess import PIPE, Popen, check_output, run

import pytest
from hypothesis import given, strategies as st

import softprobe_otel as sp
from softprobe_instrumentors.subprocess.script import OutputReader, positions_after
from support.programs import tape_bytes

SECRET = "Zq8v3LmW0pXk27Rt"


def fields(miss):
    return [difference.field for difference in miss.nearest[0].differences]


def test_other_arguments_are_a_miss(stage):
    stage.record(lambda: run(stage.sh("echo a"), check=True))
    assert stage.miss(lambda: run(stage.sh("echo b"), check=True)).reason == "never recorded"
    assert stage.miss(lambda: [run(stage.sh("echo a"), check=True) for _ in "12"]).reason == "already used"


def test_the_folder_counts_but_not_the_checkout(stage, tmp_path, monkeypatch):
    os.mkdir("sub")
    recorded = stage.record(lambda: check_output(stage.sh("echo $$"), cwd="sub"))
    (tmp_path / "other one").mkdir()
    monkeypatch.chdir(tmp_path / "other one")
    assert stage.replay(lambda: check_output(stage.sh("echo $$"), cwd=os.path.abspath("sub"))) == recorded
    assert fields(stage.miss(lambda: check_output(stage.sh("echo $$")))) == ["json:cwd"]


def test_arguments_that_are_not_text(stage):
    assert stage.both(lambda: check_output([b"printf", b"%s", b"\xff", stage.tape.parent])).startswith(b"\xff/")
    stage.miss(lambda: check_output([b"printf", b"%s", b"\xfe", stage.tape.parent]))


def with_env(stage, **more):
    return check_output(stage.sh("echo $MODE $$"), env={**os.environ, **more})


def test_variables_that_the_program_sets_count_and_the_machines_do_not(stage, monkeypatch):
    monkeypatch.setenv("AMBIENT", "laptop")
    recorded = stage.record(lambda: with_env(stage, MODE="a", PATH="/extra:" + os.environ["PATH"]))
    assert b"laptop" not in tape_bytes(stage.tape)
    monkeypatch.setenv("AMBIENT", "server")
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/more")
    path = "/extra:" + os.environ["PATH"]
    assert stage.replay(lambda: with_env(stage, MODE="a", PATH=path)) == recorded
    assert fields(stage.miss(lambda: with_env(stage, MODE="b", PATH=path))) == ["json:env.MODE"]
    assert fields(stage.miss(lambda: with_env(stage, MODE="a"))) == ["json:env.PATH"]
    assert fields(stage.miss(lambda: with_env(stage, MODE="a", PATH=path, NEW="1"))) == ["json:env.NEW"]


@pytest.mark.parametrize(("first", "second"), [("cat", "less"), ("less", "cat")])
def test_a_variable_that_one_machine_has_already(stage, monkeypatch, first, second):
    monkeypatch.setenv("PAGER", first)
    recorded = stage.record(lambda: with_env(stage, PAGER="cat"))
    monkeypatch.setenv("PAGER", second)
    assert stage.replay(lambda: with_env(stage, PAGER="cat")) == recorded


def test_variables_set_through_os_environ_count(stage, monkeypatch):
    def action(mode):
        with monkeypatch.context() as patch:
            patch.setenv("MODE", mode)
            return check_output(stage.sh("echo $MODE"))

    assert stage.both(lambda: action("a")) == b"a\n"
    assert fields(stage.miss(lambda: action("b"))) == ["json:env.MODE"]


@pytest.mark.parametrize("kept", [lambda name: name != "STAGE", lambda name: name == "PATH"])
def test_a_variable_that_only_the_replay_takes_away(stage, monkeypatch, kept):
    def action(keeps):
        env = {name: value for name, value in os.environ.items() if keeps(name)}
        return subprocess.check_output(stage.sh("echo $STAGE"), env=env)

    monkeypatch.setenv("STAGE", "production")
    assert stage.both(lambda: action(bool)) == b"production\n"
    assert "STAGE" in stage.miss(lambda: action(kept)).detail


def test_a_variable_that_the_recording_withheld(stage, monkeypatch):
    monkeypatch.setenv("MODE", "a")
    stage.record(
        lambda: check_output(stage.sh("echo $MODE $$"), env={n: v for n, v in os.environ.items() if n != "MODE"})
    )
    stage.miss(lambda: with_env(stage))


def test_an_empty_environment_is_not_the_inherited_one(stage):
    stage.record(lambda: check_output(["/bin/sh", "-c", "echo $HOME"]))
    assert "json:env" in fields(stage.miss(lambda: check_output(["/bin/sh", "-c", "echo $HOME"], env={})))


def test_settings_from_dotenv_are_the_machines(stage, monkeypatch):
    import io

    import dotenv

    def action():
        dotenv.load_dotenv(stream=io.StringIO("MODEL=a"))
        return check_output(stage.sh("echo $$"))

    monkeypatch.setenv("MODEL", "")
    monkeypatch.delenv("MODEL")
    recorded = stage.record(action)
    monkeypatch.setenv("MODEL", "b")
    assert stage.replay(action) == recorded


def test_the_command_sees_the_environment_that_it_would_without_us(program):
    app = program("""
        import subprocess
        print(sorted(subprocess.check_output(["env"], text=True).splitlines()))
    """)
    from support import programs

    assert app.record().stdout == programs.run(sys.executable, app.script, cwd=app.folder / "record").stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["--password", "{}"],
        ["--api-key={}"],
        ["--token", "{}"],
        ["-H", "Authorization: Bearer {}"],
        ["-H", "X-Api-Key: {}"],
        ["https://me:{}@example.test/repo.git"],
        ["-e", "DB_PASSWORD={}"],
        ["curl", "-s", "-u", "me:{}"],
        ["mysql", "-u", "root", "-p{}"],
        ["docker", "login", "-u", "me", "-p", "{}"],
        ["sshpass", "-p", "{}"],
        ["GH_TOKEN={} gh pr list"],
        ["curl -H 'Authorization: token {}' x; deploy --client-secret \"{}\""],
    ],
)
def test_a_secret_in_the_arguments(stage, arguments):
    def action(secret):
        return check_output(["echo", *(argument.replace("{}", secret) for argument in arguments)], text=True)

    assert SECRET in stage.record(lambda: action(SECRET))
    assert SECRET.encode() not in tape_bytes(stage.tape)
    assert "__secret_" in stage.replay(lambda: action(SECRET))


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "connect(password=None, api_key=settings.key)"],
        ["--key", "name"],
        ["--no-password", "shop"],
        ["-m", "password: check its length"],
    ],
)
def test_ordinary_arguments_are_kept(stage, arguments):
    stage.record(lambda: check_output(["echo", *arguments]))
    assert b"__secret_" not in tape_bytes(stage.tape)


def test_a_key_that_may_name_an_object_is_hidden_and_still_counts(stage):
    stage.record(lambda: run(["true", "--key", "reports/2031-01.csv"], check=True))
    assert b"2031-01" not in tape_bytes(stage.tape)
    stage.miss(lambda: run(["true", "--key", "reports/2031-02.csv"], check=True))


def test_a_short_password_in_arguments_or_variables(stage):
    stage.both(lambda: run(["true", "--password", "hunter"], env={"PGPASSWORD": "opensesame"}, check=True).returncode)
    assert not [word for word in (b"hunter", b"opensesame") if word in tape_bytes(stage.tape)]


def test_a_key_in_variables_input_and_output_is_not_needed_again(stage, monkeypatch):
    def action():
        key = os.environ["SERVICE_API_KEY"]
        line = 'printf "%s> " "$KEY"; read x; printf "%s> " "$x"; read x; echo $x >&2'
        env = {"KEY": key, "PATH": os.environ["PATH"]}
        with Popen(stage.sh(line), stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, bufsize=0) as child:
            heard = b""
            for _ in "12":
                while not heard.endswith(b"> "):
                    heard += child.stdout.read(1)
                heard += b"|"
                for letter in f"use {key}\n":
                    child.stdin.write(letter.encode())
            return (heard + child.stderr.read()).decode().replace(key, "K")

    monkeypatch.setenv("SERVICE_API_KEY", SECRET)
    recorded = stage.record(action)
    monkeypatch.delenv("SERVICE_API_KEY")
    assert stage.replay(action) == recorded == "K> |use K> |use K\n"
    assert SECRET.encode() not in tape_bytes(stage.tape)


@pytest.mark.parametrize("data", ['{"api_key": "%s"}', "host=x\npassword=%s\n"])
def test_a_secret_that_only_the_input_names(stage, data):
    stage.both(lambda: run(stage.sh("cat"), input=data % SECRET, text=True, capture_output=True, check=True).returncode)
    assert SECRET.encode() not in tape_bytes(stage.tape)


def test_a_password_on_stdin(stage):
    def action():
        with Popen([*stage.sh("cat >/dev/null"), "--password-stdin"], stdin=PIPE) as child:
            child.communicate(b"opensesame\n")

    stage.both(action)
    assert b"opensesame" not in tape_bytes(stage.tape)


def test_a_dotenv_file_that_a_command_prints(stage):
    with open(".env", "w") as file:
        file.write(f"MODEL=small\nexport STRIPE_SECRET='{SECRET}'\n")
    stage.record(lambda: check_output(["cat", ".env"]))
    assert SECRET.encode() not in tape_bytes(stage.tape)
    assert stage.replay(lambda: check_output(["cat", ".env"])).startswith(b"MODEL=small\nexport STRIPE_SECRET='__")


def test_the_standard_librarys_probes_pass_through(stage):
    import ctypes.util

    def action():
        return platform._Processor.from_subprocess(), ctypes.util.find_library("m")

    assert stage.both(action) == action()
    assert stage.entries() == []


def test_a_command_beneath_a_tool_belongs_to_the_tool(stage):
    stage.both(sp.tool("shell")(lambda: check_output(stage.sh("echo $$"))))
    assert stage.entries() == []


def test_a_live_rule_runs_the_command(stage):
    def action():
        return check_output(["sh", "-c", "echo $$"]), check_output(["od", "-N8", "/dev/urandom"])

    recorded = stage.record(action)
    with stage.replaying(live=["process:od"]) as episode:
        replayed = action()
    assert (replayed[0], replayed[1] != recorded[1]) == (recorded[0], True)
    assert sp.build_closure_report(episode).run_level == "live"


def test_a_muted_command_is_not_taped_and_succeeds_in_silence(stage):
    def action():
        with Popen(stage.sh("cat; exit 1"), stdin=PIPE, stdout=PIPE) as child:
            return child.communicate(b"hello")[0], child.returncode

    assert stage.record(action, mute=["process:sh"]) == (b"hello", 1)
    assert stage.entries() == []
    assert stage.replay(action, mute=["process:sh"]) == (b"", 0)


@pytest.mark.parametrize(
    "head",
    [
        '{"returncode": "0; touch ran"}',
        '{"returncode": 4096}',
        '{"steps": [{"kind": "run"}]}',
        '{"steps": [{"kind": "stdout", "to": [-1, 0]}]}',
        '{"argv": ["touch", "ran"]}',
    ],
)
def test_a_tape_cannot_make_a_replay_run_anything(stage, head):
    import msgspec

    stage.record(lambda: subprocess.call(stage.sh("true")))
    tape = sp.load_tape(stage.tape)
    next(entry for entry in tape.entries if entry.category == "CHILD_PROCESS").response.head = msgspec.Raw(head)
    with pytest.raises(sp.TapeError, match="is not a command"), sp.episode(tape, mode="replay"):
        subprocess.call(stage.sh("true"))
    assert (stage.runs(), os.listdir()) == (1, [])


@given(st.lists(st.text("a\n", max_size=6).map(str.encode)), st.integers(1, 9))
def test_a_reel_gives_back_the_pieces(pieces, size):
    whole = b"".join(pieces)
    reader = OutputReader(iter([whole[at : at + size] for at in range(0, len(whole), size)]))
    assert [b"".join(reader.until(place)) for place in positions_after(pieces)] == pieces
