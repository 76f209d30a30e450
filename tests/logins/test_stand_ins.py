"""Keys that decode and parse on a machine that lacks them, and real files where it has them."""

import base64
import configparser
import io
import json
import netrc
import os
import secrets
import shutil
import subprocess
import tomllib
from pathlib import Path

import dotenv
import httpx
import jwt
import pytest
import yaml
from cryptography.fernet import Fernet
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import PrivateFormat
from hypothesis import given, strategies as st

import softprobe_otel as sp
from softprobe_otel.filesystem.dotenv_files import hide_dotenv
from softprobe_otel.instrumentor import unobserved
from softprobe_otel.redaction import private_keys, stand_ins
from softprobe_otel.redaction.secrets import Secrets
from softprobe_otel.tape.fields import Fields
from softprobe_otel.tape.format import Setup
from support.leaks import assert_absent


def pem(key, layout=PrivateFormat.PKCS8):
    return key.private_bytes(serialization.Encoding.PEM, layout, serialization.NoEncryption()).decode()


def load(text):
    loader = serialization.load_ssh_private_key if "OPENSSH" in text else serialization.load_pem_private_key
    return loader(text.encode(), None)


def p256():
    return ec.generate_private_key(ec.SECP256R1())


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda: rsa.generate_private_key(65537, 2048), PrivateFormat.PKCS8),
        (lambda: rsa.generate_private_key(65537, 2048), PrivateFormat.TraditionalOpenSSL),
        (lambda: rsa.generate_private_key(65537, 2048), PrivateFormat.OpenSSH),
        pytest.param(lambda: rsa.generate_private_key(65537, 4096), PrivateFormat.PKCS8, marks=pytest.mark.slow),
        (p256, PrivateFormat.PKCS8),
        (lambda: ec.generate_private_key(ec.SECP521R1()), PrivateFormat.TraditionalOpenSSL),
        (lambda: ec.generate_private_key(ec.SECP256K1()), PrivateFormat.PKCS8),
        (ed25519.Ed25519PrivateKey.generate, PrivateFormat.PKCS8),
        (ed25519.Ed25519PrivateKey.generate, PrivateFormat.OpenSSH),
        (ed448.Ed448PrivateKey.generate, PrivateFormat.PKCS8),
    ],
)
def test_a_stand_in_key_is_of_the_real_ones_kind(make, layout):
    real = pem(key := make(), layout)
    made = stand_ins.stand_in("__secret_it__", private_keys.kind_of(real))
    assert made.splitlines()[0] == real.splitlines()[0]
    assert (type(load(made)), getattr(load(made), "key_size", 0)) == (type(key), getattr(key, "key_size", 0))
    assert stand_ins.placeholders_behind(json.dumps(made)) == ["__secret_it__"]
    if layout is PrivateFormat.OpenSSH and isinstance(key, ed25519.Ed25519PrivateKey):
        assert load(made).public_key().public_bytes_raw() in base64.b64decode("".join(made.splitlines()[1:-1]))


@pytest.mark.parametrize(
    ("key", "decode"),
    [
        (Fernet.generate_key(), lambda it: Fernet(it) and it),
        (secrets.token_hex(32).encode() + b"\n", lambda it: bytes.fromhex(it.decode())),
        (base64.b64encode(os.urandom(48)), lambda it: base64.b64decode(it, validate=True)),
        (base64.b32encode(os.urandom(20)), base64.b32decode),
        (b"\xff" + os.urandom(31), bytes),
    ],
    ids=["fernet", "hex", "base64", "base32", "binary"],
)
def test_a_key_file_keeps_its_length_and_alphabet(tape, record, replay, key, decode):
    (path := Path("secret.key")).write_bytes(key)
    record(path.read_bytes)
    path.unlink()
    stand_in = replay(path.read_bytes)
    assert (len(stand_in), len(decode(stand_in))) == (len(key), len(decode(key)))
    assert_absent(tape, key.decode("latin-1").strip())


