"""Folders from `torch.distributed.checkpoint`, whose one metadata file lists every tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import IO

from shapecheck.checkpoint.entries import DamagedError, StoredTensor
from shapecheck.checkpoint.locate import State, splits
from shapecheck.checkpoint.pickled import InertUnpickler

METADATA = ".metadata"


def read_metadata(file: IO[bytes], folder: Path) -> dict[str, StoredTensor]:
    """Each tensor's whole shape, however it is sharded, under its flattened name."""
    metadata = InertUnpickler(file).load().state
    needed: dict[str, int] = {}
    for entry in metadata["storage_data"].values():
        name, end = entry.state["relative_path"], entry.state["offset"] + entry.state["length"]
        needed[name] = max(end, needed.get(name, 0))
    for name, end in needed.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < end:
            raise DamagedError(f"lists data in {name}, which is missing or truncated")
    return {
        key: StoredTensor.of(entry.state["size"])
        for key, entry in metadata["state_dict_metadata"].items()
        if entry.origin.endswith("TensorStorageMetadata")
    }


def model_entry(state: State, wanted: Container[str]) -> State:
    """The part that is the model's: `save({"model": …, "optimizer": …})` prefixes each key."""
    votes = Counter(head for key in state for head, tail in splits(key) if tail in wanted)
    prefix = max(votes, key=votes.__getitem__, default="")
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }
