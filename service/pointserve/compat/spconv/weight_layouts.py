"""Identifies and converts the layouts of a convolution's weight.

spconv names a layout by its axes: K is Cout, C is Cin, and RS are the kernel axes. Version 1.x and
mmcv use RSCK, 2.0 and 2.1 use RSKC or KRSC, and later versions use KRSC.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

LAYOUTS = ("KRSC", "RSCK", "RSKC")

_HINT = f"set SPCONV_SAVED_WEIGHT_LAYOUT to one of {', '.join(LAYOUTS)}"


def arrange_axes(layout: str, kernel: Sequence[int], c_in: int, c_out: int) -> tuple[int, ...]:
    """Return the values of the kernel axes and the channel axes, in the order of `layout`."""
    return {
        "KRSC": (c_out, *kernel, c_in),
        "RSCK": (*kernel, c_in, c_out),
        "RSKC": (*kernel, c_out, c_in),
    }[layout]


def convert_weight(weight: Tensor, source: str, target: str) -> Tensor:
    """Return a view of `weight`, whose layout is `source`, in the layout `target`."""
    axes = range(weight.ndim - 2), -2, -1
    source_axes = arrange_axes(source, *axes)
    return weight.permute([source_axes.index(axis) for axis in arrange_axes(target, *axes)])


@dataclass
class CheckpointLayouts:
    """What the weights loaded so far show about the layouts of one checkpoint."""

    # The error list of the load, which is the only object that torch passes to all its modules.
    errors: list[str]
    confirmed: set[str] = field(default_factory=set)
    # For each weight whose layout was assumed: that layout, and all that fit its shape.
    assumed: dict[str, tuple[str, list[str]]] = field(default_factory=dict)

    def choose_layout(self, key: str, candidates: list[str], default: str) -> str | None:
        """Return the layout of the weight `key`, or append to `errors` if it is ambiguous."""
        if len(candidates) == 1:
            self._confirm_layout(key, candidates[0])
        if len(confirmed := self.confirmed.intersection(candidates)) == 1:
            return confirmed.pop()
        if default in candidates:
            self.assumed[key] = default, candidates
            return default
        self.errors.append(f"{key} has a shape that fits {' and '.join(candidates)}; {_HINT}")
        return None

    def _confirm_layout(self, key: str, layout: str) -> None:
        self.confirmed.add(layout)
        for assumed_key, (assumed_layout, candidates) in list(self.assumed.items()):
            if layout in candidates:
                del self.assumed[assumed_key]
                if layout != assumed_layout:
                    detail = f"{assumed_key} was read as {assumed_layout}, but {key} is {layout}"
                    self.errors.append(f"{detail}; {_HINT}")


_current_checkpoint: ContextVar[CheckpointLayouts] = ContextVar("current_checkpoint")


def get_checkpoint_layouts(errors: list[str]) -> CheckpointLayouts:
    """Return the state of the `load_state_dict` call whose error list is `errors`."""
    current = _current_checkpoint.get(None)
    if current is None or current.errors is not errors:
        _current_checkpoint.set(current := CheckpointLayouts(errors))
    return current
