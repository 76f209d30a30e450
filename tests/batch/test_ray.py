"""A Ray head asks cloud metadata addresses which cloud it is on, even with usage statistics and the dashboard off.

No setting stops that, so the cluster runs only in a network namespace that has nothing but loopback.
"""

import importlib.util
import json
import secrets
import shlex
import shutil
import subprocess
import tempfile

import pytest

from support import kernel
from support.programs import BIN, run
from support.servers import refusing_url

# In a namespace of process ids too: when the shell ends, so does every process of Ray's.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second keeps it on 127.0.0.1


def test_an_address_where_nothing_listens_is_refused_at_once(desk):
    desk.record("a")
    with refusing_url() as url:
        done, results = desk.batch("tapes", "--ray", url.removeprefix("http://"))
    assert (done.returncode, results) == (2, {})
    assert "no Ray cluster answers" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not kernel.offers("namespaces"), reason="Ray runs only in a network namespace")
@pytest.mark.timeout(200)
def test_a_cluster_does_the_same_work(desk, request):
    if "ray" not in request.config.option.keyword or not importlib.util.find_spec("ray"):
        pytest.skip("Ray is large and slow to start; run: uv run --group ray pytest -n0 -m slow -k ray tests/batch")
    if not shutil.which("unshare") or subprocess.call([*ISOLATED, "sh", "-c", "ip link set lo up"]):
        pytest.skip("Ray runs only in a network namespace, and unshare and ip cannot make one here")
    answer = desk.record("good")
    desk.record("changed", asks="other")
    (desk.folder / "tapes" / "broken.tape").write_text("{")
    desk.record("../stuck/a", hang=True, pids=str(desk.folder / "pid"))
    desk.record("../stuck/b")
    own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "HOME": desk.folder}
    on_ray = ["--ray", "127.0.0.1:6379"]
    with tempfile.TemporaryDirectory() as short:  # the path of a Unix socket is limited
        script = f"""
            set -e
            ip link set lo up
            {BIN}/ray start --head --node-ip-address 127.0.0.1 --port 6379 --include-dashboard false \
                --disable-usage-stats --num-cpus 2 --num-gpus 0 --object-store-memory 100000000 --temp-dir {short} >&2
            export FLAVOUR=mint SHOP_API_KEY=k3y-0f-the-dr1ver
            {shlex.join(desk.command("tapes", *on_ray, "--keep-files", "kept"))} > all.jsonl || echo $?
            {shlex.join(desk.command("stuck", *on_ray, "--jobs", "1", "--live", "process:sh"))} > stopped.jsonl &
            until [ -s pid ]; do kill -0 $!; sleep 0.1; done
            kill $!
            wait $! || echo $?
            ! grep -qs 'S (sleeping)' /proc/$(cat pid)/status
        """
        done = run(*ISOLATED, "sh", "-c", script, cwd=desk.folder, env=QUIET | own, timeout=180)
    assert (done.returncode, done.stdout.split()) == (0, ["3", "143"]), done.stderr
    results, stopped = (
        {line["tape"]: line for line in map(json.loads, (desk.folder / name).read_text().splitlines())}
        for name in ("all.jsonl", "stopped.jsonl")
    )
    statuses = {tape: result["status"] for tape, result in (results | stopped).items()}
    assert statuses == {
        "tapes/good.tape": "passed",
        "tapes/changed.tape": "missed",
        "tapes/broken.tape": "error",
        "stuck/a.tape": "interrupted",
        "stuck/b.tape": "skipped",
    }
    assert results["tapes/good.tape"]["stdout"] == answer + "\n"
    assert results["tapes/good.tape"]["stderr"].startswith("mint None b''")
    assert (desk.folder / "kept/good.tape/answer.txt").read_text() == "good"
