import os
import pty
import select
import subprocess
import sys
import tempfile
import termios
import threading
import time
from subprocess import DEVNULL, PIPE, STDOUT, Popen, check_output, run

import pytest

import softprobe_otel as sp

pytestmark = pytest.mark.interpreter


def test_outputs_and_exit_code(stage):
    def action():
        done = run(stage.sh(r"printf 'out %s\r\n' $$; printf 'err \377' >&2; exit 3"), capture_output=True, check=False)
        return done.returncode, done.stdout, done.stderr, done.args[0]

    code, out, err, name = stage.both(action)
    assert (code, out[:4], out[-2:], err, name) == (3, b"out ", b"\r\n", b"err \xff", "sh")
    assert stage.runs() == 1


def test_the_operation_is_the_command_line(stage):
    stage.record(lambda: [run(["echo", "a b", os.getcwd()], check=True), run("true && true", shell=True, check=True)])
    assert [entry.operation for entry in stage.entries()] == ["echo 'a b' <cwd>", "true && true"]


def test_merged_output_keeps_its_order(stage):
    line = "for n in 1 2 3; do echo o$n; echo e$n >&2; done"
    assert stage.both(lambda: check_output(stage.sh(line), stderr=STDOUT)).split() == b"o1 e1 o2 e2 o3 e3".split()


def test_large_output_and_input(stage):
    data = bytes(range(256)) * 4000

    def action():
        with Popen(stage.sh("cat; head -c 6000000 /dev/zero >&2"), stdin=PIPE, stdout=PIPE, stderr=PIPE) as child:
            return child.communicate(data)

    assert stage.both(action) == (data, bytes(6_000_000))


def test_inherited_output_is_there_when_the_command_has_ended(stage, capfd):
    def action():
        run(stage.sh("echo out $$; echo err >&2"), check=True)
        os.write(1, b"after\n")

    stage.record(action)
    recorded = capfd.readouterr()
    stage.replay(action)
    assert capfd.readouterr() == recorded
    assert (recorded.out.split()[::2], recorded.err) == (["out", "after"], "err\n")


def test_what_the_program_prints_after_starting_a_command_stays_first(stage, capfd):
    def action():
        with Popen(stage.sh("sleep 0.5; echo child")):
            os.write(1, b"started\n")

    stage.both(action)
    assert capfd.readouterr().out == "started\nchild\n" * 2


@pytest.mark.parametrize("mode", ["w", "a"])
def test_output_to_a_file(stage, mode):
    def action():
        with open(f"log-{mode}", mode) as log:
            print("before", file=log, flush=True)
            subprocess.call(stage.sh("echo $$; echo err >&2"), stdout=log, stderr=log)
            print("after", file=log)
        with open(f"log-{mode}") as log:
            text = log.read()
        os.remove(f"log-{mode}")
        return text

    lines = stage.both(action).split()
    assert lines[:1] + lines[2:] == ["before", "err", "after"]


def test_output_to_a_file_with_no_name(stage):
    def action():
        with tempfile.TemporaryFile() as file:
            run(stage.sh("echo $$"), stdout=file, check=True)
            file.seek(0)
            return file.read()

    assert stage.both(action).strip().isdigit()


def test_output_to_another_command(stage):
    def action():
        with Popen(stage.sh("echo pear $$; echo kiwi"), stdout=PIPE) as producer:
            return check_output(stage.sh("sort"), stdin=producer.stdout)

    assert stage.both(action).startswith(b"kiwi\npear ")


def test_output_to_another_commands_input(stage):
    def action():
        with Popen(stage.sh("sort"), stdin=PIPE, stdout=PIPE) as consumer:
            run(stage.sh("echo b; echo a"), stdout=consumer.stdin, check=True)
            return consumer.communicate()[0]

    assert stage.both(action) == b"a\nb\n"


def test_an_endless_producer_is_ended_by_its_consumer(stage):
    def action():
        with Popen(stage.sh("exec yes"), stdout=PIPE) as producer:
            out = check_output(stage.sh("head -n 2"), stdin=producer.stdout)
        return out, producer.returncode

    assert stage.both(action) == (b"y\ny\n", -13)


