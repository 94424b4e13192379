"""The weights in `--checkpoint FILE` would not load into this model.

`load_state_dict` raises when a tensor has another size, or when a key is missing or unexpected.
The finding lists them, with the likely cause: a `module.` prefix from a parallel wrapper, weights
nested under a `state_dict` key, a renamed layer or a changed width.

Only names and shapes are read from the file, and no code in it is run.

## Wrong

```python
import shapecheck
import torch
from torch import nn

model = nn.Linear(784, 10)
torch.save({"epoch": 3, "state_dict": model.state_dict()}, "weights.pt")
shapecheck.check(model, (32, 784), checkpoint="weights.pt")
```

## Right

```python
import shapecheck
import torch
from torch import nn

model = nn.Linear(784, 10)
torch.save(model.state_dict(), "weights.pt")
shapecheck.check(model, (32, 784), checkpoint="weights.pt")
```
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from shapecheck.report import Finding

if TYPE_CHECKING:
    from torch import nn

RULE = "checkpoint-mismatch"


def mismatches(model: nn.Module, path: Path) -> list[Finding]:
    # This file is imported on every run, and few runs have a checkpoint.
    from shapecheck.checkpoint.causes import find_causes
    from shapecheck.checkpoint.reader import read

    return [Finding(RULE, "error", *cause) for cause in find_causes(model, read(path), path.name)]
