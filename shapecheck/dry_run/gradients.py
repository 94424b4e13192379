"""Tell what has happened to each parameter and its gradient, from the tensors themselves.

So `p.grad = None` clears a gradient, and `p -= lr * p.grad` is an update, like any optimizer's.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from shapecheck._compat.torch_private import functions_off
from shapecheck.ir.events import GradientsCleared, GradientsRead, Leaf, Update
from shapecheck.ir.sites import Site
from shapecheck.ir.storage import Block, block_of
from shapecheck.trace.state import TraceState

_Version = tuple[Block, int] | None


@dataclass(eq=False)
class _Watched:
    leaf: Leaf
    tensor: weakref.ref[Tensor]
    data: _Version
    gradient: _Version = None  # None while it is absent or zero
    was_read: bool = False


def _version(tensor: Tensor | None) -> _Version:
    block = None if tensor is None or not tensor.is_meta else block_of(tensor)
    return (block, block.version) if block else None


def _gradient(tensor: Tensor) -> _Version:
    version = _version(tensor.grad)
    contents = version and version[0].contents
    return None if contents and contents.fill == 0 else version


class Gradients:
    """Watches every leaf that is in a model, an optimizer or a graph."""

    def __init__(self, state: TraceState) -> None:
        self.state = state
        self._watched: dict[int, _Watched] = {}
        self._calls_seen = 0

    def leaf_for(self, tensor: Tensor) -> Leaf:
        key = id(tensor)
        if key not in self._watched:
            with functions_off():
                leaf = Leaf(tensor.numel(), isinstance(tensor, nn.Parameter))
                reference = weakref.ref(tensor, lambda _: self._watched.pop(key, None))
                self._watched[key] = _Watched(leaf, reference, _version(tensor))
        return self._watched[key].leaf

    def leaves_for(self, tensors: Iterable[Tensor]) -> frozenset[Leaf]:
        return frozenset(self.leaf_for(t) for t in tensors if not nn.parameter.is_lazy(t))

    def _alive(self) -> Iterator[tuple[_Watched, Tensor]]:
        for watched in list(self._watched.values()):
            if (tensor := watched.tensor()) is not None:
                yield watched, tensor

    def note_changes(self, site: Site | None = None) -> None:
        """Record what the script's own code has done since the last look."""
        recording, read = self.state.recording, self._newly_read()
        written, cleared = [], []
        with functions_off():
            for watched, tensor in self._alive():
                if (data := _version(tensor)) != watched.data:
                    watched.data = data
                    written.append(watched)
                if watched.gradient and _gradient(tensor) is None:
                    cleared.append(watched)
        if read:
            recording.add(GradientsRead(_leaves(read)))
        if written:
            used = _leaves(watched for watched in written if watched.was_read)
            recording.add(Update(None, _leaves(written), used), _site_of_write(written[0]))
        if cleared:
            recording.add(GradientsCleared(_leaves(cleared)), site)
        for watched in cleared:
            watched.gradient, watched.was_read = None, False

    def _newly_read(self) -> list[_Watched]:
        """A view of a gradient, or a write to it, does not use its values."""
        calls = self.state.calls[self._calls_seen :]
        self.pass_over_calls()
        owners = {w.gradient[0]: w for w in self._watched.values() if w.gradient} if calls else {}
        read = {
            owners[value.block]
            for call in (calls if owners else ())
            for value in call.inputs
            if value.block in owners and all(out.block is not value.block for out in call.outputs)
        }
        for watched in read:
            watched.was_read = True
        return list(read)

    def pass_over_calls(self) -> None:
        """The calls since the last look were a model's or torch's own."""
        self._calls_seen = len(self.state.calls)

    def catch_up(self) -> tuple[frozenset[Leaf], frozenset[Leaf]]:
        """After a backward or a step: the leaves whose values changed, and whose gradients did."""
        self.pass_over_calls()
        written, reached = [], []
        with functions_off():
            for watched, tensor in self._alive():
                data, gradient = _version(tensor), _version(tensor.grad)
                if data != watched.data:
                    written.append(watched)
                if gradient and gradient != watched.gradient and _gradient(tensor):
                    watched.gradient, watched.was_read = gradient, False
                    gradient[0].kind = "gradients"
                    reached.append(watched)
                watched.data = data
        return _leaves(written), _leaves(reached)

    def with_gradients(self) -> frozenset[Leaf]:
        return _leaves(watched for watched in self._watched.values() if watched.gradient)


def _leaves(watched: Iterable[_Watched]) -> frozenset[Leaf]:
    return frozenset(each.leaf for each in watched)


def _site_of_write(watched: _Watched) -> Site | None:
    write = watched.data and watched.data[0].last_write
    return write.call.site if write and write.call else None
