"""The smallest changes that make a step fit its card. Each is verified by tracing it."""

from __future__ import annotations

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shapecheck.analysis.configuration import configured
from shapecheck.analysis.timing import batch_size, step_timing
from shapecheck.config.cards import Card
from shapecheck.config.options import Options
from shapecheck.cost.fit import Axis
from shapecheck.cost.memory import MemoryUse
from shapecheck.cost.optimizer import optimizer_name
from shapecheck.errors import CannotCheckError
from shapecheck.integrations import bitsandbytes, custom_kernels, lora
from shapecheck.ir.batch import batch_name
from shapecheck.ir.graph import Trace
from shapecheck.report import Memory, units
from shapecheck.report.time import duration
from shapecheck.support.entry_point import worded
from shapecheck.trace import Plan, follow
from shapecheck.trace.inputs import inputs_in

_DEVICES = (2, 4, 8, 16, 32, 64)
_TRACES_KEPT = 4


class Change(NamedTuple):
    """One thing that a user can do: set options, lower the batch, or alter the model."""

    options: tuple[tuple[str, Any], ...] = ()
    batch: int | None = None
    adaptation: Callable[[nn.Module], None] | None = None
    name: str = ""  # of the adaptation
    how: str = ""  # the code that makes it

    @property
    def subject(self) -> str:
        return self.options[0][0] if self.options else "batch"

    def __str__(self) -> str:
        flags = (f"--{name} {value}".removesuffix(" True") for name, value in self.options)
        keywords = (f"{name}={value!r}".replace("'", '"') for name, value in self.options)
        settings = worded(" ".join(flags), ", ".join(keywords))
        batch = f"a batch of {self.batch:,}" if self.batch else ""
        return self.name or " with ".join(filter(None, [batch, settings]))


Changes = tuple[Change, ...]


class Remedy(NamedTuple):
    """A changed step, as it was traced."""

    changes: Changes
    memory: Memory
    step_ms: float
    samples: int

    def describe(self, before: Remedy) -> str:
        ratio = (self.step_ms / self.samples) / (before.step_ms / before.samples)
        cost = f"{ratio - 1:+.0%} for each sample"
        if any(change.subject == "strategy" for change in self.changes):
            cost = "on each card, without communication"
        peak, needs = units.size(self.memory.peak), units.size(self.memory.required)
        figures = f"peak {peak}, needs {needs}; a step takes {duration(self.step_ms)} ({cost})"
        return f"{' + '.join(map(str, self.changes))}: {figures}"


def _setting(**options: Any) -> Change:
    return Change(tuple(options.items()))


def _as_traced(change: Change) -> Change:
    """Without the options that bear only on what is worked out from a trace."""
    options = (pair for pair in change.options if pair[0] not in ("optimizer", "devices"))
    return change._replace(options=tuple(options))


