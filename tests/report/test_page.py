import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

import softprobe_otel as sp
from softprobe_otel.tape.format import check_of
from support.conversations import record_agent, record_calls

pytestmark = pytest.mark.slow

OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
SCRIPT = [[("get_account", {"id": 12345678901234567890})], [("refund", {"cents": 1200})], "Refunded, Zoë."]


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("the page is tested in Chromium: put `chromium` on PATH, or name it in CHROMIUM")
    with sync_playwright() as playwright:
        arguments = [*OFFLINE.split(), "--disable-sync"]
        with contextlib.closing(playwright.chromium.launch(executable_path=path, args=arguments)) as chromium:
            yield chromium


@pytest.fixture
def view(browser, cli, tmp_path):
    """Opens the page of these tapes. It must raise nothing, break none of its own policy and fetch nothing."""
    page, file, trouble = browser.new_page(offline=True), tmp_path / "page.html", []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))

    def opened(*tapes):
        assert cli("view", *tapes, "-o", file).exit_code == 0
        page.goto(file.as_uri())
        return page

    yield opened
    page.close()
    assert not trouble


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def shown(page, selector):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def test_one_tape_by_keyboard(view, world, a):
    page = view(record_agent(a, world, SCRIPT, input={"ticket": 7}))
    assert shown(page, "#figures").startswith("5 calls 3 to models 51 tokens")
    press(page, "j")
    assert "12345678901234567890" in shown(page, "#detail")
    press(page, "End")
    assert "Refunded, Zoë." in shown(page, "#detail .assistant")
    press(page, "2")
    assert page.locator("#sheet .prose").all_inner_texts() == ["Be brief.", "Sort out A-42.", "Refunded, Zoë."]
    assert shown(page, "#sheet .call").endswith("refund cents: 1200 refund gave {'cents': 1200}")
    page.get_by_role("button", name="#3").click()
    assert "calls refund" in shown(page, "[role=option][aria-selected=true]")
    page.wait_for_url("**#timeline/3")
    page.reload()
    assert shown(page, "#detail h2").startswith("#3")
    press(page, "4")
    assert "recorded_external" in shown(page, ".level")
    press(page, "5")
    assert '"ticket": 7' in shown(page, "#sheet")

    press(page, "1 /")
    page.keyboard.type("CENTS 1200")
    assert page.locator(".row .number").all_inner_texts() == ["3", "4", "5"]
    assert page.locator("#detail mark").count()
    page.locator(".chip.tool").click()
    assert shown(page, "#count") == "1 of 5"
    press(page, "Escape Escape")
    assert page.locator(".row").count() == 5

    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    press(page, "t ?")
    assert page.evaluate(colour) == light
    expect(page.get_by_role("dialog")).to_be_visible()


def test_two_tapes_side_by_side(view, world, a, b):
    record_agent(a, world, SCRIPT)
    tape = sp.load_tape(record_agent(b, world, [SCRIPT[0], [("refund", {"cents": 9900})], [("note", {})], "Done."]))
    tape.entries[1].under_other_writes = True
    tape.entries[1].check = check_of(tape.entries[1])
    sp.save_tape(b, tape)
    page = view(a, b)
    assert "".join(page.locator(".sign").all_inner_texts()) == "==≠≠++≠"
    assert (shown(page, "#detail del"), shown(page, "#detail ins")) == ("1200", "9900")  # the first divergence
    left, right = (article.bounding_box() for article in page.locator("#detail article").all())
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] < right["x"]
    press(page, "n n")
    assert "Not on a.tape" in shown(page, "#detail")
    page.locator(".chip.other-writes").click()
    assert "recorded under other writes" in shown(page, "#detail")
    press(page, "5")
    assert page.locator("#sheet .prose").all_inner_texts() == ["Refunded, Zoë.", "Done."]


def test_commands_readings_exceptions_and_bytes(view, world, a):
    world.routes["/logo"] = lambda exchange: exchange.reply(b"\x89PNG\0\0" * 999)
    with sp.episode(a):
        subprocess.run("echo out; echo err >&2; exit 3", shell=True, capture_output=True, check=False)
        with contextlib.suppress(ZeroDivisionError):
            sp.wrap_tool_call(operation="divide", args=[], fn=lambda: 1 / 0)
        httpx.get(f"{world.url}/logo", verify=False)
        year = time.gmtime(time.time()).tm_year
    page = view(a)
    for row, expected in {
        "exit 3": "OUTPUT out STANDARD ERROR err",
        "divide": "ZeroDivisionError: division by zero",
        "/logo": "89 50 4e 47 00 00",
        "clock": f"1 reading: from {year}-",
    }.items():
        page.locator(".row", has_text=row).first.click()
        assert expected in shown(page, "#detail")
    page.locator(".chip.failed").click()
    assert page.locator(".row").count() == 2


