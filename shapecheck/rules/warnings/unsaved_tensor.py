"""The model depends on a tensor that `state_dict` leaves out and that a new model will not have.

A random tensor in a plain attribute, or in a buffer with `persistent=False`, is drawn anew each
time that the model is built. Weights that were trained with one draw are then loaded beside
another, and the predictions are noise. A running statistic in a plain attribute is lost as well.

Constants that come out the same each time are fine, and so is a draw from a seeded generator.

## Wrong

```python
# shapecheck model.py:Net -i 8,2
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = torch.randn(2, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, points):
        return self.head((points @ self.frequencies).sin())
```

## Right

```python
# shapecheck model.py:Net -i 8,2
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(2, 16))
        self.head = nn.Linear(16, 1)

    def forward(self, points):
        return self.head((points @ self.frequencies).sin())
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor, nn

from shapecheck._compat.torch_private import unsaved_buffers
from shapecheck.ir import families
from shapecheck.ir.axes import axes_of
from shapecheck.ir.axes.factors import has_data
from shapecheck.ir.contents import UNWRITTEN, Contents
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import downstream, upstream, walk
from shapecheck.ir.sites import USER, Site
from shapecheck.ir.spec import is_strided
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.building import assigning_site
from shapecheck.rules.context import Context
from shapecheck.rules.edits import Syntax
from shapecheck.rules.findings import finding
from shapecheck.rules.flow.authors import author_of
from shapecheck.rules.grouping import first_of_each
from shapecheck.trace.values import VALUE

RULE = "unsaved-tensor"

# Torch's and numpy's names for drawing numbers, and for fixing the draw.
_DRAWS = frozenset(
    """rand randn randint randperm rand_like randn_like normal normal_ uniform uniform_ bernoulli
    bernoulli_ multinomial standard_normal permutation choice orthogonal_ trunc_normal_
    xavier_uniform_ xavier_normal_ kaiming_uniform_ kaiming_normal_ sample""".split()
)
_BLENDS = frozenset(["add", "mul", "lerp", "copy", "to", "detach", "data", "updated"])
_SEEDS = frozenset(["manual_seed", "seed", "default_rng", "RandomState", "Generator", "generator"])


class Attribute(NamedTuple):
    """A tensor that a module holds outside its `state_dict`."""

    module: nn.Module
    name: str
    tensor: Tensor


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    attributes = [] if trace.failure else list(_attributes(trace))
    held = [v for v in trace.users if v.call is None and not v.name] if attributes else []
    for attribute in first_of_each(attributes, lambda each: (type(each.module), each.name)):
        reads = ((value, call) for value in held for call in _readers(trace, value, attribute))
        value, use = next(reads, (None, None))
        if value is None or use is None:
            continue
        if _is_running_statistic(trace, value):
            yield _finding(
                trace, attribute, use, "is updated from each batch", "starts from scratch"
            )
        elif not _is_state(attribute) and _is_random(attribute, value):
            yield _finding(trace, attribute, use, "is random", "draws another")


def _readers(trace: Trace, value: Value, attribute: Attribute) -> list[Call]:
    """A run may get a copy of an attribute, so it is known by its shape and by who reads it."""
    module, name, tensor = attribute
    if value.shape != tensor.shape or value.requires_grad:
        return []
    if value.weight and value.weight.name.rpartition(".")[2] != name:
        return []
    calls = (call for call in trace.users[value] if call.scope.module is module)
    return [call for call in calls if call.site and name in call.site.code.co_names]


def _is_state(attribute: Attribute) -> bool:
    """Whether `forward` has put its own result there, so that a draw is only the first value."""
    value: Value | None = getattr(attribute.tensor, VALUE, None)
    return value is not None and value.call is not None and any(v.weight for v in upstream([value]))


def _attributes(trace: Trace) -> Iterator[Attribute]:
    kinds = {type(module): module for module in trace.modules}
    users = {kind for kind, module in kinds.items() if author_of(module) is USER}
    for module in (module for module in trace.modules if type(module) in users):
        for name, item in (*vars(module).items(), *unsaved_buffers(module).items()):
            tensor = item[0] if type(item) in (list, tuple) and item else item
            if isinstance(tensor, Tensor) and is_strided(tensor):
                yield Attribute(module, name, tensor)


def _is_running_statistic(trace: Trace, old: Value) -> bool:
    """Whether a tensor is blended with a summary of the batch, and that is kept and then used."""
    layouts = axes_of(trace).layouts

    def is_blend(call: Call) -> bool:
        return call.name in _BLENDS and call.outputs[0].shape == old.shape

    for call in filter(is_blend, downstream(trace, [old], is_blend)):
        new = call.outputs[0]
        has_rows = has_data(f for axis in layouts.get(new, ()) for f in axis if not f.origin.axis)
        if new in layouts and not has_rows and new.block.died is None and new in trace.users:
            behind = upstream([new], lambda earlier: not earlier.macs)
            return any(v.call and v.call.name in families.REDUCTIONS for v in behind)
    return False


def _is_random(attribute: Attribute, value: Value) -> bool:
    """A tensor that was built on meta from constants alone needs no look at the source."""
    history = walk(filter(None, [value.contents]), _sources)
    if value.is_exact and not any(map(_is_opaque, history)):
        return False
    site = assigning_site(attribute.module, attribute.name)
    return site is not None and _draws(site)


def _is_opaque(contents: Contents) -> bool:
    """Whether the values came from a real tensor, or were left for an initialiser to fill."""
    return contents is UNWRITTEN or any(isinstance(given, Tensor) for given in contents.args)


@lru_cache(maxsize=256)
def _draws(site: Site) -> bool:
    """Whether an assignment draws unseeded numbers, itself or in a function of its file."""
    statement = edits.statement_at(site)
    function = statement.enclosing(ast.FunctionDef) if statement else None
    if not (statement and function):
        return False
    nodes = ast.walk(statement.file.tree)
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}

    def callees(node: ast.AST) -> list[str]:
        return [statement.child(each).callee for each in ast.walk(node) if type(each) is ast.Call]

    def helpers(node: ast.AST) -> list[ast.AST]:
        return [functions[name] for name in callees(node) if name in functions]

    code = list(walk(_statements_behind(statement, function), helpers))
    is_seeded = any(_SEEDS & _names(node) for node in (function.node, *code))
    return not is_seeded and any(_DRAWS.intersection(callees(node)) for node in code)


def _sources(contents: Contents) -> list[Contents]:
    return [operand.contents for operand in contents.operands if operand.contents]


def _names(node: ast.AST) -> set[str]:
    fields = ("id", "attr", "arg")
    return {getattr(each, field, "") for each in ast.walk(node) for field in fields}


def _statements_behind(statement: Syntax, function: Syntax) -> Iterator[ast.AST]:
    """An assignment, and the statements that assign or fill its target or the names it reads."""
    writes = [(n, _written_by(n)) for n in ast.walk(function.node) if isinstance(n, ast.stmt)]

    def feeding(node: ast.AST) -> list[ast.AST]:
        names = [n for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load]
        read = {n.id for n in names if not _is_only_measured(statement.child(n))} - {"self"}
        return [other for other, written in writes if written & (read | _written_by(node))]

    return walk([statement.node], feeding)


def _written_by(node: ast.AST) -> set[str]:
    match node:
        case ast.Assign(targets):
            return {ast.unparse(each) for t in targets for each in getattr(t, "elts", [t])}
        case ast.Expr(ast.Call(ast.Attribute(tensor, method), given)) if method.endswith("_"):
            is_init = ast.unparse(tensor).endswith("init")  # `nn.init.normal_(x)`, or `x.normal_()`
            return set(map(ast.unparse, given[:1] if is_init else [tensor]))
    return set()


def _is_only_measured(name: Syntax) -> bool:
    """As in `zeros_like(probe)` or `self.body(probe).shape`."""
    measures = ("shape", "size", "numel", "dtype", "device", "zeros_like", "ones_like", "len")
    return any(
        (outer.callee or getattr(outer.node, "attr", "")) in measures for outer in name.lineage()
    )


def _finding(trace: Trace, attribute: Attribute, use: Call, nature: str, loss: str) -> Finding:
    module, name, _ = attribute
    path = f"{trace.modules[module]}.{name}".lstrip(".")
    site = assigning_site(module, name)
    message = f"`{path}` {nature}, but is not in the `state_dict`, so a model that is loaded {loss}"
    if name in unsaved_buffers(module):
        return finding(trace, RULE, message, "remove `persistent=False`", at=use, fix=site)
    if not isinstance(vars(module)[name], Tensor):
        return finding(
            trace, RULE, message, "stack them, and `register_buffer` that", at=use, fix=site
        )
    help = f'register it, with `self.register_buffer("{name}", …)`'
    fixes = [edits.fix("register it as a buffer", _registered(edits.statement_at(site)), safe=True)]
    return finding(trace, RULE, message, help, at=use, fix=site, fixes=fixes)


def _registered(statement: Syntax | None) -> edits.Change:
    match statement.node if statement else None:
        case ast.Assign([ast.Attribute(ast.Name(owner), name)], value) if statement:
            made = statement.child(value).text
            return edits.replaced(statement, f'{owner}.register_buffer("{name}", {made})')
    return None
