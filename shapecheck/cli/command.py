"""The command line. Whatever `--help` and `--explain` do not need is imported where it is used."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shapecheck.errors import CannotCheckError
from shapecheck.render import FORMATS, render
from shapecheck.support.files import write_atomically
from shapecheck.support.terminal import for_stdout, progress, stdout_to_stderr, wants_colour

if TYPE_CHECKING:
    from shapecheck.analysis.job import Job
    from shapecheck.report import Outcome

CANNOT_CHECK = 2
INTERRUPTED = 130

_FORMAT_OF_SUFFIX = {".json": "json", ".md": "markdown", ".html": "html", ".sarif": "sarif"}
_SOURCES = (".py", ".ipynb", ".toml")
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
    "inputs",
    metavar="SPEC",
    multiple=True,
    help="One input, as [name=]dims[:dtype]: 32,3,32,32 or mask=B,T:bool. Repeat for more.",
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
@click.option("--only", metavar="NAME", multiple=True, help="Check just this configured model.")
@click.option(
    "--format",
    "form",
    type=click.Choice(FORMATS, case_sensitive=False),
    metavar="NAME",
    help=f"{', '.join(FORMATS)}. Default: by the ending of -o, or else table.",
)
@click.option("-o", "--output", type=_FILE, help="Write the report here, not to stdout.")
@click.version_option(package_name="shapecheck", message="%(prog)s %(version)s")
def command(
    explain: str | None, watch: bool, form: str | None, output: Path | None, **arguments: Any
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
    if extra := click.get_current_context().args:
        raise click.UsageError(
            f"unexpected {' '.join(extra)!r}: give one MODEL and each input as `-i 32,3,32,32`, "
            "in quotes if it holds spaces"
        )
    output = _destination(output, arguments["checkpoint"])
    form = form or _FORMAT_OF_SUFFIX.get(output.suffix.lower() if output else "", "table")
    try:
        if explain is not None:
            from shapecheck.report import catalog

            click.echo(for_stdout(catalog.explain(explain)))
        elif watch:
            _watch(arguments, form, output)
        else:
            sys.exit(_check(_jobs(**arguments), form, output))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        click.echo(f"error: {_describe(error)}", err=True)
        sys.exit(CANNOT_CHECK)


def _destination(output: Path | None, checkpoint: str | None) -> Path | None:
    """The file for the report, which must not replace code or weights. None is stdout."""
    if output is None or output == Path("-"):
        return None
    is_checkpoint = checkpoint is not None and output.resolve() == Path(checkpoint).resolve()
    if is_checkpoint or output.suffix.lower() in _SOURCES:
        raise click.UsageError(f"-o names the report to write, and {output} is no place for one")
    return output


def _watch(arguments: dict[str, Any], form: str, output: Path | None) -> None:
    from shapecheck.analysis.pyproject import find

    options = [job.options for job in _jobs(**arguments)]  # bad usage ends the command here
    if not hasattr(os, "fork"):
        raise CannotCheckError("--watch needs Linux, macOS or WSL")
    files = [file for each in options for file in (each.baseline, each.checkpoint) if file]
    if arguments["model"] is None:
        files.append(arguments["config"] or find(Path.cwd()))
    with progress("importing torch"):
        from shapecheck.cli.watch import watch
    _resume_collector()
    watch(lambda: _check(_jobs(**arguments), form, output), files)


def _check(jobs: Sequence[Job], form: str, output: Path | None) -> int:
    """Check the models, write the report, and return the exit status."""
    if form == "html" and len(jobs) > 1:
        raise CannotCheckError("--format html shows one model: choose it with --only NAME")
    outcomes = _run(jobs)
    for outcome in outcomes:
        if outcome.report is None and outcome.name is None:
            raise CannotCheckError(outcome.error)
    _write(outcomes, form, output, jobs[0].options.depth)
    return max(outcome.status for outcome in outcomes)


def _jobs(
    model: str | None,
    inputs: tuple[str, ...],
    config: Path | None,
    only: tuple[str, ...],
    **options: object,
) -> list[Job]:
    if model is not None:
        from shapecheck.analysis.job import Job
        from shapecheck.config.options import Options
        from shapecheck.config.shapes import parse_spec

        if config or only:
            raise CannotCheckError("--config and --only choose models themselves: leave MODEL out")
        specs = list(map(parse_spec, inputs))
        return [Job(model, specs, options=Options.parse(_as_typed(options)))]
    if inputs:
        raise CannotCheckError("--input needs a MODEL, as in `shapecheck model.py:Net -i 32,784`")

    from shapecheck.analysis.pyproject import find, read_jobs, select

    return select(read_jobs(config or find(Path.cwd()), _as_typed(options)), only)


def _as_typed(options: dict[str, object]) -> dict[str, object]:
    """The options under their command-line names, for error messages to quote."""
    return {name.replace("_", "-"): value for name, value in options.items()}


def _run(jobs: Sequence[Job]) -> list[Outcome]:
    from shapecheck.report import Outcome

    outcomes = []
    for number, job in enumerate(jobs, start=1):
        label = (
            f"[{number}/{len(jobs)}] checking {job.name}" if job.name else f"checking {job.model}"
        )
        with stdout_to_stderr(), progress(label, at_once=bool(job.name)):
            try:
                outcomes.append(Outcome(job.name, job.run()))
            except (Exception, SystemExit) as error:  # one model must not stop the others
                outcomes.append(Outcome(job.name, error=_describe(error)))
        if number < len(jobs):
            _resume_collector()
    return outcomes


def _resume_collector() -> None:
    """The process starts with the collector off. A long run needs it, but not for torch itself."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _write(outcomes: list[Outcome], form: str, output: Path | None, depth: int | None) -> None:
    colour = output is None and wants_colour(sys.stdout)
    document = render(outcomes, form, depth=depth, colour=colour) + "\n"
    if output:
        write_atomically(output, document)
        return
    # Only the table is for the terminal; the rest are files, whose encoding is UTF-8.
    encoded = for_stdout(document) if form == "table" else document.encode(errors="replace")
    with suppress(BrokenPipeError):  # a reader such as `head` has left; the verdict stands
        click.echo(encoded, nl=False)


def _describe(error: BaseException) -> str:
    if os.environ.get("SHAPECHECK_DEBUG"):
        import traceback

        traceback.print_exception(error)
    if isinstance(error, CannotCheckError):
        return str(error)
    return (
        f"shapecheck itself failed, so there is no verdict: {type(error).__name__}: {error}\n"
        "Please report it, with the details that SHAPECHECK_DEBUG=1 prints."
    )