def test_taped_text_stays_text(view, world, tmp_path, a):
    text = "</script><!--<img src=x onerror=alert(1)>$data ${policy} \x1b[31m\u202e"
    script = [[(text, {text: text})], f"{text}\n```\n{text}\n```"]
    tape = record_agent(tmp_path / "<b>x.tape", world, script, task=text, input=text, episode_id="<i>e")
    page = view(record_calls(a, [(text, text, text)]), tape)
    for keys in ("End", "k", "k", "2", "3", "4", "5"):
        press(page, keys)
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert not page.locator("img, h1 b, dd i").count()
        assert not {"\x1b", "\u202e"} & set(page.inner_text("body"))
    assert text.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e") in shown(page, "#sheet")


def long_conversation(tape, world, turns):
    tools = {"read": lambda n: f"page-{n}-é " + os.urandom(1000).hex()}
    return record_agent(tape, world, [*([("read", {"n": n})] for n in range(turns)), "Done."], tools=tools)


def test_a_long_conversation_grows_the_page_linearly_and_each_request_is_rebuilt(view, cli, world, a, b):
    sizes = [len(cli("view", long_conversation(t, world, n), "-o", "-").stdout) for t, n in ((a, 40), (b, 80))]
    assert sizes[1] < 2 * sizes[0]
    page = view(b)
    press(page, "End")
    page.get_by_text("The whole request").click()
    request = page.locator("details[open] pre")
    expect(request).to_be_visible()
    while request.get_by_role("button").count():
        request.get_by_role("button").dispatch_event("click")
    tape = sp.load_tape(b)
    assert tape.entries[-1].request.stored.delta
    assert "".join(request.inner_text().split()) == "".join(tape.canonical_request(tape.entries[-1]).decode().split())
    press(page, "2")
    assert page.locator(".turn").count() < 81
    while not page.locator("#sheet").get_by_text("Done.").count():
        page.locator(".turn").last.scroll_into_view_if_needed()
    assert page.locator(".turn").count() == 81


def test_only_the_rows_in_sight_of_10_000_are_drawn(view, a):
    page = view(record_calls(a, [("call", n, f"answer-{n}.") for n in range(10_000)]))
    press(page, "End")
    assert "answer-9999." in shown(page, "#detail")
    assert page.locator("body *").count() < 1000
    page.fill("#search", "answer-4242.")
    assert page.locator(".row .number").all_inner_texts() == ["4243"]


def test_an_empty_tape(view, a):
    page = view(record_calls(a, []))
    press(page, "j n End c 3 4 5 1")
    assert shown(page, "#list") == "No calls."


def test_where_the_page_goes(cli, a, b):
    record_calls(a, "x")
    assert cli("view", a).stdout == f"wrote {a}.html\n"
    before = record_calls(b, "y").read_bytes()
    for target, complaint in ((b, "is a tape"), (a.parent, "cannot be written"), (a / "x.html", "cannot be written")):
        done = cli("view", a, "-o", target)
        assert (done.exit_code, complaint in done.stderr) == (2, True)
    assert b.read_bytes() == before


def test_file_changes(view, tmp_path, a):
    (folder := tmp_path / "work").mkdir()
    (folder / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    with contextlib.chdir(folder), sp.episode(a):
        Path("calc.py").read_text()
        sp.wrap_tool_call(
            operation="fix", args=[], fn=lambda: Path("calc.py").write_text("def add(a, b):\n    return a + b\n")
        )
        subprocess.run("echo built > out.txt", shell=True, check=True)
        Path("notes.md").write_text("mine")
        Path("run.log").write_text("started")
    page = view(a)
    page.locator(".row", has_text="fix").click()
    assert shown(page, "#detail .patch") == "def add(a, b): - return a - b + return a + b"
    press(page, "3")
    changed, written, read = (" ".join(text.split()) for text in page.locator("#sheet section").all_inner_texts())
    assert "out.txt written" in changed
    assert "built" in changed
    assert changed.endswith("mine")
    assert written.endswith("run.log made")
    assert "calc.py content" in read