@pytest.mark.skipif(sys.platform != "linux", reason="needs tee(2)")
def test_what_a_command_does_not_read_stays_in_a_shared_pipe(stage):
    def action():
        reader, writer = os.pipe()
        os.write(writer, b"one\ntwo\nthree\n")
        os.close(writer)
        with open(reader, "rb") as pipe:
            run(stage.sh("true"), stdin=pipe, check=True)
            return check_output(stage.sh("read x; echo $x"), stdin=pipe), pipe.read()

    assert stage.both(action) == (b"one\n", b"two\nthree\n")


def test_input_from_a_file_counts_and_is_consumed(stage):
    def action(text=b"one\ntwo\n"):
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(text)
            file.seek(0)
            return check_output(stage.sh("read x; echo $x"), stdin=file), file.read()

    assert stage.both(action) == (b"one\n", b"two\n")
    assert stage.miss(lambda: action(b"uno\ntwo\n")).nearest[0].differences[0].field == "json:input"


def test_the_programs_own_stdin_is_left_alone(program):
    app = program("""
        import subprocess, sys
        subprocess.run(["true"])
        print(sys.stdin.buffer.read())
    """)
    assert app.record(input="typed").stdout == "b'typed'\n"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pipe", "file"])
def test_what_a_command_reads_of_it_counts_and_is_consumed(kind, program, tmp_path):
    app = program("""
        import subprocess, sys
        subprocess.run(["true"])
        subprocess.run("read line; echo $line $$", shell=True)
        print(sys.stdin.read())
    """)

    def given(launch, text):
        (path := tmp_path / "input").write_text(text)
        with path.open() as file:
            return launch(input=text) if kind == "pipe" else launch(stdin=file)

    recorded = given(app.record, "first\nrest")
    assert given(app.replay, "first\nrest").stdout == given(app.replay, "").stdout == recorded.stdout
    assert recorded.stdout.endswith("\nrest\n")
    other = given(app.replay, "other\nrest")
    assert (other.returncode, other.stdout) == (3, "")
    assert "was given other input" in other.stderr