def read_ini(path):
    (parser := configparser.ConfigParser()).read(path)
    return parser["db"]


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        (
            "secrets.toml",
            '[db]\nhost = "db.example"\nport = 5\npassword = "%s"',
            lambda it: tomllib.loads(it.read_text())["db"],
        ),
        ("secrets.yaml", "db:\n  host: db.example\n  password: %s", lambda it: yaml.safe_load(it.read_text())["db"]),
        ("credentials.ini", "[db]\nhost = db.example\npassword = %s", read_ini),
        ("token.json", '{"host": "db.example", "password": "%s"}', lambda it: json.loads(it.read_text())),
        (
            "_netrc",
            "machine db.example login ann password %s",
            lambda it: next({"host": host, "password": login[2]} for host, login in netrc.netrc(it).hosts.items()),
        ),
    ],
)
def test_a_file_of_secrets_still_parses(world, tape, record, replay, name, text, read):
    def agent():
        settings = read(path)
        return httpx.post(world.url, data={"host": settings["host"], "password": settings["password"]}).json()["mark"]

    (path := Path(name)).write_text(text % (password := secrets.token_hex(12)))
    recorded = record(agent)
    path.unlink()
    assert replay(agent) == recorded
    assert_absent(tape, password)


@pytest.mark.parametrize("source", ["service account", "pem", "variable", "dotenv", "yaml", "answer"])
def test_a_program_signs_with_a_key_that_is_absent(world, tape, record, replay, monkeypatch, source):
    key = pem(p256())
    files = {
        "service-account.json": json.dumps({"client_email": "robot@shop.example", "private_key": key}),
        "robot.pem": key,
        ".env": f"ROBOT_KEY={json.dumps(key)}",
        "config.yaml": "robot:\n  signs_with: |\n" + "".join(f"    {line}\n" for line in key.splitlines()),
    }
    read = {
        "service account": lambda: json.loads(Path("service-account.json").read_text())["private_key"],
        "pem": Path("robot.pem").read_text,
        "variable": lambda: os.environ["ROBOT_PRIVATE_KEY"],
        "dotenv": lambda: dotenv.dotenv_values(".env")["ROBOT_KEY"],
        "yaml": lambda: yaml.safe_load(Path("config.yaml").read_text())["robot"]["signs_with"],
        "answer": lambda: json.loads(httpx.get(f"{world.url}/vault").json()["value"])["pem"],
    }[source]
    world.route("/vault")(lambda exchange: exchange.reply({"value": json.dumps({"pem": key})}))

    def agent():
        token = jwt.encode({"iss": "robot", "jti": secrets.token_hex(8)}, read(), "ES256")
        return httpx.post(f"{world.url}/token", data={"assertion": token}).json()["mark"]

    for name, text in files.items():
        Path(name).write_text(text)
    with monkeypatch.context() as patch:
        if source == "variable":
            patch.setenv("ROBOT_PRIVATE_KEY", key)
        recorded = record(agent)
    for name in files:
        Path(name).unlink()
    assert replay(agent) == recorded
    with pytest.raises(sp.ReplayMissError, match="a rule lets this call run for real, but"):
        replay(agent, live="http:*/token")
    assert_absent(tape, key.splitlines()[2])


def test_a_variable_in_base64_decodes_and_is_never_sent_or_taken_for_a_choice(world, record, replay, monkeypatch):
    def agent():
        size = len(base64.b64decode(os.environ["STORAGE_ACCOUNT_KEY"], validate=True))
        said = subprocess.check_output(["echo", "hello"])
        return size, said, httpx.get(world.url, headers={"X-Api-Key": os.environ["STORAGE_ACCOUNT_KEY"]}).text

    with monkeypatch.context() as patch:
        patch.setenv("STORAGE_ACCOUNT_KEY", base64.b64encode(os.urandom(64)).decode())
        patch.setenv("AZURE_STORAGE_KEY", secrets.token_urlsafe(30))
        recorded = record(agent)
    assert replay(agent) == recorded
    with pytest.raises(sp.ReplayMissError, match="set STORAGE_ACCOUNT_KEY"):
        replay(agent, live="http:*")


def test_a_sas_token_in_a_variable_keeps_its_parameters(world, tape, record, replay, monkeypatch):
    def agent():
        return httpx.get(f"{world.url}/blob?{os.environ['BLOB_SAS_TOKEN']}").json()["mark"]

    with monkeypatch.context() as patch:
        patch.setenv(
            "BLOB_SAS_TOKEN", f"se=2030-01-01T00%3A00Z&sv=2024-05-04&sig={(sig := secrets.token_hex(22))}&sp=r"
        )
        recorded = record(agent)
    assert replay(agent) == recorded
    assert_absent(tape, sig)


def test_a_live_command_does_not_inherit_a_stand_in(record, replay, monkeypatch):
    def agent():
        return subprocess.run("env", capture_output=True, text=True, check=True).stdout

    with monkeypatch.context() as patch:
        patch.setenv("ENCRYPTION_KEY", Fernet.generate_key().decode())
        assert "ENCRYPTION_KEY=" in record(agent)
    assert "ENCRYPTION_KEY=" not in replay(agent, live="process:env")


def test_the_program_gets_a_real_file_that_differs_only_in_its_secrets(world, record, replay):
    def write():
        path.write_text(json.dumps({who: {"api_key": secrets.token_hex(16)} for who in ("ann", "bob")}))

    def agent(*users):
        keys = json.loads(text := path.read_text())
        return text, {who: httpx.get(world.url, headers={"X-Api-Key": keys[who]["api_key"]}).text for who in users}

    path = Path("config.json")
    write()
    _, answers = record(lambda: agent("ann", "bob"))
    write()
    assert replay(lambda: agent("bob", "ann")) == (path.read_text(), answers)


@pytest.mark.parametrize("old", ["the real token", None])
def test_a_placeholder_does_not_stay_in_a_real_file(world, record, replay, old):
    world.route("/login")(lambda exchange: exchange.reply({"access_token": secrets.token_hex(16)}))
    cache = Path("cache.txt")

    def agent():
        cache.write_text(httpx.get(f"{world.url}/login").text)

    record(agent)
    cache.write_text(old) if old else cache.unlink()
    with pytest.raises(sp.SoftprobeError, match="put back as it was"):
        replay(agent, live="file:cache.txt")
    assert (cache.read_text() if cache.exists() else None) == old


def by_file_object(path, text):
    path.write_text(text)


def by_descriptor(path, text):
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    os.write(descriptor, text.encode())
    os.close(descriptor)


def by_fdopen_in_pieces(path, text):
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb", buffering=0) as file:
        for letter in text:
            file.write(letter.encode())


def by_appending(path, text):
    with path.open("a") as file:
        file.write(text)


def by_rename(path, text):
    Path("scratch").write_text(text)
    os.replace("scratch", path)


def by_copy(path, text):
    Path("scratch").write_text(text)
    shutil.copyfile("scratch", path)


@pytest.mark.parametrize(
    "write", [by_file_object, by_descriptor, by_fdopen_in_pieces, by_appending, by_rename, by_copy]
)
def test_a_placeholder_never_reaches_a_real_file(world, record, replay, write):
    world.route("/login")(lambda exchange: exchange.reply({"access_token": secrets.token_hex(16)}))
    cache, seen = Path("cache.txt").absolute(), []

    def agent():
        try:
            write(cache, httpx.get(f"{world.url}/login").text)
        finally:
            with unobserved():
                seen.append(cache.read_text())  # what a kill at this point would leave

    cache.write_text("the real token")
    record(agent)
    cache.write_text("the real token")
    with pytest.raises(sp.SoftprobeError, match="only stands for a credential"):
        replay(agent, live="file:cache.txt")
    assert "access_token" in seen[0]
    assert seen[1] == cache.read_text() == "the real token"


SECRET = "k3J9x2Lm8Qw5Zt7R"
LINES = st.builds(
    "{}{}{}{}{}{}".format,
    st.sampled_from(["", "export ", "# ", "  "]),
    st.sampled_from(["A_TOKEN", "B_TOKEN", "C_PASSWORD"]),
    st.sampled_from(["=", " = "]),
    st.sampled_from(["", '"', "'"]),
    st.just(SECRET),
    st.sampled_from(["", '"', "'", '" junk', "' # note", " # note"]),
)


@given(st.lists(LINES | st.sampled_from(["MODE=fast", 'TITLE="open', "NOTE='a b'", ""]), max_size=5))
def test_a_taped_dotenv_file_sets_the_same_variables_and_holds_no_secret(lines):
    text = "\n".join(lines)
    secrets_ = Secrets(Fields([]))
    taped = secrets_.scrub_text(hide_dotenv(text.encode(), secrets_).decode())
    assert list(dotenv.dotenv_values(stream=io.StringIO(taped))) == list(dotenv.dotenv_values(stream=io.StringIO(text)))
    assert SECRET not in taped


def test_a_malformed_shape_on_a_tape_is_left_out():
    shapes = ["base64 99999999 0", "pkcs8 rsa99999", "jwt a b", "bytes -1", "hex 64 0"]
    setup = Setup(credentials={f"shape {shape}": [f"__secret_{number}__"] for number, shape in enumerate(shapes)})
    assert stand_ins.shapes_of(setup) == {"__secret_4__": "hex 64 0"}
