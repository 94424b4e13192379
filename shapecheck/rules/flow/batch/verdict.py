"""Decide which axis is the batch, and which of the crossings on its way are mistakes."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from shapecheck.rules.flow import families
from shapecheck.rules.flow.batch.rows import LOST, PAIRS, Crossing, Pooled, Rows, Track
from shapecheck.rules.flow.batch.track import follow_axis
from shapecheck.rules.flow.paths import PASSIVE, downstream, maker
from shapecheck.trace.feeding import inputs_in
from shapecheck.trace.graph import Call, Trace, Value, ancestors
from shapecheck.trace.plan import Plan

_BATCH_NAMES = ("b", "bs", "bsz", "batch", "batch_size")
_SCALING = PASSIVE | {"mul"}
_UNLEARNED = PASSIVE | families.ELEMENTWISE
_SEQUENCE_LAYERS = ("recurrent", "attention")


class Mixing(NamedTuple):
    track: Track
    crossing: Crossing
    is_sure: bool


def mixings_in(trace: Trace, plan: Plan) -> list[Mixing]:
    source = next((value for value in trace.inputs if value.ndim), None)
    if source is None:
        return []
    named = _named_axis(plan, source)
    if source.shape[named or 0] < 2:
        return []
    first = _followed(trace, source, named or 0)
    if not first.crossings and _holds_batch(trace, first):
        return []
    if named is not None or source.ndim < 2 or source.shape[1] < 2:
        return _Judge(trace, first, is_named=named is not None).mixings()
    second = _followed(trace, source, 1)
    if not _holds_batch(trace, first):
        return _if_sequence_first(trace, first, second)
    if not _holds_batch(trace, second) or second.leaks - first.leaks:
        return _Judge(trace, first).mixings()
    return _if_either_is_batch(trace, first, second)


def _followed(trace: Trace, source: Value, axis: int) -> Track:
    track = follow_axis(trace, source, axis)
    track.crossings += _at_outputs(trace, track)
    return track


def _if_either_is_batch(trace: Trace, first: Track, second: Track) -> list[Mixing]:
    """Both axes reach the output. Where all else is equal, the shorter one is the batch."""
    mixings = _Judge(trace, first).mixings()
    crossed = {crossing.call for crossing in second.crossings}
    if crossed - {crossing.call for crossing in first.crossings}:  # each has faults of its own
        is_sequence_first = second.slots and second.size < first.size
        return _Judge(trace, second).mixings() if is_sequence_first else mixings
    if shared := [mixing for mixing in mixings if mixing.crossing.call in crossed]:
        return shared
    if any(second.states.get(value) is LOST for value in _results(trace, second)):
        first_fits, second_fits = (
            all(value in track.states for value in trace.inputs) for track in (first, second)
        )
        is_first = first_fits and not second_fits
        return [mixing._replace(is_sure=mixing.is_sure and is_first) for mixing in mixings]
    return [  # it is sound as a sequence-first model, so this is only a suspicion
        mixing._replace(is_sure=False)
        for mixing in mixings
        if mixing.crossing.kind in _SEQUENCE_LAYERS and first.size < second.size
    ]


def is_unbatched(crossing: Crossing) -> bool:
    """Whether a sequence layer was given a matrix, which it takes for one sequence."""
    return any(value.ndim == 2 for value in crossing.call.scope.inputs[:1]) and (
        crossing.call.site is None
    )


def _named_axis(plan: Plan, source: Value) -> int | None:
    given = (i for i in inputs_in((plan.args, plan.kwargs)) if i.dims and i.name == source.name)
    dims = next((found.dims for found in given), ())
    return next((at for at, dim in enumerate(dims) if str(dim).lower() in _BATCH_NAMES), None)


def _results(trace: Trace, track: Track) -> list[Value]:
    """The model's prediction, and whatever a loss is given."""
    return [value for value in trace.outputs if value.ndim][:1] + track.predictions


def _holds_batch(trace: Trace, track: Track) -> bool:
    """Whether the model treats the axis as a batch, if not always rightly."""
    dropped = any(type(track.states.get(value)) is Pooled for value in _results(trace, track))
    return not (track.refuted or track.summarised or dropped)


