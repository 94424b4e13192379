"""Files from `torch.save`, read without importing or calling anything that they name.

`torch.load(weights_only=True)` would do for a bare state dict, but it refuses a training
checkpoint for the settings saved beside the weights, and reads every tensor of an older file.
"""

from __future__ import annotations

import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

from shapecheck.checkpoint.entries import DamagedError, Opaque, StoredTensor

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # pickled first, before torch 1.6

_LENGTH_BYTES = 8
_ITEM_BYTES = {
    **dict.fromkeys(["Half", "BFloat16", "Short"], 2),
    **dict.fromkeys(["Float", "Int"], 4),
    **dict.fromkeys(["Double", "Long", "ComplexFloat"], 8),
    "ComplexDouble": 16,
}


def read_zip(file: IO[bytes]) -> object:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise DamagedError("is truncated: the end of its zip archive is missing") from None
    records = {name.partition("/")[2]: name for name in archive.namelist()}
    if "constants.pkl" in records:
        raise DamagedError("is a TorchScript program: save `model.state_dict()` instead")
    if "data.pkl" not in records:
        raise DamagedError("is a zip archive, but not one from `torch.save`")
    entry = archive.getinfo(records["data.pkl"])
    del entry.CRC  # torch may be told to write no checksums, and it reads none
    with archive.open(entry) as index:
        reader = InertUnpickler(index)
        content = reader.load()
    if any(f"data/{key}" not in records for key in reader.storage_bytes):
        raise DamagedError("is damaged: the data of some tensors is missing")
    return content


def read_legacy(file: IO[bytes]) -> object:
    """Five pickles (magic, version, system, content, storage keys), then each storage."""
    readers = [InertUnpickler(file) for _ in range(5)]
    content = [reader.load() for reader in readers][3]
    data_bytes = sum(_LENGTH_BYTES + size for size in readers[3].storage_bytes.values())
    if file.tell() + data_bytes > file.seek(0, os.SEEK_END):
        raise DamagedError("is truncated: the data of some tensors is missing")
    return content


class InertUnpickler(pickle.Unpickler):
    """Rebuilds plain data, with a `StoredTensor` for each tensor and an `Opaque` for all else."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")  # for Python 2's strings
        self.storage_bytes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if origin == "collections.OrderedDict":
            return OrderedDict
        if origin == "collections.defaultdict":
            return lambda *factory: {}
        if module.partition(".")[0] == "torch" and name in _REBUILDERS:
            # A new function each time, because a pickle can set attributes on what it is given.
            return lambda *args: _REBUILDERS[name](*args)
        return type("Opaque", (Opaque,), {"origin": origin})

    def persistent_load(self, saved_id: Any) -> object:
        if saved_id[0] != "storage":
            return saved_id[1]  # in a legacy file, the class of a module that was pickled whole
        _, kind, key, _, length, *_ = saved_id
        item = kind.origin.rpartition(".")[2].removesuffix("Storage")
        self.storage_bytes[key] = length * _ITEM_BYTES.get(item, 1)
        return kind()


def _tensor(storage: object, offset: int, shape: tuple[int, ...], *rest: object) -> StoredTensor:
    return StoredTensor.of(shape)


_REBUILDERS: dict[str, Callable[..., object]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _tensor,
    "_rebuild_meta_tensor_no_storage": lambda dtype, shape, *rest: StoredTensor.of(shape, False),
    "Size": tuple,
    "_rebuild_parameter": lambda tensor, *rest: tensor,
    "_rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "_rebuild_from_type_v2": lambda rebuild, subclass, args, state: rebuild(*args),
}
