"""Look for sizes at which a model runs, or else for those that show its mistakes best."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from math import prod

from shapecheck.errors import CannotCheckError
from shapecheck.ir.graph import Call
from shapecheck.ir.queries import is_feature_map
from shapecheck.rules import Examined, find_mistakes
from shapecheck.symbolic.defaults import TURNS
from shapecheck.symbolic.expressions import Sizes
from shapecheck.symbolic.moves import Moves
from shapecheck.symbolic.probes import Probe, Prober, quiet, resized

# A size that gets past one of these does so by accident.
_MISTAKES_AT_ANY_SIZE = frozenset(
    ["missing-flatten", "wrong-layout", "wrong-rank", "dtype-mismatch", "device-mismatch"]
)
_FEWEST_MOVES, _MOST_MOVES = 30, 150  # to get past one failure
_MOST_WORK = 100_000  # of those moves, in torch calls: a few seconds
_MODEST = 32
_ROUND_STEPS = (16, 4)


def choose_sizes(
    prober: Prober, usual: Sizes, asked: Sizes, batch: str | None
) -> tuple[Probe, Probe | None]:
    """The sizes to report at, and some that work: the same, unless those asked for do not."""
    free = [name for name in usual if name not in asked]
    chosen = _sound_climb(prober, {**usual, **asked}, free, batch)
    if chosen.runs:
        return chosen, chosen
    if asked and (anchor := _sound_climb(prober, usual, list(usual), batch)).runs:
        chosen = prober.at({**anchor.sizes, **asked})
        return chosen, chosen if chosen.runs else anchor
    return _past_the_first_mistake(prober, chosen, free), None


def _sound_climb(prober: Prober, start: Sizes, free: Sequence[str], batch: str | None) -> Probe:
    """A batch that gets past a failure only by mixing its samples has not mended it."""
    best = _climb(prober, start, free)
    if batch is None or best.sizes[batch] == start[batch]:
        return best
    examined = _examined(prober, best)
    if not (examined and any(found.rule == "batch-mixing" for found in examined.findings)):
        return best
    return _climb(prober, start, [name for name in free if name != batch])


def _climb(prober: Prober, start: Sizes, free: Sequence[str]) -> Probe:
    """The probe that gets furthest, by changing the free names to pass each failure in turn."""
    best = prober.at(start)
    if best.trace is None:  # it may only be too large to follow
        best = prober.at({**start, **{name: min(start[name], _MODEST) for name in free}})
    while free and best.refusal:
        affordable = max(_FEWEST_MOVES, _MOST_WORK // (best.work + 1))
        moves = islice(Moves(prober, best, free), min(affordable, _MOST_MOVES))
        if _is_hopeless(prober, best):
            candidates = chain([best], moves) if _failed_linear(best) else ()
            return next(filter(_lacks_only_a_flatten, candidates), best)
        further = next((probe for probe in moves if probe.progress > best.progress), None)
        if further is None:
            return best
        best = further
    if best.runs:
        return _with_few_turns(prober, _rounded(prober, best, start), free)
    return best


def _past_the_first_mistake(prober: Prober, stuck: Probe, free: Sequence[str]) -> Probe:
    """Sizes that suit the rest of the model, so that no later finding is about our choice."""
    if free and (examined := _examined(prober, stuck)) and len(_errors(examined)) > 1:
        plan = examined.plan
        for repaired in (
            replace(plan, call_repairs=(), module_repairs=()),  # it may be an input's dtype
            replace(plan, call_repairs=plan.call_repairs[:1], module_repairs=()),
            replace(plan, call_repairs=(), module_repairs=plan.module_repairs[:1]),
        ):
            other = Prober(repaired)
            if other.at(stuck.sizes).progress > stuck.progress:
                return prober.at(_climb(other, stuck.sizes, free).sizes)
    return stuck


def _examined(prober: Prober, probe: Probe) -> Examined | None:
    try:
        with quiet():
            return find_mistakes(resized(prober.plan, probe.sizes), None, None, ())
    except CannotCheckError:
        return None


def _errors(examined: Examined | None) -> list[str]:
    findings = examined.findings if examined else []
    return [found.rule for found in findings if found.severity == "error"]


def _is_hopeless(prober: Prober, stuck: Probe) -> bool:
    call = _failed_linear(stuck)
    if call and call.inputs[0].ndim > 3 and is_feature_map(call.inputs[0]):
        return True  # a wide enough image would fit, but nobody means that
    return not _MISTAKES_AT_ANY_SIZE.isdisjoint(_errors(_examined(prober, stuck))[:1])


def _failed_linear(probe: Probe) -> Call | None:
    call = probe.failed_call
    return call if call and call.name == "linear" and call.inputs[1:] else None


def _lacks_only_a_flatten(probe: Probe) -> bool:
    call = _failed_linear(probe)
    return call is not None and prod(call.inputs[0].shape[1:]) == call.inputs[1].shape[-1]


def _rounded(prober: Prober, found: Probe, usual: Sizes) -> Probe:
    """Of the sizes that work, people expect the usual one, or else a round one."""
    for name, size in usual.items():
        multiple = size - size % found.sizes[name]
        found = _first_to_run(prober, found, [name], [size, multiple or size])
    for size in set(found.sizes.values()):
        moved = [name for name in usual if found.sizes[name] == size and usual[name] != size]
        if moved and size % 4:
            near = (n for step in _ROUND_STEPS for n in (size - size % step, size + -size % step))
            found = _first_to_run(prober, found, moved, filter(None, near))
    return found


def _with_few_turns(prober: Prober, found: Probe, free: Sequence[str]) -> Probe:
    long = [name for name in free if found.sizes[name] > TURNS]
    return _first_to_run(prober, found, prober.looped_names(found, long), [TURNS])


def _first_to_run(prober: Prober, base: Probe, names: list[str], sizes: Iterable[int]) -> Probe:
    probes = (prober.at({**base.sizes, **dict.fromkeys(names, size)}) for size in sizes)
    return next((probe for probe in probes if probe.runs), base)
