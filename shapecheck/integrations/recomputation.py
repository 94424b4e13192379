"""The libraries' own switches for activation checkpointing."""

from __future__ import annotations

from torch import nn

# Each switch, with the flag by which a model says that it works: transformers, diffusers and timm.
_SWITCHES = {
    "gradient_checkpointing_enable": "supports_gradient_checkpointing",
    "enable_gradient_checkpointing": "_supports_gradient_checkpointing",
    "set_grad_checkpointing": None,
}


def switch_on(module: nn.Module) -> bool:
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
