"""Peak memory while a 200 MB response streams to the tape and back, beside cassetter and vcrpy."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Row, loopback_server

SIZE = 200_000_000
PROGRAM = """
import re, httpx2, {module}
with {module}.{recorder}, httpx2.stream("GET", "{url}/bytes/{size}", trust_env=False) as response:
    assert sum(map(len, response.iter_bytes())) == {size}
print(re.search(r"VmHWM:\\s*(\\d+)", PROC_STATUS.read())[1])
"""


def peak_megabytes(folder: str, url: str, module: str, recorder: str) -> float:
    source = 'PROC_STATUS = open("/proc/self/status")' + PROGRAM.format(
        module=module, recorder=recorder, url=url, size=SIZE
    )
    return int(subprocess.check_output([sys.executable, "-c", source], cwd=folder)) * 1024 / 1e6


def rows() -> Iterator[Row]:
    with loopback_server() as url, tempfile.TemporaryDirectory() as folder:
        theirs = peak_megabytes(folder, url, "cassetter", "use_cassette('cassette.yaml', intercept=['httpx2'])")
        vcrpy = peak_megabytes(folder, url, "vcr", "use_cassette('vcr.yaml')")
        record, replay = (peak_megabytes(folder, url, "softprobe_otel", "episode('run.tape')") for _ in range(2))
        yield Row("200 MB response: record, peak memory", record, "MB", "cassetter", theirs, most=100)
        yield Row("200 MB response: record, peak memory", record, "MB", "vcrpy", vcrpy, most=100)
        # cassetter refuses to load a cassette this large.
        yield Row("200 MB response: replay, peak memory", replay, "MB", most=100)
