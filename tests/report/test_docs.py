import re
from pathlib import Path

import pytest

from support.conversations import record_agent
from support.manual import blocks_of, examples_of
from support.programs import BIN, run


@pytest.mark.slow
def test_the_examples_run_and_print_what_the_page_says(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, cents in (("before.tape", 1200), ("after.tape", 9900)):
        script = [[("get_account", {"id": "A-42"})], [("refund", {"cents": cents})], "Refunded."]
        record_agent(tmp_path / name, world, script, tools={"refund": lambda cents: "ok"})
    printed = next(text for language, text in blocks_of("comparing.md") if language == "text")
    with examples_of("comparing.md", "sh") as (commands,):
        with_statuses = re.sub(r"(?m)^(softprobe-otel [^#\n]*)", r"\1; echo status $? ", commands)
        done = run("sh", "-c", f'PATH="{BIN}:$PATH"\n{with_statuses}', cwd=tmp_path)
    assert (re.findall(r"(?m)^status (\d+)$", done.stdout), Path("diff.html").exists()) == (["1", "0"], True)
    assert printed in done.stdout
    with examples_of("comparing.md", "python") as (code,):
        exec(code, {})
