"""The diagnosis for any layer that was built for another size than it gets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from shapecheck.rules.arguments import dim_of
from shapecheck.rules.building import sizing_site, users_methods
from shapecheck.rules.crashes import origins, phrases, repairs
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair
from shapecheck.rules.crashes.intake import ATTENTION_LAYERS, Intake, intake_at
from shapecheck.rules.families import CONCATS
from shapecheck.rules.findings import scope_of, site_of
from shapecheck.rules.source import text_at
from shapecheck.trace.graph import Call
from shapecheck.trace.sites import Site


def wrong_size(crash: Crash, intake: Intake, rule: str, otherwise: str = "") -> Diagnosis:
    """`otherwise` is a second way to fix it, which leaves the layer as it is."""
    message = f"{intake.complaint} but got {intake.got}"
    diagnosis = partial(crash.diagnosis, rule, message, rank=Rank.GENERAL, about=intake.x)
    stand_in = partial(repairs.with_size, axis=intake.axis, size=intake.takes)
    spare = _spare_layers(intake)
    if earlier := _earlier_use(crash, intake):
        reason = f"this layer has already run{phrases.on_line(earlier)}, with {intake.takes}"
        if name := next(iter(spare), None):
            repair = _calling(intake, name, then_own=False)
            return diagnosis(f"{reason}: did you mean `self.{name}`?", repair=repair)
        help = f"{reason}: call another one here, built for {intake.got}"
        return diagnosis(help, repair=repairs.feeding(intake, stand_in), is_doubtful=True)
    if name := next((name for name, gives in spare.items() if gives == intake.takes), None):
        help = f"`self.{name}` turns {intake.got} into {intake.takes}, but is never called"
        return diagnosis(f"{help}: call it first", repair=_calling(intake, name, then_own=True))
    help = f"{resizing(intake, intake.got)}: {phrases.size_story(intake.x, intake.axis)}"
    if intake.weight and intake.weight.shared:
        help += f"; its weight is tied to `{intake.weight.name}`, so both must change"
    if intake.got % intake.groups:
        help += f"; change `groups` too, as {intake.groups} does not divide {intake.got}"
    # Attention gives as many features as it takes, so what follows depends on which fix is made.
    is_attention = isinstance(scope_of(intake.place).module, ATTENTION_LAYERS)
    if is_attention:
        otherwise = f"project the input first, with `nn.Linear({intake.got}, {intake.takes})`"
    return diagnosis(
        help + (f"\nor {otherwise}" if otherwise else ""),
        fix=definition(intake),
        repair=repairs.refitting(intake),
        is_doubtful=is_attention or intake.got % intake.groups > 0,
    )


def _spare_layers(intake: Intake) -> dict[str, int]:
    """The siblings that would take this input, and that no method names, with what each gives."""
    scope = scope_of(intake.place)
    if not (scope.site and scope.parent and intake.argument):
        return {}
    owner = scope.parent.module
    if owner is None or any(name.isdigit() for name, _ in owner.named_children()):
        return {}
    methods = (code for code in users_methods(owner) if code.co_name != "__init__")
    named = {name for code in methods for name in code.co_names}
    return {
        name: getattr(layer, intake.argument.replace("in_", "out_"))
        for name, layer in owner.named_children()
        if type(layer) is type(scope.module)
        and name not in named
        and getattr(layer, intake.argument, None) == intake.got
    }


def _calling(intake: Intake, sibling: str, then_own: bool) -> Repair:
    def instead(held: repairs.Held) -> object:
        result = getattr(held.place.parent.module, sibling)(*held.args)
        return held.func(result) if then_own else result

    return repairs.wherever(scope_of(intake.place), instead)


def swapped(crash: Crash, intake: Intake, rule: str) -> Iterator[Diagnosis]:
    """The layer gives the size that it should take."""

    def instead(held: repairs.Held, found: Intake) -> object:
        weight = found.weights[0][0]
        repairs.resize(held, weight, {0: weight.shape[1], 1: weight.shape[0]})
        if held.place.name != "addmm" and (bias := held.place.arg(2, "bias")):
            repairs.resize(held, bias, {0: found.takes})
        return held.run()

    shape = intake.weights[0][0].shape if intake.weights else ()
    if intake.got not in shape[:2] or intake.groups > 1 or _earlier_use(crash, intake):
        return
    message = f"{intake.complaint} but got {intake.got}"
    if phrases.is_a_layers_own(intake.place):
        kind = type(scope_of(intake.place).module).__name__
        sizes = f"{intake.got}, {intake.takes}" + (", …" if len(shape) > 2 else "")
        message += f": its `in_{intake.unit}s` and `out_{intake.unit}s` are swapped"
        help = f"write `nn.{kind}({sizes})`: the input's size comes first"
    else:
        message += ": its first two axes are swapped"
        help = f"make it {(shape[1], shape[0], *shape[2:])} here, not {shape}: transpose it"
    yield crash.diagnosis(
        rule,
        message,
        help,
        rank=Rank.LIKELY,
        about=intake.x,
        fix=definition(intake),
        repair=repairs.at_misfits(intake, instead),
        is_hunch=True,
    )


def resizing(intake: Intake, size: int) -> str:
    """Such as "set `in_features` to 256"."""
    if not phrases.is_a_layers_own(intake.place) and intake.weights:
        return f"make {intake.name} take {size}, not {intake.takes}"
    scope = scope_of(intake.place)
    if scope.built_at and not scope.built_at[0].is_users:  # a library built it
        return f"replace `{scope.name}` with a layer whose `{intake.argument}` is {size}"
    return f"set `{intake.argument}` to {size}"


def definition(intake: Intake) -> Site | None:
    """The line that sets the size which a layer takes."""
    if phrases.is_a_layers_own(intake.place):
        return sizing_site(scope_of(intake.place))
    weight = intake.weight
    sites = [origins.defined_at(weight) if weight else None, sizing_site(scope_of(intake.place))]
    has_the_number = re.compile(rf"\b{intake.takes}\b").search
    return next((site for site in sites if site and has_the_number(text_at(site))), sites[0])


def _earlier_use(crash: Crash, intake: Intake) -> Call | None:
    if (weight := intake.weight) is None:
        return None
    uses = (call for call in crash.trace.calls if any(v.weight is weight for v in call.inputs))
    return next((call for call in uses if not call.repaired and _uses_alike(call, intake)), None)


def _uses_alike(call: Call, intake: Intake) -> bool:
    other = intake_at(call)
    return other is not None and other.takes == intake.takes


def joined_along_the_wrong_axis(crash: Crash, intake: Intake, rule: str) -> Iterator[Diagnosis]:
    """The layer was built for the parts side by side, but they were joined some other way."""
    join = origins.shaper(intake.x).call
    if join is None or join.name not in CONCATS:
        return
    axis = intake.axis % intake.x.ndim
    sizes = [part.shape[axis] for part in join.inputs if part.ndim == intake.x.ndim]
    if sum(sizes) == intake.takes:
        used = dim_of(join, default=0)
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
