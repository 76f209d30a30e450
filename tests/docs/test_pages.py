import re
from importlib.metadata import entry_points

import click
import msgspec
import pytest

import softprobe_otel as sp
from softprobe_otel.cli.main import main
from softprobe_otel.config.options import declared_options
from softprobe_otel.episodes.instrumentation import ENTRY_POINT_GROUP
from softprobe_otel.tape import format as shapes
from support.manual import FENCED, PAGES, ROOT, text_of

REFERENCE = text_of("reference.md")


def code_words(text):
    return {word for span in re.findall(r"`([^`]+)`", FENCED.sub("", text)) for word in re.findall(r"[\w.-]+", span)}


def row(first_word):
    (found,) = re.findall(rf"(?m)^\| `{first_word}[ `].*", REFERENCE.partition("## Python")[0])
    return found


@pytest.mark.parametrize("name", main.list_commands(None))
def test_the_reference_has_each_command_with_its_flags(name):
    command, line = main.get_command(None, name), row(name)
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    if "options" in line.rpartition(" | ")[2]:
        lacking = declared_options().keys() - {option.name for option in options}
        assert lacking == code_words(line) & declared_options().keys()
        options = [option for option in options if option.name not in declared_options()]
    assert {flag for option in options for flag in option.opts} == {
        word for word in code_words(line) if word.startswith("-") and word != "--"
    }


@pytest.mark.parametrize("option", declared_options().values(), ids=declared_options())
def test_the_reference_has_each_option_in_three_spellings(option):
    choices = option.choices if option.about.kind == "choice" else ()
    assert {"--" + option.name.replace("_", "-"), option.variable, *choices} <= code_words(row(option.name))


def test_the_reference_has_each_python_name_and_instrumentor():
    python, _, instrumentors = REFERENCE.partition("## Python")[2].partition("## Instrumentors")
    assert set(sp.__all__) <= code_words(python)
    assert entry_points(group=ENTRY_POINT_GROUP).names <= code_words(instrumentors)


def test_the_format_page_has_each_field():
    page = text_of("tape-format.md")
    words = {part for word in code_words(page) for part in word.split(".")}
    for shape in (shapes.Setup, shapes.Entry, shapes.Request, shapes.Response, shapes.Payload):
        assert {field.name for field in msgspec.structs.fields(shape)} <= words


def test_the_architecture_page_has_each_folder():
    folders = {path.parent.name for path in (ROOT / "softprobe_otel").glob("*/__init__.py")}
    assert {name for name in folders if f"`{name}/`" not in text_of("architecture.md")} == set()


def test_the_readme_leads_to_every_page():
    assert {page for page in PAGES if f"{page})" not in text_of("README.md")} == {"README.md"}


def anchors_of(path):
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", path.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", text_of(page))):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"
