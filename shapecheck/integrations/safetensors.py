"""safetensors, whose native code must never be given a traced tensor: it has no memory to read.

A file of traced tensors is saved as its header alone. Reading a file gives the values of integers
and of small tensors, and only the shapes of the rest.
"""

from __future__ import annotations

import json
import sys
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shapecheck import sandbox
from shapecheck._compat.patches import Function, Patches
from shapecheck.integrations.weights import UnreadWeights, is_not_downloaded, unread
from shapecheck.trace.evaluate import for_real

if TYPE_CHECKING:
    from shapecheck.trace.script_session import ScriptSession

PATCHES = Patches()

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # the format's own limit
_MOST_FLOATS_READ = 2**18
_METADATA = "__metadata__"


class _Traced(dict[str, Tensor]):
    """What is to be saved, where the library would have a list of addresses."""


@PATCHES.replaces("safetensors.torch:_flatten?", "safetensors.torch:_flatten_as_ptr?")
def _flatten(session: ScriptSession, original: Function, tensors: Any, *args: Any) -> Any:
    values: list[Any] = list(tensors.values()) if isinstance(tensors, dict) else [None]
    with for_real():
        if all(isinstance(v, Tensor) for v in values) and any(v.is_meta for v in values):
            return _Traced(tensors)
        return original(tensors, *args)


@PATCHES.replaces("safetensors.torch:serialize")
def _serialize(session: ScriptSession, original: Function, tensors: Any, **kwargs: Any) -> Any:
    if isinstance(tensors, _Traced):
        return _header(tensors, kwargs.get("metadata"))
    return original(tensors, **kwargs)


@PATCHES.replaces("safetensors.torch:serialize_file", "safetensors.numpy:serialize_file")
def _serialize_file(
    session: ScriptSession, original: Function, tensors: Any, file: Any, **kwargs: Any
) -> None:
    if isinstance(tensors, _Traced):
        Path(file).write_bytes(_header(tensors, kwargs.get("metadata")))
    else:
        original(tensors, sandbox.writable(file), **kwargs)


def _header(tensors: _Traced, metadata: dict[str, str] | None) -> bytes:
    names = {dtype: name for name, dtype in _dtypes().items()}
    entries = {
        key: {"dtype": names[tensor.dtype], "shape": list(tensor.shape)}
        for key, tensor in tensors.items()
    }
    text = json.dumps({_METADATA: metadata, **entries}).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _dtypes() -> dict[str, torch.dtype]:
    __import__("safetensors.torch")
    return dict(vars(sys.modules["safetensors.torch"])["_TYPES"])


@PATCHES.replaces("safetensors:safe_open", "safetensors.torch:safe_open")
@PATCHES.replaces("safetensors.numpy:safe_open", "transformers.modeling_utils:safe_open?")
def _open(
    session: ScriptSession,
    original: Function,
    filename: Any,
    framework: str,
    device: Any = "cpu",
    **kwargs: Any,
) -> Any:
    if framework in ("pt", "torch", "pytorch"):
        return _File(Path(filename), "cpu" if device is None else device)
    return original(sandbox.readable(filename), framework, device, **kwargs)


@PATCHES.replaces("safetensors.torch:load_file")
def _load_file(
    session: ScriptSession, original: Function, filename: Any, *args: Any, **kwargs: Any
) -> Any:
    if not Path(filename).is_file():
        if not is_not_downloaded(filename):
            session.assume(f"{filename} is not at hand, and its weights are taken to fit")
        return UnreadWeights(filename)
    return original(filename, *args, **kwargs)


class _File:
    """Stands for what `safe_open` returns."""

    def __init__(self, path: Path, device: Any) -> None:
        self._path, self._device = path, device
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if not 0 < length <= _LARGEST_HEADER:
                raise ValueError(f"{path} is not a safetensors file")
            self._entries: dict[str, Any] = json.loads(file.read(length))
        self._metadata = self._entries.pop(_METADATA, None)
        self._start = _LENGTH_BYTES + length

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._entries)

    offset_keys = keys

    def metadata(self) -> Any:
        return self._metadata

    def get_tensors(self) -> dict[str, Tensor]:
        return {key: self.get_tensor(key) for key in self._entries}

    def get_slice(self, key: str) -> _Slice:
        return _Slice(self, key, self._entries[key])

    def get_tensor(self, key: str) -> Tensor:
        entry = self._entries[key]
        shape, dtype = entry["shape"], _dtypes()[entry["dtype"]]
        begin, end = entry.get("data_offsets", (0, 0))
        if begin == end or (dtype.is_floating_point and prod(shape) > _MOST_FLOATS_READ):
            return unread(torch.empty(shape, dtype=dtype, device="meta"), self._device)
        with self._path.open("rb") as file, for_real():
            file.seek(self._start + begin)
            values = torch.frombuffer(bytearray(file.read(end - begin)), dtype=dtype).view(shape)
        return values.to(self._device)


class _Slice:
    """A tensor of a file that is read only when it is indexed."""

    def __init__(self, file: _File, key: str, entry: dict[str, Any]) -> None:
        self._file, self._key, self._entry = file, key, entry

    def get_shape(self) -> Any:
        return self._entry["shape"]

    def get_dtype(self) -> Any:
        return self._entry["dtype"]

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.get_tensor(self._key)[index]
