"""An in-place write changes a tensor that backward needs.

Autograd keeps some tensors to compute gradients: the outputs of `relu`, `sigmoid`, `tanh` and
`softmax`, and the inputs of products. `+=`, `x[i] = …`, methods that end in `_` and `inplace=True`
write over them. Forward runs, and `backward()` then raises, far from the cause.

## Wrong

```python
# shapecheck model.py:Net -i 8,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        y = self.fc(x).relu()
        y += x
        return y
```

## Right

```python
# shapecheck model.py:Net -i 8,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        y = self.fc(x).relu()
        y = y + x
        return y
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from shapecheck.ir.arguments import writes_in_place
from shapecheck.ir.graph import Call, Overwrite, Trace
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits, source
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.findings import finding
from shapecheck.rules.grouping import first_of_each

RULE = "inplace-breaks-backward"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    trace, call = crash.trace, crash.call
    if trace.overwrites and not crash.plan.tolerate_overwrites:
        overwrites = first_of_each(trace.overwrites, lambda each: origins.place_key(each.write))
        findings = [_overwritten(trace, overwrite) for overwrite in overwrites]
        yield Diagnosis(findings, Rank.CLEAR, lambda plan: replace(plan, tolerate_overwrites=True))
    elif call and writes_in_place(call) and call.grad_enabled:
        yield from _refused_write(crash, call)


def _overwritten(trace: Trace, overwrite: Overwrite) -> Finding:
    needed_by, write = overwrite
    block = write.outputs[0].block
    part = "output" if any(value.block is block for value in needed_by.outputs) else "input"
    return finding(
        trace,
        RULE,
        f"{phrases.name_of(write)} writes in place over the {part} of "
        f"{phrases.located(needed_by)}, which backward needs",
        _out_of_place(write),
        at=write,
        fix=origins.written_at(write),
        label=f"overwrites a {write.outputs[0].shape} tensor",
        fixes=[_fix(write)],
    )


def _refused_write(crash: Crash, call: Call) -> Iterator[Diagnosis]:
    """Autograd refuses at once a write to a leaf, or to one of the views that `chunk` gives."""
    x = call.inputs[0]
    if not x.requires_grad:
        return
    if x.weight or x.call is None or not x.call.inputs:
        what = f"`{x.weight.name}`" if x.weight else "a leaf tensor"
        message = f"{phrases.name_of(call)} writes in place over {what}, which needs a gradient"
        help = f"{_out_of_place(call)}; to change a parameter itself, use `with torch.no_grad():`"
    elif len(x.call.outputs) > 1:
        message = (
            f"{phrases.name_of(call)} writes in place over one of the views from "
            f"{phrases.located(x.call)}, which autograd cannot follow"
        )
        help = _out_of_place(call)
    else:
        return
    fixes = [] if x.weight else [_fix(call)]
    repair = repairs.with_operand(call, x, lambda tensor: tensor.clone())
    yield crash.diagnosis(
        RULE, message, help, about=x, repair=repair, needs_proof=True, is_evident=True, fixes=fixes
    )


def _out_of_place(write: Call) -> str:
    if write.kwargs.get("inplace") or phrases.is_builtin_layer(write):
        return "remove `inplace=True`"
    assert write.site is not None
    for node in source.nodes_at(write.site):
        match node:
            case ast.AugAssign(ast.Subscript(base)) | ast.Subscript(base):
                name = ast.unparse(base)
                return (
                    f"write to a copy: add `{name} = {name}.clone()` before this line; "
                    "in a loop, gather the pieces in a list and `torch.stack` them"
                )
            case ast.AugAssign(target, operator, value):
                plain = ast.unparse(ast.BinOp(target, operator, value))
                return f"make a new tensor: `{ast.unparse(target)} = {plain}`"
    return f"make a new tensor: use `{write.name}`, not `{write.name}_`, and keep its result"


def _fix(write: Call) -> Fix | None:
    """Only a local name can be given a new tensor without anything else missing the write."""
    code, change = edits.expression_of(write), None
    if write.kwargs.get("inplace") or write.site is None:
        change = edits.with_argument(write, "inplace", "False")
    elif code and (statement := code.enclosing(ast.stmt)):
        match statement.node:
            case ast.AugAssign(ast.Name(name) as target, _, value):
                start, rest = code.child(target).end, code.child(value)
                operator = code.between(start, rest.start).strip().removesuffix("=")
                words = f" = {name} {operator} {edits.as_operand(rest)}"
                change = None if "=" in operator else edits.spliced(code, start, code.end, words)
            case ast.Assign([ast.Subscript(ast.Name(name)), *_]) | ast.AugAssign(
                ast.Subscript(ast.Name(name))
            ) if not code.is_within(ast.For, ast.While):
                change = edits.line_before(statement, f"{name} = {name}.clone()")
            case ast.Expr() if code.callee.endswith("_") and (name := phrases.variable(write)):
                kept = edits.wrapped(code, f"{name} = ", "")
                change = edits.together(kept, edits.renamed(code, write.name))
            case ast.Assign() | ast.Return() if code.callee.endswith("_"):
                change = edits.renamed(code, write.name)
    return edits.fix("write to a new tensor", change, safe=True)
