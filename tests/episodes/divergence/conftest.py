import httpx
import pytest

import softprobe_otel as sp
from support.desk import Desk


@pytest.fixture
def desk(world):
    return Desk(world)


@pytest.fixture
def client(desk):
    with httpx.Client(base_url=desk.url, verify=False) as client:
        yield client


@pytest.fixture
def ask(client):
    def ask(text, model="model-a", **more):
        body = {"model": model, "messages": [{"role": "user", "content": text}]}
        return client.post("/v1/chat/completions", json=body, **more).json()["choices"][0]["message"]["content"]

    return ask


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tape"


@pytest.fixture
def marked(out):
    return lambda: [entry.operation for entry in sp.load_tape(out).entries if entry.under_other_writes]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder
