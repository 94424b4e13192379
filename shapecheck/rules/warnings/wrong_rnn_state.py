"""The model reads a state of a recurrent layer that has not seen the sequence, or loses the state.

- `output[:, -1]` of a bidirectional layer: its backward half has seen one step.
- `output[:, 0]` of a one-way layer, or the last step of a padded batch after unpacking.
- `h_n[0]` of stacked layers, or `h_n[-1]` of a bidirectional one. The rows of `h_n` go layer by
  layer, with the two directions of each side by side.
- `(c, h)` passed where an LSTM takes `(h, c)`.
- A loop over the steps that never passes the state on.

A model that takes one state and also reads the whole output, as attention does, gets a note at
most.

## Wrong

```python
# shapecheck model.py:Net -i 8,50,16
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 32, batch_first=True, bidirectional=True)
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        output, (h_n, _) = self.lstm(x)
        return self.head(output[:, -1])
```

## Right

```python
# shapecheck model.py:Net -i 8,50,16
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 32, batch_first=True, bidirectional=True)
        self.head = nn.Linear(64, 5)

    def forward(self, x):
        output, (h_n, _) = self.lstm(x)
        return self.head(torch.cat([h_n[-2], h_n[-1]], dim=1))
```
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shapecheck.ir import families
from shapecheck.ir.arguments import argument
from shapecheck.ir.axes import axes_of
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import ancestors, calls_in, source, upstream
from shapecheck.report import Finding, Severity
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, site_of
from shapecheck.rules.flow.authors import is_users_choice
from shapecheck.rules.flow.mixing.batch_axis import blamed_for_mixing
from shapecheck.rules.flow.states import Read, is_used, reads_of
from shapecheck.rules.grouping import grouped
from shapecheck.rules.wording import called, listed

RULE = "wrong-rnn-state"

_BOTH_ENDS = "take `torch.cat([h_n[-2], h_n[-1]], dim=-1)`, where each direction has read it all"
_LEAST_TURNS = 3
_PICKS = families.SPLITS | {"getitem", "select", "unbind", "narrow"}


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    calls = [c for c in calls_in(trace, families.RECURRENT | families.CELLS) if is_users_choice(c)]
    if trace.failure or not calls:
        return
    for runs in grouped(calls, lambda call: (site_of(call), call.scope.module)):
        found = _swapped(trace, runs[0]) or _swapped(trace, runs[-1]) or _restarted(trace, runs)
        if not found and runs[0].name in families.RECURRENT and not _is_stepped(runs):
            found = _wrong_step(trace, runs[0]) or _wrong_rows(trace, runs[0])
        if found and runs[0] not in blamed_for_mixing(trace, context.plan):
            yield found


def _finding(
    trace: Trace, layer: Call, read: Read, message: str, help: str, severity: Severity | None = None
) -> Finding:
    """At the line that runs the layer. The line to change is the one that picks the state."""
    pick = site_of(read.view.call or layer)
    fix = pick if str(pick) != str(site_of(layer)) else None
    return finding(trace, RULE, message, help, at=layer, fix=fix, severity=severity)


def _time_axis(layer: Call) -> int:
    return int(bool(argument(layer, "batch_first")))


def _is_stepped(runs: list[Call]) -> bool:
    """Whether a loop feeds the layer one step at a time."""
    first = runs[0]
    is_cell = first.name in families.CELLS
    return len(runs) > 1 and (is_cell or first.inputs[0].shape[_time_axis(first)] == 1)


def _wrong_step(trace: Trace, layer: Call) -> Finding | None:
    output, axis = layer.outputs[0], _time_axis(layer)
    readers = trace.users.get(output, ())
    unpacking = next((call for call in readers if call.name == "pad_packed_sequence"), None)
    if unpacking:
        output, axis = unpacking.outputs[0], int(bool(unpacking.args[2]))
    if (
        output.ndim != 3
        or output.shape[axis] < 2
        or any(is_used(trace, v) for v in layer.outputs[1:2])
    ):
        return None
    last, reads = output.shape[axis] - 1, reads_of(trace, output, axis)
    steps = [{step for r in reads if half in r.halves for step in r.indices} for half in (0, 1)]
    name = called(layer)
    if unpacking and steps[0] == {last}:
        message = (
            f"the last step of {name}'s padded output is zeros for all but the longest samples"
        )
        return _finding(trace, layer, reads[0], message, "take `h_n`, which ends with each sample")
    if not argument(layer, "bidirectional"):
        message = f"only step 0 of {name}'s output is read, which has seen 1 of {last + 1} steps"
        is_first = steps[0] | steps[1] == {0}
        return _finding(trace, layer, reads[0], message, "take the last step") if is_first else None
    for direction, seen, blind in (("backward", steps[1], last), ("forward", steps[0], 0)):
        if seen == {blind}:
            message = (
                f"the {direction} half of {name}'s output is read only at step {blind}, "
                f"where it has seen 1 of {last + 1} steps"
            )
            return _finding(trace, layer, reads[0], message, _BOTH_ENDS)
    return None


def _wrong_rows(trace: Trace, layer: Call) -> Finding | None:
    output, *finals = layer.outputs
    directions, rows = 2 if argument(layer, "bidirectional") else 1, finals[0].shape[0]
    reads = reads_of(trace, finals[0], 0)
    if not reads and finals[1:] and not is_used(trace, output):
        return _cell_state_alone(trace, layer)
    taken = sorted({row for read in reads for row in read.indices})
    if not taken or set(range(rows - directions, rows)) <= set(taken):
        return None
    has_output = is_used(trace, output)
    if has_output and taken[-1] >= rows - directions and directions > 1 and rows == 2:
        return None
    names = [_row_name(row, directions, rows) for row in taken]
    message = (
        f"only {'rows' if taken[1:] else 'row'} {listed(taken)} of {called(layer)}'s {rows} final "
        f"states {'are' if taken[1:] else 'is'} read: {listed(names)}"
    )
    help = _BOTH_ENDS if directions > 1 else "take `h_n[-1]`, which is the last layer's"
    is_half = directions > 1 and len(taken) == rows // 2 > 1  # as if the directions came first
    if is_half:
        help += "\nfor one state per layer, join the forward `h_n[0::2]` with `h_n[1::2]`"
    return _finding(
        trace, layer, reads[0], message, help, "note" if has_output and not is_half else None
    )


def _row_name(row: int, directions: int, rows: int) -> str:
    layer, direction = divmod(row, directions)
    if directions == 1:
        return f"layer {layer}"
    way = ("forward", "backward")[direction]
    return f"layer {layer} {way}" if rows > 2 else f"the {way} direction"


def _cell_state_alone(trace: Trace, layer: Call) -> Finding | None:
    read = next(iter(reads_of(trace, layer.outputs[2], 0)), None)
    message = f"only the cell state of {called(layer)} is read, and not its hidden state"
    help = "an LSTM returns `output, (h_n, c_n)`: take `h_n`"
    return _finding(trace, layer, read, message, help, "note") if read else None


def _initial_states(layer: Call) -> list[Value]:
    given = argument(layer, "hx")
    return list(given) if isinstance(given, list | tuple) else [given]


def _swapped(trace: Trace, layer: Call) -> Finding | None:
    """Whether an LSTM gets another's cell state for its hidden state, and the other way round."""
    if layer.name not in ("lstm", "lstm_cell"):
        return None
    hidden, cell = (source(state) for state in _initial_states(layer))
    earlier = hidden.call
    if earlier is None or earlier.name not in ("lstm", "lstm_cell"):
        return None
    if [cell, hidden] != list(earlier.outputs[-2:]):
        return None
    message = f"{called(layer)} gets the states of {called(earlier)} as `(c, h)`"
    return finding(trace, RULE, message, "pass them as `(h, c)`", at=layer, fix=site_of(earlier))


