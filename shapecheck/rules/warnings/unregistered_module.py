"""A layer or a trainable tensor is missing from `model.parameters()`, so it is never trained.

A module registers only what is assigned to it directly, in time for the optimizer to be built.
Layers in a plain list or dict are not trained, saved or moved by `.to()`. A layer made during
`forward` comes too late, and usually starts from new random weights on every call.

Layers without weights, frozen ones, and ones that are also registered elsewhere are fine.

## Wrong

```python
# shapecheck model.py:Net -i 32,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(16, 16) for _ in range(3)]

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x
```

## Right

```python
# shapecheck model.py:Net -i 32,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x
```
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from shapecheck.ir.graph import Call, Scope, Trace, Value
from shapecheck.ir.queries import calls_in
from shapecheck.ir.sites import Site
from shapecheck.ir.storage import Block, block_of
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits, source
from shapecheck.rules.building import assigning_site, building_site
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, is_in_loss, is_in_script
from shapecheck.rules.flow.authors import makes_parameter
from shapecheck.rules.flow.parts import is_written_later
from shapecheck.rules.grouping import first_of_each, grouped, one_per_line
from shapecheck.rules.wording import quoted

RULE = "unregistered-module"

_FACTORIES = frozenset(["randn", "rand", "zeros", "ones", "empty", "full", "eye", "tensor"])
_CONVERSIONS = ("to", "cuda", "float", "double", "half", "bfloat16")
_HOLDER = re.compile(r"(?P<path>[^\[]*)\[")  # of "heads['size']" or "layers[0]"


class Attribute(NamedTuple):
    """A plain attribute that holds a trainable tensor, and the first call that reads it."""

    module: nn.Module
    path: str  # the module's
    name: str
    use: Call


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    late = set(trace.made_in_forward)
    if strays := _strays(trace, bool(late)):
        yield from _unregistered(context, strays, late)
    yield from _fresh_parameters(trace)


def _unregistered(
    context: Context, strays: list[tuple[Call, Value]], late: set[nn.Module]
) -> Iterator[Finding]:
    trace = context.trace
    layers: list[Scope] = []
    tensors: dict[Value, Call] = {}
    stray_around = cache(partial(_outermost_stray, late=late))
    trainable_in = cache(_trainable_blocks)
    for call, value in strays:
        if scope := stray_around(call.scope):
            # A script's trace has copies of its modules, with other storages.
            is_leaf = value.requires_grad and value.call is None and is_in_script(trace)
            blocks = trainable_in(scope.module)
            if value.block in blocks or (is_leaf and blocks):
                layers.append(scope)
        elif value.requires_grad and value.call is None:
            tensors.setdefault(value, call)
    if layers:
        yield from _stray_layers(trace, first_of_each(layers, lambda scope: scope.module), late)
    if tensors:
        yield from _plain_tensors(context, tensors)


def _strays(trace: Trace, has_late_layers: bool) -> list[tuple[Call, Value]]:
    """Each use of a tensor that may want a gradient, and that no optimizer built beforehand has."""
    return [
        (call, value)
        for call in trace.calls
        for value in call.inputs
        if (has_late_layers or (value.requires_grad and value.call is None))
        and (not (weight := value.block.weight) or weight.original is None)
        and value.name is None
        and (call.grad_enabled or not trace.training)
        and not call.repaired
        and not (is_in_script(trace) and is_written_later(value))  # something does train it
        and not is_in_loss(call)
    ]


def _outermost_stray(scope: Scope, late: set[nn.Module]) -> Scope | None:
    lineage = list(scope.lineage())
    if any(outer.repaired for outer in lineage):
        return None
    strays = (outer for outer in reversed(lineage) if not outer.registered or outer.module in late)
    return next(strays, None)


def _trainable_blocks(module: nn.Module | None) -> set[Block | None]:
    parameters = module.parameters() if module is not None else ()
    return {block_of(parameter) for parameter in parameters if parameter.requires_grad}


def _stray_layers(trace: Trace, layers: list[Scope], late: set[nn.Module]) -> Iterator[Finding]:
    made = [scope for scope in layers if scope.module in late]
    held = [scope for scope in layers if scope.module not in late]
    yield from (_made_late(trace, scope) for scope in first_of_each(made, building_site))
    yield from (_not_registered(trace, scopes) for scopes in grouped(held, _container))


def _container(scope: Scope) -> object:
    holder = _HOLDER.match(scope.name)
    return re.sub(r"\d+", "", holder["path"]) if holder else scope.name


def _made_late(trace: Trace, scope: Scope) -> Finding:
    kind = type(scope.module).__name__
    help = "build it once, in `__init__`"
    if hasattr(nn, f"Lazy{kind}"):
        help += f"; `nn.Lazy{kind}` works out its input size on the first call"
    name = f"`{scope.name}`" if scope.registered else f"this {kind}"
    message = f"{name} is built during `forward`, so an optimizer made beforehand never trains it"
    return finding(trace, RULE, message, help, at=scope, site=building_site(scope))


def _not_registered(trace: Trace, scopes: list[Scope]) -> Finding:
    first = scopes[0]
    holder = _HOLDER.match(first.name)
    if holder is None:  # a global, a closure or a helper object, which may have its own optimizer
        return finding(
            trace,
            RULE,
            f"this {type(first.module).__name__} is not part of the model, "
            "so `model.parameters()` leaves its weights out",
            "assign it to an attribute of the model, or freeze it if it is not meant to learn",
            at=first,
            fix=building_site(first),
            severity=None if _is_built_by_model(first) else "note",
        )
    path, _, attribute = holder["path"].rpartition(".")
    owner = next((outer.module for outer in first.lineage() if outer.name == path), None)
    plain = "dict" if isinstance(getattr(owner, attribute, None), dict) else "list"
    assigned = assigning_site(owner, attribute) if owner is not None else None
    return finding(
        trace,
        RULE,
        f"`{holder['path']}` is a plain {plain}, so {quoted([scope.name for scope in scopes])} "
        "will not be trained, saved or moved with the model",
        f"make `{attribute}` an `nn.Module{plain.title()}`",
        at=first,
        fix=assigned or building_site(first),
        fixes=[_wrapping(assigned, f"Module{plain.title()}")],
    )


def _assigned_value(site: Site | None) -> edits.Syntax | None:
    statement = edits.statement_at(site)
    is_plain = statement and isinstance(statement.node, ast.Assign | ast.AnnAssign)
    return statement.child(statement.node.value) if statement and is_plain else None


def _wrapping(site: Site | None, kind: str) -> Fix | None:
    """Put what is assigned into one of `torch.nn`'s containers."""
    value = _assigned_value(site)
    if not (value and (name := edits.spelling(value, f"torch.nn.{kind}"))):
        return None
    if value.text in ("[]", "{}", "list()", "dict()"):
        change = edits.replaced(value, f"{name}()")
    else:
        change = (
            None if isinstance(value.node, ast.Tuple) else edits.wrapped(value, f"{name}(", ")")
        )
    return edits.fix(f"make it an `nn.{kind}`", change, safe=True)


def _moved_inside(site: Site | None) -> Fix | None:
    """`nn.Parameter(x).to(device)` becomes `nn.Parameter(x.to(device))`."""
    value = _assigned_value(site)
    if not (value and value.callee in _CONVERSIONS and isinstance(value.node.func, ast.Attribute)):
        return None
    parameter = value.child(value.node.func.value)
    if parameter.callee != "Parameter":
        return None
    inside = edits.appended(parameter.argument(0, "data"), value.between(parameter.end, value.end))
    outside = edits.spliced(value, parameter.end, value.end, "")
    return edits.fix(f"apply `{value.callee}` before `nn.Parameter`", inside, outside, safe=True)


def _is_built_by_model(scope: Scope) -> bool:
    kinds = (base for outer in list(scope.lineage())[1:] for base in type(outer.module).__mro__)
    constructors = {getattr(vars(kind).get("__init__"), "__code__", None) for kind in kinds}
    return any(site.code in constructors for site in scope.built_at)


def _fresh_parameters(trace: Trace) -> Iterator[Finding]:
    for call in one_per_line(c for c in calls_in(trace, _FACTORIES) if makes_parameter(c.site)):
        if call.site and "requires_grad=False" not in source.text_at(call.site):
            message = "this parameter is made during `forward`, too late for an optimizer to train"
            yield finding(trace, RULE, message, "make it once, in `__init__`", at=call)


def _plain_tensors(context: Context, uses: dict[Value, Call]) -> Iterator[Finding]:
    found = first_of_each(_attributes(context, uses), lambda each: (type(each.module), each.name))
    for module, path, name, use in found:
        site = assigning_site(module, name)
        what, help, fix = _registering(name, vars(module)[name], site)
        whole = f"{path}.{name}".lstrip(".")
        yield finding(
            context.trace,
            RULE,
            f"`{whole}` gets a gradient, but is a plain {what}, so it is never trained or saved",
            help,
            at=use,
            fix=site,
            fixes=[fix],
        )


def _attributes(context: Context, uses: dict[Value, Call]) -> Iterator[Attribute]:
    """The plain attributes that hold these values."""
    calls: dict[Block | None, Call] = {value.block: call for value, call in uses.items()}
    model = context.plan.model
    originals = dict(model.named_modules())
    for module, path in context.trace.modules.items():
        for name, item in vars(module).items():
            tensors = [] if name.startswith("_") else _tensors_in(item)
            use = calls.get(block_of(tensors[0])) if tensors else None
            if use and _is_own_leaf(getattr(originals.get(path), name, None), model):
                yield Attribute(module, path, name, use)


def _registering(name: str, item: Any, site: Site | None) -> tuple[str, str, Fix | None]:
    """What an attribute is, and how to register it."""
    if isinstance(item, Tensor):
        help = (
            "make it an `nn.Parameter` as the last step: "
            "write `nn.Parameter(x.to(device))`, not `nn.Parameter(x).to(device)`"
        )
        is_bare = "Parameter" not in (source.text_at(site) if site else "")
        return "tensor", help, _wrapping(site, "Parameter") if is_bare else _moved_inside(site)
    what, members = ("dict", item.values()) if isinstance(item, dict) else ("list", item)
    kind = ("Module" if isinstance(next(iter(members)), nn.Module) else "Parameter") + what.title()
    return what, f"make `{name}` an `nn.{kind}`", _wrapping(site, kind)


def _tensors_in(item: Any) -> list[Tensor]:
    if type(item) is dict:
        item = list(item.values())
    items = item if type(item) in (list, tuple) else [item]
    parts = (part.parameters() if isinstance(part, nn.Module) else [part] for part in items)
    return [t for tensors in parts for t in tensors if isinstance(t, Tensor) and t.requires_grad]


def _is_own_leaf(item: Any, model: nn.Module) -> bool:
    """Not a state that an earlier run left behind, nor a view of a registered weight."""
    tensors = _tensors_in(item)
    node: Any = tensors[0].grad_fn if tensors else None
    if node is None:
        return bool(tensors)
    while len(earlier := [step for step, _ in node.next_functions if step]) == 1:
        node = earlier[0]
    leaf = getattr(node, "variable", None)
    return isinstance(leaf, nn.Parameter) and all(leaf is not p for p in model.parameters())
