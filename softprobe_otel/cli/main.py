"""`softprobe-otel`."""

import importlib
from typing import Any

import click

from softprobe_otel._util.text import inert
from softprobe_otel.errors import SoftprobeError

# command: its module, and its line in the help. Only the one that runs is imported.
_COMMANDS = {
    "demo": ("demo", "Record a bundled agent, stop its world, and replay it."),
    "record": ("launch", "Run a program live, and write the tape."),
    "replay": ("launch", "Run a program against the tape."),
    "run": ("launch", "Replay the tape if it exists, and else record it."),
    "show": ("show", "List a tape's calls in order, or show one in full."),
    "verify": ("verify", "Check that tapes are whole and hold no credentials."),
    "seal": ("seal", "Change an answer on purpose, or accept edits to a tape."),
    "diff": ("diff", "Compare two tapes step by step."),
    "view": ("view", "Write one HTML page that shows a tape, or two side by side."),
    "import": ("importing", "Make a tape from a vcrpy cassette, or from exported spans."),
    "evaluate": ("evaluate", "Ask a model typed questions about a state."),
    "batch": ("batch", "Replay many tapes, on local processes or on Ray."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__package__}.{_COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SoftprobeError as error:
            click.echo(f"softprobe-otel: {inert(str(error))}", err=True)
            ctx.exit(2)
        except RecursionError:
            click.echo("softprobe-otel: a request or a body is nested too deeply to be read", err=True)
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="softprobe-otel")
def main() -> None:
    """Record one real run of an unmodified agent, and replay it with no network, credentials or side effects.

    \b
    Example:
      softprobe-otel record run.tape -- python agent.py
      softprobe-otel replay run.tape -- python agent.py
    """
