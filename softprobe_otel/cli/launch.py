"""`record`, `replay` and `run`."""

import os
from typing import Any

import click

from softprobe_otel.cli.options import episode_options, options_from
from softprobe_otel.config.options import TAPE_VARIABLE
from softprobe_otel.launch.signals import exit_as
from softprobe_otel.launch.supervisor import supervise_command


class ProgramCommand(click.Command):
    """All that follows `--` is the program's command, in `ctx.meta["command"]`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Split off the program's command, and parse what comes before it."""
        ours = args[: args.index("--")] if "--" in args else args
        ctx.meta["command"] = args[len(ours) + 1 :]
        if not ctx.meta["command"] and {"-h", "--help"}.isdisjoint(ours):
            ctx.fail(f"put the program after --, as in: {ctx.command_path} run.tape -- python agent.py")
        return super().parse_args(ctx, ours)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        """Add the program's command to the usage line."""
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def _launcher(name: str, summary: str, example: str) -> click.Command:
    def launch(tape: str | None, **parsed: Any) -> None:
        options = options_from(parsed if name == "run" else parsed | {"mode": name})
        command = click.get_current_context().meta["command"]
        exit_as(
            supervise_command(tape if tape is not None else os.environ.get(TAPE_VARIABLE) or None, options, command)
        )

    tape = click.Argument(["tape"], required=name != "run")
    params = [tape, *episode_options(without=() if name == "run" else ("mode",))]
    return ProgramCommand(name, callback=launch, params=params, help=f"{summary}\n\n\b\nExample:\n  {example}")


record = _launcher(
    "record", "Run a program live, and write the tape.", "softprobe-otel record run.tape -- python agent.py"
)
replay = _launcher(
    "replay",
    "Run a program against the tape. A miss exits with 3.",
    "softprobe-otel replay run.tape --ignore json:metadata.time -- python agent.py",
)
run = _launcher(
    "run",
    "Replay the tape if it exists, and else record it. With no tape, run live and only trace.",
    "softprobe-otel run run.tape -- python agent.py",
)
