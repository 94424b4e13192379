"""Jobs from pyproject.toml and the command line: the defaults, then a table, then the options."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shapecheck.analysis.job import Job
from shapecheck.analysis.script_job import ScriptJob
from shapecheck.config.forward_arguments import Verbatim, gather, parse_argument
from shapecheck.config.options import SCRIPT_NAMES, Options, read_values
from shapecheck.config.shapes import parse_spec
from shapecheck.errors import CannotCheckError
from shapecheck.support.files import accessing
from shapecheck.support.spelling import unknown

_EXAMPLES = {
    "models": """
    [tool.shapecheck.models.net]
    model = "model.py:Net"
    input = ["32,3,32,32"]""",
    "scripts": """
    [tool.shapecheck.scripts.train]
    script = "train.py"
    args = ["--epochs", "90"]""",
}
_COMMANDS = {
    "models": "shapecheck model.py:Net -i 32,3,32,32",
    "scripts": "shapecheck run train.py",
}

AnyJob = Job | ScriptJob
_Settings = dict[str, Any]  # validated options under their Python names, with `input` and `arg`


def nearest(start: Path) -> Path | None:
    """The nearest pyproject.toml with a `[tool.shapecheck]` table, from `start` upwards."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if path.is_file() and _our_table(path) is not None:
            return path
    return None


def find(start: Path, kind: str = "models") -> Path:
    """`nearest`, for a command that has nothing else to check."""
    if path := nearest(start):
        return path
    raise CannotCheckError(
        f"no {kind[:-1]} to check: name one, as in `{_COMMANDS[kind]}`, "
        f"or list some in a pyproject.toml in or above {start}:\n{_EXAMPLES[kind]}"
    )


def read_jobs(
    path: Path,
    overrides: Mapping[str, object] | None = None,
    kinds: Sequence[str] = ("models", "scripts"),
) -> list[AnyJob]:
    """A job for each entry. Its keys win over `[tool.shapecheck]`, and `overrides` over both."""
    overriding = _read(overrides or {})
    table, root = _our_table(path) or {}, path.absolute().parent
    defaults, jobs = _defaults(path, table), list[AnyJob]()
    listed = {kind: table[kind] for kind in kinds if kind in table}
    for kind, entries in (listed or {kinds[0]: None}).items():
        if not (entries and isinstance(entries, dict)):
            raise CannotCheckError(
                f"{path}: [tool.shapecheck]: expected a table for each {kind[:-1]}, such as\n"
                + _EXAMPLES[kind]
            )
        for name, entry in entries.items():
            with _within(path, f"tool.shapecheck.{kind}.{name}"):
                target, own = _entry(entry, root, kind)
                job: AnyJob
                if kind == "models":
                    job = _model_job(target, _merge(defaults, own, overriding))
                else:
                    job = _script_job(
                        target, _merge(_for_scripts(defaults), own, _for_scripts(overriding))
                    )
                jobs.append(job._replace(name=name, root=root))
    return jobs


def script_job(script: str, given: Mapping[str, object], path: Path | None) -> ScriptJob:
    """The job for a SCRIPT on the command line, with the defaults of the file at `path`."""
    defaults = _defaults(path, _our_table(path) or {}) if path else {}
    return _script_job(script, _merge(_for_scripts(defaults), _read(given)))


def model_job(model: str, given: Mapping[str, object], path: Path | None) -> Job:
    """The job for a MODEL on the command line, with the defaults of the file at `path`."""
    defaults = _defaults(path, _our_table(path) or {}) if path else {}
    defaults.pop("baseline", None)  # a project's report, which holds the listed models only
    if path and ":" in defaults.get("loss", ""):
        file, _, name = defaults["loss"].partition(":")
        if (beside := path.absolute().parent / file).is_file():
            defaults["loss"] = f"{beside}:{name}"
    return _model_job(model, _merge(defaults, _read(given)))


def select(jobs: list[AnyJob], names: tuple[str, ...]) -> list[AnyJob]:
    """The jobs with these names, or all of them if none is named."""
    known = [str(job.name) for job in jobs]
    for name in names:
        if name not in known:
            raise unknown("name", name, known)
    return [job for job in jobs if not names or job.name in names]


