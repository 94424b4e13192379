"""From a loss as the user gives it to one that a step can call."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from shapecheck.errors import CannotCheckError
from shapecheck.load.construct import required_arguments
from shapecheck.support.entry_point import worded
from shapecheck.support.spelling import unknown


def loss_for(given: Any) -> Callable[..., Any]:
    """`given` is a name, perhaps with arguments, or else a class or a callable."""
    loss, args, kwargs = _parse(given) if isinstance(given, str) else (given, [], {})
    if not callable(loss):
        raise CannotCheckError(f"a loss must be a name or a callable, not {type(loss).__name__}")
    name = getattr(loss, "__name__", type(loss).__name__)
    try:
        if isinstance(loss, type):
            loss = loss(*args, **kwargs)
        elif args:
            raise TypeError("give its settings by keyword")
        elif kwargs:
            inspect.signature(loss).bind_partial(**kwargs)
            loss = partial(loss, **kwargs)
    except (TypeError, ValueError) as error:
        raise CannotCheckError(f"cannot build the loss {name}: {error}") from None
    needed = required_arguments(loss.forward if isinstance(loss, nn.Module) else loss)
    if len(needed) > len(("output", "target")):
        raise CannotCheckError(
            f"{name} needs {', '.join(needed)}, but a loss is given only the output and a target: "
            "call it from a function of those two, and give that, as in "
            + worded("--loss model.py:my_loss", "loss=my_loss")
        )
    return loss  # type: ignore[no-any-return]


def _parse(text: str) -> tuple[Any, list[Any], dict[str, Any]]:
    """As people type it: `CrossEntropyLoss`, `nn.MSELoss(reduction="sum")`, `F.nll_loss`, `mse`."""
    name, bracket, arguments = text.partition("(")
    loss = _named(name.strip())
    try:
        call = ast.parse(f"loss({arguments if bracket else ')'}", mode="eval").body
        if isinstance(call, ast.Call):
            settings = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
            return loss, list(map(ast.literal_eval, call.args)), settings
    except (SyntaxError, ValueError):
        pass
    raise CannotCheckError(
        f"cannot read the loss `{text}`: its arguments must be plain numbers or quoted strings. "
        + worded(
            "Build any other in your file, and name it, as in --loss model.py:criterion",
            "Build any other yourself, and pass it, as in loss=criterion",
        )
    )


def _named(name: str) -> Any:
    classes = {name: item for name, item in vars(nn).items() if "Loss" in name}
    functions = {
        name: item
        for name, item in vars(F).items()
        if name.endswith(("_loss", "entropy", "_logits", "_div"))
    }
    known = {_plain(name): item for name, item in (functions | classes).items()}
    if (loss := known.get(_plain(name.rpartition(".")[2]))) is None:
        raise unknown("loss", name, list(classes))
    return loss


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").removesuffix("loss")
