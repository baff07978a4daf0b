"""Detects the tracers that must see an operator, and hides its implementation from them."""

from collections.abc import Callable, Iterable
from functools import wraps

import torch
from torch import Tensor

_DEFAULT_DISPATCH = Tensor.__torch_dispatch__
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_tracing(values: Iterable[object]) -> bool:
    """Return whether a tracer, a dispatch mode or a tensor subclass in `values` observes calls."""
    # Dynamo evaluates the first condition to a constant, and so never traces the others.
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return True
    for value in values:
        if getattr(type(value), "__torch_dispatch__", _DEFAULT_DISPATCH) is not _DEFAULT_DISPATCH:
            return True
    return False


def hide_from_dynamo[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep Dynamo from tracing the engine's NumPy calls when they run after a graph break.

    Unlike `torch.compiler.disable`, this does not import Dynamo into a program that never uses it.
    """

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback():
            disabled = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call_function