class Search:
    """Tries changes to one step. Those that alter what is learnt come only after the others."""

    def __init__(self, plan: Plan, trace: Trace, options: Options, card: Card) -> None:
        self.plan, self.options, self.card = plan, options, card
        self.batch = batch_size(plan, trace)
        self.half = "bf16" if card.has_bfloat16 else "16"
        parameters = [weight for weight in trace.weights if weight.is_parameter]
        wide = sum(weight.numel for weight in parameters if weight.tensor.dtype == torch.float32)
        self.is_float32 = 2 * wide > sum(weight.numel for weight in parameters)
        self.least_batch = 2 if trace.training and "batch_norm" in trace.calls_named else 1
        self._trace = lru_cache(_TRACES_KEPT)(self._follow)
        self._tried: dict[Changes, Remedy | None] = {(): self._measure((), trace)}
        self._given = trace

    def advice(self) -> Iterator[str]:
        before, remedies = self._tried[()], self.remedies()
        assert before is not None
        if remedies:
            yield (
                "each of these was traced, and fits:"
                if remedies[1:]
                else "this was traced, and fits:"
            )
            yield from (f"- {remedy.describe(before)}" for remedy in remedies)
            changes = (change for remedy in remedies for change in remedy.changes)
            yield from (f"{change.name}: `{change.how}`" for change in changes if change.how)
        else:
            yield "no smaller batch, lower precision or other setting that was tried makes it fit"
        missing = [name for name in ("peft", "bitsandbytes") if not lora.is_installed(name)]
        if missing and lora.is_pretrained_kind(self.plan.model) and self.plan.training:
            yield f"LoRA and QLoRA are tried too, with `pip install {' '.join(missing)}`"

    def remedies(self) -> list[Remedy]:
        found = self._fewest((), [*self._same_results(), *self._less_precise()])
        if not found:
            adapted = (self._fewest(base, self._for_activations()) for base in self._adapted())
            whole_batch = [change for change in self._for_activations() if not change.batch]
            sharded = (self._fewest((base,), whole_batch) for base in self._sharded())
            found = [*next(filter(None, adapted), ())[:1], *next(filter(None, sharded), ())[:1]]
        remedies = (self._try(self._with_largest_batch(changes)) for changes in found)
        return [remedy for remedy in remedies if remedy]

    def _fewest(self, base: Changes, changes: Sequence[Change]) -> list[Changes]:
        """Each change that is enough beside `base`; or else a set that has none to spare."""
        if self._try((*base, *changes)) is None:  # the model does not run with one of them
            changes = [change for change in changes if self._try((*base, change))]
        if not self._fits((*base, *changes)):
            return []
        if self._fits(base):
            return [base]
        enough: dict[str, Changes] = {}  # the mildest value of each option
        for change in changes:
            if change.subject not in enough and self._fits((*base, change)):
                enough[change.subject] = (*base, change)
        if enough:
            return list(enough.values())
        for spare in reversed(changes):
            rest = [change for change in changes if change is not spare]
            changes = rest if self._fits((*base, *rest)) else changes
        return [(*base, *changes)]

    def _same_results(self) -> Iterator[Change]:
        if (name := self._adam()) and self.plan.training:
            yield _setting(optimizer=f"{name}-fused")
        if self.batch and self.batch > self.least_batch:
            yield self._smaller(self.least_batch)
        if self.plan.training and not self.options.checkpointing:
            yield _setting(checkpointing=True)

    def _less_precise(self) -> Iterator[Change]:
        training, precision = self.plan.training, self.options.precision or ""
        if training and self.is_float32 and not precision.endswith("mixed"):
            yield _setting(precision=f"{self.half}-mixed")
        if training and (name := self._adam()):
            yield _setting(optimizer=f"{name}-8bit")
        if self.is_float32 and (self.card.has_bfloat16 or not training):  # float16 cannot learn
            yield _setting(precision=f"{self.half}-true")

    def _for_activations(self) -> list[Change]:
        changes = [*self._same_results(), *self._less_precise()]
        return [change for change in changes if change.subject != "optimizer"]

    def _adam(self) -> str | None:
        name = optimizer_name(self.options.optimizer).lower().removesuffix("-fused")
        return name if name in ("adam", "adamw") else None

    def _smaller(self, batch: int) -> Change:
        assert self.batch is not None
        steps = -(-self.batch * self.options.accumulate // batch)
        return Change((("accumulate", steps),) if self.plan.training else (), batch)

    def _adapted(self) -> Iterator[Changes]:
        model, training = self.plan.model, self.plan.training
        if not lora.is_pretrained_kind(model) or lora.has_adapters(model):
            return
        if lora.is_installed("bitsandbytes"):  # peft would import it
            bitsandbytes.import_offline()
        adapters: Changes = ()
        if training:
            if not lora.is_installed("peft"):
                return
            optimizer = () if isinstance(self.options.optimizer, str) else (("optimizer", "adamw"),)
            adapters = (Change(optimizer, None, lora.add_adapters, "LoRA", lora.ADD_ADAPTERS),)
            yield adapters
        if lora.is_installed("bitsandbytes") and not bitsandbytes.has_quantized_layers(model):
            dtype = "bfloat16" if self.card.has_bfloat16 else "float16"
            how = lora.LOAD_IN_4_BITS.format(dtype)
            quantize = partial(lora.load_in_4_bits, getattr(torch, dtype))
            yield (Change((), None, quantize, "4-bit weights", how), *adapters)

    def _sharded(self) -> Iterator[Change]:
        """The cards share the batch."""
        present, whole = self.options.devices, self.batch or 1
        for devices in _DEVICES if self.plan.training else ():
            if devices > present or (devices == present and self.options.strategy != "fsdp"):
                batch = max(-(-whole * present // devices), self.least_batch)
                options = (("strategy", "fsdp"), ("devices", devices))
                yield Change(options, batch if batch < whole else None)

    def _with_largest_batch(self, changes: Changes) -> Changes:
        """The search tried the least batch; a larger one is quicker."""
        least = next((one for one in changes if one.batch and one.subject != "strategy"), None)
        if not (least and least.batch and (whole := self.batch)):
            return changes

        def at(batch: int) -> Changes:
            return tuple(self._smaller(batch) if one is least else one for one in changes)

        parts = (n for n in range(2, min(whole, 4096) + 1) if whole % n == 0 or n.bit_count() == 1)
        sizes = sorted({size for n in parts if (size := -(-whole // n)) > least.batch})
        too_large = bisect_left(sizes, True, key=lambda size: not self._fits(at(size)))
        return at(sizes[too_large - 1]) if too_large else changes

    def _fits(self, changes: Changes) -> bool:
        remedy = self._try(changes)
        return remedy is not None and remedy.memory.required <= self.card.memory

    def _try(self, changes: Changes) -> Remedy | None:
        """None if the model does not run with these changes."""
        if changes not in self._tried:
            trace = self._trace(tuple(filter(any, map(_as_traced, changes))))
            self._tried[changes] = self._measure(changes, trace) if trace else None
        return self._tried[changes]

    def _options(self, changes: Changes) -> Options:
        return self.options._replace(**dict(pair for one in changes for pair in one.options))

    def _follow(self, changes: Changes) -> Trace | None:
        if not changes:
            return self._given
        gc.collect(0)  # the run before
        plan, hardware = configured(self.plan, self._options(changes))
        adaptations = (change.adaptation for change in changes if change.adaptation)
        plan = replace(plan, adaptations=(*adaptations, *plan.adaptations))
        if batch := self._batch(changes):
            name = batch_name([one.dims for one in inputs_in((plan.args, plan.kwargs))])
            plan = Axis(plan, hardware, name).resized(batch)
        try:
            with custom_kernels.replaced(self.card):
                trace, _ = follow(plan)
        except CannotCheckError:
            return None
        return None if trace.failure else trace

    def _batch(self, changes: Changes) -> int | None:
        return next((change.batch for change in changes if change.batch), None)

    def _measure(self, changes: Changes, trace: Trace) -> Remedy:
        options = self._options(changes)
        memory = MemoryUse(trace, configured(self.plan, options)[1]).summary()
        samples = (self._batch(changes) or self.batch or 1) * options.accumulate
        return Remedy(changes, memory, step_timing(trace, options, self.card).ms, samples)
