import json
import os
import urllib.request
from pathlib import Path

import dotenv
import pytest

import softprobe_otel as sp
from support.disks import fill
from support.programs import tape_bytes

SETTINGS = {
    "MODEL": "us.anthropic.claude-3-5-sonnet-20241022-v2:0",
    "FALLBACK_MODEL": "meta-llama/Llama-3.3-70B-Instruct-Turbo",
    "BASE_URL": "http://127.0.0.1:8080/openai/deployments/v1",
    "GREETING": "a long greeting in plain words, 2 times",
    "MAX_TOKENS": "4096",
}
SECRETS = {
    "SHOP_API_KEY": "made-up-1",
    "DB_PASSWORD": "madeup",
    "UNNAMED": "made-up-opaque-value-of-some-length",
    "DATABASE_URL": "postgres://app:made-up-2@127.0.0.1/app",
    "HOOK_URL": "http://127.0.0.1/services/madeup0123456789ABCDEFxyz",
    "PUNCTUATED": "made-up!7$long&with*signs",
}


def test_a_dotenv_file_keeps_its_settings_and_loses_its_secrets(folder, tape):
    lines = [f"export {name}='{value}' # note" for name, value in (SETTINGS | SECRETS).items()]
    text = "\n".join([*lines, "# OLD_TOKEN=made-up-3", "# or try madeup0123456789ABCDEFabc", "BARE_SECRET=made-up-4"])
    folder("project", {".env": text})
    with sp.episode(tape):
        recorded = dotenv.dotenv_values(".env")
    assert b"made-up" not in tape_bytes(tape)
    assert b"madeup" not in tape_bytes(tape)
    with sp.episode(tape, strict=True):
        assert dotenv.dotenv_values(".env") == recorded
    folder("clone")
    with sp.episode(tape, strict=True):
        values = dotenv.dotenv_values(".env")
    assert SETTINGS.items() <= values.items()
    assert values["DATABASE_URL"] == "postgres://app:__secret_env_DATABASE_URL__@127.0.0.1/app"


def test_another_key_is_no_edit_but_another_model_is(folder, tape):
    folder("project", {".env": "MODEL=a\nSHOP_API_KEY=made-up-first\n"})
    with sp.episode(tape):
        dotenv.dotenv_values(".env")
    Path(".env").write_text("# mine\nSHOP_API_KEY=made-up-second\nMODEL=a\n")
    with sp.episode(tape, live=["model"]):
        assert dotenv.dotenv_values(".env") == {"MODEL": "a", "SHOP_API_KEY": "made-up-second"}
    Path(".env").write_text("SHOP_API_KEY=made-up-second\nMODEL=b\n")
    with pytest.raises(sp.ReplayMissError, match=r"\.env was edited"), sp.episode(tape, live=["model"]):
        dotenv.dotenv_values(".env")


@pytest.mark.parametrize(
    ("name", "content", "parse"),
    [
        ("openai.key", "made-up-key-123456\n", str.strip),
        ("api_key.txt", "made-up-key-123456", str.strip),
        ("credentials.json", '{"who": "made-up name", "pass": "made-up-key-123456"}', lambda t: json.loads(t)["pass"]),
    ],
)
def test_a_key_file_is_not_taped_and_not_needed(folder, tape, world, name, content, parse):
    def call():
        request = urllib.request.Request(
            world.url, headers={"Authorization": f"Bearer {parse(Path(name).read_text())}"}
        )
        with urllib.request.urlopen(request) as response:
            return response.status

    project = folder("project", {name: content})
    with sp.episode(tape):
        status = call()
    assert b"made-up" not in tape_bytes(tape)
    for place in (folder("clone"), project):
        os.chdir(place)
        with world.unreached(), sp.episode(tape, strict=True):
            assert call() == status


def test_a_key_file_that_a_tool_writes_is_not_taped(folder, tape):
    folder("project")
    with sp.episode(tape):
        sp.wrap_tool_call(operation="login", fn=lambda: Path("token.json").write_text('{"t": "made-up-123"}'))
    assert b"made-up" not in tape_bytes(tape)


def test_cloud_credentials_are_read_untaped_and_never_overwritten_by_a_replay(folder, tape, tmp_path, monkeypatch):
    home = fill(tmp_path / "home", {".aws/credentials": "made-up"})
    monkeypatch.setenv("HOME", str(home))
    credentials = home / ".aws/credentials"
    folder("project")
    with sp.episode(tape):
        credentials.read_text()
    assert sp.load_tape(tape).entries == []
    with sp.episode(tape):
        assert credentials.read_text() == "made-up"
        credentials.write_text("refreshed")
        assert credentials.read_text() == "refreshed"
    assert credentials.read_text() == "made-up"
