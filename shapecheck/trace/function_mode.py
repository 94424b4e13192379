"""Send each torch call to the recorder, or to the handler that it needs."""

from __future__ import annotations

from typing import Any

from shapecheck._compat.torch_private import UninitializedTensor, in_transform, is_higher_order
from shapecheck.ir.spec import META
from shapecheck.trace import handlers, higher_order
from shapecheck.trace.recorder import Recorder


class FunctionMode(Recorder):
    """A recorder that is switched on with `with`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in handlers.QUERIES:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if in_transform():  # its tensors are wrappers; the dispatcher records what they hold
            return func(*args, **({**kwargs, "device": META} if kwargs.get("device") else kwargs))
        if self.state.call is not None:
            return self.lowering.run_nested(func, args, kwargs)
        for kind in types:
            if issubclass(kind, UninitializedTensor):
                return handlers.on_lazy_tensor(func, args, kwargs)
        if is_higher_order(func.__class__):
            return higher_order.run(self, func, args, kwargs)
        special = handlers.FUNCTIONS.get(func)
        return special(self, func, args, kwargs) if special else self.record(func, args, kwargs)
