"""Given the batch axis, tell the crossings that are mistakes from those that are meant."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from shapecheck.ir import families
from shapecheck.ir.families import PASSIVE
from shapecheck.ir.graph import Call, Trace, Value
from shapecheck.ir.queries import ancestors, calls_in, downstream, maker
from shapecheck.rules.flow.mixing.rows import Batch, Crossing
from shapecheck.rules.flow.mixing.statistics import EXTREMES

_SCALING = PASSIVE | {"mul"}
_KEEPS_SHIFT = _SCALING | {"add", "masked_fill", "clamp"}  # a clamp there only keeps out overflow
_EXPONENTIALS = families.SOFTMAXES | families.LOG_SOFTMAXES | {"exp", "logsumexp"}
_UNLEARNED = PASSIVE | families.ELEMENTWISE
_BATCHED = families.CONVOLUTIONS | families.RECURRENT | families.ATTENTIONS
SEQUENCE_LAYERS = ("recurrent", "attention")


class Mixing(NamedTuple):
    """A crossing that is a mistake, or that may be one."""

    batch: Batch
    crossing: Crossing
    is_sure: bool


def results_of(trace: Trace, batch: Batch) -> list[Value]:
    """The model's prediction, and whatever a loss is given."""
    return [value for value in trace.outputs if value.ndim][:1] + batch.predictions


def holds_batch(trace: Trace, batch: Batch) -> bool:
    """Whether the model treats the axis as a batch, if not always rightly."""
    dropped = any(value in batch.pooled for value in results_of(trace, batch))
    return not (batch.refuted or batch.summarised or dropped)


def slots_of(trace: Trace, batch: Batch) -> list[Call]:
    """The layers that take the axis for their batch."""
    crossed = {crossing.call for crossing in batch.crossings if crossing.kind != "order"}
    layers = (call for call in calls_in(trace, _BATCHED) if call not in crossed)
    return [call for call in layers if _is_batch_of(call, batch)]


def _is_batch_of(layer: Call, batch: Batch) -> bool:
    value = layer.inputs[layer.name in families.ATTENTIONS]
    rows = batch.rows(value)
    if rows and layer.name in families.CONVOLUTIONS:
        return rows.axes == (0,) and value.ndim == layer.inputs[1].ndim
    return rows is not None and not rows.meets([value.ndim - 1])


def is_unbatched(crossing: Crossing) -> bool:
    """Whether a sequence layer was given a matrix, which it takes for one sequence."""
    call = crossing.call
    return call.site is None and any(value.ndim == 2 for value in call.scope.inputs[:1])


