"""The models under `[tool.shapecheck.models]` in pyproject.toml."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shapecheck.analysis.job import Job
from shapecheck.config.options import Options, read_values
from shapecheck.config.shapes import parse_spec
from shapecheck.errors import CannotCheckError
from shapecheck.support.files import accessing
from shapecheck.support.spelling import unknown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_EXAMPLE = """
    [tool.shapecheck.models.net]
    model = "model.py:Net"
    input = ["32,3,32,32"]"""


def find(start: Path) -> Path:
    """The nearest pyproject.toml with a `[tool.shapecheck]` table, from `start` upwards."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if path.is_file() and _our_table(path) is not None:
            return path
    raise CannotCheckError(
        "no model to check: name one, as in `shapecheck model.py:Net -i 32,3,32,32`, "
        f"or list some in a pyproject.toml in or above {start}:\n{_EXAMPLE}"
    )


def read_jobs(path: Path, overrides: Mapping[str, object] | None = None) -> list[Job]:
    """A job for each model. Its keys win over `[tool.shapecheck]`, and `overrides` over both."""
    overriding = read_values(overrides or {})
    shared = dict(_our_table(path) or {})
    models = shared.pop("models", None)
    root, where = path.absolute().parent, "tool.shapecheck"
    try:
        defaults = _read_options(shared, root, also_valid=("models",))
        if not (models and isinstance(models, dict)):
            raise CannotCheckError(f"expected a table for each model, such as\n{_EXAMPLE}")
        jobs = []
        for name, entry in models.items():
            where = f"tool.shapecheck.models.{name}"
            jobs.append(_job(name, entry, root, defaults, overriding))
    except CannotCheckError as error:
        raise CannotCheckError(f"{path}: [{where}]: {error}") from None
    return jobs


def _our_table(path: Path) -> dict[str, Any] | None:
    try:
        with accessing(path, "read"):
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise CannotCheckError(f"{path} is not UTF-8, as TOML must be: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise CannotCheckError(f"{path} is not valid TOML: {error}") from None
    tools = document.get("tool")
    table = tools.get("shapecheck") if isinstance(tools, dict) else None
    return table if isinstance(table, dict) else None


def _job(
    name: str, entry: object, root: Path, defaults: dict[str, Any], overriding: dict[str, Any]
) -> Job:
    if not isinstance(entry, dict):
        raise CannotCheckError(f"expected a table, such as\n{_EXAMPLE}")
    model, inputs = entry.pop("model", None), entry.pop("input", [])
    own = _read_options(entry, root, also_valid=("model", "input"))
    if not isinstance(model, str):
        raise CannotCheckError('it needs a string such as `model = "model.py:Net"`')
    layers = (defaults, own, overriding)
    merged = defaults | own | overriding
    merged["ignore"] = [rule for layer in layers for rule in layer.get("ignore", ())]
    merged["dim"] = {dim: size for layer in layers for dim, size in layer.get("dim", {}).items()}
    specs = list(map(parse_spec, _inputs(inputs)))
    return Job(model, specs, options=Options.parse(merged), name=name, root=root)


def _read_options(table: dict[str, Any], root: Path, also_valid: tuple[str, ...]) -> dict[str, Any]:
    values = read_values(table, also_valid)
    if "target" in values:
        values["target"] = _spec(values["target"], "target")
    return {
        key: root / value if isinstance(value, Path) else value for key, value in values.items()
    }


def _inputs(value: object) -> list[str]:
    """`input` is one shape or a list of them."""
    if isinstance(value, list) and not any(isinstance(item, int) for item in value):
        return [_spec(item, "input") for item in value]
    return [_spec(value, "input")]


def _spec(value: object, key: str) -> str:
    if isinstance(value, list) and all(isinstance(size, int | str) for size in value):
        return ",".join(map(str, value))
    if not isinstance(value, str):
        raise CannotCheckError(f'{key}: `{value}` is not a shape such as "32,3,32,32"')
    return value


def select(jobs: list[Job], names: tuple[str, ...]) -> list[Job]:
    """The jobs with these names, or all of them if none is named."""
    known = [str(job.name) for job in jobs]
    for name in names:
        if name not in known:
            raise unknown("model", name, known)
    return [job for job in jobs if not names or job.name in names]
