"""Name a model's modules and weights, as `named_modules` and `named_parameters` would."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from shapecheck.torch_private import UninitializedTensor, own_buffers, own_children, own_parameters
from shapecheck.trace.graph import Scope, Weight
from shapecheck.trace.state import State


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
    names: Mapping[nn.Module, str], state: State, originals: Mapping[int, Any]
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
                    tensor.numel(),
                    is_parameter and tensor.requires_grad,
                    originals.get(id(tensor)),
                )
    return list(weights.values())


def name_scopes(scopes: Iterable[Scope], names: Mapping[nn.Module, str]) -> None:
    """Name the calls of modules that had no name when they ran: late or unregistered ones."""
    for scope in scopes:
        if scope.name or scope.parent is None or scope.module is None:
            continue
        if scope.module in names:
            scope.name = names[scope.module]
            continue
        scope.registered = False
        holder = next(
            filter(None, (_path_from(outer, scope.module) for outer in scope.parent.lineage())),
            None,
        )
        scope.name = holder or f"{scope.parent.name}.{type(scope.module).__name__}()".lstrip(".")


def _path_from(scope: Scope, module: nn.Module) -> str | None:
    """Such as "heads['size']", for a module in a plain dict."""
    if scope.module is None:
        return None
    held = [*own_children(scope.module).items(), *vars(scope.module).items()]
    paths = (key + rest for key, item in held for rest in _paths_within(item, module, depth=2))
    path = next(paths, None)
    return path and f"{scope.name}.{path}".lstrip(".")


def _paths_within(item: Any, module: nn.Module, depth: int) -> Iterator[str]:
    if item is module:
        yield ""
    elif depth and isinstance(item, (list, tuple, dict)):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from (f"[{key!r}]{rest}" for rest in _paths_within(part, module, depth - 1))
