"""Tensors on different devices meet in one call.

`model.to(device)` moves parameters and buffers, and nothing else. A tensor that `forward` makes
starts on the CPU, as does one that is kept as a plain attribute, and so does the batch. No GPU is
needed to find this: shapecheck follows the device that your code asks for.

## Wrong

```python
# shapecheck model.py:Net -i 8,16
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        x = self.fc(x.cuda())
        return x + torch.randn(x.shape)
```

## Right

```python
# shapecheck model.py:Net -i 8,16
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        x = self.fc(x.cuda())
        return x + torch.randn(x.shape, device=x.device)
```
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from shapecheck._compat import torch_private
from shapecheck.ir.graph import Call, Value
from shapecheck.ir.sites import Site
from shapecheck.ir.storage import block_of
from shapecheck.rules import edits
from shapecheck.rules.building import assigning_site, building_site
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis
from shapecheck.rules.findings import site_of
from shapecheck.rules.wording import listed
from shapecheck.trace.devices import CPU, DeviceMismatchError, is_accelerator

RULE = "device-mismatch"


def diagnose(crash: Crash) -> Iterator[Diagnosis]:
    call = crash.call
    if call is None:
        return
    if isinstance(crash.failure.error, DeviceMismatchError):
        yield _mixed(crash, call, crash.failure.error.operands)
    elif call.name == "pack_padded_sequence" and is_accelerator(call.inputs[-1].block.device):
        lengths = call.inputs[-1]
        change = edits.before(call, lengths, ".cpu()")
        yield crash.diagnosis(
            RULE,
            f"`{call.name}` takes its lengths on the CPU, but they are on {lengths.block.device}",
            "pass `lengths.cpu()`",
            about=lengths,
            repair=repairs.with_operand(call, lengths, lambda tensor: tensor.cpu()),
            fixes=[edits.fix("move the lengths to the CPU", change, safe=True)],
        )


def _mixed(crash: Crash, call: Call, operands: Sequence[Value]) -> Diagnosis:
    home, stray = sorted(
        operands, key=lambda value: (not is_accelerator(value.block.device), value.weight is None)
    )
    device, origin = home.block.device, origins.device_origin(stray)
    source, role = origins.value_key(origin), origins.place_key(call)

    def strays(other: Call) -> list[Value]:
        if all(value.block.device != device for value in other.inputs):
            return []
        placed = [v for v in other.inputs if _is_placed(v) or v.spec == stray.spec]
        away = [v for v in placed if v.block.device not in (device, None)]
        if origins.place_key(other) == role:  # as for an LSTM's two states
            return away
        if origin.weight:  # one call moves the whole model
            return [value for value in away if origins.device_origin(value).weight]
        return [
            value for value in away if origins.value_key(origins.device_origin(value)) == source
        ]

    def move(pending: repairs.PendingCall) -> object:
        for value in strays(pending.place):
            pending.change(value, lambda tensor: tensor.to(device))
        return pending.run()

    help, fix = _advice(call, origin, device)
    is_made = bool(origin.call and not origin.call.inputs)  # and not held, or moved on purpose
    made = dict.fromkeys(phrases.origin_of(origins.device_origin(value)) for value in strays(call))
    if origin.call and len(made) > 1:
        help += f", and likewise for {listed(list(made)[1:])}"
    return crash.diagnosis(
        RULE,
        f"{phrases.name_of(call)} got one tensor on {stray.block.device} and another on {device}",
        help,
        label=f"{stray.shape} on {stray.block.device}, from {phrases.origin_of(origin)}",
        fix=fix,
        repair=repairs.intercept(call, strays, move),
        fixes=[edits.fix("move it to the other's device", _moved(call, stray, home), safe=is_made)],
    )


def _moved(call: Call, stray: Value, home: Value) -> edits.Change:
    other = edits.operand_of(call, home)
    is_named = other is not None and other.text.replace(".", "_").isidentifier()
    return edits.before(call, stray, f".to({other.text}.device)") if other and is_named else None


def _is_placed(value: Value) -> bool:
    """A number on the CPU goes with any device."""
    return value.block.device is not None and (value.block.device is not CPU or value.ndim > 0)


def _advice(call: Call, origin: Value, device: torch.device | None) -> tuple[str, Site | None]:
    if origin.name:
        return f'move it to the model: `{origin.name} = {origin.name}.to("{device}")`', None
    if origin.weight:
        return f'`{origin.weight.name}` has not been moved: call `model.to("{device}")`', None
    if (maker := origin.call) is None:
        return _for_plain_tensor(call, origin)
    if maker.inputs:
        help = f'{phrases.located(maker)} moves it away: remove that, or add `.to("{device}")`'
    elif maker.func in torch_private.factories():
        help = f"pass `device=x.device` to {phrases.located(maker)}"
    else:
        help = f"add `.to(x.device)` to the tensor made{phrases.on_line(maker)}"
    return help, site_of(maker)


def _for_plain_tensor(call: Call, origin: Value) -> tuple[str, Site | None]:
    unmoved = "`model.to(…)` does not move"
    for scope in call.scope.lineage():
        if scope.module is None:
            break
        if not scope.registered:
            return f"{unmoved} `{scope.name}`: keep it in an `nn.ModuleList`", building_site(scope)
        for name, item in vars(scope.module).items():
            if isinstance(item, torch.Tensor) and block_of(item) is origin.block:
                help = f'{unmoved} a plain attribute: use `self.register_buffer("{name}", …)`'
                return help, assigning_site(scope.module, name)
    return f"{unmoved} this tensor: add `.to(x.device)` to it", None
