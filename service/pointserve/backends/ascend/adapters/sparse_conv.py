"""The adapters for the rulebook and the inverse convolution."""

import math
from functools import cached_property
from typing import ClassVar

import numpy as np

from pointserve.backends.ascend.adapter import Adapter, DeviceFunction, TestCases
from pointserve.backends.ascend.adapters.grouping import compute_group_indices
from pointserve.backends.ascend.chips import Chip, KernelTiling
from pointserve.backends.ascend.limits import (
    Violations,
    check_int32_offset,
    check_maximum,
    check_values,
    report_unsupported,
    report_wrong_result,
)
from pointserve.backends.ascend.tiling.sparse_conv import compute_img2col_tiling
from pointserve.core.arrays import Array
from pointserve.core.attributes import expand_to_axes
from pointserve.core.operator import Call
from pointserve.core.run import Run

_OFFSETS, _SLOTS = "unique_indices_offset", "sorted_idx_to_former_indices"
_MAX_KERNEL_SIZE = 3
# `unique_voxel` sorts integer keys as float bit patterns.
_KEY_LIMIT = 2**30


class _ConvolutionAdapter(Adapter):
    """Site c contributes to output o through tap d if c = o * stride + d * dilation - padding."""

    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        kernel_size = self.attrs.get("kernel_size") or self.inputs["weight"].shape[:3]
        self.kernel = expand_to_axes(kernel_size)
        self.stride = expand_to_axes(self.attrs.get("stride", 1))
        self.padding = expand_to_axes(self.attrs.get("padding", 0))
        self.dilation = expand_to_axes(self.attrs.get("dilation", 1))
        self.tap_count = math.prod(self.kernel)

    @classmethod
    def check_signature(cls, call: Call) -> Violations:
        yield from super().check_signature(call)
        if isinstance(size := call.attrs.get("kernel_size"), tuple) and len(size) != 3:
            yield report_unsupported(f"kernel_size is {list(size)}; the Ascend adapter is 3-D only")

    def check_limits(self) -> Violations:
        yield from check_maximum(
            _MAX_KERNEL_SIZE, "the kernel", max(self.kernel), "taps along one axis"
        )
        if any(k > 1 and d > 1 for k, d in zip(self.kernel, self.dilation, strict=True)):
            yield report_wrong_result(
                f"dilation is {list(self.dilation)}, which the device silently ignores"
            )

    def find_outputs(self, sites: Array, tap: int, out_shape: Array) -> tuple[Array, Array]:
        """Return the rows of `sites` that have an output through `tap`, and those outputs."""
        self.run.checkpoint()
        self.run.check_allocation(sites.shape, np.int64, copies=4)
        offset = np.multiply(np.unravel_index(tap, self.kernel), self.dilation) - self.padding
        outputs, remainders = np.divmod(sites - np.append(0, offset), (1, *self.stride))
        is_valid = ((remainders == 0) & (outputs >= 0) & (outputs < out_shape)).all(axis=1)
        return np.flatnonzero(is_valid), outputs[is_valid]


def _generate_sites(rng: np.random.Generator, site_count: int, grid_size: int) -> Array:
    """Return distinct sites of two samples, in random order."""
    cells = rng.choice(2 * grid_size**3, site_count, replace=False)
    return np.column_stack(np.unravel_index(cells, (2, grid_size, grid_size, grid_size)))


def _group_slots(output_rows: Array) -> Array:
    """Return the slots in ascending order of their output row, with the unused (-1) first."""
    return np.argsort(output_rows, kind="stable").astype(np.int32)


