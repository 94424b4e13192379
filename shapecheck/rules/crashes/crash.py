"""The input of an error rule, a `Crash`, and its output, a `Diagnosis`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from traceback import walk_tb
from typing import NamedTuple

from torch import Tensor

from shapecheck.ir.graph import Call, Failure, Scope, Trace, Value
from shapecheck.ir.sites import LIBRARY, OWNERS, USER, Site
from shapecheck.report import Finding
from shapecheck.report.fixes import Fix
from shapecheck.rules.crashes import phrases
from shapecheck.rules.crashes.layer_input import ATTENTION_LAYERS, LayerInput, layer_input_at
from shapecheck.rules.findings import Place, best_site, finding, with_fixes
from shapecheck.trace import Input, Plan
from shapecheck.trace.inputs import inputs_in
from shapecheck.trace.values import VALUE

Repair = Callable[[Plan], Plan]
# The fixes of a repair that resizes layers, given those layers, which only its run can show.
FixesWith = Callable[[Sequence[Scope]], Sequence[Fix | None]]


class Rank(IntEnum):
    """Of two diagnoses whose repairs carry the run equally far, the earlier is reported."""

    CAUSE = 0  # an earlier call, which ran, but made this one fail
    CLEAR = 1
    LIKELY = 2
    GENERAL = 3
    LAST = 4


class Diagnosis(NamedTuple):
    """One explanation of a failure, with a repair that would let the run go on."""

    findings: Sequence[Finding]
    rank: Rank
    repair: Repair | None = None
    needs_proof: bool = False  # it counts only if its repair gets the run past the failure
    is_evident: bool = False  # it counts all the same where, as in a script, no repair can be run
    is_approximate: bool = False  # the real fix may give other shapes than the repair does
    fixes_with: FixesWith | None = None
    shows_in: Callable[[Value], bool] | None = None  # outputs whose shape the fix would decide


@dataclass(frozen=True)
class Crash:
    """A run that failed: its trace, its plan and what stopped it."""

    trace: Trace
    plan: Plan
    failure: Failure

    @property
    def call(self) -> Call | None:
        return self.failure.call

    @property
    def place(self) -> Place:
        return self.failure.call or self.failure.scope

    @cached_property
    def layer_input(self) -> LayerInput | None:
        """That of the layer that failed; a transformer answers for the layers within it."""
        scope = self.failure.scope
        blocks = [outer for outer in scope.lineage() if isinstance(outer.module, ATTENTION_LAYERS)]
        for outer in [*reversed(blocks), scope]:
            if (layer := layer_input_at(outer)) and layer.is_mismatched:
                return layer
        return (self.call and layer_input_at(self.call)) or layer_input_at(scope)

    @property
    def is_mismatched(self) -> bool:
        return bool(self.layer_input and self.layer_input.is_mismatched)

    @property
    def raising_site(self) -> Site | None:
        """The model's statement that was running, for a failure that is not in a torch call."""
        return best_site(s for s in self.failure.stack if OWNERS[s.file] in (USER, LIBRARY))

    def variable(self, name: str) -> Value | None:
        """The tensor that a local name held when that statement raised."""
        site = self.raising_site
        for frame, _ in reversed(list(walk_tb(self.failure.error.__traceback__))):
            if site and frame.f_code is site.code:
                item = frame.f_locals.get(name)
                return getattr(item, VALUE, None) if isinstance(item, Tensor) else None
        return None

    def given(self, value: Value) -> Input | None:
        """The plan's input that a value is, if it is one."""
        inputs = inputs_in((self.plan.args, self.plan.kwargs))
        return next((given for given in inputs if given.name == value.name), None)

    def diagnosis(
        self,
        rule: str,
        message: str,
        help: str,
        *,
        rank: Rank = Rank.CLEAR,
        about: Value | None = None,
        label: str = "",
        at: Place | None = None,
        site: Site | None = None,
        fix: Site | None = None,
        repair: Repair | None = None,
        needs_proof: bool = False,
        is_evident: bool = False,
        is_approximate: bool = False,
        fixes: Sequence[Fix | None] = (),
        fixes_with: FixesWith | None = None,
        shows_in: Callable[[Value], bool] | None = None,
    ) -> Diagnosis:
        """`about` is the tensor at fault, whose shape and origin label the line."""
        label = label or (phrases.provenance(about) if about else "")
        at = at or (
            self.layer_input.place if self.layer_input and self.is_mismatched else self.place
        )
        found = finding(self.trace, rule, message, help, at=at, fix=fix, label=label, site=site)
        found = with_fixes(found, fixes_with(()) if fixes_with else fixes)
        return Diagnosis(
            [found], rank, repair, needs_proof, is_evident, is_approximate, fixes_with, shows_in
        )
