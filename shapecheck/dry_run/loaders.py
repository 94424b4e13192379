"""Run each `DataLoader` in this process, and let it pass over batches without making them."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from shapecheck._compat import torch_private
from shapecheck._compat.patches import Patches
from shapecheck.dry_run.loops.comparisons import Comparison
from shapecheck.dry_run.session import DryRunSession
from shapecheck.ir.events import Batch
from shapecheck.ir.sites import OURS, OWNERS, TORCH
from shapecheck.ir.spec import map_leaves, require
from shapecheck.trace.devices import is_accelerator, label_of
from shapecheck.trace.values import tensors_in

PATCHES = Patches()
ENDS_A_LOADER = "ends_a_loader"  # set on a `StopIteration`

_LARGE_SAMPLE = 2**15  # elements, as in a 105 × 105 colour image
_SAMPLES_POOLED = 64
_MANY_SAMPLES = 50_000
_PLAIN_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)
_SHUFFLING_PRIME = 2**61 - 1


class Loaders:
    """The loaders of one run."""

    def __init__(self, session: DryRunSession, observe: Callable[[Comparison, Any, Any], None]):
        self.session = session
        self.observe = observe
        self.open: WeakSet[Batches] = WeakSet()
        self.fetching: DataLoader[Any] | None = None
        self.is_dropping = False
        self.samples = 0  # fetched so far
        self._datasets: dict[int, _Source] = {}

    @contextmanager
    def dropping(self) -> Iterator[None]:
        """The batches that are drawn within it will be thrown away."""
        before, self.is_dropping = self.is_dropping, True
        try:
            yield
        finally:
            self.is_dropping = before

    @PATCHES.replaces("torch.utils.data:DataLoader.__iter__")
    def _on_iter(self, original: Any, loader: DataLoader[Any]) -> Batches:
        dataset = loader.dataset
        known = self._datasets.get(id(dataset))
        if known is None or known.kind is not type(dataset):
            known = self._datasets[id(dataset)] = _Source(len(self._datasets), type(dataset))
        self.open.add(batches := Batches(self, loader, known))
        return batches

    @PATCHES.replaces("torch.utils.data:get_worker_info")
    def _on_worker_info(self, original: Callable[[], Any]) -> Any:
        """A data set that expects workers finds itself the only one. Torch's code is told no."""
        frame = sys._getframe(1)
        while frame.f_back and OWNERS[frame.f_code.co_filename] is OURS:
            frame = frame.f_back
        loader = self.fetching if self.session.is_fetching else None
        if loader is None or not loader.num_workers or OWNERS[frame.f_code.co_filename] is TORCH:
            return None
        return SimpleNamespace(id=0, num_workers=1, seed=0, dataset=loader.dataset)


class _Source:
    """What is known of one data set, over all the times that it is read."""

    def __init__(self, number: int, kind: type) -> None:
        self.number = number
        self.kind = kind
        self.is_at_its_end = Comparison(operator.ge)
        self.pool: list[Any] | None = []  # None if its samples are small, or differ


class _Pooled:
    """A data set of large samples of one shape, which are slow to read. The first are reused."""

    def __init__(self, dataset: Any, source: _Source, session: DryRunSession) -> None:
        self.dataset, self.source, self.session = dataset, source, session

    def __getitem__(self, index: Any) -> Any:
        pool = self.source.pool
        if pool and len(pool) == _SAMPLES_POOLED:
            name = type(self.dataset).__name__
            self.session.assume(f"the first {len(pool)} samples of {name} stand for the rest")
            return _shallow_copy(pool[hash(index) % len(pool)])
        sample = self.dataset[index]
        if pool is not None:
            shapes = _shapes(sample)
            is_large = sum(map(np.prod, shapes)) >= _LARGE_SAMPLE
            is_alike = not pool or shapes == _shapes(pool[0])
            self.source.pool = [*pool, _shallow_copy(sample)] if is_large and is_alike else None
        return sample