def _restarted(trace: Trace, runs: list[Call]) -> Finding | None:
    """Whether each turn of a loop starts from a state that no earlier turn has touched."""
    if len(runs) < _LEAST_TURNS or not _is_stepped(runs) or not _moves_on(*runs[:2]):
        return None
    first, turns, layouts = runs[0], set(runs), axes_of(trace).layouts

    def is_lost(states: Sequence[Value]) -> bool:
        behind = upstream(states, lambda call: call.index > first.index)
        if any(value.call in turns or value.block.version for value in behind):
            return False
        # A cell that gets another state at each turn, as from a tree's leaves, is no time loop.
        return len({source(state) for state in states if state in layouts}) < 2

    lost = [is_lost(states) for states in zip(*map(_initial_states, runs[1:]), strict=True)]
    if not any(lost):
        return None
    kind = "state" if all(lost) else "hidden state" if lost[0] else "cell state"
    message = (
        f"{called(first)} runs {len(runs)} times on one step each, and never gets its {kind} back"
    )
    return finding(
        trace, RULE, message, "pass the state that it returns to its next call", at=first
    )


def _moves_on(first: Call, second: Call) -> bool:
    """Whether the second turn reads another step, or what the first has made."""
    new = ancestors(second.inputs[:1]) - ancestors(first.inputs[:1])
    return any(value.call and (value.call is first or value.call.name in _PICKS) for value in new)
