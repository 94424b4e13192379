"""A trainable layer plays no part in the output: it is never called, or its result is dropped.

It is usually a slip in `forward`: a skipped line, one layer called twice, or the wrong variable
passed on. The layer takes memory and never learns, and `DistributedDataParallel` raises on it.

Frozen layers, and ones that are skipped at random or by the data, are fine. A layer that another
method or another branch uses gets a note, and so do a deep copy of another part, as a target
network is, and a spare part of a library's model. Found in train mode only.

## Wrong

```python
# shapecheck model.py:Net -i 32,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.second = nn.Linear(16, 16)

    def forward(self, x):
        return self.first(self.first(x).relu())
```

## Right

```python
# shapecheck model.py:Net -i 32,16
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.second = nn.Linear(16, 16)

    def forward(self, x):
        return self.second(self.first(x).relu())
```
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from torch import nn

from shapecheck.ir.graph import Call, Scope, Trace, Weight
from shapecheck.ir.sites import LIBRARY, OWNERS, USER, Site
from shapecheck.report import Finding
from shapecheck.rules import source
from shapecheck.rules.building import names_in
from shapecheck.rules.context import Context
from shapecheck.rules.findings import finding, running_site, site_of
from shapecheck.rules.flow.authors import author_of, is_users_choice
from shapecheck.rules.flow.gradient_paths import missing_gradients
from shapecheck.rules.flow.methods import (
    always_picks_alike,
    is_used_outside,
    methods_of,
    names_used_in,
)
from shapecheck.rules.flow.parts import Part, is_a_copy, is_updated_by_hand, parts_of, size_of
from shapecheck.rules.grouping import grouped
from shapecheck.rules.wording import quoted

RULE = "unused-parameter"

_TRIMMED = re.compile(r"- 1\b|\[:-1\]|\[1:\]|range\(1,|range\(\d+\)")
_BY_COMPUTED_NAME = {"getattr", "children", "named_children", "_modules", "get_submodule"}


def check(context: Context) -> Iterator[Finding]:
    trace = context.trace
    missing = missing_gradients(context)
    if missing.discarded:
        yield from _discarded(trace, missing.discarded)
    if missing.idle:
        parts = [
            part for part in parts_of(trace, missing.idle) if not is_updated_by_hand(trace, part)
        ]
        yield from _idle(context, parts)


def _is_left_to_chance(trace: Trace) -> bool:
    return bool(trace.guesses) or trace.drew_random_numbers


def _discarded(trace: Trace, ends: dict[Weight, Call]) -> Iterator[Finding]:
    if trace.drew_random_numbers or any(call.repaired for call in trace.calls):
        return  # chance, or a repair, may be what drops the result
    last_guesses = {guess.call.scope: guess.call.index for guess in trace.guesses}
    for weights in grouped(ends, lambda weight: site_of(ends[weight])):
        end, parts = ends[weights[0]], parts_of(trace, weights)
        if any(last_guesses.get(scope, -1) > end.index for scope in end.scope.lineage()):
            continue  # a later branch may read it
        yield finding(
            trace,
            RULE,
            f"the result of {quoted([part.path for part in parts])} never reaches the "
            f"{'loss' if trace.has_loss else 'output'}, so {size_of(parts)} will never learn",
            "pass this result on (does a later line read the wrong variable?), or remove it",
            at=end,
            site=running_site(end),
            fix=parts[0].site(),
            label="nothing reads this",
            severity=None if _is_users(end) else "note",
        )


def _is_users(end: Call) -> bool:
    """A library's model may compute more than its user wants; dropping all of it is a slip."""
    if is_users_choice(end):
        return True
    scopes = list(end.scope.lineage())
    theirs = next((scope for scope in scopes if scope.site and scope.site.is_users), None)
    return theirs is not None and list(theirs.outputs) == list(end.outputs)


def _idle(context: Context, parts: list[Part]) -> Iterator[Finding]:
    trace = context.trace
    doubtful = []
    for alike in grouped(parts, lambda part: (type(part.owner), part.attribute)):
        if _is_forgotten(context, alike):
            yield _never_used(trace, alike)
        else:
            doubtful += alike
    if doubtful and not _is_left_to_chance(trace):
        yield finding(
            trace,
            RULE,
            f"this step does not use {quoted([part.path for part in doubtful])} "
            f"({size_of(doubtful)})",
            "that is fine if other inputs or methods do; if none does, remove or freeze them",
            at=doubtful[0].scope(),
            site=doubtful[0].site(),
            severity="note",
        )


