"""Passwords that only a program's own conventions, or its questions, give away."""

import os
import shlex
import subprocess
from subprocess import PIPE

import pytest

import softprobe_otel as sp
from support.leaks import assert_absent, everything_on

PASSWORD = "Marzipan"  # a plain word, which nothing but its place gives away
LINES = """
mysql -u zoe -pPW shop
sshpass -p PW ssh zoe@host
curl -uzoe:PW http://127.0.0.1:9
redis-cli -a PW ping
redis-cli AUTH zoe PW
docker login -u zoe -p PW registry
docker exec db mongosh -u zoe -p PW
openssl enc -pass pass:PW
openssl enc -aes256 -k PW -in a
openssl passwd -6 -salt abc PW
htpasswd -bc users zoe PW
htpasswd -nb -B zoe PW
sqlcmd -U sa -P PW -Q go
unzip -P PW a.zip
7z x -pPW a.7z
ldapsearch -D cn=zoe -w PW
keytool -list -storepass PW -keypass PW
mysqladmin password PW
rabbitmqctl add_user zoe PW
vault login PW
aws configure set aws_secret_access_key PW
npm config set //registry/:_authToken PW
gh secret set DEPLOY -b PW
http -a zoe:PW :9
smbclient -U zoe%PW //host/share
sqlplus -s zoe/PW@db
psql -c "alter role zoe password 'PW'"
""".strip().splitlines()
PIPED = [
    "echo PW | docker login --password-stdin",
    "printf '%s\\n' 'PW' | kinit zoe",
    "cd . && htpasswd -b f zoe PW >log",
]
ORDINARY = """
grep zip -P Marzipan
unzip -p a.zip Marzipan
htpasswd -D users Marzipan
openssl passwd -in Marzipan
git config user.name Marzipan
git commit -m "set the token Marzipan"
npm config set registry Marzipan
redis-cli get Marzipan
""".strip().splitlines()


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    """Each program that these tests name is a script that prints its own process id."""
    (folder := tmp_path / "bin").mkdir()
    for name in {line.split()[0] for line in LINES + ORDINARY} | {"kinit", "chpasswd"}:
        (folder / name).write_text("#!/bin/sh\necho $$\n")
        (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.defpath}")
    monkeypatch.chdir(tmp_path)


def output(line, *, shell, **more):
    return subprocess.check_output(line if shell else shlex.split(line), shell=shell, text=True, **more)


@pytest.mark.parametrize(
    ("line", "shell"), [*((line, shell) for line in LINES for shell in (0, 1)), *((line, 1) for line in PIPED)]
)
def test_a_password_in_a_well_known_place(line, shell, round_trip, tape):
    recorded, replayed = round_trip(lambda: output(line.replace("PW", PASSWORD), shell=shell))
    assert replayed == recorded
    assert_absent(tape, PASSWORD)
    with pytest.raises(sp.ReplayMissError) as miss, sp.episode(tape):
        output(line.replace("PW", "Liquorice"), shell=shell)
    assert "Liquorice" not in str(miss.value)


@pytest.mark.parametrize("shell", [False, True])
def test_the_same_words_elsewhere_are_left_alone(shell, tape):
    with sp.episode(tape):
        for line in ORDINARY:
            output(line, shell=shell)
    assert "__secret_" not in everything_on(tape)


ASKING = "printf 'User: '; read u; printf 'Enter password for %s: ' $u; read p; echo; read q; echo $$ $q ${#p}"


def converse(password):
    with subprocess.Popen(ASKING, shell=True, stdin=PIPE, stdout=PIPE, bufsize=0) as child:
        for answer in ("zoe", password, "orders"):
            child.stdout.read(100)
            child.stdin.write(f"{answer}\n".encode())
        return child.stdout.read()


def answer_ahead(password):
    return output(ASKING, shell=True, input=f"zoe\n{password}\norders\n")


def communicate(password):
    with subprocess.Popen(ASKING, shell=True, stdin=PIPE, stdout=PIPE, text=True) as child:
        return child.communicate(f"zoe\n{password}\norders\n")[0]


@pytest.mark.parametrize("way", [converse, answer_ahead, communicate])
def test_the_answer_to_a_password_prompt(way, round_trip, tape):
    recorded, replayed = round_trip(lambda: way(PASSWORD))
    assert replayed == recorded
    assert_absent(tape, PASSWORD)
    assert r"zoe\n__secret_" in everything_on(tape)
    with pytest.raises(sp.ReplayMissError), sp.episode(tape):
        way("Liquorice")


def test_a_program_that_reads_only_passwords(round_trip, tape):
    recorded, replayed = round_trip(lambda: output("chpasswd", shell=False, input=f"a:{PASSWORD}\nb:{PASSWORD}\n"))
    assert replayed == recorded
    assert_absent(tape, PASSWORD)


@pytest.mark.parametrize(
    ("line", "given"),
    [
        ("cat", "Marzipan\npassword:\n"),
        ("echo 'a.py:1: hardcoded password: x'", "a\nb\nMarzipan"),
        ("echo token: 1", "Marzipan"),
    ],
)
def test_output_that_only_mentions_a_password_asks_for_none(line, given, tape):
    with sp.episode(tape):
        output(line, shell=True, input=given)
    assert "__secret_" not in everything_on(tape)
