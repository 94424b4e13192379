"""Memory over a step or a whole script, and what it is made of at its peak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import ceil

from shapecheck.render.html.markup import Markup, tag
from shapecheck.report import Moment, units

_MOST_BARS = 240
_FEWEST_BARS = 12  # for a phase, however short
_MOST_LABELLED = 5  # phases; a script goes through more, so their colours get a key
_LEAST_PHASE = 0.1  # of the width


def chart(timeline: Sequence[Moment]) -> Markup:
    """Each bar is a radio button, which a mouse, a finger or the arrow keys can pick to read."""
    peak = max(timeline, key=lambda moment: moment.allocated)
    runs = [(phase, list(run)) for phase, run in groupby(timeline, lambda moment: moment.phase)]
    key = None
    if len(runs) > _MOST_LABELLED:
        phases = dict.fromkeys(phase for phase, _ in runs)
        key = tag("ul.key", [tag(f"li.{phase}", phase or "other") for phase in phases])
        runs = [("the turns that ran, in order", list(timeline))]
    stretches = []
    for name, moments in runs:
        part = len(moments) / len(timeline)
        shown = _thin(moments, max(int(part * _MOST_BARS), _FEWEST_BARS))
        bars = tag("div", [_bar(moment, peak) for moment in shown])
        grow = f"flex-grow:{100 * max(part, _LEAST_PHASE):.1f}"
        stretches.append(tag("div.stretch", bars, tag("small", name or "other"), style=grow))
    ticks = [
        tag("span.tick", units.size(level), style=f"--level:{level / (peak.allocated or 1):.3f}")
        for level in _levels(peak.allocated)
    ]
    plot = tag("div.chart", ticks, stretches, role="radiogroup", aria_label="Memory over time")
    return tag("form", plot, key)


def makeup(by_kind: Mapping[str, int]) -> Markup:
    kinds = [(kind, nbytes) for kind, nbytes in Counter(by_kind).most_common() if nbytes]
    total = sum(by_kind.values())
    strip = [tag("span", style=f"width:{nbytes / total:.2%}") for _, nbytes in kinds]
    keys = [tag("li", kind.replace("_", " "), " ", tag("b", units.size(n))) for kind, n in kinds]
    return tag("div.makeup", tag("h3", "At the peak"), tag("div", strip), tag("ul", keys))


def _thin(moments: Sequence[Moment], most: int) -> Iterator[Moment]:
    """The highest moment of each stretch, so that no spike is lost."""
    stride = ceil(len(moments) / most)
    for start in range(0, len(moments), stride):
        yield max(moments[start : start + stride], key=lambda moment: moment.allocated)


def _bar(moment: Moment, peak: Moment) -> Markup:
    amount = "peak " * (moment is peak) + units.size(moment.allocated)
    said = " · ".join(filter(None, (amount, moment.phase, moment.layer)))
    button = tag("input", type="radio", name="moment", aria_label=said, checked=moment is peak)
    level = f"--level:{moment.allocated / (peak.allocated or 1):.3f}"
    return tag(f"label.{moment.phase}", button, data_says=said, style=level)


def _levels(peak: int) -> range:
    """Two to four round sizes up to the peak, and zero."""
    return range(0, peak + 1, 1 << max(peak.bit_length() - 2, 0))
