"""Run the command on the cases that tests/acceptance/cases lists."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  every optimizer imports it, so each dry run's child would
from click.testing import CliRunner

from shapecheck.cli.command import command

CASES = Path(__file__).parents[1] / "acceptance" / "cases"


def skips(case):
    absent = [library for library in case.get("needs", []) if not find_spec(library)]
    return [pytest.mark.skip(f"needs {library}") for library in absent]


def for_each(*manifests, where=bool):
    """Parametrize a test by `case`: each entry of the manifests, with the folder that it is in."""
    cases = [
        pytest.param(
            {"home": (CASES / manifest).parent, **case}, id=case["name"], marks=skips(case)
        )
        for manifest in manifests
        for case in json.loads((CASES / manifest).read_text(encoding="utf-8"))
        if where(case)
    ]
    return pytest.mark.parametrize("case", cases)


@dataclass
class Result:
    exit_code: int
    stderr: str
    report: dict

    @property
    def problems(self):
        return [found for found in self.report["findings"] if found["severity"] != "note"]

    @property
    def has_error(self):
        return any(found["severity"] == "error" for found in self.problems)


def invoke(folder, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    return Result(result.exit_code, result.stderr, json.loads(result.stdout or "{}"))


def check(folder, model, inputs, *options):
    return invoke(
        folder, [model, *(f"--input={spec}" for spec in inputs), *options, "--format=json"]
    )


def dry_run(folder, script, args=(), options=()):
    return invoke(folder, ["run", *options, "--format=json", script, *args])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