def _if_sequence_first(trace: Trace, first: Track, second: Track) -> list[Mixing]:
    """The model takes axis 0 for time, so it is wrong where it does not take 1 for the batch."""
    if first.refuted or not _holds_batch(trace, second):
        return []
    return [
        mixing
        for mixing in _Judge(trace, second).mixings()
        if mixing.is_sure
        and (mixing.crossing.call in first.slots or second.slots)
        and not any(call.name in families.CONVOLUTIONS for call in first.slots)
    ]


def _at_outputs(trace: Trace, track: Track) -> Iterator[Crossing]:
    """Reshapes that no later call trips over, but that leave the output's rows wrong."""
    for value in trace.outputs:
        rows = track.states.get(value)
        if type(rows) is not Rows or rows.fold is None:
            continue
        if rows.scrambled or _cuts_feature_map(trace, rows.fold):
            yield Crossing("reshape", rows.fold, value, rows)


def _cuts_feature_map(trace: Trace, fold: Call) -> bool:
    """Whether a `view(-1, n)` before a Linear takes an `n` that is not one whole feature map."""
    old, new = fold.inputs[0].shape, fold.outputs[0].shape
    readers = downstream(trace, fold.outputs, lambda call: call.name in families.DROPOUTS)
    if len(new) != 2 or len(old) < 3 or not any(call.name == "linear" for call in readers):
        return False
    layer = maker(fold.inputs[0], families.ELEMENTWISE | families.POOLS | families.NORMS)
    is_channels_first = layer is not None and layer.name in families.CONVOLUTIONS
    cuts_axis = new[1] not in [prod(old[axis:]) for axis in range(len(old))]
    return is_channels_first and (cuts_axis or len(old) > 3)


