"""Look for the named object while a script runs, and stop the script at its first backward."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import dropwhile
from types import FrameType
from typing import Any

import torch
from torch import nn

from shapecheck._compat.patches import Function, Patches
from shapecheck._compat.torch_private import MODULE_RUN
from shapecheck.load import names
from shapecheck.load.error_messages import Training
from shapecheck.load.missing import Missing
from shapecheck.sandbox.callers import frames, is_library

_MOST_FORWARDS = 8  # of one model; past that, the script is evaluating or generating

_PATCHES = Patches()


class Found(BaseException):
    """Ends the script, since the search has what it wanted."""


class Search:
    """The names that are wanted from a script, and the values that they have had."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # if there are none, any model will do
        self.found: dict[str, Any] = {}
        self.stopped_at: int | None = None  # the line of the script's top level
        self._namespace: dict[str, Any] | None = None  # the script's globals, while it runs
        self._binding_lines: dict[str, set[int]] = {}  # where the top level binds each name
        self._noted: dict[str, tuple[int, object]] = {}
        self._forwards = Counter[nn.Module]()
        self._depth = 0

    def watching(self) -> AbstractContextManager[None]:
        return _PATCHES.applied(self)

    def note(self, name: str, value: object, depth: int) -> None:
        """Of several functions' variables, the outermost counts, and then the latest."""
        if depth <= self._noted.get(name, (depth, None))[0]:
            self._noted[name] = depth, value

    def noted(self) -> dict[str, Any]:
        return {name: value for name, (_, value) in self._noted.items()}

    def start(self, wanted: set[str], namespace: dict[str, Any], tree: ast.Module) -> None:
        self.names, self._namespace = wanted, namespace
        for node in names.in_scope(*tree.body):
            if isinstance(node, ast.Assign | ast.AnnAssign | names.Import):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                for name in names.bound(node):
                    self._binding_lines.setdefault(name, set()).update(lines)

    def finish(self) -> None:
        self._namespace = None

    def stop_if_found(
        self, is_trained: Callable[[nn.Module], bool], unwound: Sequence[FrameType] = ()
    ) -> None:
        """`unwound` are the frames of a training function that failed: it trains what it holds."""
        stack = _users_frames(self._namespace)
        if not stack:
            return
        held = list(self._inner_variables(stack[0], unwound))
        variables = [
            *stack[0].f_globals.items(),
            *self.noted().items(),
            *self._inner_variables(stack[0], stack[1:]),
            *held,
        ]
        wanted = self.names or {name for name, value in variables if isinstance(value, nn.Module)}
        candidates = [pair for pair in variables if pair[0] in wanted and _is_value(pair[1])]
        models = [pair for pair in candidates if isinstance(pair[1], nn.Module)]
        trained = [(name, m) for name, m in models if is_trained(m) or any(m is v for _, v in held)]
        found = dict(reversed(trained + candidates))  # the first of each name
        if wanted and found.keys() == wanted and (trained or not models):
            if not self.found:  # a bare `except` may have swallowed an earlier stop
                self.found, self.stopped_at = found, stack[0].f_lineno
            raise Found

    def _inner_variables(
        self, top: FrameType, inner: Sequence[FrameType]
    ) -> Iterator[tuple[str, Any]]:
        """The variables of the user's functions, outermost first; then the attributes of `self`."""
        scopes = [
            dict(frame.f_locals) for frame in inner if not is_library(frame.f_code.co_filename)
        ]
        scopes += [getattr(scope.get("self"), "__dict__", {}) for scope in scopes]
        for scope in scopes:
            for name, value in (scope | scope.get("_modules", {})).items():
                # A global of that name is another thing, unless this call will give it its value.
                if name != "self" and top.f_lineno in self._binding_lines.get(name, [top.f_lineno]):
                    yield name, value

    @_PATCHES.replaces("torch:Tensor.backward", "torch.autograd:backward")
    def _on_backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        weights = _leaves([tensors] if isinstance(tensors, torch.Tensor) else tensors)
        self.stop_if_found(lambda model: any(id(each) in weights for each in model.parameters()))
        raise Training

    @_PATCHES.replaces("torch.optim:Optimizer.add_param_group", "torch.optim:Optimizer.zero_grad")
    def _without_compiler(self, guarded: Function, *args: Any, **kwargs: Any) -> Any:
        """Torch hides these from its compiler, whose import takes as long as torch's own."""
        return getattr(guarded, "__wrapped__", guarded)(*args, **kwargs)

    @_PATCHES.replaces(MODULE_RUN)
    def _on_call(self, call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._depth and next(module.parameters(), None) is not None:
            self._forwards[module] += 1
            if self._forwards[module] > _MOST_FORWARDS:
                del self._forwards[module]
                raise Training
        self._depth += 1
        try:
            return call(module, *args, **kwargs)
        finally:
            self._depth -= 1


def _users_frames(namespace: dict[str, Any] | None) -> list[FrameType]:
    """From the script's top level inwards; none if the script is not running."""
    stack = [frame for frame in frames() if not is_library(frame.f_code.co_filename)]
    return list(dropwhile(lambda frame: frame.f_globals is not namespace, reversed(stack)))


def _is_value(value: object) -> bool:
    return value is not None and type(value) is not Missing


def _leaves(tensors: list[torch.Tensor]) -> set[int]:
    """The identities of the tensors that a backward from these would give gradients."""
    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn}
    pending = list(nodes)
    while pending:
        new = {node for node, _ in pending.pop().next_functions if node} - nodes
        nodes |= new
        pending += new
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}
