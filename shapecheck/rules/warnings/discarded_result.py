"""A result is computed and thrown away, so the step has no effect.

`x.relu()`, `scores.masked_fill(…)` and `self.dropout(x)` return a new tensor, and leave their
operand as it was. As a statement of their own, they do nothing. The same holds for an activation,
a dropout, a mask or a norm whose result goes into a name that nothing reads, while the model goes
on with the tensor from before.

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
from collections.abc import Iterator

from shapecheck._compat.torch_private import CALL_HOOKS
from shapecheck.ir import families
from shapecheck.ir.arguments import operand
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.queries import is_dead, is_unread
from shapecheck.report import Finding
from shapecheck.rules import edits
from shapecheck.rules.context import Context
from shapecheck.rules.edits import Syntax
from shapecheck.rules.findings import finding, site_of
from shapecheck.rules.grouping import grouped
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
    last = (c for c in trace.calls if c.name in _PURE and c.outputs and c.outputs[0] not in users)
    for runs in grouped((call for call in last if _is_lost(trace, call)), site_of):
        call = runs[0]
        code = edits.expression_of(call)
        if code is None or not _is_whole_layer(call) or not code.enclosing(ast.FunctionDef):
            continue
        if isinstance(code.parent.node, ast.Expr):
            yield _bare(trace, call, code)
        elif call.name in _STEPS and (name := _dead_name(code)) and _is_bypassed(trace, call):
            message = f"the result of {called(call)} goes into `{name}`, which is never read"
            help = f"go on with `{name}`, and not with the tensor from before"
            yield finding(trace, RULE, message, help, at=call)


def _is_lost(trace: Trace, call: Call) -> bool:
    """Batch norm also writes its running statistics, which may be all that it is called for."""
    if call.name == "batch_norm":
        is_tracker = any(len(trace.users.get(value, ())) > 1 for value in call.inputs[1:])
        return not is_tracker and all(is_unread(trace, value) for value in call.outputs)
    is_marked = getattr(call.func, "__name__", "").removesuffix("__").endswith("_")
    return is_dead(trace, call) and not (call.repaired or is_marked)


def _is_whole_layer(call: Call) -> bool:
    """A call of the user's own, or one of torch's layers that no hook listens to."""
    if call.site:
        return True
    module = call.scope.module
    is_result = list(call.scope.outputs) == list(call.outputs[:1])
    return is_result and not any(getattr(module, hooks, None) for hooks in CALL_HOOKS)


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


def _bare(trace: Trace, call: Call, code: Syntax) -> Finding:
    tensor = _receiver(call)
    message = f"the result of {called(call)} is thrown away, and its operand stays as it was"
    if tensor is None:
        return finding(trace, RULE, message, "assign the result, or delete the line", at=call)
    # A line that would change the shape has never run in earnest: the code may be right without it.
    is_step = call.name in _STEPS | families.ELEMENTWISE | {"scatter", "index_add", "index_fill"}
    is_safe = (
        is_step
        and isinstance(tensor.node, ast.Name)
        and call.outputs[0].shape == operand(call).shape
    )
    fix = edits.fix("keep the result", edits.wrapped(code, f"{tensor.text} = ", ""), safe=is_safe)
    help = f"assign it, as in `{tensor.text} = …`, or delete the line"
    return finding(trace, RULE, message, help, at=call, fixes=[fix])


def _receiver(call: Call) -> Syntax | None:
    """The variable that the call acts on."""
    tensor = edits.operand_of(call, operand(call)) if call.name != "where" else None
    is_variable = tensor and isinstance(tensor.node, ast.Name | ast.Attribute)
    return tensor if is_variable and call.name not in families.JOINS else None
