"""Run a plan again at other sizes of its named dimensions."""

from __future__ import annotations

import gc
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Call, Trace
from shapecheck.ir.spec import map_leaves
from shapecheck.symbolic.call_queries import Place, place_of
from shapecheck.symbolic.expressions import Sizes
from shapecheck.symbolic.rejected_sizes import Refusal, refusal_in
from shapecheck.trace import Input, Plan, follow

_OVERFLOW = re.compile("overflow|too large to", re.IGNORECASE)
_PATIENCE = 100_000  # torch calls in all the runs of a search: a few seconds
_WORK_OF_A_GUESS = 10  # its stand-in values are computed for real


@dataclass(frozen=True, eq=False)
class Probe:
    """One forward run, at some sizes of the names."""

    sizes: Sizes
    trace: Trace | None  # None if it could not be followed, which says nothing of the model
    refusal: Refusal | None = None
    ruled_out: bool = False  # by its sizes alone, so that it was never run

    @property
    def runs(self) -> bool:
        return self.trace is not None and self.refusal is None

    @property
    def is_conclusive(self) -> bool:
        return self.trace is not None or self.ruled_out

    @property
    def progress(self) -> float:
        if self.refusal:
            return self.refusal.progress
        return inf if self.runs else -inf

    @property
    def calls(self) -> Sequence[Call]:
        return self.trace.calls if self.trace else ()

    @property
    def work(self) -> int:
        """What it cost, in torch calls. Unlike a time, this is the same on every machine."""
        return len(self.calls) + _WORK_OF_A_GUESS * len(self.trace.guesses if self.trace else ())

    @property
    def failed_call(self) -> Call | None:
        return self.trace.failure.call if self.trace and self.trace.failure else None

    @cached_property
    def path(self) -> set[tuple[Place, bool]]:
        """The places in the source that ran, however often, and whether each did any MACs."""
        return {(place_of(call), bool(call.macs)) for call in self.calls}

    @cached_property
    def turns(self) -> int:
        """The most times that any one place ran."""
        return max(Counter(map(place_of, self.calls)).values(), default=0)


class Prober:
    """Runs a plan at the sizes that it is asked for, each only once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.max_calls = plan.max_calls
        self._work = 0  # of all the runs so far, in torch calls
        self.after_a_run: Callable[[], None] = lambda: None  # it may raise, to end the search
        self._probes: dict[frozenset[tuple[str, int]], Probe] = {}

    @property
    def probes(self) -> list[Probe]:
        return list(self._probes.values())

    @property
    def has_run_long(self) -> bool:
        return self._work >= _PATIENCE

    def at(self, sizes: Sizes) -> Probe:
        key = frozenset(sizes.items())
        if key not in self._probes:
            probe = self._probes[key] = self._run(sizes)
            gc.collect(0)  # the run's own garbage only, which may hold real tensors
            self._work += probe.work
            self.after_a_run()
        return self._probes[key]

    def adopt(self, sizes: Sizes, trace: Trace, plan: Plan) -> Probe:
        """Take a run that was made for another purpose, and did not fail."""
        self.plan = plan
        probe = self._probes[frozenset(sizes.items())] = Probe(sizes, trace, refusal_in(trace))
        return probe

    def looped_names(self, probe: Probe, names: Iterable[str]) -> list[str]:
        """Those that a Python loop runs over, as in a recurrent cell that is unrolled."""
        suspects = (name for name in names if 2 < probe.sizes[name] <= probe.turns + 2)
        shorter = {name: self.at({**probe.sizes, name: probe.sizes[name] - 1}) for name in suspects}
        return [name for name, other in shorter.items() if other.runs and other.turns < probe.turns]

    def _run(self, sizes: Sizes) -> Probe:
        plan = replace(resized(self.plan, sizes), forward_only=True, max_calls=self.max_calls)
        try:
            with quiet():
                trace, plan = follow(plan)
        except CannotCheckError:
            return Probe(sizes, None)
        if trace.failure is None:  # later runs need not learn the inputs' dtypes again
            self.plan = replace(plan, forward_only=False, max_calls=self.plan.max_calls)
        elif _OVERFLOW.search(str(trace.failure.error)):
            return Probe(sizes, None)
        return Probe(sizes, trace, refusal_in(trace))


@contextmanager
def quiet() -> Iterator[None]:
    """What the model prints is worth seeing once, in the run that is reported."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def resized(plan: Plan, sizes: Sizes) -> Plan:
    replaced = dict(plan.replaced)

    def resize(given: Input) -> Input:
        if not given.dims:
            return given
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in given.dims)
        new = replace(given, shape=shape)
        if learned := replaced.pop(given, None):
            replaced[new] = replace(learned, shape=shape)
        return new

    args, kwargs, target = map_leaves((plan.args, plan.kwargs, plan.target), Input, resize)
    return replace(plan, args=args, kwargs=kwargs, target=target, replaced=replaced)