def test_a_reader_of_both_pipes_sees_the_recorded_order(stage):
    def action():
        seen = []
        line = "echo 1; read x; echo 2 >&2; sleep 0.2; echo 3; sleep 0.2; echo 4 >&2"
        with Popen(stage.sh(line), stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as child:
            seen.append(child.stdout.readline())
            child.stdin.close()
            while len(seen) < 4:
                seen += [os.read(pipe.fileno(), 99) for pipe in select.select([child.stdout, child.stderr], [], [])[0]]
        return b"".join(seen)

    assert stage.both(action).split() == [b"1", b"2", b"3", b"4"]


def test_a_command_still_sees_a_terminal(stage):
    def action():
        ours, terminal = pty.openpty()
        run(stage.sh("test -t 1 && echo terminal"), stdout=terminal, check=True)
        os.close(terminal)
        seen = b""
        while not seen.endswith(b"\n"):
            seen += os.read(ours, 99)
        os.close(ours)
        return seen

    assert stage.both(action) == b"terminal\r\n"


def test_discarded_output_is_not_served_to_a_program_that_wants_it(stage):
    stage.record(lambda: run(stage.sh("echo hello"), stdout=DEVNULL, check=True))
    assert stage.miss(lambda: check_output(stage.sh("echo hello"))).reason == "differs"


def test_output_of_a_background_job_after_the_exit(stage):
    def action():
        with Popen(stage.sh("exec 3<&0; (read x <&3; echo late $x) & echo early"), stdin=PIPE, stdout=PIPE) as child:
            code = child.wait()
            child.stdin.write(b"go\n")
            child.stdin.flush()
            return code, child.stdout.read()

    assert stage.both(action) == (0, b"early\nlate go\n")


def test_os_system_and_popen(stage, capfd):
    def action():
        with os.popen(stage.line("cat; exit 2"), "w") as sink:
            sink.write("written\n")
        source = os.popen(stage.line("echo $$; exit 1"))
        return source.read(), source.close(), os.system(stage.line("echo $0; exit 4")), os.system("kill -9 $$")

    assert stage.both(action)[1:] == (1 << 8, 4 << 8, 9)
    assert capfd.readouterr().out == "written\nsh\n" * 2


def test_a_passed_pipe_works_while_recording_and_is_refused_on_replay(stage):
    reader, writer = os.pipe()

    def action():
        run([sys.executable, "-ISc", f"import os; os.write({writer}, b'aside')"], pass_fds=[writer], check=True)
        return os.read(reader, 9)

    assert stage.record(action) == b"aside"
    assert stage.miss(action).reason == "unsupported"
    os.close(reader)
    os.close(writer)


def test_the_call_is_on_the_tape_before_the_program_sees_the_output_end(stage):
    with sp.episode(stage.tape, mode="record") as episode, Popen(stage.sh("echo done"), stdout=PIPE) as child:
        child.stdout.read()
        assert "CHILD_PROCESS" in [entry.category for entry in episode.tape.entries]


def test_no_thread_or_descriptor_is_left(stage):
    def action():
        threads = threading.enumerate()
        with Popen(stage.sh("cat"), stdin=PIPE, stdout=PIPE) as child:
            assert threading.enumerate() == threads
            child.communicate(b"x")

    stage.both(action)
    before = len(os.listdir("/dev/fd"))
    for _ in range(3):
        stage.both(action)
    while len(os.listdir("/dev/fd")) > before:
        time.sleep(0.01)


def test_a_command_that_outlives_the_program_can_still_write(program, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    app = program(f"""
        import subprocess
        with open("log", "w") as log:
            subprocess.Popen("read x < {gate}; echo alive; echo $? > {gate}2", shell=True, stdout=log, stderr=log)
    """)
    os.mkfifo(f"{gate}2")
    assert app.record().returncode == 0
    gate.write_text("go\n")
    assert (tmp_path / "gate2").read_text() == "0\n"
    while (tmp_path / "record" / "log").read_text() != "alive\n":
        time.sleep(0.01)
    assert app.replay("--strict").returncode == 0


def test_a_command_run_at_exit(program, world):
    app = program("""
        import atexit, os, subprocess
        atexit.register(lambda: print(len(os.popen("seq 30000").read()), os.system("echo $$")))
        atexit.register(lambda: print(subprocess.check_output("cat; echo $$; seq 30000", shell=True, input=b"in ")))
    """)
    assert "b'in " in (printed := app.round_trip(world))
    assert printed.endswith("168894 0\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_command_may_seek_in_the_file_that_it_writes(program, world):
    app = program("""
        import subprocess, sys, tempfile
        with tempfile.TemporaryFile() as file:
            child = "import os; os.write(1, b'....body'); os.lseek(1, 0, 0); os.write(1, b'head')"
            subprocess.run([sys.executable, "-ISc", child], stdout=file, check=True)
            file.seek(0)
            print(file.read())
    """)
    assert app.round_trip(world) == "b'headbody'\n"


def test_a_program_on_a_terminal_passes_it_on(program):
    app = program("""
        import os
        os.system("test -t 0 && test -t 1 && test -t 2 && stty size <&1 && echo $$ >&2")
    """)

    def shown(launch):
        ours, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (31, 97))
        launch(capture_output=False, stdin=terminal, stdout=terminal, stderr=terminal)
        os.close(terminal)
        with open(ours, "rb") as screen:
            return screen.readline(), screen.readline()

    recorded = shown(app.record)
    assert recorded[0] == b"31 97\r\n"
    assert shown(app.replay) == recorded


def test_a_program_that_has_closed_its_standard_streams(program, world):
    app = program("""
        import os, subprocess
        out = os.dup(1)
        os.closerange(0, 3)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        said = subprocess.Popen("cat; echo $$ >&2", shell=True, **pipes).communicate(b"pid ")
        os.write(out, b"".join(said))
    """)
    assert app.round_trip(world).split()[1].isdigit()


def test_a_forked_worker_does_not_keep_a_commands_output_open(program, world):
    app = program("""
        import os, subprocess, warnings
        warnings.simplefilter("ignore")
        command = subprocess.Popen(["head", "-n1"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        wait, release = os.pipe()
        if not os.fork():
            os.read(wait, 1)
            os._exit(0)
        print(command.communicate(b"line\\n"))
        os.write(release, b".")
        os.wait()
    """)
    assert app.round_trip(world) == "(b'line\\n', None)\n"
