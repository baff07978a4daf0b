"""The geometry of a convolution: which sites its taps connect."""

import math
from typing import NamedTuple, Self

from pointserve.core.arrays import INT32_MAX
from pointserve.core.attributes import Triple
from pointserve.core.errors import InputError
from pointserve.core.tiling import ceil_div

# One number for all spatial axes, or one for each.
PerAxis = int | tuple[int, ...]


def expand_attribute(name: str, value: PerAxis, axis_count: int) -> tuple[int, ...]:
    """Return the attribute `name` with one number per spatial axis."""
    if isinstance(value, int):
        return (value,) * axis_count
    if len(value) != axis_count:
        detail = (
            f"{name} is {list(value)}; expected one number or {axis_count}, "
            f"since the sites have {axis_count} spatial axes"
        )
        raise InputError(detail, field=name, code="bad_attribute")
    return value


def pad_to_3d(values: tuple[int, ...], fill_value: int = 1) -> Triple:
    """Prepend the unit axis that makes a 2-D grid 3-D."""
    a, b, c = (fill_value, *values)[-3:]
    return a, b, c


class Geometry(NamedTuple):
    """Site c reaches output o through tap d when c = o * stride + d * dilation - padding.

    It always has three axes. For 2-D sites, the first is a unit axis.
    """

    kernel: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @classmethod
    def from_attributes(
        cls,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        axis_count: int = 3,
    ) -> Self:
        return cls(
            pad_to_3d(expand_attribute("kernel_size", kernel_size, axis_count)),
            pad_to_3d(expand_attribute("stride", stride, axis_count)),
            pad_to_3d(expand_attribute("padding", padding, axis_count), 0),
            pad_to_3d(expand_attribute("dilation", dilation, axis_count)),
        )

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel)

    def compute_output_shape(self, spatial_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the output grid of a convolution, with as many axes as `spatial_shape`."""
        sizes = [
            (size + 2 * p - d * (k - 1) - 1) // s + 1
            for size, k, s, p, d in zip(pad_to_3d(spatial_shape), *self, strict=True)
        ]
        return self._check_output_shape(spatial_shape, sizes)

    def compute_transposed_shape(
        self, spatial_shape: tuple[int, ...], output_padding: PerAxis = 0
    ) -> tuple[int, ...]:
        """Return the output grid of a transposed convolution."""
        extra = pad_to_3d(expand_attribute("output_padding", output_padding, len(spatial_shape)), 0)
        sizes = [
            (size - 1) * s - 2 * p + d * (k - 1) + 1 + e
            for size, e, k, s, p, d in zip(pad_to_3d(spatial_shape), extra, *self, strict=True)
        ]
        return self._check_output_shape(spatial_shape, sizes)

    def count_max_outputs(self, out_shape: tuple[int, ...], transposed: bool = False) -> int:
        """Return an upper bound on the outputs that one site reaches."""
        # Unless transposed, one tap in stride / gcd(stride, dilation) lands on an output.
        return math.prod(
            min(size, k if transposed else ceil_div(k, s // math.gcd(s, d)))
            for size, k, s, _, d in zip(pad_to_3d(out_shape), *self, strict=True)
        )

    def _check_output_shape(
        self, spatial_shape: tuple[int, ...], sizes: list[int]
    ) -> tuple[int, ...]:
        first_axis = 3 - len(spatial_shape)
        if not 0 < min(sizes) <= max(sizes) <= INT32_MAX + 1:
            raise InputError(
                f"spatial_shape {list(spatial_shape)} gives an output grid of "
                f"{sizes[first_axis:]} with kernel {list(self.kernel)[first_axis:]} and this "
                "stride, padding and dilation; expected 1 to 2^31 cells per axis",
                field="spatial_shape",
                code="bad_attribute",
            )
        return tuple(sizes[first_axis:])
