"""Stand-ins for libraries' own CUDA kernels, for a model that was built before its check."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from torch import nn

from shapecheck.config.cards import Card

_INTEGRATIONS = {"bitsandbytes": "bitsandbytes", "transformers.modeling_utils": "flash_attention"}


def adaptations(model: nn.Module) -> tuple[Callable[[nn.Module], None], ...]:
    """What must be done to the model's meta copy for its weights to be counted rightly."""
    if "bitsandbytes" not in sys.modules:
        return ()
    from shapecheck.integrations.bitsandbytes import declare_scales, has_quantized_layers

    return (declare_scales,) * has_quantized_layers(model)


@contextmanager
def replaced(card: Card | None) -> Iterator[None]:
    """Patch the libraries that are imported already. The card stands for a handler's session."""
    with ExitStack() as stack:
        for library, name in _INTEGRATIONS.items():
            if library in sys.modules:
                patches = import_module(f"{__package__}.{name}").PATCHES
                for module in patches.modules & sys.modules.keys():
                    stack.enter_context(patches.within(module).applied(card))
        yield
