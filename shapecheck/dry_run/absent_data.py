"""Let `-i` stand in for the batches of a loader whose data is not at hand.

A statement that fails for lack of a file is passed over, and its variables become absent. So is
each that needs those, until a `DataLoader` is given one.
"""

from __future__ import annotations

import ast
import errno
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, SequentialSampler

from shapecheck import sandbox
from shapecheck._compat.patches import Function, Patches
from shapecheck.config.shapes import InputSpec
from shapecheck.dry_run.absent_statements import Wrapper
from shapecheck.dry_run.absent_value import AbsentValue
from shapecheck.dry_run.session import DryRunSession
from shapecheck.errors import CannotCheckError
from shapecheck.ir.sites import OWNERS, USER, is_raise, raising_sites, users_site
from shapecheck.load.missing import first_cause, require
from shapecheck.sandbox.callers import frames
from shapecheck.support.entry_point import worded

PATCHES = Patches()


def advice() -> str:
    return "If it is a DataLoader's data, " + worded(
        "one `-i` for each tensor of a batch stands in for it, as in "
        "`shapecheck run -i 32,3,224,224 -i 32:int64 train.py`",
        'a shape for each tensor of a batch stands in for it: `input=["32,3,224,224", "32:int64"]`',
    )


_BATCHES = 100
_LINES_TO_RAISE = 4  # from `if not os.path.exists(path):`


class NoDataError(FileNotFoundError):
    """A data set is empty, as one is that lists a folder which is not there."""


class StandIns(Dataset[Any]):
    """Samples of the shapes that were given. Whole numbers are all 1."""

    def __init__(self, specs: Sequence[InputSpec], batch_size: int, cause: BaseException) -> None:
        self._specs = specs
        self._length = _BATCHES * batch_size
        self._cause = cause

    def __getattr__(self, name: str) -> Any:
        """As for `loader.dataset.classes`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return AbsentValue(self._cause)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        tensors = [_sample(spec) for spec in self._specs]
        if all(spec.name for spec in self._specs):
            return {spec.name: tensor for spec, tensor in zip(self._specs, tensors, strict=True)}
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


class _InOrder(SequentialSampler):
    def set_epoch(self, epoch: int) -> None:
        """The script's own sampler may have been a distributed one."""


def _sample(spec: InputSpec) -> torch.Tensor:
    dtype, shape = getattr(torch, spec.dtype or "float32"), [int(size) for size in spec.dims[1:]]
    return (
        torch.rand(shape).to(dtype) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)
    )


