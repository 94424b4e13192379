"""Name a model's modules and weights, as `named_modules` and `named_parameters` would."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from torch import Tensor, nn

from shapecheck._compat.torch_private import (
    UninitializedTensor,
    own_buffers,
    own_children,
    own_parameters,
)
from shapecheck.ir.graph import Scope, Weight
from shapecheck.trace.state import TraceState

_HOLDERS = (nn.Module, list, tuple, dict)


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {}
    stack = [(model, "")]
    while stack:
        module, name = stack.pop()
        if module not in names:
            names[module] = name
            if children := own_children(module):
                prefix = f"{name}." if name else ""
                stack += [
                    (child, prefix + key)
                    for key, child in reversed(children.items())
                    if child is not None
                ]
    return names


def weights_of(
    names: Mapping[nn.Module, str], state: TraceState, originals: Mapping[int, Any]
) -> list[Weight]:
    """Also ties each weight's storage to it."""
    weights: dict[int, Weight] = {}
    for module, path in names.items():
        for is_parameter, tensors in ((True, own_parameters(module)), (False, own_buffers(module))):
            for key, tensor in tensors.items():
                if tensor is None or isinstance(tensor, UninitializedTensor):
                    continue
                if known := weights.get(id(tensor)):
                    known.shared = True
                    continue
                block = state.block(tensor)
                block.kind = "parameters" if is_parameter else "buffers"
                block.weight = weights[id(tensor)] = Weight(
                    f"{path}.{key}" if path else key,
                    module,
                    tensor,
                    block,
                    is_parameter,
                    parameter_count(tensor),
                    is_parameter and tensor.requires_grad,
                    originals.get(id(tensor)),
                )
    return list(weights.values())


def parameter_count(tensor: Tensor) -> int:
    """A 4-bit weight is packed, and has its shape beside it."""
    unpacked = getattr(vars(tensor).get("quant_state"), "shape", None)
    return prod(unpacked) if unpacked else tensor.numel()


def name_scopes(scopes: Iterable[Scope], names: Mapping[nn.Module, str]) -> None:
    """Name the calls of modules that had no name when they ran: late or unregistered ones."""
    held_by: dict[nn.Module, dict[int, str]] = {}

    def path_from(outer: Scope, module: nn.Module) -> str | None:
        if outer.module is None:
            return None
        if outer.module not in held_by:
            held_by[outer.module] = _held_modules(outer.module)
        path = held_by[outer.module].get(id(module))
        return path and f"{outer.name}.{path}".lstrip(".")

    for scope in scopes:
        module, parent = scope.module, scope.parent
        if scope.name or parent is None or module is None:
            continue
        if module in names:
            scope.name = names[module]
            continue
        scope.registered = False
        paths = filter(None, (path_from(outer, module) for outer in parent.lineage()))
        scope.name = next(paths, f"{parent.name}.{_title(module)}()".lstrip("."))


def _title(module: nn.Module) -> str:
    """Its class's name or, if the class was made to wrap one function, that function's."""
    forward = type(module).forward
    if "<locals>" not in type(module).__qualname__ or not inspect.isfunction(forward):
        return type(module).__name__
    enclosed = inspect.getclosurevars(forward).nonlocals.values()
    names = [item.__name__ for item in enclosed if inspect.isfunction(item)]
    return names[0] if len(names) == 1 and names[0].isidentifier() else type(module).__name__


def _held_modules(owner: nn.Module) -> dict[int, str]:
    """The first path to each, by its id: "heads['size']" for a module in a plain dict."""
    paths: dict[int, str] = {}

    def search(item: Any, path: str, depth: int) -> None:
        if isinstance(item, nn.Module):
            paths.setdefault(id(item), path)
        elif depth and isinstance(item, (list, tuple, dict)):
            for key, part in item.items() if isinstance(item, dict) else enumerate(item):
                if isinstance(part, _HOLDERS):
                    search(part, f"{path}[{key!r}]", depth - 1)

    for name, item in (*own_children(owner).items(), *vars(owner).items()):
        search(item, name, depth=2)
    return paths