class _Judge:
    """Tells a mistake (True) from a suspicion (False) and from sound practice (None)."""

    def __init__(self, trace: Trace, track: Track, is_named: bool = False) -> None:
        self.trace, self.track, self.is_named = trace, track, is_named

    def mixings(self) -> list[Mixing]:
        if not self.is_named and not _holds_batch(self.trace, self.track):
            return []
        # A line that runs in every block is judged once, which keeps the time linear.
        lines = {(c.kind, c.call.site, c.call.scope.site): c for c in self.track.crossings[::-1]}
        found = sorted(lines.values(), key=lambda crossing: crossing.call.index)
        verdicts = ((crossing, self._verdict(crossing)) for crossing in found)
        return [Mixing(self.track, c, is_sure) for c, is_sure in verdicts if is_sure is not None]

    def _verdict(self, crossing: Crossing) -> bool | None:
        call, fold = crossing.call, crossing.rows.fold
        if call.repaired or (fold and fold.repaired):
            return None
        if crossing.kind in ("reshape", "order"):
            return self._reshape(crossing)
        reached = self._reached_from(call)
        if crossing.kind in _SEQUENCE_LAYERS:
            return self._sequence_layer(crossing, reached)
        if reached.isdisjoint([*self.trace.outputs, *self.track.predictions]):
            return None  # a loss may weigh its samples against one another
        if crossing.kind == "position":
            return any(c.name not in families.CONVOLUTIONS for c in self.track.slots) or None
        if self.trace.training and not call.grad_enabled:
            return None
        return self._statistic(crossing, reached) if crossing.other else self._softmax(crossing)

    def _reached_from(self, start: Call) -> set[Value]:
        """What the call's result becomes, for as long as it has a row for each sample."""

        def rows_of(call: Call) -> list[Value]:
            return [value for value in call.outputs if type(self.track.states.get(value)) is Rows]

        later = downstream(self.trace, rows_of(start), lambda call: bool(rows_of(call)))
        return {value for call in (start, *later) for value in rows_of(call)}

    def _is_batch_before(self, call: Call) -> bool:
        """Whether anything but its place shows that the axis is a batch, and not a sequence."""
        return self.is_named or any(slot.index < call.index for slot in self.track.slots)

    def _reshape(self, crossing: Crossing) -> bool | None:
        trace, track, rows = self.trace, self.track, crossing.rows
        if ancestors([*trace.outputs, *trace.objectives]).isdisjoint(crossing.call.outputs):
            return None
        has_targets = any(value.shape[:1] == (track.size,) for value in trace.targets)
        if rows.scrambled or crossing.kind == "order" or has_targets:
            return True
        if self._is_batch_before(crossing.call) or track.source.ndim > 3:
            return True
        is_one_sample = rows.axes == (crossing.value.ndim - 1,)  # all of it flattened
        return None if is_one_sample else False

    def _sequence_layer(self, crossing: Crossing, reached: set[Value]) -> bool | None:
        trace, track = self.trace, self.track
        ends = [value for value in reached if value in trace.outputs or value in track.predictions]
        readers = (call for value in reached for call in trace.users.get(value, ()))
        results = (track.states.get(value) for call in readers for value in call.outputs)
        is_loss = all(value.ndim == 0 for value in trace.outputs)
        if not ends and not any(s is PAIRS or (is_loss and type(s) is Pooled) for s in results):
            return None
        shape = crossing.value.shape
        others = prod(size for at, size in enumerate(shape[:-1]) if at not in crossing.rows.axes)
        is_fused = crossing.call.name == "scaled_dot_product_attention"  # its heads are no batch
        if self.is_named or (others > 1 and not (is_fused and track.source.ndim < 3)):
            return True
        return self._one_sequence(crossing)

    def _one_sequence(self, crossing: Crossing) -> bool | None:
        """A layer that sees a single sequence is right if the input is a single sample."""
        source = self.track.source
        if source.ndim == 1 or (source.ndim <= 3 and source.shape[1] == 1):
            return None
        last = maker(crossing.value, families.ELEMENTWISE | families.TRANSPOSES)
        if is_unbatched(crossing):
            return self._is_batch_before(crossing.call)
        if last and last.name in PASSIVE and last.outputs[0].shape[0] == 1:
            return None  # `unsqueeze(0)` says that it is one
        if crossing.call.kwargs.get("attn_mask") is not None:
            return None  # such as a graph's edges
        is_trained = crossing.kind == "attention" and self.trace.has_loss
        return is_trained or self._is_batch_before(crossing.call)

    def _softmax(self, crossing: Crossing) -> bool | None:
        """With one score for each row, the rows may be candidates to choose among."""
        if crossing.value.spec.numel > self.track.size or self.is_named:
            return True
        later = downstream(self.trace, crossing.call.outputs, lambda call: True)
        return any(call.name in ("binary_cross_entropy", "nll_loss") for call in later)

    def _statistic(self, crossing: Crossing, reached: set[Value]) -> bool | None:
        statistic = crossing.other
        assert statistic is not None
        if crossing.value.spec.numel == self.track.size:
            return None  # such as advantages, or weights that sum to one
        is_in_loss = any(maker(value) is crossing.call for value in self.track.predictions)
        is_returned = any(value in reached for value in self.trace.outputs[:1])
        if not is_returned and (is_in_loss or reached.isdisjoint(self.track.predictions)):
            return None  # a correlation, or a target made from the whole batch
        if self._updates_running_value(statistic):
            return None
        if self.track.source.ndim == 2 and not maker(crossing.value, _UNLEARNED):
            return self.is_named  # the rows may be the points of one cloud
        if crossing.kind == "centre" and statistic.outputs[0].spec.numel > 1:
            return not self._is_standardised(crossing)  # which would make it a BatchNorm
        return True

    def _updates_running_value(self, statistic: Call) -> bool:
        """Whether the module keeps something of the statistic, as BatchNorm does."""
        later = downstream(self.trace, statistic.outputs, self._keeps_pooled)
        results = (value for call in later if self._keeps_pooled(call) for value in call.outputs)
        return any(value.block.died is None for value in results)

    def _keeps_pooled(self, call: Call) -> bool:
        return any(type(self.track.states.get(value)) is Pooled for value in call.outputs)

    def _is_standardised(self, crossing: Crossing) -> bool:
        later = downstream(self.trace, crossing.call.outputs, lambda call: call.name in _SCALING)
        scales = [value for call in later if call.name in ("div", "mul") for value in call.inputs]
        return any(type(self.track.states.get(value)) is Pooled for value in scales)
