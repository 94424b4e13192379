"""The step's memory over time, and what it is made of at its peak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import ceil

from shapecheck.render.html.markup import Markup, tag
from shapecheck.report import Moment, units

_MOST_BARS = 240
_LEAST_PHASE = 0.1  # of the width: room for the phase's name
_HEADROOM = 1.18  # the top of the chart, as a multiple of the peak: room for the peak's label


def chart(timeline: Sequence[Moment]) -> Markup:
    peak = max(timeline, key=lambda moment: moment.allocated)
    top = peak.allocated * _HEADROOM or 1
    phases = []
    for phase, run in groupby(timeline, lambda moment: moment.phase):
        moments = list(run)
        part = len(moments) / len(timeline)
        bars = [_bar(m, top, m is peak) for m in _thin(moments, max(int(part * _MOST_BARS), 12))]
        grow = f"flex-grow:{100 * max(part, _LEAST_PHASE):.1f}"
        phases.append(tag(f"div.phase.{phase}", bars, tag("small", phase), style=grow))
    ticks = [
        tag("span.tick", units.size(level), style=f"bottom:{level / top:.1%}")
        for level in _levels(peak.allocated)
    ]
    described = f"Memory over time, peaking at {units.size(peak.allocated)} during {peak.phase}"
    return tag("div.chart", ticks, phases, role="img", aria_label=described)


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


def _bar(moment: Moment, top: float, is_peak: bool) -> Markup:
    amount = units.size(moment.allocated)
    return tag(
        "span" + ".peak" * is_peak,
        tag("b", f"peak {amount}") if is_peak else None,
        title=f"{amount} · {moment.layer or moment.phase}",
        style=f"height:{moment.allocated / top:.1%}",
    )


def _levels(peak: int) -> range:
    """Two to four round sizes up to the peak, and zero."""
    return range(0, peak + 1, 1 << max(peak.bit_length() - 2, 0))
