"""Snapshot files: one for each call, so that parallel workers never write the same file."""

from __future__ import annotations

import hashlib
import re
from fractions import Fraction
from pathlib import Path

import pytest

from shapecheck.compare import profile
from shapecheck.compare.diff import compare
from shapecheck.errors import CannotCheckError
from shapecheck.pytest_plugin.verdict import UnexpectedError
from shapecheck.render import changes
from shapecheck.render.diagnostics import location
from shapecheck.report import FIGURES, Diff, Report
from shapecheck.support.files import write_atomically

FOLDER = "model_snapshots"

_LONGEST_NAME = 80
_UPDATE = "run `pytest --shapecheck-update`"


def path_for(item: pytest.Item, call: int) -> Path:
    """`model_snapshots/test_file/test_name.json`, beside the test's file."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, item.name])
    portable = re.sub(r"[^a-z0-9_.\[\]-]", "_", name.lower())[:_LONGEST_NAME]
    if portable != name:  # two names must stay two files, even where case is ignored
        portable += "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    suffix = f".{call}.json" if call > 1 else ".json"
    return item.path.parent / FOLDER / item.path.stem / (portable + suffix)


def parse_tolerance(value: str | float) -> Fraction:
    """A share, from "5%" or 0.05."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e-\d\d?)?) ?(%?)", str(value).strip())
    if match is None:
        raise CannotCheckError(f'tolerance: `{value}` is not a share such as "5%" or 0.05')
    number = Fraction(match[1])
    if number >= 1 and not match[2]:
        raise CannotCheckError(f'tolerance: `{value}` is ambiguous; did you mean "{value}%"?')
    return number / 100 if match[2] else number


def update(path: Path, report: Report) -> str | None:
    """Write the snapshot if it differs, and say so."""
    current = _profile(report)
    try:
        if profile.read(path) == current:
            return None
    except profile.NewerFormatError:
        raise
    except CannotCheckError:
        pass  # it is missing, or damaged as by a merge conflict: writing it is the remedy
    write_atomically(path, current.as_snapshot())
    return "snapshot written"


def verify(path: Path, report: Report, tolerance: Fraction | None) -> None:
    shown = location(str(path), None)
    if not path.exists():
        raise UnexpectedError("no snapshot", f"{shown} is missing: {_UPDATE}, and commit it")
    try:
        saved = profile.read(path)
    except profile.NewerFormatError:
        raise
    except CannotCheckError as error:
        raise CannotCheckError(f"{error}; to write it again, {_UPDATE}") from None
    diff = compare(saved, _profile(report))
    if fault := _fault(diff, tolerance):
        lines = [f"{report.model} {fault} since {shown}", *changes.lines(diff)]
        raise UnexpectedError("changed", "\n".join([*lines, f"If that is intended, {_UPDATE}."]))


def _profile(report: Report) -> profile.Profile:
    current = profile.Profile.of(report)
    if not current.exact:
        raise CannotCheckError("an ignored error left the figures partial, so unfit for a snapshot")
    return current


def _fault(diff: Diff, tolerance: Fraction | None) -> str:
    if tolerance is None or diff.context:
        return "has changed" if diff.changed else ""
    grown = [
        FIGURES[what] for what, old, new in diff.totals if int(new) > int(old) * (1 + tolerance)
    ]
    return f"has grown by over {float(100 * tolerance):g}% in {', '.join(grown)}" if grown else ""
