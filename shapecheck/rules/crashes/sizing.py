"""The diagnosis for any layer that was built for another size than it gets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from shapecheck.ir.arguments import argument
from shapecheck.ir.families import CONCATS
from shapecheck.ir.graph import Call
from shapecheck.ir.queries import shape_origin
from shapecheck.ir.sites import Site
from shapecheck.rules import edits
from shapecheck.rules.building import sizing_site
from shapecheck.rules.crashes import origins, phrases, repairs, size_fixes
from shapecheck.rules.crashes.crash import Crash, Diagnosis, Rank, Repair
from shapecheck.rules.crashes.layer_input import ATTENTION_LAYERS, LayerInput, layer_input_at
from shapecheck.rules.findings import scope_of, site_of
from shapecheck.rules.source import text_at


def wrong_size(crash: Crash, layer: LayerInput, rule: str, otherwise: str = "") -> Diagnosis:
    """`otherwise` is a second way to fix it, which leaves the layer as it is."""
    message = f"{layer.expectation} but got {layer.got}"
    diagnosis = partial(crash.diagnosis, rule, message, rank=Rank.GENERAL, about=layer.x)
    resized = partial(repairs.with_size, axis=layer.axis, size=layer.takes)
    spare, call = _spare_layers(layer), edits.expression_of(layer.place)
    if earlier := _earlier_use(crash, layer):
        reason = f"this layer has already run{phrases.on_line(earlier)}, with {layer.takes}"
        if name := next(iter(spare), None):
            repair = _calling(layer, name, then_own=False)
            fixes = [
                edits.fix(f"call `{each}`", edits.renamed(call, each), safe=True) for each in spare
            ]
            return diagnosis(f"{reason}: did you mean `self.{name}`?", repair=repair, fixes=fixes)
        help = f"{reason}: call another one here, built for {layer.got}"
        return diagnosis(help, repair=repairs.feeding(layer, resized), is_approximate=True)
    if name := next((name for name, gives in spare.items() if gives == layer.takes), None):
        help = f"`self.{name}` turns {layer.got} into {layer.takes}, but is never called"
        change = edits.wrapped(edits.operand_of(layer.place, layer.x), f"self.{name}(", ")")
        fixes = [edits.fix(f"call `{name}` first", change, safe=False)]  # with what activation?
        repair = _calling(layer, name, then_own=True)
        return diagnosis(f"{help}: call it first", repair=repair, fixes=fixes)
    help = f"{resizing(layer, layer.got)}: {phrases.size_explanation(layer.x, layer.axis)}"
    if layer.weight and layer.weight.shared:
        help += f"; its weight is tied to `{layer.weight.name}`, so both must change"
    if layer.got % layer.groups:
        help += f"; change `groups` too, as {layer.groups} does not divide {layer.got}"
    # Attention gives as many features as it takes, so what follows depends on which fix is made.
    is_attention = isinstance(scope_of(layer.place).module, ATTENTION_LAYERS)
    if is_attention:
        otherwise = f"project the input first, with `nn.Linear({layer.got}, {layer.takes})`"
    is_tangled = is_attention or layer.groups > 1  # more than one argument must change
    return diagnosis(
        help + (f"\nor {otherwise}" if otherwise else ""),
        fix=definition(layer),
        repair=repairs.resizing_layer(layer),
        is_approximate=is_attention or layer.got % layer.groups > 0,
        fixes_with=None if is_tangled else partial(size_fixes.resizing, crash.trace, layer),
    )


def _spare_layers(layer: LayerInput) -> dict[str, int]:
    """The siblings that would take this input, and that no method names, with what each gives."""
    scope = scope_of(layer.place)
    if not (scope.site and scope.parent and scope.parent.module and layer.argument):
        return {}
    return {
        name: getattr(sibling, layer.argument.replace("in_", "out_"))
        for name, sibling in size_fixes.unnamed_layers(scope.parent.module).items()
        if type(sibling) is type(scope.module) and getattr(sibling, layer.argument, 0) == layer.got
    }


def _calling(layer: LayerInput, sibling: str, then_own: bool) -> Repair:
    def instead(pending: repairs.PendingCall) -> object:
        result = getattr(pending.place.parent.module, sibling)(*pending.args)
        return pending.func(result) if then_own else result

    return repairs.wherever(scope_of(layer.place), instead)


def swapped(crash: Crash, layer: LayerInput, rule: str) -> Iterator[Diagnosis]:
    """The layer gives the size that it should take."""

    def instead(pending: repairs.PendingCall, found: LayerInput) -> object:
        weight = found.weights[0][0]
        repairs.resize(pending, weight, {0: weight.shape[1], 1: weight.shape[0]})
        if pending.place.name != "addmm" and (bias := argument(pending.place, "bias")):
            repairs.resize(pending, bias, {0: found.takes})
        return pending.run()

    shape = layer.weights[0][0].shape if layer.weights else ()
    if layer.got not in shape[:2] or layer.groups > 1 or _earlier_use(crash, layer):
        return
    message = f"{layer.expectation} but got {layer.got}"
    if phrases.is_builtin_layer(layer.place):
        kind = type(scope_of(layer.place).module).__name__
        sizes = f"{layer.got}, {layer.takes}" + (", …" if len(shape) > 2 else "")
        message += f": its `in_{layer.unit}s` and `out_{layer.unit}s` are swapped"
        help = f"write `nn.{kind}({sizes})`: the input's size comes first"
    else:
        message += ": its first two axes are swapped"
        help = f"make it {(shape[1], shape[0], *shape[2:])} here, not {shape}: transpose it"
    yield crash.diagnosis(
        rule,
        message,
        help,
        rank=Rank.LIKELY,
        about=layer.x,
        fix=definition(layer),
        repair=repairs.at_mismatches(layer, instead),
        fixes=[size_fixes.swapping(layer)],
        needs_proof=True,
    )


def resizing(layer: LayerInput, size: int) -> str:
    """Such as "set `in_features` to 256"."""
    if not phrases.is_builtin_layer(layer.place) and layer.weights:
        return f"make {layer.name} take {size}, not {layer.takes}"
    scope = scope_of(layer.place)
    if scope.built_at and not scope.built_at[0].is_users:  # a library built it
        return f"replace `{scope.name}` with a layer whose `{layer.argument}` is {size}"
    return f"set `{layer.argument}` to {size}"


def definition(layer: LayerInput) -> Site | None:
    """The line that sets the size which a layer takes."""
    if phrases.is_builtin_layer(layer.place):
        return sizing_site(scope_of(layer.place))
    weight = layer.weight
    sites = [origins.defined_at(weight) if weight else None, sizing_site(scope_of(layer.place))]
    has_the_number = re.compile(rf"\b{layer.takes}\b").search
    return next((site for site in sites if site and has_the_number(text_at(site))), sites[0])


def _earlier_use(crash: Crash, layer: LayerInput) -> Call | None:
    if (weight := layer.weight) is None:
        return None
    uses = (call for call in crash.trace.calls if any(v.weight is weight for v in call.inputs))
    return next((call for call in uses if not call.repaired and _uses_alike(call, layer)), None)


def _uses_alike(call: Call, layer: LayerInput) -> bool:
    other = layer_input_at(call)
    return other is not None and other.takes == layer.takes


def joined_along_the_wrong_axis(crash: Crash, layer: LayerInput, rule: str) -> Iterator[Diagnosis]:
    """The layer was built for the parts side by side, but they were joined some other way."""
    join = shape_origin(layer.x).call
    if join is None or join.name not in CONCATS:
        return
    axis = layer.axis % layer.x.ndim
    sizes = [part.shape[axis] for part in join.inputs if part.ndim == layer.x.ndim]
    if sum(sizes) == layer.takes:
        used, change = argument(join, "dim", 0), edits.with_argument(join, "dim", str(axis))
        yield crash.diagnosis(
            rule,
            f"{layer.expectation} but got {layer.got}, as {phrases.located(join)} joins along "
            f"axis {used}",
            f"join with `dim={axis}`: {' + '.join(map(str, sizes))} = {layer.takes}",
            rank=Rank.CAUSE,
            about=layer.x,
            fix=site_of(join),
            repair=repairs.joining(join, axis),
            fixes=[edits.fix(f"join along axis {axis}", change, safe=True)],
            needs_proof=True,
            is_evident=True,
        )
