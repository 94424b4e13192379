"""The step needs more memory than the card has.

With `--gpu NAME`, what the card must have (the peak, the CUDA context, and what the allocator
reserves but cannot use) is set against that card's memory. A real run raises
`torch.OutOfMemoryError`.

For a model, the finding lists the smallest changes that make the step fit: a smaller batch with
gradient accumulation, checkpointing, a fused or 8-bit optimizer, lower precision, and where none of
those is enough, LoRA, QLoRA or FSDP. Each was verified by tracing the changed step, and comes with
its peak and its time. A script is run again with smaller batches, and with checkpointing.
The changes are described in fine-tuning.md.

## Wrong

```python
import shapecheck
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 256, 3), nn.ReLU(), nn.Conv2d(256, 1, 3))
shapecheck.check(model, (64, 3, 512, 512), gpu="t4")
```

## Right

```python
import shapecheck
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 256, 3), nn.ReLU(), nn.Conv2d(256, 1, 3))
shapecheck.check(model, (8, 3, 512, 512), gpu="t4", accumulate=8)
```
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from shapecheck.config.cards import Card
from shapecheck.report import Finding, Memory, units
from shapecheck.report.script import ScriptMemory

RULE = "out-of-memory"

_LARGEST_PARTS = 4


def exceeds(memory: Memory | ScriptMemory, card: Card) -> bool:
    return memory.required > card.memory


def finding(
    memory: Memory | ScriptMemory, card: Card, advice: Iterable[str] = (), of: str = "step"
) -> Finding:
    """For memory that `exceeds` the card's. `of` is "step" or "script"."""
    needs, has = units.size(memory.required), units.size(card.memory)
    needs = f"{units.size(memory.required - card.memory)} more" if needs == has else needs
    message = f"the {of} needs {needs}, and the {card.name} has {has}"
    parts = Counter({**memory.at_peak, **memory.overhead}).most_common(_LARGEST_PARTS)
    listed = ", ".join(f"{kind.replace('_', ' ')} {units.size(nbytes)}" for kind, nbytes in parts)
    phase = f" ({memory.peak_phase})" if memory.peak_phase else ""
    lines = [f"at the peak{phase}: {listed}", *advice]
    return Finding(RULE, "error", message, "\n".join(lines), module=memory.peak_layer)
