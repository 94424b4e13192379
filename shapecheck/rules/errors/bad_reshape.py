"""A `view` or `reshape` asks for a shape that does not fit the tensor.

A reshape keeps the number of elements. With `view(-1, n)` and the wrong `n`, either that fails, or
the `-1` quietly changes the batch size and something later fails: the finding points at the `view`
in both cases. `view` also refuses a tensor whose axes have been reordered; `reshape` takes it.

## Wrong

```python
# shapecheck model.py:Net -i 8,3,32,32 --loss CrossEntropyLoss --target 8
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 4, stride=4)
        self.classifier = nn.Linear(256, 10)

    def forward(self, x):
        x = self.conv(x).relu()
        x = x.view(-1, 256)
        return self.classifier(x)
```

## Right

```python
# shapecheck model.py:Net -i 8,3,32,32 --loss CrossEntropyLoss --target 8
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 4, stride=4)
        self.classifier = nn.Linear(1024, 10)

    def forward(self, x):
        x = self.conv(x).relu()
        x = x.flatten(1)
        return self.classifier(x)
```
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from shapecheck.ir.arguments import argument, settings_of
from shapecheck.ir.families import RECURRENT, REGROUPS, TRANSPOSES
from shapecheck.ir.graph import Call, Scope, Value
from shapecheck.ir.queries import calls_behind, is_feature_map, shape_origin, trail
from shapecheck.ir.spec import Shape
from shapecheck.report.fixes import Fix
from shapecheck.rules import edits
from shapecheck.rules.crashes import origins, phrases, repairs, size_fixes
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair
from shapecheck.rules.crashes.layer_input import layer_input_at

RULE = "bad-reshape"

_MOST_SUSPECTS = 2  # each costs a run


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if call and (shape := _requested(call)):
        yield _refused(crash, call, shape)
    elif call and call.name in ("pixel_shuffle", "pixel_unshuffle") and call.inputs[0].ndim > 2:
        yield _uneven_shuffle(crash, call)
    behind = calls_behind(crash.place.inputs)
    suspects = [earlier for earlier in behind if _changes_batch(crash, earlier)]
    yield from (_changed_batch(crash, suspect) for suspect in suspects[:_MOST_SUSPECTS])


def _requested(call: Call) -> Shape:
    """The shape as it is written, with any -1."""
    if call.name in ("view_as", "reshape_as"):
        return call.inputs[-1].shape
    if call.name not in ("view", "reshape", "unflatten"):
        return ()
    sizes = argument(call, "size") or argument(call, "shape") or argument(call, "sizes")
    if not (isinstance(sizes, list | tuple) and all(isinstance(size, int) for size in sizes)):
        return ()
    if call.name != "unflatten":
        return tuple(sizes)
    shape, axis = call.inputs[0].shape, argument(call, "dim")
    is_axis = isinstance(axis, int) and -len(shape) <= axis < len(shape)
    return (*shape[:axis], *sizes, *shape[axis:][1:]) if is_axis else ()


def _holds(shape: Shape, count: int) -> bool:
    known = prod(size for size in shape if size != -1)
    return (shape.count(-1) == 1 and known > 0 and count % known == 0) or known == count


def _refused(crash: Crash, call: Call, shape: Shape) -> Diagnosis:
    x = call.inputs[0]
    message = f"{phrases.name_of(call)} cannot turn {x.shape} into {shape}"
    if shape.count(-1) > 1:
        return crash.diagnosis(RULE, message, "only one size may be -1", about=x)
    if _holds(shape, x.spec.numel):
        return _not_contiguous(crash, call, message, shape)
    if shape[0] != -1 and _is_batch(crash, x) and _holds(shape[1:], prod(x.shape[1:])):
        return crash.diagnosis(
            RULE,
            f"{message}: the batch has {x.shape[0]} samples, not {shape[0]}",
            f"write `{phrases.variable(call) or 'x'}.size(0)` in place of {shape[0]}",
            about=x,
            repair=repairs.replacing(call, lambda tensor: tensor.reshape(x.shape[0], *shape[1:])),
            fixes=[_reading_the_batch(call)],
        )
    if len(shape) == 2 and x.ndim > 2 and (shape[0] == x.shape[0] or _is_map(x)):
        message += f": each sample has {prod(x.shape[1:])} values, not {shape[1]}"
        repair = _reshaping(call, _flat(x), shape[1])
        fixes = partial(_flatten_fixes, crash, call)
        return crash.diagnosis(
            RULE, message, _to_flatten(call), about=x, repair=repair, fixes_with=fixes
        )
    return _wrong_count(crash, call, message, shape)


def _reading_the_batch(call: Call) -> Fix | None:
    code, name = edits.expression_of(call), phrases.variable(call)
    if not (code and code.callee in ("view", "reshape") and code.node.args and name):
        return None
    first = getattr(code.node.args[-1], "elts", code.node.args)[0]
    change = edits.replaced(code.child(first), f"{name}.size(0)")
    return edits.fix("read the batch size from the tensor", change, safe=True)


def _flatten_fixes(crash: Crash, call: Call, resized: Sequence[Scope]) -> list[Fix | None]:
    x, assumed = call.inputs[0], _requested(call)[-1:]
    if origins.is_final_state(x) and (state := edits.operand_of(call, x)):
        change = edits.replaced(edits.expression_of(call), f"{edits.as_operand(state)}[-1]")
        layer = shape_origin(x).call
        is_one_way = bool(layer and not argument(layer, "bidirectional"))
        return [edits.fix("take the last layer's state", change, safe=is_one_way)]
    if not (assumed and _is_map(x)):
        return []
    if pooling := size_fixes.global_pooling(crash.trace, call, assumed[0]):
        return [pooling]
    safe = assumed[0] not in x.shape[1:] and not size_fixes.has_forgotten_layer(call.scope)
    title = f"keep the batch, with {_flat(x)[1]} features for each sample"
    return [edits.fix(title, edits.flattening(crash.trace, call, resized or None), safe=safe)]


def _is_batch(crash: Crash, x: Value) -> bool:
    return x.ndim > 0 and x.shape[:1] in [given.shape[:1] for given in crash.trace.inputs]


def _is_map(x: Value) -> bool:
    return is_feature_map(x) or x.ndim > 3 or bool(shape_origin(x).name)


def _not_contiguous(crash: Crash, call: Call, message: str, shape: Shape) -> Diagnosis:
    x = call.inputs[0]
    causes = (c for c in trail(x) if c.name in TRANSPOSES | RECURRENT)
    cause, reshape = next(causes, None), call.name.replace("view", "reshape")
    since = f" after {phrases.located(cause)}" if cause else ""
    return crash.diagnosis(
        RULE,
        f"{message}: the sizes fit, but the tensor is not contiguous in memory{since}",
        "use `reshape` in place of `view`, or call `.contiguous()` first",
        about=x,
        repair=repairs.replacing(call, lambda tensor: tensor.reshape(shape)),
        fixes=[edits.fix("use `reshape`", edits.calling(call, reshape), safe=True)],
    )


def _wrong_count(crash: Crash, call: Call, message: str, shape: Shape) -> Diagnosis:
    x = call.inputs[0]
    written = shape
    if shape[0] == -1 and x.ndim > 1 and len(shape) >= x.ndim:
        shape = (x.shape[0], *shape[1:])
    kept = 0
    while kept < min(x.ndim, len(shape)) - 1 and shape[kept] == x.shape[kept]:
        kept += 1
    has, wants = x.shape[kept:], [size for size in shape[kept:] if size != -1]
    relation = "is not a multiple of" if -1 in shape else "is not"
    message += f": {phrases.product(has or (1,))} {relation} {phrases.product(wants)}"
    help = f"change the sizes in {written} to hold {prod(has)} values"
    maker, fix = shape_origin(x).call, None
    if maker and maker.name == "linear" and x.ndim == 2 and -1 not in shape:
        help += f", or make {phrases.located(maker)} give {prod(wants)} features"
        fix = origins.written_at(maker)
    repair = None if -1 in shape else _giving(call, shape)
    return crash.diagnosis(RULE, message, help, about=x, fix=fix, repair=repair)


def _giving(call: Call, shape: Shape) -> Repair:
    return repairs.replacing(call, lambda tensor: repairs.with_shape(tensor, shape))


def _to_flatten(call: Call) -> str:
    sizes = call.inputs[0].shape[1:]
    name = phrases.variable(call) or "x"
    step = "nn.Flatten()" if phrases.is_builtin_layer(call) else f"{name}.flatten(1)"
    return f"use `{step}`, which keeps the batch and gives {phrases.product(sizes)} features"


def _flat(x: Value) -> Shape:
    return x.shape[0], prod(x.shape[1:])


def _reshaping(call: Call, shape: Shape, assumed: int) -> Repair:
    """The layers that were built for the same wrong size are part of the same mistake."""
    features = shape[-1]

    def is_built_for_it(other: Call) -> bool:
        layer = layer_input_at(other)
        if not (layer and layer.has_wrong_size and layer.x.ndim == 2):
            return False
        return (layer.takes, layer.got) == (assumed, features)

    def resize_layer(pending: repairs.PendingCall) -> object:
        layer = layer_input_at(pending.place)
        assert layer is not None
        return repairs.resize_layer(pending, layer, features).run()

    reshape = repairs.replacing(call, lambda tensor: tensor.reshape(shape))
    return repairs.together(reshape, repairs.intercept(call, is_built_for_it, resize_layer))


def _changes_batch(crash: Crash, call: Call) -> bool:
    """Folding steps or frames into the batch keeps the last axes, and is no suspect."""
    if call.name not in REGROUPS or call.repaired:
        return False
    x, result = call.inputs[0], call.outputs[0]
    if origins.is_final_state(x):
        return result.ndim == 2 and result.shape[0] != x.shape[1]
    if x.ndim < 2 or not result.ndim or result.shape[0] == x.shape[0] or not _is_batch(crash, x):
        return False
    if result.ndim == 1:
        return x.ndim > 2 and _is_map(x) and not origins.is_input_free(x)
    is_fold = x.shape[1 - result.ndim :] == result.shape[1:] and not is_feature_map(x)
    splits_evenly = result.shape[0] == x.shape[0] * x.shape[1]
    is_guessed = _requested(call)[:1] == (-1,) or (result.ndim == 2 and not splits_evenly)
    return is_guessed and not is_fold and not origins.is_input_free(x)


def _changed_batch(crash: Crash, call: Call) -> Diagnosis:
    x, result = call.inputs[0], call.outputs[0]
    batch, rows = x.shape[1 if origins.is_final_state(x) else 0], result.shape[0]
    failed = "the loss" if crash.failure.phase == "loss" else phrases.located(crash.place)
    if result.ndim == 1:
        change = f"merges all {batch} samples into one row of {rows}"
    else:
        each = phrases.product(result.shape[1:])
        change = f"turns a batch of {batch} into {phrases.counted(rows, 'row')} of {each}"
    help, repair = _keeping_the_batch(call)
    operands = (
        value for value in crash.place.inputs if value.ndim and not origins.is_input_free(value)
    )
    return crash.diagnosis(
        RULE,
        f"{phrases.name_of(call)} {change}, so {failed} fails",
        help,
        rank=Rank.CAUSE,
        label=f"{x.shape} becomes {result.shape}",
        at=call,
        repair=repair,
        fixes_with=partial(_flatten_fixes, crash, call) if result.ndim == 2 else None,
        needs_proof=not {batch, rows} <= {value.shape[0] for value in operands},
    )


def _keeping_the_batch(call: Call) -> tuple[str, Repair]:
    x, result = call.inputs[0], call.outputs[0]
    if origins.is_final_state(x):
        help = f"the state is (layers, batch, hidden) = {x.shape}: take the last layer's, `[-1]`"
        return help, repairs.replacing(call, lambda tensor: tensor[-1])
    if result.ndim > 2:
        has, wants = phrases.product(x.shape[1:]), phrases.product(result.shape[1:])
        help = f"each sample has {has} values, not {wants}: change the sizes, or the layer before"
        return help, _giving(call, (x.shape[0], *result.shape[1:]))
    features, assumed = x.shape[-1], result.shape[-1]
    if origins.has_features_last(x) and _requested(call) == (-1, assumed) and x.ndim == 3:
        help = f"each step has {features} features, not {assumed}: write (-1, {features})"
        return help, _reshaping(call, (prod(x.shape[:-1]), features), assumed)
    return _to_flatten(call), _reshaping(call, _flat(x), assumed)


def _uneven_shuffle(crash: Crash, call: Call) -> Diagnosis:
    x, factor = call.inputs[0], settings_of(call)[0]
    if call.name == "pixel_shuffle":
        need = f"channels that are a multiple of {factor} × {factor} = {factor * factor}"
        got = str(x.shape[-3])
        help = f"make {phrases.origin_of(shape_origin(x))} give such a number"
    else:
        need = f"a height and width that are multiples of {factor}"
        got, help = phrases.sides(x.shape[-2:]), "pad or crop the map first"
    message = f"{phrases.name_of(call)} needs {need} but got {got}"
    return crash.diagnosis(RULE, message, help, about=x)