def _our_table(path: Path) -> dict[str, Any] | None:
    with accessing(path, "read"):
        content = path.read_bytes()
    if b"shapecheck" not in content and not content.count(0):  # UTF-16 is refused below
        return None  # another tool's file is not ours to find fault with
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise CannotCheckError(f"{path} is not UTF-8, as TOML must be: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise CannotCheckError(f"{path} is not valid TOML: {error}") from None
    tools = document.get("tool")
    table = tools.get("shapecheck") if isinstance(tools, dict) else None
    return table if isinstance(table, dict) else None


@contextmanager
def _within(path: Path, table: str) -> Iterator[None]:
    try:
        yield
    except CannotCheckError as error:
        raise CannotCheckError(f"{path}: [{table}]: {error}") from None


def _defaults(path: Path, table: Mapping[str, Any]) -> _Settings:
    with _within(path, "tool.shapecheck"):
        return _read(table, path.absolute().parent, skip=tuple(_EXAMPLES))


def _entry(entry: object, root: Path, kind: str) -> tuple[str, _Settings]:
    key = kind[:-1]
    if not isinstance(entry, dict):
        raise CannotCheckError(f"expected a table, such as\n{_EXAMPLES[kind]}")
    own = _read(entry, root, skip=(key,))
    if not isinstance(target := entry.get(key), str):
        raise CannotCheckError(f"it needs a string for `{key}`, as in\n{_EXAMPLES[kind]}")
    return target, own


def _for_scripts(settings: _Settings) -> _Settings:
    """Of settings that models share, those that mean the same for a script."""
    return {key: value for key, value in settings.items() if key in SCRIPT_NAMES}


def _read(
    table: Mapping[str, Any], root: Path | None = None, skip: Sequence[str] = ()
) -> _Settings:
    """Validate a table, or the command line. Paths start at `root`."""
    apart = (*skip, "input", "arg")
    options = {key: value for key, value in table.items() if key not in apart}
    if root and str(options.get("gpu")).lower().endswith(".toml"):
        options["gpu"] = root / Path(options["gpu"]).expanduser()
    values = read_values(options, also_valid=apart)
    if root:
        values |= {key: root / value for key, value in values.items() if isinstance(value, Path)}
    if "target" in values:
        values["target"] = _spec(values["target"], "target")
    if "input" in table:
        values["input"] = list(map(parse_spec, _inputs(table["input"])))
    if "arg" in table:
        values["arg"] = _arguments(table["arg"])
    return values


def _merge(*layers: _Settings) -> _Settings:
    """Later layers win, but `ignore`, `dim` and `arg` add up."""
    merged: _Settings = {}
    for layer in layers:
        if layer.get("device") == "cpu":
            merged.pop("gpu", None)
        if "gpu" in layer:
            merged.pop("device", None)
        added = {
            key: merged[key] | layer[key]
            for key in {"ignore", "dim", "arg"} & merged.keys() & layer.keys()
        }
        merged |= layer | added
    return merged


def _model_job(model: str, settings: _Settings) -> Job:
    inputs, kwargs = gather(settings.pop("input", ()), settings.pop("arg", {}))
    return Job(model, list(inputs), kwargs, Options.parse(settings))


def _script_job(script: str, settings: _Settings) -> ScriptJob:
    inputs = settings.pop("input", ())
    return ScriptJob(script, inputs, Options.parse_for_script(settings))


def _inputs(value: object) -> list[str]:
    """`input` is one shape or a list of them."""
    if isinstance(value, list | tuple) and not any(isinstance(item, int) for item in value):
        return [_spec(item, "input") for item in value]
    return [_spec(value, "input")]


def _spec(value: object, key: str) -> str:
    if isinstance(value, list) and all(isinstance(size, int | str) for size in value):
        return ",".join(map(str, value))
    if not isinstance(value, str):
        raise CannotCheckError(f'{key}: `{value}` is not a shape such as "32,3,32,32"')
    return value


def _arguments(value: object) -> dict[str, Verbatim]:
    """`arg` is a table of values, or `NAME=VALUE` strings as on the command line."""
    if isinstance(value, dict):
        return {name: Verbatim(item) for name, item in value.items()}
    arguments: dict[str, Verbatim] = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        name, argument = parse_argument(str(text))
        if arguments.setdefault(name, argument) != argument:
            raise CannotCheckError(f"`{name}` is given twice")
    return arguments
