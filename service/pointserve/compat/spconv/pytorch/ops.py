"""`spconv.pytorch.ops`. The functions that take or return index pairs are not implemented."""

from collections.abc import Sequence

from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.spconv.core import ConvAlgo

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "get_indice_pairs_implicit_gemm",
    "implicit_gemm",
    "indice_conv",
    "indice_maxpool",
]

get_indice_pairs = create_placeholder("spconv.pytorch.ops.get_indice_pairs")
get_indice_pairs_implicit_gemm = create_placeholder(
    "spconv.pytorch.ops.get_indice_pairs_implicit_gemm"
)
implicit_gemm = create_placeholder("spconv.pytorch.ops.implicit_gemm")
indice_conv = create_placeholder("spconv.pytorch.ops.indice_conv")
indice_maxpool = create_placeholder("spconv.pytorch.ops.indice_maxpool")

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    """Return a convolution's output grid. A kernel size of -1 covers its whole axis."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [1 if k == -1 else (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """Return a transposed convolution's output grid. As in spconv, `dilation` has no effect."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]
