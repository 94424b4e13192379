"""One layer stands where several were meant, so they share their weights.

`[Block()] * 4` and `[block for _ in range(4)]` list one block four times: the model has a quarter
of the parameters that it seems to. One BatchNorm after several different layers is the same
mistake, as its running statistics then fit none of them.

To share a layer on purpose, call it in a loop. A list that repeats it only under an `if` is fine
too, and one that repeats an attribute of the model gets a note.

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
from shapecheck.ir.graph import BUILT_AT, Call, Trace
from shapecheck.ir.queries import maker
from shapecheck.ir.sites import USER, Site
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.building import assigning_site, building_site
from shapecheck.rules.context import Context
from shapecheck.rules.edits import Syntax
from shapecheck.rules.findings import finding
from shapecheck.rules.flow.authors import author_of, is_users_choice
from shapecheck.rules.grouping import first_of_each, grouped
from shapecheck.rules.wording import called, quoted

RULE = "repeated-layer"

Holder = nn.ModuleList | nn.Sequential | nn.ModuleDict


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    lists = [module for module in trace.modules if isinstance(module, Holder)]
    is_tied = any(weight.shared for weight in trace.weights)
    found = (each for holder in lists if (each := _repeats(trace, holder, is_tied)))
    yield from first_of_each(found, lambda each: (each.file, each.line))
    norms = grouped(trace.calls_named.get("batch_norm", ()), lambda call: call.scope.module)
    shared = (each for calls in norms if calls[1:] and (each := _shared_norm(trace, calls)))
    yield from first_of_each(shared, lambda each: (each.file, each.line))


def _repeats(trace: Trace, holder: Holder, is_tied: bool) -> Finding | None:
    """Shallow copies, or wrappers of one layer, are as good as that layer."""
    entries = list(holder.values() if isinstance(holder, nn.ModuleDict) else holder)
    is_wrapped = is_tied or type(next(iter(entries), None)) is nn.Sequential
    if not is_wrapped and len(set(entries)) == len(entries):
        return None
    site = _listing_site(trace, holder)
    if site is None or not site.is_users:
        return None
    groups = grouped(filter(_learns, entries), lambda layer: tuple(map(id, layer.parameters())))
    layers = next((group for group in groups if group[1:]), [])
    scope = next((scope for scope in trace.scopes if scope.module in layers), None)
    statement = edits.statement_at(site) if scope else None
    if scope is None or (statement and _is_optional(statement)):
        return None
    name, kind = trace.modules[holder] or type(holder).__name__, type(layers[0]).__name__
    return finding(
        trace,
        RULE,
        f"`{name}` lists one {kind} {len(layers)} times, so they share their weights",
        "build a layer for each place, as in `[Layer() for _ in range(n)]`, or `copy.deepcopy` it\n"
        "to share it on purpose, keep one layer and call it in a loop",
        at=scope,
        fix=site,
        severity="note" if _has_own_name(trace, layers[0]) else None,
        fixes=[edits.fix("build one for each place", _built_anew(site), safe=True)],
    )


def _learns(layer: nn.Module | None) -> bool:
    """One activation is often used throughout, even if it has a slope to learn."""
    if layer is None or isinstance(layer, nn.PReLU):
        return False
    return any(parameter.requires_grad for parameter in layer.parameters())


def _has_own_name(trace: Trace, layer: nn.Module) -> bool:
    owners = (module for module in trace.modules if not isinstance(module, Holder))
    return any(child is layer for owner in owners for child in owner.children())


def _listing_site(trace: Trace, holder: nn.Module) -> Site | None:
    if sites := vars(holder).get(BUILT_AT):
        return sites[0]  # type: ignore[no-any-return]
    path, _, attribute = trace.modules[holder].rpartition(".")
    owner = trace.model.get_submodule(path)
    return assigning_site(owner, attribute) if author_of(owner) is USER else None


def _is_optional(statement: Syntax) -> bool:
    """Whether a setting chooses between two ways to fill the list."""
    if statement.is_within(ast.If):
        return True
    function = statement.enclosing(ast.FunctionDef) or statement
    names = {
        ast.unparse(n) for n in ast.walk(statement.node) if type(n) in (ast.Name, ast.Attribute)
    }

    def fills(*nodes: ast.AST) -> bool:
        return any(_fills(inner, names) for node in nodes for inner in ast.walk(node))

    for node in ast.walk(function.node):
        if isinstance(node, ast.If) and fills(*node.body) and fills(*node.orelse):
            return True
        if _fills(node, names) and any(isinstance(inner, ast.IfExp) for inner in ast.walk(node)):
            return True
    return False


def _fills(node: ast.AST, names: set[str]) -> bool:
    match node:
        case ast.Assign([target]) | ast.AugAssign(target):
            return ast.unparse(target) in names
        case ast.Call(ast.Attribute(target, "append" | "extend")):
            return ast.unparse(target) in names
    return False


def _built_anew(site: Site) -> edits.Change:
    """`[Layer()] * n` becomes `[Layer() for _ in range(n)]`, if it is the list's own statement."""
    statement = edits.statement_at(site)
    products = [n for n in ast.walk(statement.node) if type(n) is ast.BinOp] if statement else []
    for product in products:
        for items, count in (product.left, product.right), (product.right, product.left):
            match product.op, items:
                case ast.Mult(), ast.List([ast.Call() as made]) if statement:
                    layer, times = statement.child(made).text, statement.child(count).text
                    return edits.replaced(
                        statement.child(product), f"[{layer} for _ in range({times})]"
                    )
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
