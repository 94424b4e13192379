"""What is asked of one run of a script, and what comes of it. Both cross between processes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shapecheck.config.options import Options
from shapecheck.config.shapes import InputSpec
from shapecheck.report.script import ScriptReport

BranchSide = tuple[str, int, bool]  # the file and line of an `if`, and how its test came out


class Request(NamedTuple):
    script: str  # a path, or "-m package.module"
    options: Options
    inputs: Sequence[InputSpec]  # a batch, for a loader whose data is not at hand
    root: Path
    # How to shorten and guess. A second run varies these.
    budget: int = 25_000  # torch calls, roughly, up to which loops run in full
    extra_turns: int = 0
    second_guess: bool = False
    forced: frozenset[BranchSide] = frozenset()  # each is taken once, whatever its test says
    # Changes that may make it fit its card.
    batch_divisor: int = 1
    checkpointing: bool = False


class Stop(NamedTuple):
    """An exception that ended the script, and what of our doing came before it."""

    text: str  # where it was raised, and what it says
    progress: int  # how many models and batches had come by then
    branches: frozenset[BranchSide]  # those that lead to it
    may_be_for_lack: bool  # it is of a kind that something missing or unfinished gives
    after_skip: bool
    after_guess: bool
    untaken: frozenset[BranchSide]  # branches that a guess kept from ever being taken
    is_guessed_check: bool  # it was raised on a guessed condition


class Result(NamedTuple):
    report: ScriptReport | None  # None if the script could not be followed
    refusal: str = ""  # why not
    stop: Stop | None = None
    branches: frozenset[BranchSide] = frozenset()  # all that were taken
