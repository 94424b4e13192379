"""The `shapecheck run` command."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shapecheck.cli import checks
from shapecheck.cli.output import Destination
from shapecheck.cli.shared_options import CONTEXT, as_typed, shared_options
from shapecheck.errors import CannotCheckError

if TYPE_CHECKING:
    from shapecheck.cli.jobs import Work


@click.command(context_settings={**CONTEXT, "allow_interspersed_args": False})
@click.argument("script", required=False)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option(
    "--device", metavar="cuda|cpu", help="Tell the script that it has a GPU (default), or none."
)
@click.option("--gpu", metavar="NAME", help="Time the run on a card: h100, t4, ... or a TOML file.")
@click.option("--devices", metavar="N", help="How many processes torchrun would start.")
@click.option(
    "-i",
    "--input",
    metavar="SPEC",
    multiple=True,
    help="One tensor of a batch, for a DataLoader whose data is not at hand. Repeat for more.",
)
@shared_options
def run(
    watch: bool, fix: bool, diff: bool, form: str | None, path: Path | None, **arguments: Any
) -> None:
    """Dry-run a training script: its mistakes, its peak memory and its time, with no GPU.

    SCRIPT is train.py, lesson.ipynb or `-m package.train`, and all that follows it goes to the
    script. With no SCRIPT, every script in pyproject.toml is run. No file is changed.

    Exits with 0 if all is well, 1 on an error, a warning or an exceeded budget, and 2 if the
    script could not be checked.
    """
    _note_own_options(arguments["args"])
    with checks.as_command():
        plan = partial(_work, **arguments)
        checks.execute(plan, Destination.of(path, form), watch=watch, fix=fix, diff=diff)


def _note_own_options(args: Sequence[str]) -> None:
    """A script that reads no arguments would swallow a budget that was put after it."""
    own = {name for option in run.params for name in option.opts if name.startswith("--")}
    if found := [name for arg in args if (name := arg.partition("=")[0]) in own]:
        note = f"note: {', '.join(found)} went to the script; shapecheck's options come before it"
        click.echo(note, err=True)


def _work(
    script: str | None,
    is_module: bool,
    config: Path | None,
    isolated: bool,
    only: tuple[str, ...],
    **options: object,
) -> Work:
    from shapecheck.analysis.pyproject import script_job
    from shapecheck.cli.jobs import Selection

    selection, given = Selection(config, isolated, only), as_typed(options)
    if script is not None:
        return selection.named(partial(script_job, "-m " * is_module + script, given))
    if is_module:
        raise CannotCheckError("-m needs a module, as in `shapecheck run -m package.train`")
    return selection.listed(given, ["scripts"])
