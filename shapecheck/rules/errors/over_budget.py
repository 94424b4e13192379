"""The model is over a budget, or cannot be shown to be within it.

A budget limits parameters (`--max-params`, `--max-trainable-params`), the forward pass's compute
for the whole batch (`--max-flops`, `--max-macs`) or peak memory (`--max-memory`). The finding gives
the figure, the limit, the excess and the layers that weigh most.

A budget never passes on a figure that may be too low: when an error cut the run short or had to be
repaired, or, for compute, when an operator's cost is unknown.

## Wrong

```python
import shapecheck
from torch import nn

model = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 10))
shapecheck.check(model, (32, 784), max_params="1M")
```

## Right

```python
import shapecheck
from torch import nn

model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
shapecheck.check(model, (32, 784), max_params="1M")
```
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import nn
from torch.nn.parameter import is_lazy

from shapecheck.report import FIGURES, Budget, Finding, Report, units
from shapecheck.report.totals import brief

RULE = "over-budget"

_HEAVIEST = 3
_MANY_BLOCKS = 4  # a layer that is in this many numbered blocks is named once, for all of them
_BLOCK_NUMBER = re.compile(r"\d+(?=\.)")


def measure(report: Report, limits: Mapping[str, int]) -> tuple[Budget, ...]:
    return tuple(
        Budget(figure, report.figure(figure), limit, complete=not _doubt(report, figure))
        for figure, limit in limits.items()
    )


def breaches(report: Report, model: nn.Module) -> Iterator[Finding]:
    """A finding for each of the report's budgets that is exceeded, and one for all in doubt."""
    for budget in report.budgets:
        if budget.verdict == "over":
            heaviest = _weightiest(report, model, budget.figure)
            yield Finding(RULE, "error", _excess(budget, report), heaviest)
    if unknown := [budget.figure for budget in report.budgets if budget.verdict == "unknown"]:
        names = " and ".join(FIGURES[figure] for figure in unknown)
        message = f"cannot confirm the budget for {names}: {_doubt(report, unknown[0])}"
        if report.complete and not report.repaired:
            advice = "the true figure may be higher: set a budget on parameters or memory instead"
        else:
            advice = "fix the model's errors first"
        yield Finding(RULE, "error", message, advice)


def _doubt(report: Report, figure: str) -> str:
    """Why the figure may be too low, if it may."""
    if not report.complete:
        return "the run stopped early"
    if report.repaired:
        return "the figures are those of a repaired model"
    if figure in ("flops", "macs") and report.uncounted_ops:
        return f"the cost of {', '.join(report.uncounted_ops)} is unknown"
    return ""


def _excess(budget: Budget, report: Report) -> str:
    figure, excess = budget.figure, budget.used - budget.limit
    used, limit, over = (f"{number:,}" for number in (budget.used, budget.limit, excess))
    if figure == "memory":
        used = f"{units.size(budget.used)} ({used} bytes)"
        limit = f"{units.size(budget.limit)} ({limit} bytes)"
        over = units.size(excess)
    if not budget.complete:
        used = f"once repaired, {used}" if report.repaired else f"at least {used}"
    share = f" ({units.share(excess, budget.limit)})" if budget.limit else ""
    return f"{FIGURES[figure]}: {used} is over the budget of {limit} by {over}{share}"


def _weightiest(report: Report, model: nn.Module, figure: str) -> str:
    if figure == "memory":
        return _memory_hogs(report)
    if figure == "trainable_params":
        weights = [
            (name.rpartition(".")[0] or name, parameter.numel())
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and not is_lazy(parameter)
        ]
    else:
        weights = [(layer.name, getattr(layer, figure)) for layer in report.layers]
    return _ranking("heaviest", weights, figure, report.figure(figure))


def _memory_hogs(report: Report) -> str:
    memory = report.memory
    kinds = Counter(memory.at_peak).most_common()
    parts = ", ".join(f"{kind.replace('_', ' ')} {units.size(n)}" for kind, n in kinds if n)
    place = f", in `{memory.peak_layer}`" if memory.peak_layer else ""
    saved = [(layer.name, layer.saved_bytes) for layer in report.layers]
    params = [(layer.name, layer.params) for layer in report.layers]
    lines = [
        f"at the peak ({memory.peak_phase}{place}): {parts}" if parts else "",
        _ranking("most kept for backward", saved, "memory", sum(n for _, n in saved)),
        _ranking("most parameters", params, "params", report.params),
    ]
    return "\n".join(filter(None, lines))


def _ranking(title: str, weights: Iterable[tuple[str, int]], figure: str, total: int) -> str:
    by_layer: Counter[str] = Counter()
    for name, weight in weights:
        by_layer[name] += weight
    patterns = {name: _BLOCK_NUMBER.sub("*", name) for name, weight in by_layer.items() if weight}
    repeats = Counter(patterns.values())
    grouped: Counter[str] = Counter()
    for name, pattern in patterns.items():
        grouped[pattern if repeats[pattern] >= _MANY_BLOCKS else name] += by_layer[name]
    ranked = ", ".join(
        f"{f'`{name}`' if name else 'the model itself'} "
        f"{brief(figure, weight)} ({units.share(weight, total)})"
        for name, weight in grouped.most_common(_HEAVIEST)
    )
    return f"{title}: {ranked}" if ranked else ""