def _quick_indices(loader: DataLoader[Any]) -> Iterator[Iterator[int]] | None:
    """Torch's samplers list every index of an epoch, which for millions takes longer than we do."""
    batches: Any = loader.batch_sampler
    if type(batches) is not BatchSampler or type(batches.sampler) not in _PLAIN_SAMPLERS:
        return None
    count, size = len(batches.sampler), batches.batch_size  # type: ignore[arg-type]
    if count < _MANY_SAMPLES or count > len(loader.dataset):  # type: ignore[arg-type]
        return None
    step = 1 if type(batches.sampler) is SequentialSampler else _SHUFFLING_PRIME
    starts = range(0, len(batches) * size, size)
    return ((place * step % count for place in range(x, min(x + size, count))) for x in starts)


def _shapes(sample: Any) -> list[tuple[int, ...]]:
    parts = sample if isinstance(sample, (tuple, list)) else [sample]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    return [*(tuple(tensor.shape) for tensor in tensors_in(sample)), *(x.shape for x in arrays)]


class Batches:
    """One pass over a loader."""

    def __init__(self, loaders: Loaders, loader: DataLoader[Any], source: _Source) -> None:
        self.loaders, self.loader, self.source = loaders, loader, source
        self.position = 0
        self._latest: Any = None
        self._is_indexed = not isinstance(loader.dataset, IterableDataset)
        samples, loaders.fetching = self._samples(), loader
        indices = _quick_indices(loader) if isinstance(samples, _Pooled) else None
        start = partial(torch_private.single_process_iterator, loader, samples, indices)
        self._inner = loaders.session.while_fetching(start)
        try:
            self.length: int | None = len(self._inner) if self._is_indexed else None
        except TypeError:  # its sampler has no length
            self.length = None

    def _samples(self) -> Any:
        """A data set that makes whole batches itself is left to do so."""
        dataset = self.loader.dataset
        makes_batches = hasattr(dataset, "__getitems__") and not isinstance(dataset, Subset)
        if makes_batches or not self._is_indexed or self.loader.batch_sampler is None:
            return dataset
        return _Pooled(dataset, self.source, self.loaders.session)

    def __iter__(self) -> Batches:
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __length_hint__(self) -> int:
        if self.length is None:
            raise TypeError("its length is not known")
        return self.length - self.position

    def __next__(self) -> Any:
        loaders, session = self.loaders, self.loaders.session
        may_drop = self._is_indexed and self.position and self.position + 1 != self.length
        if loaders.is_dropping and may_drop:
            torch_private.drop_batch(self._inner)
            self.position += 1
            return _shallow_copy(self._latest)
        if session.is_at_top and not loaders.is_dropping:
            session.model_events += 1
            session.latest_batch = session.add(Batch(self.source.number))
            if self.length:  # a loop that calls `next` itself must reach the last batch too
                loaders.observe(self.source.is_at_its_end, self.position + 1, self.length)
        loaders.fetching = self.loader
        try:
            batch = session.while_fetching(self._inner.__next__)
        except StopIteration as end:
            vars(end)[ENDS_A_LOADER] = self.position == self.length
            raise
        if self.loader.pin_memory:
            map_leaves(batch, Tensor, _refuse_unless_pinnable)
        self.position += 1
        loaders.samples += self.loader.batch_size or 1
        self._latest = _shallow_copy(batch)
        return batch

    def advance(self, count: int) -> None:
        """For skipped turns of a loop that calls `next` itself. It stops before the last batch."""
        if self.length:
            for _ in range(min(count, self.length - self.position - 1)):
                torch_private.drop_batch(self._inner)
                self.position += 1


def _refuse_unless_pinnable(tensor: Tensor) -> None:
    with torch_private.functions_off():
        on_gpu = is_accelerator(label_of(tensor))
    require(
        not on_gpu, "a batch that is on the GPU already cannot be pinned: drop `pin_memory=True`"
    )


def _shallow_copy(batch: Any) -> Any:
    """The script may pop its labels, or put tensors on the GPU in place."""
    return copy.copy(batch) if isinstance(batch, (MutableMapping, list)) else batch
