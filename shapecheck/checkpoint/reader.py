"""Tell a checkpoint's format by its first bytes, and read what it holds."""

from __future__ import annotations

import json
import math
import os
import re
from pathlib import Path
from typing import IO, Any

from shapecheck.checkpoint import dcp, pickled
from shapecheck.checkpoint.entries import DamagedError, StoredTensor
from shapecheck.errors import CannotCheckError
from shapecheck.support.files import accessing

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # the safetensors format's own limit
# What follows `model` in the names that `save_pretrained` gives, as its loaders prefer them.
_ENDINGS_IN_A_FOLDER = (
    r"\.safetensors",
    r"\.safetensors\.index\.json",
    r"\.bin",
    r"\.bin\.index\.json",
    r"\.(\w+\.safetensors|safetensors\.index\.\w+\.json)",  # a variant, such as fp16
    r"\.(\w+\.bin|bin\.index\.\w+\.json)",
)


def weights_file(path: Path) -> Path:
    """The file that describes the checkpoint at `path`, which may be a folder or a part of one."""
    if path.suffix == ".distcp":
        return path.with_name(dcp.METADATA)
    if not path.is_dir():
        return path
    with accessing(path, "read"):
        names = sorted(file.name for file in path.iterdir())
    if dcp.METADATA in names:
        return path / dcp.METADATA
    for ending in _ENDINGS_IN_A_FOLDER:
        if found := [name for name in names if re.fullmatch(rf"(\w+_)?model{ending}", name)]:
            if len(found) > 1:
                raise CannotCheckError(
                    f"{path} holds several checkpoints: name one of {', '.join(found)}"
                )
            return path / found[0]
    raise CannotCheckError(
        f"cannot read {path}: neither `save_pretrained` nor `torch.distributed.checkpoint` wrote "
        "this folder, so name the file that holds the weights"
    )


def read(path: Path) -> object:
    """What `torch.load` or `load_file` would return, with stand-ins for tensors and objects."""
    if path.suffix != ".json":
        return _read_file(path)
    merged: dict[str, Any] = {}
    for shard in _shards(path):
        content = _read_file(shard)
        if not isinstance(content, dict):
            raise CannotCheckError(f"{shard} does not hold a state dict")
        merged |= content
    return merged


def _shards(index: Path) -> list[Path]:
    try:
        with accessing(index, "read"):
            files = json.loads(index.read_bytes())["weight_map"].values()
        return [index.with_name(file) for file in dict.fromkeys(files)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CannotCheckError(f"{index} has no `weight_map` of the files beside it") from None


def _read_file(path: Path) -> object:
    with accessing(path, "read"), path.open("rb") as file:
        try:
            if path.name == dcp.METADATA:
                return dcp.read_metadata(file, path.parent)
            return _read_format(file)
        except DamagedError as error:
            raise CannotCheckError(f"{path} {error}") from None
        except Exception as error:  # a bad pickle can raise anything
            raise CannotCheckError(f"{path} is truncated or damaged: {error}") from None


def _read_format(file: IO[bytes]) -> object:
    start = file.read(64)
    file.seek(0)
    if start.startswith(pickled.ZIP_MAGIC):
        return pickled.read_zip(file)
    if pickled.LEGACY_MAGIC in start:
        return pickled.read_legacy(file)
    header_bytes = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if start[_LENGTH_BYTES:].lstrip().startswith(b"{") and header_bytes <= _LARGEST_HEADER:
        return _read_safetensors(file, header_bytes)
    if start.startswith(b"version https://git-lfs"):
        raise DamagedError("is a Git LFS pointer, not the weights: run `git lfs pull`")
    raise DamagedError(
        "is not a checkpoint from `torch.save` or safetensors" if start else "is empty"
    )


def _read_safetensors(file: IO[bytes], header_bytes: int) -> dict[str, StoredTensor]:
    data_bytes = file.seek(0, os.SEEK_END) - _LENGTH_BYTES - header_bytes
    if data_bytes < 0:
        raise DamagedError("is truncated: it ends inside its header")
    file.seek(_LENGTH_BYTES)
    header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    needed = max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if data_bytes != needed:
        fault = "truncated" if data_bytes < needed else "damaged"
        raise DamagedError(f"is {fault}: its tensors take {needed:,} bytes, not {data_bytes:,}")
    return {key: _safetensor(key, entry) for key, entry in header.items()}


def _safetensor(key: str, entry: dict[str, Any]) -> StoredTensor:
    tensor, (start, end) = StoredTensor.of(entry["shape"]), entry["data_offsets"]
    width = re.search(r"\d+", entry["dtype"])  # F8_E4M3, BF16, I64; BOOL has none
    bits = int(width[0]) if width else 8
    if math.prod(tensor.shape) * bits != 8 * (end - start):
        raise DamagedError(f"is damaged: the size of `{key}` does not suit its shape and dtype")
    if entry["dtype"] == "F4":  # torch counts a pair of them as one element
        return StoredTensor((*tensor.shape[:-1], tensor.shape[-1] // 2))
    return tensor
