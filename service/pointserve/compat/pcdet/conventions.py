"""Conversions between OpenPCDet's boxes and the operators'."""

from torch import Tensor

# The distance that the CUDA point-in-box tests add to dx/2 and dy/2.
CUDA_MARGIN = 1e-5


def to_bottom_origin(boxes: Tensor) -> Tensor:
    """Return a detached copy of `boxes` [..., 7], with z at the bottom instead of the center."""
    boxes = boxes.detach().clone()
    boxes[..., 2] -= boxes[..., 5] / 2
    return boxes
