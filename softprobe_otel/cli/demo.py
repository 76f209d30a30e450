"""`demo`."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from softprobe_otel.config.options import VARIABLE_PREFIX
from softprobe_otel.demo.world import running_world

_TAPE = "demo.tape"
_KEY = "DEMO_API_KEY"
_TASK = "Order B-7 never arrived."


@click.command()
@click.option("--keep", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), help="Keep the tape here.")
def demo(keep: Path | None) -> None:
    """Record a bundled agent, stop its loopback world, and replay it.

    \b
    Example:
      softprobe-otel demo --keep demo
    """
    with contextlib.nullcontext(keep) if keep else tempfile.TemporaryDirectory() as name:
        folder, key = Path(name), f"demo-{secrets.token_hex(16)}"
        folder.mkdir(parents=True, exist_ok=True)
        with running_world() as world:
            agent = [_TAPE, "--", sys.executable, "-m", "softprobe_otel.demo.agent", world]
            recorded = _step(
                "1. Record the agent, with a key, against a live world", folder, ["record", *agent, _TASK], key
            )
        replayed = _step("2. Stop the world, drop the key, and replay", folder, ["replay", *agent, _TASK])
        _step("3. Look at the tape", folder, ["show", _TAPE])
        changed = ["replay", *agent, "Order B-8 never arrived."]
        _step("4. Change the prompt: the replay fails, and says why", folder, changed, expected=3)
        if replayed != recorded or key in (folder / _TAPE).read_text(encoding="utf-8"):
            raise click.ClickException("the replay printed something else, or the key reached the tape")
    click.secho("\nThe replay printed exactly what the recording did, and the key is not on the tape.", bold=True)
    click.echo("Now your own agent:  softprobe-otel record run.tape -- python agent.py")


def _step(title: str, folder: Path, arguments: list[str], key: str = "", expected: int = 0) -> str:
    click.secho(f"\n{title}", bold=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith((VARIABLE_PREFIX, _KEY))}
    command = [sys.executable, "-m", "softprobe_otel", *arguments]
    environment |= {_KEY: key} if key else {}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    summary = (
        done.stderr[max(done.stderr.rfind("softprobe-otel: "), 0) :] if done.returncode == expected else done.stderr
    )
    click.echo(done.stdout + click.style(summary, dim=True), nl=False)
    if done.returncode != expected:
        raise click.ClickException(f"this step exited with {done.returncode}, not {expected}")
    return done.stdout
