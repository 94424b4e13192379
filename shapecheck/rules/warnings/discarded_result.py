"""A result is computed and thrown away, so the step has no effect.

`x.relu()`, `scores.masked_fill(…)` and `self.dropout(x)` return a new tensor, and leave their
operand as it was. As a statement of their own, they do nothing. The same holds for an activation,
a dropout, a mask or a norm whose result goes into a name that nothing reads, while the model goes
on with the tensor from before. `x[mask][:, 0] = 0` writes to a copy, and is lost as well.

## Wrong

```python
# shapecheck model.py:Net -i 8,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(16, 64)
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        x = self.hidden(x)
        x.relu()
        return self.head(x)
```

## Right

```python
# shapecheck model.py:Net -i 8,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(16, 64)
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        x = self.hidden(x)
        x = x.relu()
        return self.head(x)
```
"""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator
from itertools import takewhile

from shapecheck._compat.torch_private import CALL_HOOKS
from shapecheck.ir import families
from shapecheck.ir.arguments import operand
from shapecheck.ir.graph import Call, Scope, Trace
from shapecheck.ir.queries import is_dead, is_unread, trail
from shapecheck.ir.sites import LIBRARY, OWNERS
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.edits import Syntax
from shapecheck.rules.findings import Place, finding
from shapecheck.rules.grouping import one_per_line
from shapecheck.rules.wording import called

RULE = "discarded-result"

# Steps that a tensor goes through, and that nobody computes for their own sake.
_STEPS = (
    families.ACTIVATIONS
    | families.DROPOUTS
    | families.NORMS
    | families.SOFTMAXES
    | families.LOG_SOFTMAXES
    | {"masked_fill", "normalize"}
)
# Calls with no effect but their result. A bare `cholesky` or `item` may be there to raise.
# A learned layer whose result is dropped is `unused-parameter`.
_PURE = (
    _STEPS
    | families.ELEMENTWISE
    | families.RESHAPES
    | families.TRANSPOSES
    | families.JOINS
    | families.POOLS
    | families.REDUCTIONS
    | {"scatter", "scatter_add", "index_add", "index_fill", "index_copy", "index_put", "fill"}
    | {"masked_scatter", "pad", "interpolate", "flip", "roll", "repeat", "triu", "tril", "type"}
) - {"requires_grad", "data", "bool", "int"}


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    if trace.failure:
        return
    users = trace.users
    last = [c for c in trace.calls if c.outputs and c.outputs[0] not in users and not c.repaired]
    for call in one_per_line(call for call in last if _writes_to_copy(trace, call)):
        message = "this writes to a copy, which indexing by a tensor or a list has just made"
        yield finding(trace, RULE, message, "index once, as in `x[mask, 0] = …`", at=call)
    for call in one_per_line(c for c in last if c.name in _PURE and _is_lost(trace, c)):
        if found := _as_statement(trace, call) or _into_dead_name(trace, call):
            yield found


def _writes_to_copy(trace: Trace, call: Call) -> bool:
    if not (call.in_place and call.site and call.site.is_users and call.inputs):
        return False
    target = call.inputs[0]
    picks = takewhile(lambda pick: pick.name == "getitem", trail(target))
    copy = next((pick for pick in picks if pick.inputs[0].block is not target.block), None)
    if copy is None or copy.site is None or str(copy.site) != str(call.site):
        return False
    is_kept = any(
        value.block is target.block and value.version > target.version
        for value in (*trace.users, *trace.outputs)
    )
    return not is_kept


def _as_statement(trace: Trace, call: Call) -> Finding | None:
    """The call, or a module that ends in it, may be a statement of its own."""
    modules = takewhile(lambda scope: _is_in_vain(trace, scope, call), call.scope.lineage())
    places: list[Place] = [call] if call.site else []
    for place in (*places, *modules):
        code = edits.expression_of(place)
        if code and isinstance(code.parent.node, ast.Expr) and code.enclosing(ast.FunctionDef):
            return _bare(trace, place, code, call)
    return None


def _is_in_vain(trace: Trace, scope: Scope, last: Call) -> bool:
    """Whether nothing that a module computes is read outside it, kept, or seen by a hook."""
    if list(scope.outputs) != [last.outputs[0]] or last.outputs[0].block.died is None:
        return False
    scopes = list(scope.walk())
    calls = {step for inner in scopes for step in inner.steps if isinstance(step, Call)}
    if any(getattr(inner.module, hooks, None) for inner in scopes for hooks in CALL_HOOKS):
        return False
    if any(_may_keep_state(inner.module) for inner in scopes):
        return False
    is_norm = last.name in families.NORMS and last.site is None and last.scope is scope
    return is_norm or not any(
        call.in_place
        or any(value.weight and value.weight.trainable for value in call.inputs)
        or any(not calls.issuperset(trace.users.get(value, ())) for value in call.outputs)
        for call in calls
    )


