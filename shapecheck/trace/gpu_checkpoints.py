"""Let `torch.load` put real tensors on a GPU that is not there: read them, and then move them."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from shapecheck._compat.patches import Function, Patches

PATCHES = Patches()
_WHILE_LOADING = Patches()


@PATCHES.replaces("torch:load")
def _load(load: Function, *args: Any, **kwargs: Any) -> Any:
    addresses: set[int] = set()
    with _WHILE_LOADING.applied(addresses):
        loaded = load(*args, **kwargs)
    return _moved(loaded, addresses) if addresses else loaded


@_WHILE_LOADING.replaces("torch.serialization:default_restore_location")
def _restore(addresses: set[int], restore: Function, storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return restore(storage, location)
    addresses.add(storage.data_ptr())
    return storage


def _moved(item: Any, addresses: set[int]) -> Any:
    """A dict is changed in place, since a state dict has attributes too."""
    if isinstance(item, nn.Module | nn.Parameter):  # traced already, so its address is gone
        return item.cuda()
    if isinstance(item, Tensor):
        return item.cuda() if item.untyped_storage().data_ptr() in addresses else item
    if isinstance(item, dict):
        item.update({key: _moved(value, addresses) for key, value in item.items()})
    elif type(item) in (list, tuple):
        return type(item)(_moved(part, addresses) for part in item)
    return item
