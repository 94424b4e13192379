"""An argument lands on a parameter that it cannot have been meant for.

| Written | Is taken as | Effect |
|---|---|---|
| `nn.LeakyReLU(True)` | `negative_slope=1` | no activation at all |
| `nn.BatchNorm2d(n, 0.8)`, `nn.LayerNorm(a, b)` | `eps` | little is normalised |
| `nn.Dropout(True)`, `F.dropout(x, self.training)` | `p=1` | everything is dropped |
| `nn.Upsample(2)` | `size=2` | the map shrinks |
| `x.norm(-1)`, `F.normalize(x, -1)` | `p=-1` | no length is measured |
| `x.clamp(1, 0)` | `min` above `max` | a constant |
| `nn.LSTM(a, b, dropout=0.5)` | dropout between layers | none, with one layer |

A large `eps` or a small `size` that is passed by keyword is taken to be meant. A BatchNorm
`momentum` near 1, which is how Keras counts it, gets a note.

## Wrong

```python
# shapecheck model.py:Net -i 8,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.LeakyReLU(True), nn.Linear(64, 3))

    def forward(self, x):
        return self.body(x)
```

## Right

```python
# shapecheck model.py:Net -i 8,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.LeakyReLU(inplace=True), nn.Linear(64, 3))

    def forward(self, x):
        return self.body(x)
```
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

from torch import nn

from shapecheck.ir import families
from shapecheck.ir.arguments import arguments
from shapecheck.ir.graph import Call, Scope, Trace
from shapecheck.ir.queries import calls_in
from shapecheck.report import Finding, Severity
from shapecheck.rules import edits
from shapecheck.rules.building import building_site
from shapecheck.rules.context import Context
from shapecheck.rules.edits import Syntax
from shapecheck.rules.edits.constructors import constructor_argument
from shapecheck.rules.findings import Place, finding, layer_site, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.grouping import first_of_each
from shapecheck.rules.wording import called

RULE = "suspicious-argument"

_LARGE_EPS = 0.1
_KERAS_MOMENTUM = 0.9
_LARGEST_SCALE = 8
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class Suspicion(NamedTuple):
    """A parameter's value, what comes of it, and the parameter that it was probably for."""

    name: str
    value: Any
    effect: str
    meant: str | None = None
    advice: str = ""  # where no one parameter was meant
    is_fine_by_name: bool = False  # passed by keyword, the value is deliberate
    severity: Severity | None = None


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    suspects: list[tuple[Place, Suspicion]] = [
        (call, found)
        for call in calls_in(trace, _CHECKS)
        if is_users_choice(call) and (found := _CHECKS[call.name](call, arguments(call)))
    ]
    # A dropout that does nothing, as in eval mode, makes no call.
    idle = (s for s in trace.scopes if not s.steps and isinstance(s.module, _DROPOUT_LAYERS))
    suspects += [(s, found) for s in idle if (found := _dropout(None, vars(s.module)))]
    findings = filter(None, (_finding(trace, *suspect) for suspect in suspects))
    yield from first_of_each(findings, lambda each: (each.fix_file, each.fix_line or each.line))


def _slope(call: Call, given: dict[str, Any]) -> Suspicion | None:
    slope = given["negative_slope"]
    if not isinstance(slope, int | float) or (0 <= slope <= 1 and slope is not True):
        return None
    effect = "it magnifies negative values" if slope > 1 else "negative values come out positive"
    effect = "it changes nothing" if slope is True else effect
    meant = "inplace" if slope is True else None
    advice = "the first argument is the slope below 0, such as 0.2"
    return Suspicion("negative_slope", slope, effect, meant, advice, slope is not True)


def _norm_layer(call: Call, given: dict[str, Any]) -> Suspicion | None:
    eps, momentum = given.get("eps") or 0, given.get("momentum") or 0
    if eps >= _LARGE_EPS:
        effect = "it hardly normalises a variance below that"
        advice = (
            "a shape of several axes is one tuple" if call.name == "layer_norm" else "remove it"
        )
        is_momentum = eps < 1 and "momentum" in given
        meant = "momentum" if is_momentum else _flag_of(call) if eps is True else None
        return Suspicion("eps", eps, effect, meant, advice, eps is not True)
    if (
        call.name == "batch_norm"
        and _KERAS_MOMENTUM < momentum < 1
        and hasattr(call.scope.module, "momentum")
    ):
        effect = "its running statistics are little more than the last batch's"
        advice = f"Keras's {momentum} is {1 - momentum:.3g} in torch"
        return Suspicion("momentum", momentum, effect, advice=advice, severity="note")
    return None


