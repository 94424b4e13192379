"""Activation checkpointing: by a library's own switch, or else around each repeated block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from shapecheck.errors import CannotCheckError

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

# Each switch, with the flag by which a model says that it works: transformers, diffusers and timm.
_SWITCHES = {
    "gradient_checkpointing_enable": "supports_gradient_checkpointing",
    "enable_gradient_checkpointing": "_supports_gradient_checkpointing",
    "set_grad_checkpointing": None,
}


def checkpoint_blocks(model: nn.Module) -> None:
    """Have each repeated block keep only its inputs, and run again in backward."""
    kinds = Counter(map(type, model.modules()))
    if not list(_checkpointed(model, kinds)):
        raise CannotCheckError(
            "checkpointing found no repeated block in a ModuleList or a Sequential; "
            "call `torch.utils.checkpoint.checkpoint` in `forward` where you want it"
        )


def _checkpointed(module: nn.Module, kinds: Counter[type]) -> Iterator[nn.Module]:
    """The outermost blocks; but a Sequential of blocks is only a stage."""
    if _switch_on(module):
        yield module
        return
    for child in module.children():
        has_layers = next(child.children(), None) is not None
        is_block = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1 and has_layers
        if not is_block or isinstance(child, _CONTAINERS):
            inner = list(_checkpointed(child, kinds))
            yield from inner
            is_block &= not inner and isinstance(child, nn.Sequential)
        if is_block:
            child.forward = partial(checkpoint, child.forward, use_reentrant=False)
            yield child


def _switch_on(module: nn.Module) -> bool:
    """False if the module has no switch of its own."""
    for switch, flag in _SWITCHES.items():
        if hasattr(type(module), switch) and (flag is None or getattr(module, flag, False)):
            if getattr(config := getattr(module, "config", None), "use_cache", False):
                config.use_cache = False  # type: ignore[union-attr]  # as transformers would, with a warning
            try:
                getattr(module, switch)()
            except (AssertionError, NotImplementedError):  # how timm's models decline
                return False
            return True
    return False
