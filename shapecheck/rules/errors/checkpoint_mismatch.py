"""The weights in `--checkpoint FILE` would not load into this model.

`load_state_dict` raises when a tensor has another size, or when a key is missing or unexpected.
The finding lists them, with the likely cause: a `module.` prefix from a parallel wrapper, weights
nested under a `state_dict` key, a renamed layer or a changed width.

A file from Lightning, `save_pretrained` or `torch.distributed.checkpoint` is read as its own loader
would read it. What that loader passes over, such as a head that the file lacks, is a note.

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
    from shapecheck.checkpoint.reader import read, weights_file
    from shapecheck.integrations.checkpoints import as_loaded

    file = weights_file(path)
    content, passed_over = as_loaded(model, read(file), file)
    causes = find_causes(model, content, path.name)
    errors = [Finding(RULE, "error", *cause) for cause in causes]
    return errors or [Finding(RULE, "note", message) for message in passed_over]
