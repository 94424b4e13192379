"""The command line. Whatever `--help` and `--explain` do not need is imported where it is used."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shapecheck.cli import checks
from shapecheck.cli.output import Destination, to_stdout
from shapecheck.cli.run_command import run
from shapecheck.cli.shared_options import CONTEXT, as_typed, shared_options
from shapecheck.errors import CannotCheckError

if TYPE_CHECKING:
    from shapecheck.cli.jobs import Work


class _Command(click.Command):
    """Hands `shapecheck run` on, and keeps what follows `--` apart from MODEL."""

    def main(self, args: Sequence[str] | None = None, *rest: Any, **settings: Any) -> Any:
        args = sys.argv[1:] if args is None else args
        if list(args[:1]) == ["run"]:
            settings["prog_name"] = "shapecheck run"
            return run.main(args[1:], **settings)
        return super().main(args, *rest, **settings)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["args"] = args[cut + 1 :] or None
        return rest


@click.command(cls=_Command, context_settings={**CONTEXT, "allow_extra_args": True})
@click.argument("model", required=False, metavar="[MODEL] [-- ARGS]")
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
@click.option("--optimizer", metavar="NAME", help="adamw (default), adamw-8bit, adam, sgd, ...")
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
@click.option("--baseline", metavar="FILE", help="Compare with a saved JSON report.")
@click.option("--checkpoint", metavar="PATH", help="Would these weights load into the model?")
@click.option("--all", "every_model", is_flag=True, help="Check each model in the file MODEL.")
@shared_options
@click.option("--explain", metavar="RULE", help="Print a rule's page and exit.")
@click.version_option(package_name="shapecheck", message="%(prog)s %(version)s")
def command(
    explain: str | None,
    watch: bool,
    fix: bool,
    diff: bool,
    form: str | None,
    path: Path | None,
    **arguments: Any,
) -> None:
    """Show a PyTorch model's shapes, FLOPs, memory and mistakes, without running it.

    \b
    MODEL is one of:
      model.py:Net                     a class, a factory or an instance
      model.py                         the file's one model
      package.module:name              the same, by import path
      lesson.ipynb:Net                 the same, from a notebook
      "timm:create_model('resnet50')"  any expression among a module's names
      (none)                           every model and script in pyproject.toml

    ARGS go to the file that builds the model. To check a whole training script, see
    `shapecheck run --help`.

    Exits with 0 if all is well, 1 on an error, a warning or an exceeded budget, and 2 if the
    model could not be checked.
    """
    with checks.as_command():
        if explain is not None:
            from shapecheck.report import catalog

            to_stdout(catalog.explain(explain), "table")
            return
        plan = partial(_work, click.get_current_context().args, **arguments)
        checks.execute(plan, Destination.of(path, form), watch=watch, fix=fix, diff=diff)


def _work(
    extra: Sequence[str],
    model: str | None,
    every_model: bool,
    config: Path | None,
    isolated: bool,
    only: tuple[str, ...],
    **options: object,
) -> Work:
    from shapecheck.analysis.pyproject import model_job
    from shapecheck.cli.jobs import Selection

    if extra and model == "run":
        raise CannotCheckError("`run` comes first, as in `shapecheck run --gpu h100 train.py`")
    if extra:
        raise CannotCheckError(
            f"unexpected {' '.join(extra)!r}: give one MODEL and each input as `-i 32,3,32,32`, "
            "in quotes if it holds spaces"
        )
    if every_model and (model is None or ":" in Path(model).name):
        raise CannotCheckError("--all needs a file alone, as in `shapecheck model.py --all`")
    selection, given = Selection(config, isolated, only), as_typed(options)
    if model is None:
        return selection.listed(given, ["models", "scripts"])
    return selection.named(partial(model_job, model, given))._replace(every_model=every_model)