class RulebookAdapter(_ConvolutionAdapter):
    input_shapes: ClassVar = {"indices": "N 4"}
    attribute_names = ("spatial_shape", "kernel_size", "stride", "padding", "dilation")
    channel_input = "indices"

    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        self.sites = self.inputs["indices"]
        self.shape = expand_to_axes(self.attrs["spatial_shape"])
        axes = zip(self.shape, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        self.out_shape = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
        self.batch_count = int(self.sites[:, 0].max(initial=0)) + 1

    def check_limits(self) -> Violations:
        yield from super().check_limits()
        if (cell_count := self.batch_count * math.prod(self.out_shape)) >= _KEY_LIMIT:
            yield report_wrong_result(
                f"the output grids have {cell_count} cells; the device requires fewer than 2^30"
            )
        extent = max(map(sum, zip(self.shape, self.padding, self.stride, strict=True)))
        yield from check_int32_offset("spatial_shape + padding + stride", extent)
        out_shape = np.array([self.batch_count, *self.out_shape])
        if max(self.kernel) <= _MAX_KERNEL_SIZE and not any(
            len(self.find_outputs(self.sites, tap, out_shape)[0]) for tap in range(self.tap_count)
        ):
            yield report_unsupported("there are no output rows; the SDK requires at least one")

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        self.run.reserve((len(self.sites), self.tap_count), np.int64, copies=3)
        results = device(
            {"sites": self.sites},
            kernel=self.kernel,
            stride=self.stride,
            padding=self.padding,
            out_shape=self.out_shape,
            batch_count=self.batch_count,
        )
        starts, order = results["starts"], results["order"]
        return {
            "out_indices": results["outputs"],
            _OFFSETS: np.append(starts, len(order)).astype(np.int32),
            _SLOTS: _group_slots(compute_group_indices(starts, order)),
        }

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        yield {
            "indices": _generate_sites(rng, 300, 12),
            "spatial_shape": (12, 13, 14),
            "kernel_size": (3, 2, 3),
            "stride": (2, 1, 2),
            "padding": (1, 0, 0),
        }


def _check_channel_alignment(name: str, count: int, unit: str) -> Violations:
    if count % 8:
        yield report_unsupported(f"{name} has {count} {unit}; the device requires a multiple of 8")


class _Img2colKernelAdapter(_ConvolutionAdapter):
    """The base of the operators that run the img2col kernel."""

    channel_input = "features"

    def check_limits(self) -> Violations:
        yield from super().check_limits()
        yield from check_maximum(1024, "features", self.get_channel_count(), "channels")
        yield from _check_channel_alignment("features", self.get_channel_count(), "channels")

    def compute_tiling(self, chip: Chip) -> KernelTiling | None:
        row_count, channel_count = self.inputs["features"].shape
        if not row_count:
            return None
        return compute_img2col_tiling(chip, row_count, channel_count, self.tap_count)


class Img2colAdapter(_Img2colKernelAdapter):
    input_shapes: ClassVar = {"features": "M C", _OFFSETS: "G", _SLOTS: "S"}
    attribute_names = ("kernel_size",)

    def check_limits(self) -> Violations:
        yield from super().check_limits()
        offsets, slots = self.inputs[_OFFSETS], self.inputs[_SLOTS]
        if (max_size := np.diff(offsets).max(initial=0)) > self.tap_count:
            yield report_wrong_result(
                f"one group has {max_size} slots; the device's buffer holds {self.tap_count} "
                "per row, one for each tap, and can overflow without an error"
            )
        is_skipped = np.zeros(len(slots), bool)
        is_skipped[offsets[0] : offsets[-1]] = slots[offsets[0] : offsets[-1]] < 0
        yield from check_values(_SLOTS, slots, is_skipped, "the device writes out of bounds")

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        features, slots = self.inputs["features"], self.inputs[_SLOTS]
        self.run.check_allocation((len(slots), features.shape[1]), features.dtype)
        tensors = {"features": features, "ends": self.inputs[_OFFSETS], "slots": slots}
        return device(tensors, kernel=self.kernel)

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        yield {
            "features": rng.normal(size=(200, 16)),
            _OFFSETS: np.cumsum(rng.integers(1, 9, 201)),
            _SLOTS: rng.permutation(250 * 8),
            "kernel_size": 2,
        }


class InverseConvAdapter(_Img2colKernelAdapter):
    input_shapes: ClassVar = {
        "features": "M C",
        "indices": "M 4",
        "out_indices": "N 4",
        "weight": "k0 k1 k2 Cin Cout",
        "bias": "Cout",
    }
    attribute_names = ("stride", "padding", "dilation")

    @cached_property
    def coarse_shape(self) -> Array:
        return self.inputs["indices"].max(axis=0, initial=0).astype(np.int64) + 1

    def check_limits(self) -> Violations:
        yield from super().check_limits()
        weight = self.inputs["weight"]
        yield from _check_channel_alignment("weight", weight.shape[4], "output channels")
        yield from check_int32_offset("N * K", len(self.inputs["out_indices"]) * self.tap_count)
        yield from check_maximum(
            2**62, "the grid of indices", math.prod(self.coarse_shape.tolist()), "cells"
        )
        reason = "the device multiplies it by the zeros of unused taps, which gives NaN"
        yield from check_values("weight", weight, ~np.isfinite(weight), reason)

    def _match_slots(self) -> Array:
        """Return the row of `indices` that each slot (fine site, tap) reads, or -1."""
        fine_sites, shape = self.inputs["out_indices"], self.coarse_shape.tolist()
        keys = np.ravel_multi_index(tuple(self.inputs["indices"].T), shape)
        order, sorted_keys = np.argsort(keys), np.append(np.sort(keys), -1)
        coarse_rows = self.run.full((len(fine_sites), self.tap_count), -1, np.int32)
        for tap in range(self.tap_count):
            rows, outputs = self.find_outputs(fine_sites, tap, self.coarse_shape)
            query_keys = np.ravel_multi_index(tuple(outputs.T), shape)
            positions = np.searchsorted(sorted_keys[:-1], query_keys)
            is_match = sorted_keys[positions] == query_keys
            coarse_rows[rows[is_match], tap] = order[positions[is_match]]
        return coarse_rows.ravel()

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        tensors = {name: array for name, array in self.inputs.items() if "indices" not in name}
        out_shape = (len(self.inputs["out_indices"]), tensors["weight"].shape[4])
        self.run.check_allocation(out_shape, np.float32)
        # The SDK reuses its forward convolution's rulebook, but `indices` can be any sites.
        coarse_rows = self._match_slots()
        self.run.reserve(coarse_rows.shape, np.int64, copies=2)
        group_sizes = np.bincount(coarse_rows + 1, minlength=len(tensors["features"]) + 1)
        ends = np.cumsum(group_sizes, dtype=np.int32)
        return device({**tensors, "ends": ends, "slots": _group_slots(coarse_rows)})

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        yield {
            "features": rng.normal(size=(200, 8)),
            "indices": _generate_sites(rng, 200, 6),
            "out_indices": _generate_sites(rng, 500, 12),
            "weight": rng.normal(size=(3, 2, 3, 8, 16)),
            "bias": rng.normal(size=16),
            "stride": 2,
            "padding": (1, 0, 1),
        }
