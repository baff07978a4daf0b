"""The plans of the convolutions, which differ only in their kernel maps."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError
from pointserve.core.run import NOT_REQUESTED, Run
from pointserve.core.shapes import check_shape
from pointserve.operators.glue.primitives import concatenate_arrays
from pointserve.operators.sparse_conv import primitives
from pointserve.operators.sparse_conv.geometry import Geometry, PerAxis, expand_attribute
from pointserve.operators.sparse_conv.primitives import KernelMap
from pointserve.operators.sparse_conv.sites import DistinctSites, Sites


class Operands(NamedTuple):
    """The arguments that all convolutions share."""

    features: Array
    indices: Sites
    weight: Array
    bias: Array | None
    allow_duplicates: bool


class Convolution(ABC):
    """Checks the operands when constructed, and computes either pass on request.

    Kernel maps connect distinct sites: repeated inputs are summed first, and repeated outputs are
    filled last.
    """

    def __init__(self, run: Run, operands: Operands) -> None:
        self.run = run
        self.features, self.indices, weight, self.bias, self.allow_duplicates = operands
        _check_weight(weight, self.indices, self.features.shape[1])
        self.kernel_size, (c_in, c_out) = weight.shape[:-2], weight.shape[-2:]
        self.weight = weight.reshape(math.prod(self.kernel_size), c_in, c_out)
        if self.bias is not None:
            check_shape("bias", self.bias, (c_out,), "the last dimension of weight")
        if not self.allow_duplicates:
            self.indices.require_distinct(run, "indices")

    @property
    def inputs(self) -> DistinctSites:
        return self.get_distinct(self.indices)

    @property
    @abstractmethod
    def outputs(self) -> DistinctSites: ...

    @abstractmethod
    def get_kernel_map(self, transposed: bool = False) -> KernelMap:
        """Return the kernel map from `inputs` to `outputs`, or its transpose."""

    def build_geometry(self, stride: PerAxis, padding: PerAxis, dilation: PerAxis) -> Geometry:
        axis_count = self.indices.axis_count
        return Geometry.from_attributes(self.kernel_size, stride, padding, dilation, axis_count)

    def get_distinct(self, sites: Sites) -> DistinctSites:
        return sites.get_distinct(self.run) if self.allow_duplicates else DistinctSites(sites)

    def compute_output(self) -> Array:
        run, kernel_map = self.run, self.get_kernel_map()
        features = self.inputs.sum_repeats(run, self.features)
        out = primitives.convolve(run, features, kernel_map, self.weight, self.bias)
        return self.outputs.fill_repeats(run, out)

    def compute_gradients(self, grad_out: Array) -> tuple[Array, Array, Array]:
        """Return the requested gradients of the features, the weight and the bias."""
        run, outputs = self.run, self.outputs
        row_count = len(outputs.sites if outputs.site_index is None else outputs.site_index)
        check_grad_out(run, grad_out, (row_count, self.weight.shape[2]))
        grad_features = grad_weight = grad_bias = NOT_REQUESTED
        if run.is_requested("grad_bias"):
            grad_bias = primitives.compute_bias_gradient(run, grad_out)
        grad_out = outputs.sum_repeats(run, grad_out)
        if run.is_requested("grad_features"):
            grad_features = self.compute_input_gradient(grad_out, self.weight.transpose((0, 2, 1)))
        if run.is_requested("grad_weight"):
            features, kernel_map = (
                self.inputs.sum_repeats(run, self.features),
                self.get_kernel_map(),
            )
            per_tap = primitives.compute_weight_gradient(run, features, kernel_map, grad_out)
            grad_weight = per_tap.reshape(*self.kernel_size, *self.weight.shape[1:])
        return grad_features, grad_weight, grad_bias

    def compute_input_gradient(self, grad_out: Array, transposed_weight: Array) -> Array:
        kernel_map = self.get_kernel_map(transposed=True)
        gradient = primitives.convolve(self.run, grad_out, kernel_map, transposed_weight, None)
        return self.inputs.fill_repeats(self.run, gradient)


class StridedConvolution(Convolution):
    def __init__(
        self,
        run: Run,
        operands: Operands,
        spatial_shape: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
    ) -> None:
        super().__init__(run, operands)
        self.geometry = self.build_geometry(stride, padding, dilation)
        grid = check_grid(run, self.indices, spatial_shape)
        self.out_shape = self.geometry.compute_output_shape(grid)

    @cached_property
    def outputs(self) -> DistinctSites:
        return DistinctSites(self.inputs.sites.get_outputs(self.run, self.geometry, self.out_shape))

    def get_kernel_map(self, transposed: bool = False) -> KernelMap:
        fine, coarse = self.inputs.sites, self.outputs.sites
        return fine.get_kernel_map(self.run, self.geometry, coarse, transposed=transposed)


class SubmanifoldConvolution(Convolution):
    """Repeated rows have different outputs, so its kernel map connects rows, not distinct sites."""

    def __init__(self, run: Run, operands: Operands, dilation: PerAxis) -> None:
        super().__init__(run, operands)
        if not all(size % 2 for size in self.kernel_size):
            shape = operands.weight.shape
            is_spconv_layout = shape[-1] == self.features.shape[1] and shape[0] % 2 == 0
            raise _build_weight_error(shape, "an odd kernel on every axis", is_spconv_layout)
        dilation = expand_attribute("dilation", dilation, self.indices.axis_count)
        padding = tuple(k // 2 * d for k, d in zip(self.kernel_size, dilation, strict=True))
        self.geometry = self.build_geometry(1, padding, dilation)

    @property
    def inputs(self) -> DistinctSites:
        return DistinctSites(self.indices)

    @property
    def outputs(self) -> DistinctSites:
        return self.inputs

    def get_kernel_map(self, transposed: bool = False) -> KernelMap:
        """A transposed map has its taps in reverse order, so it is usually the forward one."""
        sites = self.indices
        if self.get_distinct(sites).site_index is None:
            return sites.get_kernel_map(self.run, self.geometry, sites)
        return sites.get_expanded_map(self.run, self.geometry, for_gradient=transposed)

    def compute_input_gradient(self, grad_out: Array, transposed_weight: Array) -> Array:
        run, kernel_map = self.run, self.get_kernel_map(transposed=True)
        if (distinct := self.get_distinct(self.indices)).site_index is not None:
            grad_out = concatenate_arrays(run, [grad_out, distinct.sum_repeats(run, grad_out)], 0)
        return primitives.convolve(run, grad_out, kernel_map, transposed_weight, None, True)


class UpsamplingConvolution(Convolution):
    """Uses the kernel map of the strided convolution from its outputs to its inputs."""

    geometry: Geometry

    def get_kernel_map(self, transposed: bool = False) -> KernelMap:
        fine, coarse = self.outputs.sites, self.inputs.sites
        return fine.get_kernel_map(self.run, self.geometry, coarse, transposed=not transposed)


class InverseConvolution(UpsamplingConvolution):
    def __init__(
        self,
        run: Run,
        operands: Operands,
        out_indices: Sites,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
    ) -> None:
        super().__init__(run, operands)
        shape = (len(out_indices), self.indices.array.shape[1])
        check_shape("out_indices", out_indices.array, shape, "with as many columns as indices")
        if not self.allow_duplicates:
            out_indices.require_distinct(run, "out_indices")
        self.out_indices = out_indices
        self.geometry = self.build_geometry(stride, padding, dilation)

    @property
    def outputs(self) -> DistinctSites:
        return self.get_distinct(self.out_indices)


class TransposedConvolution(UpsamplingConvolution):
    def __init__(
        self,
        run: Run,
        operands: Operands,
        spatial_shape: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        output_padding: PerAxis,
    ) -> None:
        super().__init__(run, operands)
        self.geometry = self.build_geometry(stride, padding, dilation)
        grid = check_grid(run, self.indices, spatial_shape)
        self.out_shape = self.geometry.compute_transposed_shape(grid, output_padding)

    @cached_property
    def outputs(self) -> DistinctSites:
        coarse = self.inputs.sites
        fine = coarse.get_outputs(self.run, self.geometry, self.out_shape, transposed=True)
        return DistinctSites(fine)


def check_grid(run: Run, indices: Sites, spatial_shape: PerAxis) -> tuple[int, ...]:
    """Require `indices` to be inside `spatial_shape`, and return it with one size per axis."""
    grid = expand_attribute("spatial_shape", spatial_shape, indices.axis_count)
    indices.require_inside(run, "indices", grid)
    return grid


def check_grad_out(run: Run, grad_out: Array, shape: tuple[int, int]) -> None:
    if grad_out.shape != shape:
        run.check_deferred_constraints()  # Invalid sites make the output count meaningless.
    check_shape("grad_out", grad_out, shape, "the shape of the output features")


def _check_weight(weight: Array, indices: Sites, channel_count: int) -> None:
    if weight.ndim != indices.axis_count + 2:
        detail = (
            f"weight has shape {list(weight.shape)}; expected "
            f"[{_format_kernel_axes(indices.axis_count)}, Cin, Cout], "
            f"since indices has {indices.axis_count + 1} columns"
        )
        raise InputError(detail, field="weight", code="bad_shape")
    *kernel_size, c_in, c_out = weight.shape
    if c_in != channel_count or not math.prod(kernel_size):
        requirement = f"at least one tap and Cin = {channel_count}, as in features"
        raise _build_weight_error(weight.shape, requirement, c_out == channel_count != c_in)


def _build_weight_error(
    shape: tuple[int, ...], requirement: str, is_spconv_layout: bool
) -> InputError:
    kernel = _format_kernel_axes(len(shape) - 2)
    detail = f"weight has shape {list(shape)}; expected [{kernel}, Cin, Cout] with {requirement}"
    if is_spconv_layout:
        detail += f". It looks like spconv's [Cout, {kernel}, Cin]: move its first axis last"
    return InputError(detail, field="weight", code="bad_shape")


def _format_kernel_axes(axis_count: int) -> str:
    return ", ".join(f"k{axis}" for axis in range(axis_count))
