"""Give each axis of a run, and each count of its MACs, an expression in the named dimensions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, TypeVar

import sympy

from shapecheck.ir.graph import Call, Scope, Trace, Value
from shapecheck.symbolic.alignment import Alignment, Step
from shapecheck.symbolic.arithmetic import Axes, proposals
from shapecheck.symbolic.call_queries import Place, calls_within, place_of
from shapecheck.symbolic.expressions import Expr, Sizes, divided_out, shortest, symbol
from shapecheck.symbolic.fitting import Fitter, Numbers

T = TypeVar("T")
Typed = Mapping[Value, Sequence[int | str]]  # the inputs' shapes, as the user wrote them


class Evidence(NamedTuple):
    """What a run at other sizes shows of the reported one."""

    sizes: Sizes
    run: Alignment


@dataclass
class Formulas:
    """None stands for a formula that could not be found."""

    axes: dict[Value, Axes] = field(default_factory=dict)
    macs: dict[Step, Expr | None] = field(default_factory=dict)
    loose: list[Expr] = field(default_factory=list)  # see `Fitter.loose`

    @property
    def gaps(self) -> int:
        """How many of the figures in the table of layers lack a formula."""
        shown = (self.axes[value] for step in self.macs for value in (*step.inputs, *step.outputs))
        return sum(formula is None for formula in chain(self.macs.values(), *shown))

    def copy(self) -> Formulas:
        return Formulas(dict(self.axes), dict(self.macs))

    def drop_refuted(self, evidence: Evidence) -> bool:
        """Forget each formula that another run contradicts, and say if there was one."""
        fitter, refuted = Fitter([evidence.sizes]), False

        def checked(expr: Expr | None, observed: int) -> Expr | None:
            nonlocal refuted
            if expr is None or fitter.values(expr) == (observed,):
                return expr
            refuted = True
            return None

        for value, shape in evidence.run.shapes.items():
            if value in self.axes:
                self.axes[value] = tuple(map(checked, self.axes[value], shape))
        for step in self.macs.keys() & evidence.run.macs.keys():
            self.macs[step] = checked(self.macs[step], evidence.run.macs[step])
        return refuted


class Derivation:
    """One walk through a run, in which each expression builds on those before it."""

    def __init__(
        self,
        trace: Trace,
        typed: Typed,
        evidence: Sequence[Evidence],
        multiples: Mapping[str, int],
    ) -> None:
        self.formulas = Formulas()
        self._evidence = evidence
        self._multiples = tuple(multiples.items())
        self._names = [symbol(name) for name in evidence[0].sizes]
        self._known = dict.fromkeys(self._names)  # an ordered set
        self._fitters: dict[tuple[bool, ...], Fitter] = {}
        self._shapes: dict[object, Axes] = {}
        self._costs: dict[object, Expr | None] = {}
        self._searched: dict[object, Expr | None] = {}
        for value, dims in typed.items():
            self.formulas.axes[value] = tuple(
                symbol(size) if isinstance(size, str) else sympy.Integer(size) for size in dims
            )
        for call in trace.calls:
            for value in (*call.inputs, *call.outputs):
                self._axes(value, call if value.call is call else None)
        for scope in trace.root.walk():
            for value in (*scope.inputs, *scope.outputs):
                self._axes(value)
        self._macs(trace.root)
        self.formulas.loose = [step for fitter in self._fitters.values() for step in fitter.loose]

    def _observe(self, look: Callable[[Alignment], T | None]) -> tuple[Fitter, list[T]]:
        """What each run that has the thing shows, and a fitter for those runs' sizes."""
        seen = [look(evidence.run) for evidence in self._evidence]
        present = tuple([each is not None for each in seen])
        if present not in self._fitters:
            points = [e.sizes for e, has in zip(self._evidence, present, strict=True) if has]
            self._fitters[present] = Fitter(points)
        return self._fitters[present], [each for each in seen if each is not None]

    def _axes(self, value: Value, call: Call | None = None) -> Axes:
        axes = self.formulas.axes
        if value not in axes:
            fitter, shapes = self._observe(lambda run: run.shapes.get(value))
            if shapes:
                axes[value] = self._fitted(fitter, tuple(shapes), call)
            elif call and call.inputs and call.inputs[0].shape == value.shape:  # an "updated"
                axes[value] = axes[call.inputs[0]]
            else:
                axes[value] = (None,) * value.ndim
        return axes[value]

    def _fitted(self, fitter: Fitter, shapes: tuple[Numbers, ...], call: Call | None) -> Axes:
        """Like calls on like operands get the same answer, so repeated blocks cost little."""
        key = fitter, shapes, call and (call.name, *map(self._axes, call.inputs))
        if key not in self._shapes:
            sizes = zip(*shapes, strict=True)
            self._shapes[key] = tuple(self._axis(fitter, each, call) for each in sizes)
        return self._shapes[key]

    def _axis(self, fitter: Fitter, observed: Numbers, call: Call | None) -> Expr | None:
        if len(set(observed)) == 1:
            return sympy.Integer(observed[0])
        nearby = self._varied(call.inputs if call else ())
        found = fitter.first_match(observed, nearby)
        if found is None and call:
            operands = [self.formulas.axes[value] for value in call.inputs]
            found = fitter.first_match(observed, map(self._tidy, proposals(call, operands)))
        if found is None:
            key = (fitter, observed, *nearby)
            if key not in self._searched:
                known = [*self._names, *reversed(self._known)]
                self._searched[key] = self._tidy(fitter.size(observed, nearby, known))
            found = self._searched[key]
        if found is not None:
            self._known.update(dict.fromkeys([*_factors(found), found]))
        return found

    def _tidy(self, expr: Expr | None) -> Expr | None:
        return divided_out(expr, self._multiples) if self._multiples and expr is not None else expr

    def _varied(self, values: Iterable[Value]) -> list[Expr]:
        """Their axes, and then the factors of those, which a reshape may deal out anew."""
        axes = [axis for value in values for axis in self._axes(value) if axis is not None]
        factors = [factor for axis in axes for factor in _factors(axis)]
        return [expr for expr in dict.fromkeys(axes + factors) if not expr.is_Number]

    def _macs(self, step: Step) -> Expr | None:
        """Of a module, the sum of its steps'; unless a loop makes their number vary."""
        steps = step.steps if isinstance(step, Scope) else []
        parts = [self._macs(part) for part in steps if isinstance(part, Scope) or part.macs]
        fitter, observed = self._observe(lambda run: run.macs.get(step))
        tensors = [*step.outputs, *step.inputs]

        def candidates() -> Iterator[Expr | None]:
            if isinstance(step, Scope):
                yield _sum(parts)
                yield _sum(list(self._macs_by_place(step)))
            yield self._work(fitter, tuple(observed), self._varied(tensors))

        key = fitter, tuple(observed), type(step), tuple(parts), *map(self._axes, tensors)
        if self._costs.get(key) is None:
            forms = (shortest(expr) for expr in candidates() if expr is not None)
            self._costs[key] = fitter.first_match(tuple(observed), forms)
        self.formulas.macs[step] = found = self._costs[key]
        return found

    def _work(self, fitter: Fitter, observed: Numbers, nearby: Sequence[Expr]) -> Expr | None:
        if len(set(observed)) == 1:
            return sympy.Integer(observed[0])
        key = ("work", fitter, observed, *nearby)
        if key not in self._searched:
            self._searched[key] = fitter.work(observed, [*nearby, *self._names])
        return self._searched[key]

    def _macs_by_place(self, scope: Scope) -> Iterator[Expr | None]:
        """For each operator in the source, the total over however many times it runs."""
        fitter, partners = self._observe(lambda run: run.scopes.get(scope))
        tallies = [_tally(partner) for partner in partners]
        firsts = {place_of(call): call for call in reversed(calls_within(scope)) if call.macs}
        for place, call in firsts.items():
            turns = self._axis(fitter, tuple(counts[place] for counts, _ in tallies), None)
            nearby = self._varied([*call.outputs, *call.inputs])
            if turns is not None and not turns.is_Number:
                nearby.insert(0, turns)
            yield self._work(fitter, tuple(macs[place] for _, macs in tallies), nearby)


def _factors(expr: Expr) -> list[Expr]:
    return [factor for factor in expr.args if not factor.is_Number] if expr.is_Mul else []


def _sum(parts: Sequence[Expr | None]) -> Expr | None:
    return None if any(part is None for part in parts) else sympy.Add(*parts)


def _tally(scope: Scope) -> tuple[Counter[Place], Counter[Place]]:
    """How often each place runs, and its MACs in all."""
    counts: Counter[Place] = Counter()
    macs: Counter[Place] = Counter()
    for call in calls_within(scope):
        counts[place_of(call)] += 1
        macs[place_of(call)] += call.macs
    return counts, macs
