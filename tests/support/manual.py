"""The pages of the manual, and a reader who types their examples."""

import contextlib
import re
import shlex
import sys
import tempfile
import textwrap
from pathlib import Path

from support.programs import BIN, run

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}
RUNNABLE = {"python", "sh", "console"}
FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
KEY = "sk-made-up-4815162342"
# Each answer of the world is new, so only a tape can make two runs print the same.
AGENT = """
    import json, os, urllib.request

    def post(path, body):
        headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
        request = urllib.request.Request(os.environ["URL"] + path, json.dumps(body).encode(), headers)
        return urllib.request.urlopen(request).read().decode()

    print(post("/v1/chat/completions", {"model": "small", "messages": [{"role": "user", "content": "Refund B-7"}]}))
    print(post("/refunds", {"order": "B-7"}))
    print(post("/emails", {"to": "A-42"}))
"""


def text_of(page):
    """`page` is the name of one of PAGES, or another file's path."""
    return PAGES.get(page, page).read_text(encoding="utf-8")


def blocks_of(page):
    """Each fenced block, as its language and its text."""
    return [(language, textwrap.dedent(text)) for language, text in FENCED.findall(text_of(page))]


@contextlib.contextmanager
def examples_of(page, language):
    """Give a page's blocks in "python" or "sh", and fail unless each has been run by the end of the `with` block.

    tests/docs/test_examples.py runs all blocks but those that a test asks for in this way.
    """
    texts = [text for found, text in blocks_of(page) if found == language]
    assert texts, f"{page} has no {language} block"
    with tempfile.TemporaryDirectory() as folder:
        marks = {Path(folder, str(number)): text for number, text in enumerate(texts)}
        yield [
            f"{text}open({str(mark)!r}, 'w').close()\n"
            if language == "python"
            else f": > {shlex.quote(str(mark))}\n{text}"
            for mark, text in marks.items()
        ]
        not_run = [text for mark, text in marks.items() if not mark.exists()]
    assert not not_run, f"blocks of {page} were not run: {not_run}"


def steps_of(language, text):
    """A Python block is one step, and so is each command of a shell block."""
    if language == "python":
        return [(language, text)]
    lines = text.replace("\\\n", "").replace("|\n", "|").splitlines()
    if language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [("sh", line) for line in lines if line.strip()]


class Reader:
    """Takes the steps in order, in a folder that holds `agent.py`. Each must succeed."""

    def __init__(self, steps, folder, world):
        self.steps, self.folder, self.world = list(steps), folder, world
        self.env = {"URL": world.url, "OPENAI_API_KEY": KEY}
        self._shell = f'PATH="{BIN}:$PATH"\n'
        self._recorded = None
        self.write("agent.py", AGENT)

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")

    def take(self):
        """The next step's text, for a scene that must put it in a setting."""
        return self.steps.pop(0)[1]

    def next(self):
        language, text = self.steps.pop(0)
        return self.python(text) if language == "python" else self.type(text)

    def finish(self):
        while self.steps:
            self.next()

    def python(self, source):
        self.write("example.py", source)
        return self._run(source, sys.executable, "example.py")

    def type(self, line):
        """A replay must also print what the recording did, and leave the world alone, unless its model is live."""
        if line.startswith(("export ", "cd ")):
            self._shell += line + "\n"
        command, before = line.partition(" # ")[0], len(self.world.requests)
        done = self._run(line, "sh", "-ec", self._shell + ("" if self._shell.endswith(line + "\n") else line))
        reached = set(self.world.requests[before:])
        if "--live model" in command:
            assert reached == {"POST /v1/chat/completions"}, line
        elif re.search(r"softprobe-otel replay |MODE=replay ", command):
            assert not reached, line
            assert "--live mcp:" in command or self._recorded in (None, done.stdout), line
        elif reached:
            self._recorded = done.stdout
        return done

    def _run(self, step, *command):
        done = run(*command, cwd=self.folder, env=self.env)
        assert done.returncode == 0, f"{step}\n{done.stdout}\n{done.stderr}"
        return done