class AbsentData:
    """Passes over what lacks data, and builds the loaders that stand in for it."""

    def __init__(self, session: DryRunSession, specs: Sequence[InputSpec]) -> None:
        for spec in specs:
            if not spec.dims or not all(isinstance(size, int) for size in spec.dims):
                raise CannotCheckError("each `-i` of a script is a batch in numbers, as in 32,784")
        self.session = session
        self.specs = specs
        self.has_missed_a_path = False  # the user's code has looked for one that is not there
        self._looks: dict[CodeType, range] = {}  # lines at which a `raise` may be about such a path
        self._is_used = False
        self._first: BaseException | None = None  # the first error to be passed over
        self._final: BaseException | None = None  # one that the statements around must raise too
        self._guarded: list[tuple[str, range]] = []  # lines whose errors the script itself handles

    def is_absence(self, error: BaseException) -> bool:
        cause = first_cause(error)
        is_unread = isinstance(cause, FileNotFoundError) and not vars(cause).get("was_writing")
        return is_unread or sandbox.refusal(cause) is not None or self.says_absent(cause)

    def says_absent(self, error: BaseException) -> bool:
        """For errors of other types: a native reader's, or one raised on finding no such path."""
        if isinstance(error, OSError):
            return False
        site = next(iter(raising_sites(error)), None)
        follows_a_look = site and is_raise(site) and site.line in self._looks.get(site.code, ())
        return bool(follows_a_look) or os.strerror(errno.ENOENT) in str(error)

    def wrap(self, tree: ast.Module, file: str) -> ast.Module:
        if not self.specs:
            return tree
        for node in ast.walk(tree):
            if isinstance(node, ast.Try) and node.handlers:
                self._guarded.append((file, range(node.lineno, node.handlers[0].lineno)))
        wrapped: ast.Module = Wrapper().visit(tree)
        return ast.fix_missing_locations(wrapped)

    def pass_over(self, *parts: Callable[[], tuple[Any, Any]]) -> AbsentValue:
        """A statement has raised. Raise again, or give the new value of its variables.

        Each of `parts` gives the owner and the key of an attribute or an item that it would set.
        """
        error, session = sys.exc_info()[1], self.session
        assert error is not None
        is_handled = any(
            frame.f_code.co_filename == file and frame.f_lineno in lines
            for frame in frames()
            for file, lines in self._guarded
        )
        if error is self._final or self._is_training():
            self._final = error
            raise
        if not self.is_absence(error) or is_handled or not session.is_at_top:
            raise
        cause = first_cause(error)
        self._first = self._first or cause
        session.assume(f"{users_site(sys._getframe())} was passed over, as it needs absent data")
        value = AbsentValue(cause)
        for part in parts:
            with suppress(Exception):
                _store(*part(), value)
        return value

    def attempt(self, argument: Callable[[], Any]) -> Any:
        try:
            return argument()
        except Exception:
            return self.pass_over()

    def unanswered(self) -> BaseException | None:
        """The lack of data, if it was passed over and no loader has stood in for it."""
        return None if self._is_used else self._first

    def _is_training(self) -> bool:
        """Past the first batch, what is passed over could be the very thing to check."""
        batch = self.session.latest_batch
        turn = self.session.recording.current_turn()
        return bool(batch and batch.turn and turn and batch.turn.loop is turn.loop)

    @PATCHES.replaces("torch.utils.data:DataLoader.__init__")
    def _on_loader(
        self, init: Function, loader: Any, dataset: Any, *args: Any, **kwargs: Any
    ) -> None:
        if (cause := self._why_absent(dataset)) is None:
            init(loader, dataset, *args, **kwargs)
        elif self.specs:
            self._stand_in(init, loader, args[0] if args else kwargs.get("batch_size"), cause)
        else:
            raise cause

    def _why_absent(self, dataset: Any) -> BaseException | None:
        try:
            if len(dataset) == 0 and self.has_missed_a_path:
                return NoDataError("the data set is empty")
            if self.specs:
                sample = self.session.while_fetching(lambda: dataset[0])
                for part in sample if type(sample) is tuple else [sample]:
                    require(part)
        except Exception as error:
            return error if self.is_absence(error) else None
        return None

    def _stand_in(
        self, init: Function, loader: DataLoader[Any], batch_size: object, cause: BaseException
    ) -> None:
        size = batch_size if type(batch_size) is int else int(self.specs[0].dims[0])
        samples = StandIns(self.specs, size, cause)
        init(loader, samples, size, sampler=_InOrder(samples))
        self._is_used = True
        self.session.assume(
            f"{users_site(sys._getframe())}: `-i` stands in for this loader's data, as {_BATCHES} "
            f"batches of {size}; the real number, the last batch and the labels are not known"
        )

    @PATCHES.replaces(*(f"os.path:{name}" for name in ("exists", "isfile", "isdir")), "glob:glob")
    @PATCHES.replaces(*(f"pathlib:Path.{name}" for name in ("exists", "is_file", "is_dir")))
    def _on_look(self, look: Function, *args: Any, **kwargs: Any) -> Any:
        found = look(*args, **kwargs)
        if not found:
            self.has_missed_a_path |= _is_called_by_user()
            self._note_look(sys._getframe(2))
        return found

    def _note_look(self, caller: FrameType) -> None:
        """A data set's constructor may look through any helper, as torchvision's do."""
        if OWNERS[caller.f_code.co_filename] is USER and not self.session.model_events:
            self._looks[caller.f_code] = range(caller.f_lineno, caller.f_lineno + _LINES_TO_RAISE)
        for frame in frames():
            is_constructor = frame.f_code.co_name == "__init__"
            if is_constructor and isinstance(frame.f_locals.get("self"), Dataset):
                self._looks[frame.f_code] = range(frame.f_lineno, sys.maxsize)

    @PATCHES.replaces("os:walk", "pathlib:Path.glob", "pathlib:Path.rglob", "glob:iglob")
    def _on_search(self, search: Function, *args: Any, **kwargs: Any) -> Any:
        if _is_called_by_user():
            with suppress(OSError):
                self.has_missed_a_path |= next(search(*args, **kwargs), None) is None
        return search(*args, **kwargs)


def _store(owner: Any, key: Any, value: AbsentValue) -> None:
    """A model keeps the layer that it has, and an array its numbers."""
    if isinstance(owner, list) and key is None:
        owner.append(value)
    elif isinstance(owner, list | dict):
        owner[key] = value
    elif not isinstance(owner, torch.nn.Module | torch.Tensor):
        setattr(owner, key, value)


def _is_called_by_user() -> bool:
    """Between the handler and its caller lies the registry's switch."""
    return OWNERS[sys._getframe(3).f_code.co_filename] is USER