class Judge:
    """Tells a mistake (True) from a suspicion (False) and from sound practice (None)."""

    def __init__(self, trace: Trace, batch: Batch, is_named: bool = False) -> None:
        self.trace, self.batch, self.is_named = trace, batch, is_named

    def mixings(self) -> list[Mixing]:
        if not self.is_named and not holds_batch(self.trace, self.batch):
            return []
        ordered = sorted(self.batch.crossings, key=lambda crossing: crossing.call.index)
        # A line that runs in every block is judged once, which keeps the time linear.
        lines = {(c.kind, c.call.site, c.call.scope.site): c for c in ordered[::-1]}
        found = sorted(lines.values(), key=lambda crossing: crossing.call.index)
        verdicts = ((crossing, self._verdict(crossing)) for crossing in found)
        return [Mixing(self.batch, c, is_sure) for c, is_sure in verdicts if is_sure is not None]

    def _verdict(self, crossing: Crossing) -> bool | None:
        call, fold = crossing.call, crossing.rows.fold
        if call.repaired or (fold and fold.repaired):
            return None
        if crossing.kind in ("reshape", "order"):
            return self._reshape(crossing)
        reached = self._reached_from(call)
        if crossing.kind in SEQUENCE_LAYERS:
            return self._sequence_layer(crossing, reached)
        if crossing.kind == "total":  # a loss may well add a penalty to each sample's term
            return not reached.isdisjoint(self.batch.predictions) or None
        is_prediction = not reached.isdisjoint([*self.trace.outputs, *self.batch.predictions])
        if not is_prediction and not self._is_picked_by_label(crossing):
            return None  # a loss may weigh its samples against one another
        if crossing.kind == "position":
            return (
                any(c.name not in families.CONVOLUTIONS for c in slots_of(self.trace, self.batch))
                or None
            )
        if self.trace.training and not call.grad_enabled:
            return None
        return self._statistic(crossing, reached) if crossing.other else self._softmax(crossing)

    def _is_picked_by_label(self, crossing: Crossing) -> bool:
        """Whether a layer's scores go through softmax into a likelihood written by hand."""
        layer = maker(crossing.value)
        if crossing.kind != "softmax" or layer is None or layer.name not in families.LAYERS:
            return False
        later = downstream(self.trace, crossing.call.outputs, lambda call: call.name == "log")
        return any(call.name in ("gather", "getitem") and call.inputs[1:] for call in later)

    def _reached_from(self, start: Call) -> set[Value]:
        """What the call's result becomes, for as long as it has a row for each sample."""

        def rows_of(call: Call) -> list[Value]:
            return [value for value in call.outputs if self.batch.rows(value)]

        later = downstream(self.trace, rows_of(start), lambda call: bool(rows_of(call)))
        return {value for call in (start, *later) for value in rows_of(call)}

    def _is_batch_before(self, call: Call) -> bool:
        """Whether anything but its place shows that the axis is a batch, and not a sequence."""
        return self.is_named or any(
            slot.index < call.index for slot in slots_of(self.trace, self.batch)
        )

    def _reshape(self, crossing: Crossing) -> bool | None:
        trace, batch, rows = self.trace, self.batch, crossing.rows
        if ancestors([*trace.outputs, *trace.objectives]).isdisjoint(crossing.call.outputs):
            return None
        has_targets = any(value.shape[:1] == (batch.size,) for value in trace.targets)
        if rows.scrambled or crossing.kind == "order" or has_targets:
            return True
        if self._is_batch_before(crossing.call) or batch.source.ndim > 3:
            return True
        is_one_sample = rows.axes == (crossing.value.ndim - 1,)  # all of it flattened
        return None if is_one_sample else False

    def _sequence_layer(self, crossing: Crossing, reached: set[Value]) -> bool | None:
        trace, batch = self.trace, self.batch
        ends = [value for value in reached if value in trace.outputs or value in batch.predictions]
        readers = (call for value in reached for call in trace.users.get(value, ()))
        results = (value for call in readers for value in call.outputs)
        is_loss = all(value.ndim == 0 for value in trace.outputs)
        if not ends and not any(
            batch.is_paired(v) or (is_loss and v in batch.pooled) for v in results
        ):
            return None
        shape = crossing.value.shape
        others = prod(size for at, size in enumerate(shape[:-1]) if at not in crossing.rows.axes)
        is_fused = crossing.call.name == "scaled_dot_product_attention"  # its heads are no batch
        if self.is_named or (others > 1 and not (is_fused and batch.source.ndim < 3)):
            return True
        return self._one_sequence(crossing)

    def _one_sequence(self, crossing: Crossing) -> bool | None:
        """A layer that sees a single sequence is right if the input is a single sample."""
        source = self.batch.source
        if source.ndim == 1 or (source.ndim <= 3 and source.shape[1] == 1):
            return None
        if crossing.call.kwargs.get("attn_mask") is not None:
            return None  # such as a graph's edges
        last = maker(crossing.value, families.ELEMENTWISE | families.TRANSPOSES)
        if is_unbatched(crossing):
            if getattr(crossing.call.scope.module, "batch_first", False):
                return source.ndim > 2  # it was built for a batch, unless the input is one sequence
        elif last and last.name in PASSIVE and last.outputs[0].shape[0] == 1:
            return None  # `unsqueeze(0)` says that it is one
        is_trained = crossing.kind == "attention" and self.trace.has_loss
        return is_trained or self._is_batch_before(crossing.call)

    def _softmax(self, crossing: Crossing) -> bool | None:
        """With one score for each row, the rows may be candidates to choose among."""
        if crossing.value.spec.numel > self.batch.size or self.is_named:
            return True
        later = downstream(self.trace, crossing.call.outputs)
        return any(call.name in ("binary_cross_entropy", "nll_loss") for call in later)

    def _statistic(self, crossing: Crossing, reached: set[Value]) -> bool | None:
        statistic = crossing.other
        assert statistic is not None
        if crossing.value.spec.numel == self.batch.size:
            return None  # such as advantages, or weights that sum to one
        is_in_loss = any(maker(value) is crossing.call for value in self.batch.predictions)
        is_returned = any(value in reached for value in self.trace.outputs[:1])
        if not is_returned and (is_in_loss or reached.isdisjoint(self.batch.predictions)):
            return None  # a correlation, or a target made from the whole batch
        if self._updates_running_value(statistic) or self._is_quantised(crossing):
            return None
        if not maker(crossing.value, _UNLEARNED):
            return self._on_raw_input(crossing, statistic)
        if crossing.kind == "centre" and self._cancels_in_softmax(crossing, statistic):
            return None
        return not self._is_batch_norm(crossing, statistic)

    def _on_raw_input(self, crossing: Crossing, statistic: Call) -> bool | None:
        source = self.batch.source
        if statistic.name in EXTREMES or source not in ancestors([crossing.value]):
            return None  # such as rewards or a mask
        is_cloud = source.ndim == 2 and not self.is_named  # its rows may be one sample's points
        return not is_cloud and not self._is_batch_norm(crossing, statistic)

    def _cancels_in_softmax(self, crossing: Crossing, statistic: Call) -> bool:
        readers = downstream(self.trace, crossing.call.outputs, _KEEPS_SHIFT)
        is_shift = statistic.outputs[0].spec.numel == 1
        return is_shift and any(call.name in _EXPONENTIALS for call in readers)

    def _is_quantised(self, crossing: Crossing) -> bool:
        """Whether the statistic only sets the grid that values are rounded to."""
        later = downstream(self.trace, crossing.call.outputs, _UNLEARNED)
        return any(call.name in ("round", "floor") for call in later)

    def _updates_running_value(self, statistic: Call) -> bool:
        """Whether the module keeps something of the statistic, as BatchNorm does."""
        later = downstream(self.trace, statistic.outputs, self._keeps_pooled)
        results = (value for call in later if self._keeps_pooled(call) for value in call.outputs)
        return any(value.block.died is None for value in results)

    def _keeps_pooled(self, call: Call) -> bool:
        return any(value in self.batch.pooled for value in call.outputs)

    def _is_batch_norm(self, crossing: Crossing, statistic: Call) -> bool:
        """Whether each feature is centred over the batch, and then scaled by its spread."""
        if crossing.kind != "centre" or statistic.outputs[0].spec.numel == 1:
            return False
        later = downstream(self.trace, crossing.call.outputs, _SCALING)
        scales = [value for call in later if call.name in ("div", "mul") for value in call.inputs]
        return any(value in self.batch.pooled for value in scales)
