"""The part of a report that is compared, and the files that hold it: reports and snapshots."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shapecheck.errors import CannotCheckError
from shapecheck.report import FIGURES, SCHEMA, Report, TensorSpec
from shapecheck.support.entry_point import worded
from shapecheck.support.files import accessing

SNAPSHOT_VERSION = 1

_WITH_WORKSPACES = "includes_workspaces"


class NewerFormatError(CannotCheckError):
    """A later shapecheck wrote the file, so this one must neither read nor replace it."""


class NotRecordedError(CannotCheckError):
    """A project's report is from before the model was added, or could not check it."""


class Row(NamedTuple):
    """A layer's own figures, over all its calls."""

    name: str
    type: str
    params: int
    macs: int


class Profile(NamedTuple):
    """The figures of a report that a baseline or a snapshot is compared by."""

    context: Mapping[str, str]  # what was run, and what came out
    totals: Mapping[str, int]  # under the keys of FIGURES
    layers: tuple[Row, ...]
    exact: bool = True  # False if the run stopped early or rests on a repair
    lacks_workspaces: bool = False  # its CUDA peak is from 0.1, which left them out

    @classmethod
    def of(cls, report: Report) -> Profile:
        return _from_report(report.to_dict())

    def as_snapshot(self) -> str:
        """JSON with one fact to a line, so that a change reads well in a pull request."""
        head = {"version": SNAPSHOT_VERSION, "context": self.context, "totals": self.totals}
        if self.context.get("device") == "cuda":
            head[_WITH_WORKSPACES] = not self.lacks_workspaces
        rows = ",\n".join(f"    {json.dumps(row._asdict())}" for row in self.layers)
        opening = json.dumps(head, indent=2).removesuffix("\n}")
        return f'{opening},\n  "layers": [\n{rows}\n  ]\n}}\n'


def read(path: Path, model: str | None = None) -> Profile:
    """The profile in a snapshot or a JSON report; in a whole project's report, that of `model`."""
    with accessing(path, "read"):
        content = path.read_bytes()
    try:
        data = json.loads(content)
        if "schema" not in data:
            _refuse_newer(path, data["version"], SNAPSHOT_VERSION)
            return _from_snapshot(data)
        _refuse_newer(path, data["schema"], SCHEMA)
        if "script" in data:
            raise CannotCheckError(f"{path} is a script's report; a baseline is a model's")
        if "models" in data:
            data = _choose(path, data["models"], model)
        if "error" in data:
            raise NotRecordedError(f"{path.name} has no figures for this model")
        return _from_report(data)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CannotCheckError(f"{path} is not valid JSON: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else "its layout differs"
        raise CannotCheckError(
            f"{path} is neither a snapshot nor a report from `--format json`: {fault}"
        ) from None


def _refuse_newer(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, which is newer than this shapecheck reads "
            f"({newest}): upgrade shapecheck"
        )


def _choose(path: Path, models: dict[str, Any], name: str | None) -> Any:
    if name is not None:
        return models.get(name, {"error": "a new model"})
    if len(models) != 1:
        raise CannotCheckError(
            f"{path} holds several models ({', '.join(models)}): "
            + worded("leave MODEL out, and choose one with --only NAME", "give one model's report")
        )
    return next(iter(models.values()))


def _from_snapshot(data: Mapping[str, Any]) -> Profile:
    context = {key: str(value) for key, value in data["context"].items()}
    lacks = context.get("device") == "cuda" and not data.get(_WITH_WORKSPACES)
    return Profile(context, _totals(data["totals"]), _rows(data["layers"]), lacks_workspaces=lacks)


def _from_report(data: Mapping[str, Any]) -> Profile:
    context = {
        "inputs": _tensors(data.get("inputs", ())),
        "outputs": _tensors(data["outputs"]),
        "mode": data.get("mode"),
        "device": data.get("device"),
        **data.get("settings", {}),
        "uncounted operators": ", ".join(sorted(data.get("uncounted_ops", ()))),
    }
    return Profile(
        {key: str(value) for key, value in context.items() if value},
        _totals({**data, "memory": data["memory"]["peak"]}),
        _rows(data["layers"]),
        exact=data.get("complete", True) and not data.get("repaired"),
        lacks_workspaces=data.get("device") == "cuda" and not data["memory"].get(_WITH_WORKSPACES),
    )


def _tensors(specs: Iterable[Mapping[str, Any]]) -> str:
    tensors = (TensorSpec(tuple(spec["shape"]), spec["dtype"]) for spec in specs)
    return ", ".join(f"{tensor} {tensor.dtype}" for tensor in tensors)


def _totals(figures: Mapping[str, Any]) -> dict[str, int]:
    return {figure: int(figures[figure]) for figure in FIGURES}


def _rows(layers: Iterable[Mapping[str, Any]]) -> tuple[Row, ...]:
    rows: dict[str, Row] = {}
    for layer in layers:
        name = str(layer["name"])
        row = rows.get(name) or Row(name, str(layer["type"]), 0, 0)
        params, macs = row.params + int(layer["params"]), row.macs + int(layer["macs"])
        rows[name] = row._replace(params=params, macs=macs)
    return tuple(rows.values())
