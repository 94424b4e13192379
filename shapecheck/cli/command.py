"""The command line. Whatever `--help` and `--explain` do not need is imported where it is used."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from shapecheck.cli import checks, output
from shapecheck.errors import CannotCheckError
from shapecheck.render import FORMATS

_FILE = click.Path(dir_okay=False, path_type=Path)


class _Command(click.Command):
    """Keeps what follows `--` apart from MODEL, which click would not."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["args"] = args[cut + 1 :] or None
        return rest


@click.command(
    cls=_Command,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "allow_extra_args": True,
    },
)
@click.argument("model", required=False)
@click.option(
    "-i",
    "--input",
    metavar="SPEC",
    multiple=True,
    help="One input, as [name=]dims[:dtype]: 32,3,32,32 or mask=B,T:bool. Repeat for more. "
    "state.0= and cond.text= name the parts of a tuple and a dict.",
)
@click.option(
    "--arg",
    metavar="NAME=VALUE",
    multiple=True,
    help="Another argument of forward, as a Python literal: causal=True. Repeat for more.",
)
@click.option(
    "--mode",
    metavar="train|eval",
    help="A whole training step, or one forward without gradients. Default: the model's own.",
)
@click.option("--loss", metavar="NAME", help="A torch.nn loss, or file.py:name.")
@click.option("--target", metavar="SPEC", help="The loss's target. Default: inferred.")
@click.option("--device", metavar="cuda|cpu", help="Whose memory to describe. Default: cuda.")
@click.option("--precision", metavar="NAME", help="32, bf16-mixed, 16-mixed, bf16-true or 16-true.")
@click.option("--optimizer", metavar="NAME", help="adamw (default), adam, sgd, sgd-momentum, ...")
@click.option("--accumulate", metavar="N", help="Accumulate gradients over N batches.")
@click.option(
    "--checkpointing", is_flag=True, default=None, help="Recompute each repeated block in backward."
)
@click.option(
    "--gpu", metavar="NAME", help="Time the step on a card: h100, t4, ... or a TOML file."
)
@click.option("--strategy", metavar="ddp|fsdp", help="Give the memory per device.")
@click.option("--devices", metavar="N", help="The number of devices for --strategy.")
@click.option("--fit", metavar="SIZE|gpu", help="Find the largest batch that runs, as in 24GiB.")
@click.option("--vary", metavar="NAME", help="The named dimension for --fit to vary.")
@click.option("--dim", metavar="NAME=N", multiple=True, help="The size of a named dimension.")
@click.option("--max-params", metavar="N", help="A budget for parameters, as in 5M.")
@click.option("--max-trainable-params", metavar="N", help="A budget for trainable parameters.")
@click.option("--max-flops", metavar="N", help="A budget for forward FLOPs, as in 2G.")
@click.option("--max-macs", metavar="N", help="A budget for forward MACs.")
@click.option("--max-memory", metavar="SIZE", help="A budget for peak memory, as in 8GiB.")
@click.option("--baseline", metavar="FILE", help="Compare with a saved JSON report.")
@click.option("--checkpoint", metavar="FILE", help="Would these weights load into the model?")
@click.option("--ignore", metavar="RULE", multiple=True, help="Silence a rule. Repeat for more.")
@click.option("--explain", metavar="RULE", help="Print a rule's page and exit.")
@click.option("--depth", metavar="N", help="Show the layers down to this depth.")
@click.option("--watch", is_flag=True, help="Check again on every save.")
@click.option("--config", type=_FILE, help="The pyproject.toml to read. Default: the nearest.")
@click.option("--isolated", is_flag=True, help="Take no defaults from a pyproject.toml.")
@click.option("--only", metavar="NAME", multiple=True, help="Check just this configured model.")
@click.option(
    "--format",
    "form",
    type=click.Choice(FORMATS, case_sensitive=False),
    metavar="NAME",
    help=f"{', '.join(FORMATS)}. Default: by the ending of -o, or else table.",
)
@click.option("-o", "--output", "path", type=_FILE, help="Write the report here, not to stdout.")
@click.version_option(package_name="shapecheck", message="%(prog)s %(version)s")
def command(
    explain: str | None, watch: bool, form: str | None, path: Path | None, **arguments: Any
) -> None:
    """Show a PyTorch model's shapes, FLOPs, memory and mistakes, without running it.

    \b
    MODEL is one of:
      model.py:Net                     a class, a factory or an instance
      model.py                         the file's one model
      package.module:name              the same, by import path
      lesson.ipynb:Net                 the same, from a notebook
      "timm:create_model('resnet50')"  any expression among a module's names
      (none)                           every model in pyproject.toml

    Exits with 0 if all is well, 1 on an error, a warning or an exceeded budget, and 2 if the
    model could not be checked.
    """
    with checks.as_command():
        if explain is not None:
            from shapecheck.report import catalog

            output.to_stdout(catalog.explain(explain), "table")
            return
        destination = output.Destination.of(path, form)
        make_jobs = partial(_jobs, click.get_current_context().args, **arguments)
        checks.execute(make_jobs, destination, watch=watch)


def _jobs(
    extra: Sequence[str],
    model: str | None,
    config: Path | None,
    isolated: bool,
    only: tuple[str, ...],
    **options: object,
) -> checks.Work:
    from shapecheck.analysis.pyproject import find, model_job, nearest, read_jobs, select

    if extra:
        raise CannotCheckError(
            f"unexpected {' '.join(extra)!r}: give one MODEL and each input as `-i 32,3,32,32`, "
            "in quotes if it holds spaces"
        )
    # Error messages quote the options under their command-line names.
    given = {name.replace("_", "-"): value for name, value in options.items() if value != ()}
    if model is None:
        if "input" in given or isolated:
            option = "--isolated" if isolated else "--input"
            raise CannotCheckError(f"{option} needs a MODEL, as in `shapecheck model.py:Net`")
        config = config or find(Path.cwd())
        return checks.Work(select(read_jobs(config, given), only), config)
    if only:
        raise CannotCheckError("--only chooses among the configured models: leave MODEL out")
    config = None if isolated else config or nearest(Path.cwd())
    return checks.Work([model_job(model, given, config)], config)