def _may_keep_state(module: object) -> bool:
    """As a metric does, which is called for that alone. A library's module may do it anywhere."""
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    if code is None or OWNERS[code.co_filename] is LIBRARY:
        return True
    stores = (step.opname in ("STORE_ATTR", "STORE_SUBSCR") for step in dis.get_instructions(code))
    return any(stores) or "append" in code.co_names


def _into_dead_name(trace: Trace, call: Call) -> Finding | None:
    is_whole = call.site or _is_in_vain(trace, call.scope, call)
    code = edits.expression_of(call) if is_whole and call.name in _STEPS else None
    if not (code and (name := _dead_name(code)) and _is_bypassed(trace, call)):
        return None
    message = f"the result of {called(call)} goes into `{name}`, which is never read"
    help = f"go on with `{name}`, and not with the tensor from before"
    return finding(trace, RULE, message, help, at=call)


def _is_lost(trace: Trace, call: Call) -> bool:
    """Batch norm also writes its running statistics, which may be all that it is called for."""
    if call.name == "batch_norm":
        is_tracker = any(len(trace.users.get(value, ())) > 1 for value in call.inputs[1:])
        return not is_tracker and all(is_unread(trace, value) for value in call.outputs)
    is_marked = getattr(call.func, "__name__", "").removesuffix("__").endswith("_")
    return is_dead(trace, call) and not is_marked


def _is_bypassed(trace: Trace, call: Call) -> bool:
    value = operand(call)
    return value in trace.outputs or any(c.index > call.index for c in trace.users[value])


def _dead_name(code: Syntax) -> str | None:
    """The name that a result is assigned to, if no run of the function could read it."""
    statement, function = code.parent, code.enclosing(ast.FunctionDef)
    match statement.node:
        case ast.Assign([ast.Name(name)]) if function and not name.startswith("_"):
            is_shared = any(
                isinstance(n, ast.Global | ast.Nonlocal) for n in ast.walk(function.node)
            )
            is_dead = not _reads(function.node, name) or _is_overwritten(statement, name)
            return name if is_dead and not is_shared else None
    return None


def _reads(node: ast.AST, name: str) -> bool:
    return any(
        (isinstance(n, ast.Name) and n.id in (name, "locals") and isinstance(n.ctx, ast.Load))
        or (isinstance(n, ast.AugAssign) and ast.unparse(n.target) == name)
        for n in ast.walk(node)
    )


def _is_overwritten(statement: Syntax, name: str) -> bool:
    """Whether plain statements lead from an assignment to the name's next, with no read."""
    blocks = (block for _, block in ast.iter_fields(statement.parent.node) if type(block) is list)
    block = next(block for block in blocks if statement.node in block)
    for later in block[block.index(statement.node) + 1 :]:
        if _reads(later, name) or not isinstance(later, ast.Assign | ast.Expr):
            return False
        if isinstance(later, ast.Assign) and name in map(ast.unparse, later.targets):
            return True
    return False


def _bare(trace: Trace, place: Place, code: Syntax, last: Call) -> Finding:
    message = f"the result of {called(place)} is thrown away, and its operand stays as it was"
    value = operand(place) if isinstance(place, Call) else next(iter(place.inputs), None)
    is_single = value is not None and last.name not in (*families.JOINS, "where")
    tensor = edits.operand_of(place, value) if value and is_single else None
    if not (value and tensor and isinstance(tensor.node, ast.Name | ast.Attribute)):
        return finding(trace, RULE, message, "assign the result, or delete the line", at=place)
    # A line that would move or change the axes has never had its effect: the rest may suit that.
    is_step = last.name in _STEPS | families.ELEMENTWISE | {"scatter", "index_add", "index_fill"}
    is_safe = is_step and isinstance(tensor.node, ast.Name) and last.outputs[0].shape == value.shape
    is_safe &= last.outputs[0].dtype.is_floating_point == value.dtype.is_floating_point
    fix = edits.fix("keep the result", edits.wrapped(code, f"{tensor.text} = ", ""), safe=is_safe)
    help = f"assign it, as in `{tensor.text} = …`, or delete the line"
    return finding(trace, RULE, message, help, at=place, fixes=[fix])
