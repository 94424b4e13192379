"""The options that a model's check and a script's dry run both take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from shapecheck.render import FORMATS

Function = TypeVar("Function", bound=Callable[..., Any])

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

_FILE = click.Path(dir_okay=False, path_type=Path)
_OPTIONS = (
    click.option("--max-memory", metavar="SIZE", help="A budget for peak memory, as in 8GiB."),
    click.option(
        "--ignore", metavar="RULE", multiple=True, help="Silence a rule. Repeat for more."
    ),
    click.option("--fix", is_flag=True, help="Apply the safe fixes, then report on the result."),
    click.option("--diff", is_flag=True, help="Print the edits that --fix would make."),
    click.option("--depth", metavar="N", help="Show the layers down to this depth."),
    click.option("--watch", is_flag=True, help="Check again on every save."),
    click.option("--config", type=_FILE, help="The pyproject.toml to read. Default: the nearest."),
    click.option("--isolated", is_flag=True, help="Take no defaults from a pyproject.toml."),
    click.option("--only", metavar="NAME", multiple=True, help="Check just this entry of it."),
    click.option(
        "--format",
        "form",
        type=click.Choice(FORMATS, case_sensitive=False),
        metavar="NAME",
        help=f"{', '.join(FORMATS)}. Default: by the ending of -o, or else table.",
    ),
    click.option(
        "-o", "--output", "path", type=_FILE, help="Write the report here, not to stdout."
    ),
)


def shared_options(function: Function) -> Function:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def as_typed(options: Mapping[str, object]) -> dict[str, object]:
    """Those that were given, under the names that error messages should quote."""
    return {name.replace("_", "-"): value for name, value in options.items() if value != ()}
