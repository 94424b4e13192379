"""The diagnosis for any layer that was built for another size than it gets."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from shapecheck.rules.building import assigning_site, sizing_site
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank
from shapecheck.rules.crashes.intake import ATTENTION_LAYERS, Intake, intake_at
from shapecheck.rules.findings import scope_of, site_of
from shapecheck.trace.graph import Call, Weight
from shapecheck.trace.sites import Site


def wrong_size(crash: Crash, intake: Intake, rule: str, otherwise: str = "") -> Diagnosis:
    """`otherwise` is a second way to fix it, which leaves the layer as it is."""
    message = f"{intake.complaint} but got {intake.got}"
    diagnosis = partial(crash.diagnosis, rule, message, rank=Rank.GENERAL, about=intake.x)
    story = phrases.size_story(intake.x, intake.axis)
    if earlier := _earlier_use(crash, intake):
        stand_in = partial(repairs.with_size, axis=intake.axis, size=intake.takes)
        return diagnosis(
            f"this layer has already run{phrases.on_line(earlier)} with {intake.takes}, and one "
            f"layer takes one size: call another here, built for {intake.got}",
            repair=repairs.feeding(intake, stand_in),
            is_doubtful=True,
        )
    help = f"{resizing(intake, intake.got)}: {story}"
    if intake.groups > 1 and intake.got % intake.groups:
        help += f"; `groups` must divide it, and is {intake.groups}"
    return diagnosis(
        help + (f"\nor {otherwise}" if otherwise else ""),
        fix=definition(intake),
        repair=repairs.refitting(intake),
        # Attention gives as many features as it takes, so what follows depends on the fix.
        is_doubtful=isinstance(scope_of(intake.place).module, ATTENTION_LAYERS),
    )


def resizing(intake: Intake, size: int) -> str:
    """Such as "set `in_features` to 256"."""
    if phrases.is_a_layers_own(intake.place) or not intake.weights:
        return f"set `{intake.argument}` to {size}"
    return f"make {intake.name} take {size}, not {intake.takes}"


def definition(intake: Intake) -> Site | None:
    """The line that sets the size which a layer takes."""
    if phrases.is_a_layers_own(intake.place):
        return sizing_site(scope_of(intake.place))
    weight = intake.weights[0][0].weight if intake.weights else None
    return weight and definition_of(weight)


def definition_of(weight: Weight) -> Site | None:
    return assigning_site(weight.module, weight.name.rpartition(".")[2])


def _earlier_use(crash: Crash, intake: Intake) -> Call | None:
    if not (intake.weights and (weight := intake.weights[0][0].weight)):
        return None
    uses = (call for call in crash.trace.calls if any(v.weight is weight for v in call.inputs))
    return next((call for call in uses if not call.repaired and _uses_alike(call, intake)), None)


def _uses_alike(call: Call, intake: Intake) -> bool:
    other = intake_at(call)
    return other is not None and other.takes == intake.takes


def joined_along_the_wrong_axis(crash: Crash, intake: Intake, rule: str) -> Iterator[Diagnosis]:
    """The layer was built for the parts side by side, but they were joined some other way."""
    join = origins.shaper(intake.x).call
    if join is None or join.name not in origins.JOINS:
        return
    axis = intake.axis % intake.x.ndim
    sizes = [part.shape[axis] for part in join.inputs if part.ndim == intake.x.ndim]
    if sum(sizes) == intake.takes:
        used = join.arg(1, "dim", join.kwargs.get("axis", 0))
        yield crash.diagnosis(
            rule,
            f"{intake.complaint} but got {intake.got}, as {phrases.located(join)} joins along "
            f"axis {used}",
            f"join with `dim={axis}`: {' + '.join(map(str, sizes))} = {intake.takes}",
            rank=Rank.CAUSE,
            about=intake.x,
            fix=site_of(join),
            repair=repairs.joining(join, axis),
            is_hunch=True,
        )
