"""Each example's README, typed as it stands. Only its ports are exchanged for free ones."""

import contextlib
import json
import re
import shutil
import subprocess

import pytest

from support.collectors import Sink, free_ports, wait_until_listening
from support.evaluations import Model
from support.manual import ROOT, Reader, blocks_of, steps_of
from support.programs import BIN, environment, run

EXAMPLES = ROOT / "examples"
WITH_PATH = f'PATH="{BIN}:$PATH"\n'


def copied(name, tmp_path):
    """The example's folder, and each command of its README."""
    steps = [step for block in blocks_of(EXAMPLES / name / "README.md") for step in steps_of(*block)]
    return shutil.copytree(EXAMPLES / name, tmp_path / "examples" / name), steps


def test_every_example_is_typed_here():
    assert {path.name for path in EXAMPLES.iterdir()} == {"coding-agent", "decision-probes", "fastapi_service"}


@pytest.mark.slow
def test_the_coding_agent(tmp_path):
    _, steps = copied("coding-agent", tmp_path)
    script = "\n".join(step for _, step in steps).replace("8765", str(*free_ports(1)))
    script = f"trap 'kill $model 2> /dev/null || :' EXIT\n{WITH_PATH}{script}"
    done = run("sh", "-ec", script, cwd=tmp_path, env={"TMPDIR": tmp_path})
    assert done.returncode == 0, done.stderr
    runs, _, listing = done.stdout.partition("../agent.tape: ")
    assert "the fix is committed" in runs
    assert runs == runs[: len(runs) // 2] * 2  # and `ls` printed nothing
    assert "git commit" in listing


@pytest.mark.slow
def test_the_decision_probes(tmp_path, world):
    folder, steps = copied("decision-probes", tmp_path)
    reader = Reader(steps, folder, world)
    reader.env |= Model(world).addresses
    with world.unreached():
        assert "tool.safety: answered (tape)" in reader.next().stdout
    assert json.loads(reader.next().stdout)["outcome"]["kind"] == "answered"
    assert not reader.steps


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="the README calls curl")
def test_the_fastapi_service(tmp_path):
    folder, steps = copied("fastapi_service", tmp_path)
    shop_port, service_port = free_ports(2)
    env = {"SHOP_URL": f"http://127.0.0.1:{shop_port}"}

    def type_in(line):
        return run("sh", "-ec", WITH_PATH + line, cwd=folder, env=env)

    with Sink() as sink, contextlib.ExitStack() as terminals:
        places = {"8001": str(shop_port), "8000": str(service_port), "http://127.0.0.1:4318": sink.url}
        lines = [re.sub("|".join(places), lambda found: places[found[0]], step) for _, step in steps]
        collector, shop, service, refunded, failed, listed, imported, replayed = lines

        # The sink stands in for the Collector, and writes what its file exporter would.
        assert (EXAMPLES / "fastapi_service" / collector.split()[-1]).is_file()
        type_in(collector.partition("&&")[0])
        for line, port in ((shop, shop_port), (service, service_port)):
            command = ["sh", "-c", f"{WITH_PATH}exec env {line}"]
            server = terminals.enter_context(subprocess.Popen(command, cwd=folder, env=environment(**env)))
            terminals.callback(server.terminate)
            wait_until_listening(port, server)
        assert json.loads(type_in(refunded).stdout) == {"order": 7, "refund": 70}
        episode = json.loads(type_in(failed).stdout)["episode"]
        terminals.close()
        sink.write(folder / "episodes" / "spans.jsonl")

    assert episode in type_in(listed).stderr
    assert type_in(imported.replace("refund-...", episode)).returncode == 0
    assert type_in(replayed).stderr.splitlines()[-1] == replayed.partition("# ")[2]
