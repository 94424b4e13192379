"""One layer stands where several were meant, so they share their weights.

`[Block()] * 4` and `[block for _ in range(4)]` list one block four times: the model has a quarter
of the parameters that it seems to. One BatchNorm after several different layers is the same
mistake, as its running statistics then fit none of them.

Sharing is taken to be meant where the layer is called in a loop, has an attribute of its own
besides its places in the list, or is repeated only under an `if`.

## Wrong

```python
# shapecheck model.py:Net -i 8,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(32, 32)] * 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x
```

## Right

```python
# shapecheck model.py:Net -i 8,32
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from shapecheck.ir import families
from shapecheck.ir.arguments import argument
from shapecheck.ir.graph import BUILT_AT, Call, Scope, Trace
from shapecheck.ir.queries import maker
from shapecheck.ir.sites import USER, Site
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.building import assigning_site, building_site
from shapecheck.rules.context import Context
from shapecheck.rules.edits import Syntax
from shapecheck.rules.findings import finding, site_of
from shapecheck.rules.flow.authors import author_of, is_users_choice
from shapecheck.rules.grouping import first_of_each, grouped
from shapecheck.rules.wording import called, quoted

RULE = "repeated-layer"

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    lists = [module for module in trace.modules if isinstance(module, _LISTS)]
    found = (each for holder in lists if (each := _repeats(trace, holder)))
    yield from first_of_each(found, lambda each: (each.file, each.line))
    norms = grouped(trace.calls_named.get("batch_norm", ()), lambda call: call.scope.module)
    shared = (each for calls in norms if calls[1:] and (each := _shared_norm(trace, calls)))
    yield from first_of_each(shared, lambda each: (each.file, each.line))


def _repeats(trace: Trace, holder: nn.ModuleList | nn.Sequential | nn.ModuleDict) -> Finding | None:
    entries = list(holder.values() if isinstance(holder, nn.ModuleDict) else holder)
    if len(set(entries)) == len(entries):
        return None
    repeated = (group for group in grouped(entries, id) if group[1:] and _learns(group[0]))
    layer, *others = next(repeated, [None])
    scope = next((scope for scope in trace.scopes if scope.module is layer), None)
    if layer is None or scope is None or _has_own_name(trace, layer):
        return None
    site = _listing_site(trace, holder)
    statement = edits.statement_at(site)
    if site is None or not site.is_users or (statement and _is_optional(statement)):
        return None
    name, count = trace.modules[holder] or type(holder).__name__, len(others) + 1
    message = (
        f"`{name}` lists one {type(layer).__name__} {count} times, so they share their weights"
    )
    help = (
        "build a new layer for each place, as in `[Layer() for _ in range(n)]`, or `copy.deepcopy` "
        "it\nto share it on purpose, give it an attribute of its own"
    )
    fixes = [edits.fix("build one for each place", _built_anew(scope), safe=True)]
    return finding(trace, RULE, message, help, at=scope, site=site, fix=site_of(scope), fixes=fixes)


def _learns(layer: nn.Module | None) -> bool:
    """One activation is often used throughout, even if it has a slope to learn."""
    if layer is None or isinstance(layer, nn.PReLU):
        return False
    return any(parameter.requires_grad for parameter in layer.parameters())


def _has_own_name(trace: Trace, layer: nn.Module) -> bool:
    owners = (module for module in trace.modules if not isinstance(module, _LISTS))
    return any(child is layer for owner in owners for child in owner.children())


def _listing_site(trace: Trace, holder: nn.Module) -> Site | None:
    if sites := vars(holder).get(BUILT_AT):
        return sites[0]  # type: ignore[no-any-return]
    path, _, attribute = trace.modules[holder].rpartition(".")
    owner = trace.model.get_submodule(path)
    return assigning_site(owner, attribute) if author_of(owner) is USER else None


def _is_optional(statement: Syntax) -> bool:
    """Whether a setting chooses between sharing and not, in the function that fills the list."""
    function = statement.enclosing(ast.FunctionDef) or statement
    choices = (node for node in ast.walk(function.node) if isinstance(node, ast.If | ast.IfExp))
    targets = getattr(statement.node, "targets", [])
    names = {
        ast.unparse(n) for n in (*targets, *ast.walk(statement.node)) if isinstance(n, ast.Name)
    }
    names = (names - {"self", "nn", "torch", "range", "_"}) | set(map(ast.unparse, targets))
    for choice in choices:
        nodes = list(ast.walk(choice))
        if statement.node in nodes or choice in ast.walk(statement.node):
            return True
        if any(_fills(node, names) for node in nodes) or _is_item(statement.child(choice), names):
            return True
    return False


def _fills(node: ast.AST, names: set[str]) -> bool:
    match node:
        case ast.Assign([target]) | ast.AugAssign(target):
            return ast.unparse(target) in names
        case ast.Call(ast.Attribute(target, "append" | "extend")):
            return ast.unparse(target) in names
    return False


def _is_item(choice: Syntax, names: set[str]) -> bool:
    """`layers.append(first if shared else Layer())`."""
    outer = choice.enclosing(ast.stmt)
    is_inline = isinstance(choice.node, ast.IfExp) and outer is not None
    return is_inline and any(_fills(node, names) for node in ast.walk(outer.node))  # type: ignore[union-attr]


def _built_anew(scope: Scope) -> edits.Change:
    """`[Layer()] * n` becomes `[Layer() for _ in range(n)]`."""
    for code in filter(None, map(edits.expression_at, (*scope.built_at, building_site(scope)))):
        match code.parent.node, code.parent.parent.node:
            case ast.List([_]) as items, ast.BinOp(left, ast.Mult(), right):
                count = code.child(right if left is items else left)
                listed = f"[{code.text} for _ in range({count.text})]"
                return edits.replaced(code.parent.parent, listed)
    return None


def _shared_norm(trace: Trace, calls: list[Call]) -> Finding | None:
    first = calls[0]
    is_tracked = argument(first, "running_mean") is not None and first.site is None
    if not (is_tracked and is_users_choice(first)):
        return None
    layers = [layer for call in calls if (layer := _layer_before(call))]
    distinct = first_of_each(layers, lambda layer: layer.inputs[1].weight)
    if len(distinct) < 2:
        return None
    second = next(call for call in calls if _layer_before(call) is distinct[1])
    message = (
        f"{called(first)} follows {quoted([layer.scope.name for layer in distinct])}, "
        "so its running statistics fit none of them, and eval mode differs from training"
    )
    help = "give each layer a BatchNorm of its own"
    return finding(trace, RULE, message, help, at=second, fix=building_site(first.scope))


def _layer_before(norm: Call) -> Call | None:
    layer = maker(norm.inputs[0], families.PASSIVE | families.ACTIVATIONS | families.POOLS)
    is_learned = layer and layer.name in families.LAYERS and layer.inputs[1].weight
    return layer if is_learned else None