def _flag_of(call: Call) -> str | None:
    names = ("affine", "elementwise_affine")
    return next((name for name in names if hasattr(call.scope.module, name)), None)


def _dropout(call: Call | None, given: dict[str, Any]) -> Suspicion | None:
    rate = given.get("p", given.get("dropout_p"))
    if rate != 1:
        return None
    effect, advice = "in training it drops everything", "give the share to drop, such as 0.1"
    if call and call.name == "multi_head_attention_forward":
        return Suspicion("dropout", rate, effect, None, advice, rate is not True)
    meant = None if rate is not True else "training" if call and call.site else "inplace"
    return Suspicion(
        "p" if "p" in given else "dropout_p", rate, effect, meant, advice, rate is not True
    )


def _order(call: Call, given: dict[str, Any]) -> Suspicion | None:
    name = "ord" if "ord" in given else "p"
    order, is_plain = given.get(name), call.name == "normalize" or given.get("dim") is None
    if not (isinstance(order, int) and -inf < order < 0 and is_plain):
        return None
    return Suspicion(name, order, "it measures no length", "dim", is_fine_by_name=True)


def _bounds(call: Call, given: dict[str, Any]) -> Suspicion | None:
    low, high = given.get("min"), given.get("max")
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low > high):
        return None
    return Suspicion("min", low, f"it always returns its `max`, {high}", advice="swap the bounds")


def _size(call: Call, given: dict[str, Any]) -> Suspicion | None:
    size, (old, new) = given["size"], (call.inputs[0].shape, call.outputs[0].shape)
    if not (type(size) is int and 1 < size <= _LARGEST_SCALE and size < min(old[2:])):
        return None
    found = Suspicion(
        "size", size, f"it shrinks {old} to {new}", "scale_factor", is_fine_by_name=True
    )
    return found if _is_literal(_written(call, "size")) else None


def _between_layers(call: Call, given: dict[str, Any]) -> Suspicion | None:
    if not (given["num_layers"] == 1 and given["dropout"]):
        return None
    effect = "nothing is dropped, since it has one layer"
    advice = "this dropout acts between stacked layers: use an `nn.Dropout` after it"
    layers = _written(call, "num_layers")  # with a setting for it, other runs may stack layers
    is_sure = _is_literal(_written(call, "dropout")) and (layers is None or _is_literal(layers))
    severity: Severity | None = None if is_sure else "note"
    return Suspicion("dropout", given["dropout"], effect, advice=advice, severity=severity)


def _is_literal(code: Syntax | None) -> bool:
    return code is not None and isinstance(code.node, ast.Constant)


_CHECKS: dict[str, Callable[[Call, dict[str, Any]], Suspicion | None]] = {
    "leaky_relu": _slope,
    "interpolate": _size,
    **dict.fromkeys(families.NORMS, _norm_layer),
    **dict.fromkeys(families.DROPOUTS | families.ATTENTIONS, _dropout),
    **dict.fromkeys(["norm", "normalize", "linalg_vector_norm"], _order),
    **dict.fromkeys(["clamp", "clip"], _bounds),
    **dict.fromkeys(families.RECURRENT, _between_layers),
}


def _written(place: Place, name: str) -> Syntax | None:
    if isinstance(place, Call) and place.site:
        return edits.written_argument(place, name)
    return constructor_argument(place if isinstance(place, Scope) else place.scope, name)


def _finding(trace: Trace, place: Place, found: Suspicion) -> Finding | None:
    code = _written(place, found.name)
    is_positional = code is not None and not isinstance(code.parent.node, ast.keyword)
    if found.is_fine_by_name and code and not is_positional:
        return None
    message = f"{called(place)} gets `{found.name}={found.value}`, so {found.effect}"
    help, fixes = found.advice or f"`{found.name}` comes first", []
    if found.meant and (is_positional or code is None):
        help = f"pass it by name, as `{found.meant}={code.text if code else found.value}`"
        is_last = code is not None and code.parent.node.args[-1] is code.node
        change = edits.wrapped(code, f"{found.meant}=", "") if is_last else None
        # A norm along an axis has another shape, which the code after it may not expect.
        is_safe = found.meant != "dim" or getattr(place, "name", "") == "normalize"
        fixes = [edits.fix(f"pass it as `{found.meant}`", change, safe=is_safe)]
    built = layer_site(place) if isinstance(place, Call) else building_site(place)
    if isinstance(place, Scope) and not (built and built.is_users):
        return None
    is_unsure = found.is_fine_by_name and code is None  # it may have been passed by keyword
    severity = "note" if is_unsure else found.severity
    fix = None if str(built) == str(site_of(place)) else built
    return finding(trace, RULE, message, help, at=place, fix=fix, severity=severity, fixes=fixes)
