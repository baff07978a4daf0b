"""`spconv.pytorch.identity`."""

from torch import nn

__all__ = ["Identity"]


class Identity(nn.Identity):
    def input_spatial_size[Size](self, out_size: Size) -> Size:
        return out_size