def _is_forgotten(context: Context, alike: list[Part]) -> bool:
    """Whether no other input, setting or method could bring these parts into use."""
    trace, part = context.trace, alike[0]
    if is_a_copy(part) or not _is_users_part(part) or is_used_outside(context.file, part.attribute):
        return False
    branching = {guess.call.site.code for guess in trace.guesses if guess.call.site}
    if any(part.attribute in names_in(code) for code in branching):
        return False
    if part.attribute not in _names_used_by(part.owner):
        by_name = _names_used_by(part.owner, author_of(part.owner)) & _BY_COMPUTED_NAME
        return not by_name and not _is_used_by_others(trace, part)
    if not part.is_in_container or _is_left_to_chance(trace):
        return False
    if isinstance(part.parent, nn.ModuleList) and _is_short_loop(trace, part.parent, alike):
        return True
    readers = [c for _, c in methods_of(type(part.owner)) if part.attribute in names_used_in(c)]
    return len(readers) == 1 and always_picks_alike(part.owner, readers[0], part.attribute)


def _is_users_part(part: Part) -> bool:
    """In the user's own module, or added to a library's that has never heard of it."""
    author = author_of(part.owner)
    if author is not LIBRARY:
        return author is USER
    codes = [code for _, code in methods_of(type(part.owner))]
    known = (name for code in codes for name in (*names_in(code), *code.co_consts))
    return part.module is not None and part.attribute not in known


def _is_short_loop(trace: Trace, layers: nn.ModuleList, alike: list[Part]) -> bool:
    """A loop that misses one end of a list, as against one that a setting cuts short."""
    idle = [part.module for part in alike if part.parent is layers]
    members = set(layers)
    sites = (scope.site for scope in trace.root.walk() if scope.module in members)
    misses_one_end = idle in ([layers[0]], [layers[-1]])
    return misses_one_end and any(site and _is_in_trimmed_loop(site) for site in sites)


def _is_in_trimmed_loop(site: Site) -> bool:
    function = source.function_of(site.code)
    loops = (node for node in ast.walk(function) if isinstance(node, ast.For)) if function else ()
    around = (loop for loop in loops if loop.lineno <= site.line <= (loop.end_lineno or 0))
    return any(_TRIMMED.search(ast.unparse(loop.iter)) for loop in around)


def _names_used_by(module: nn.Module, author: str | None = None) -> set[str]:
    codes = (code for _, code in methods_of(type(module)))
    own = (code for code in codes if author in (None, OWNERS[code.co_filename]))
    return {name for code in own for name in names_used_in(code)}


def _is_used_by_others(trace: Trace, part: Part) -> bool:
    """As in `self.encoder.pooler(x)` in a module around the owner."""
    around = (
        m for m, path in trace.modules.items() if not path or part.path.startswith(f"{path}.")
    )
    return any(part.attribute in _names_used_by(module) for module in around)


def _never_used(trace: Trace, alike: list[Part]) -> Finding:
    part, names = alike[0], quoted([part.path for part in alike])
    verb = "used" if part.module is None else "called"
    message = f"{names} {'is' if len(alike) == 1 else 'are'} never {verb}"
    message += f", so {size_of(alike)} will never learn"
    if repeat := _repeated_sibling(trace, part):
        help = f"`{repeat.name}` runs twice: was `{part.attribute}` meant for one of those calls?"
        return finding(trace, RULE, message, help, at=repeat, fix=part.site())
    if part.is_in_container:
        help = f"make `forward` reach every layer in `{part.attribute}`, or build fewer"
    elif isinstance(part.module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        help = "call it in `forward`; or, if it is only there to be copied, keep it in a local"
    elif author_of(part.owner) is LIBRARY:
        own = [name for name, _ in part.owner.named_children() if name != part.attribute]
        kind = type(part.owner).__name__
        help = f"{kind} has no such layer to replace: it has {quoted(own[::-1])}"
    else:
        help = f"use `self.{part.attribute}` in `forward`, or remove it"
    return finding(trace, RULE, message, help, at=part.scope(), site=part.site())


def _repeated_sibling(trace: Trace, part: Part) -> Scope | None:
    """The second call of a sibling that is built just like the part."""
    owner = next((scope for scope in trace.root.walk() if scope.module is part.owner), None)
    siblings = [
        step
        for step in (owner.steps if owner and not part.is_in_container else ())
        if isinstance(step, Scope) and repr(step.module) == repr(part.module)
    ]
    repeats = (calls for calls in grouped(siblings, lambda scope: scope.module) if len(calls) == 2)
    return next((second for _, second in repeats), None)
