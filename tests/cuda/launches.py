"""Records the session's distinct kernel launches."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Pointer:
    """The properties of a tensor on which Triton specializes a kernel."""

    dtype: torch.dtype
    is_aligned: bool

    @classmethod
    def from_tensor(cls, tensor):
        return cls(tensor.dtype, tensor.data_ptr() % 16 == 0)

    def data_ptr(self):
        return 0 if self.is_aligned else 8


class Launch(NamedTuple):
    module: str
    name: str
    args: tuple
    options: dict

    @property
    def precision(self):
        """The narrowest float type among the arguments, "tf32" or "integer"."""
        leaves = tree_leaves([self.args, self.options])
        names = {str(getattr(leaf, "dtype", leaf)).removeprefix("torch.") for leaf in leaves}
        ordered = ["bfloat16", "float16", "tf32", "float32", "float64"]
        return next((name for name in ordered if name in names), "integer")

    @property
    def label(self):
        return f"{self.module.partition('triton.')[2]}.{self.name} in {self.precision}"

    def convert_to_bfloat16(self):
        """Return the launch that a GPU gets for bfloat16, which the interpreter cannot run."""

        def convert(pointer):
            is_half = pointer.dtype is torch.float16
            return replace(pointer, dtype=torch.bfloat16) if is_half else pointer

        return Launch(*self[:2], *tree_map_only(Pointer, convert, self[2:]))


LAUNCHES = {}


def record_launch(kernel, args, options):
    options = {key: value for key, value in options.items() if key not in ("grid", "warmup")}
    arguments = tree_map_only(torch.Tensor, Pointer.from_tensor, (args, options))
    launch = Launch(kernel.fn.__module__, kernel.fn.__name__, *arguments)
    LAUNCHES[repr(launch)] = launch
