"""The adapters for `dynamic_scatter` and its gradient."""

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
from pointserve.backends.ascend.tiling.scatter import (
    compute_dynamic_scatter_tiling,
)
from pointserve.core.arrays import Array
from pointserve.core.operator import Call
from pointserve.core.run import Run

# The SDK packs a voxel's three coordinates into 11, 11 and 8 bits.
_GRID_SHAPE = (2048, 2048, 256)
_INDEX_BUFFER_CAPACITY = 1000
_INITIAL_MAXIMUM = -3.4e38
_REDUCTIONS = ("sum", "mean", "max")


def _check_feature_shape(name: str, point_count: int, channel_count: int) -> Violations:
    yield from check_maximum(2048, name, channel_count, "channels")
    yield from check_int32_offset("N * C", point_count * channel_count)


def _check_voxel_sizes(sizes: Array, capacity: int, buffer_name: str) -> Violations:
    if count := np.count_nonzero(sizes > capacity):
        yield report_wrong_result(
            f"the largest voxel has {sizes.max()} points; the device's {buffer_name} holds "
            f"{capacity}, and {count} of the voxels overflow it without an error"
        )


class DynamicScatterAdapter(Adapter):
    input_shapes: ClassVar = {"feats": "N C", "coors": "N 3|4"}
    attribute_names = ("reduce_type", "return_argmax")
    attribute_choices: ClassVar = {"reduce_type": _REDUCTIONS}
    channel_input = "feats"

    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        coors = self.inputs["coors"]
        run.reserve(len(coors), np.int64, copies=6)
        self.is_valid = (coors >= 0).all(axis=1)
        self.is_dropped = self.is_valid & (coors[:, -3:] >= _GRID_SHAPE).any(axis=1)

    @cached_property
    def voxel_sizes(self) -> Array:
        """The point count of each voxel that the device keeps."""
        coors = self.inputs["coors"][self.is_valid & ~self.is_dropped]
        keys = np.ravel_multi_index(coors.T, (2**31, *_GRID_SHAPE)[-coors.shape[1] :])
        return np.unique(keys, return_counts=True)[1]

    def check_limits(self) -> Violations:
        feats, coors = self.inputs["feats"], self.inputs["coors"]
        yield from _check_feature_shape("feats", *feats.shape)
        yield from check_maximum(3, "coors", coors.shape[1], "columns")
        limit = list(_GRID_SHAPE)
        reason = f"the device silently drops each point whose coordinates are not below {limit}"
        yield from check_values("coors", coors, self.is_dropped, reason)
        if not len(self.voxel_sizes):
            yield report_unsupported("there are no voxels, so the SDK's tiling divides by zero")
        yield from _check_voxel_sizes(self.voxel_sizes, _INDEX_BUFFER_CAPACITY, "index buffer")
        if self.attrs["reduce_type"] == "max" and not feats.min(initial=0) >= _INITIAL_MAXIMUM:
            reason = f"the device's max starts from {_INITIAL_MAXIMUM:g}, and may ignore NaN"
            is_invalid = ~(feats >= _INITIAL_MAXIMUM) & self.is_valid[:, None]
            yield from check_values("feats", feats, is_invalid, reason)

    def check_chip_limits(self, chip: Chip) -> Violations:
        if self.attrs["reduce_type"] == "max" and (tiling := self.compute_tiling(chip)):
            capacity = int(tiling.data["availablePointNum"]) // 2  # As in the published wheel.
            yield from _check_voxel_sizes(self.voxel_sizes, capacity, "feature buffer for max")

    def compute_tiling(self, chip: Chip) -> KernelTiling | None:
        point_count, channel_count = self.inputs["feats"].shape
        sizes = point_count, channel_count, len(self.voxel_sizes)
        reduction = self.attrs["reduce_type"]
        return compute_dynamic_scatter_tiling(chip, *sizes, reduction) if all(sizes) else None

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        outputs = device(self.inputs, reduction=self.attrs["reduce_type"])
        starts, order = outputs.pop("starts"), outputs.pop("order")
        outputs["point_to_voxel"] = point_to_voxel = compute_group_indices(starts, order)
        outputs["count"] = np.diff(starts, append=len(order)).astype(np.int32)
        if self.attrs["return_argmax"] and self.attrs["reduce_type"] == "max":
            outputs["argmax"] = self._compute_argmax(outputs["voxel_feats"], point_to_voxel)
        return outputs

    def _compute_argmax(self, maxima: Array, point_to_voxel: Array) -> Array:
        """Return the lowest row of each maximum. The device's mask breaks ties in any order."""
        feats = self.inputs["feats"]
        self.run.reserve(feats.shape, np.int64, copies=3)
        point, channel = np.nonzero(
            (feats == maxima[point_to_voxel]) & (point_to_voxel >= 0)[:, None]
        )
        argmax = self.run.full(maxima.shape, len(feats), np.int32)
        np.minimum.at(argmax, (point_to_voxel[point], channel), point.astype(np.int32))
        return argmax

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        for reduction, channel_count in ("sum", 3), ("mean", 16), ("max", 11):
            yield {
                "feats": rng.integers(-9, 9, (1500, channel_count)).astype(float),
                "coors": rng.integers(-1, 6, (1500, 3)) * [409, 409, 51],
                "reduce_type": reduction,
                "return_argmax": True,
            }


class DynamicScatterGradAdapter(Adapter):
    input_shapes: ClassVar = {"grad_voxel_feats": "V C", "point_to_voxel": "N", "argmax": "V C"}
    attribute_names = ("reduce_type",)
    attribute_choices: ClassVar = {"reduce_type": _REDUCTIONS}
    channel_input = "grad_voxel_feats"

    @cached_property
    def group_sizes(self) -> Array:
        """The number of dropped points, followed by the point count of each voxel."""
        point_to_voxel = self.inputs["point_to_voxel"]
        voxel_count = len(self.inputs["grad_voxel_feats"])
        self.run.reserve(len(point_to_voxel) + voxel_count, np.int64, copies=3)
        return np.bincount(point_to_voxel + 1, minlength=voxel_count + 1)

    def _list_argmax_entries(self) -> tuple[Array, Array, Array]:
        """Return the voxel, channel and point of each non-negative entry of `argmax`."""
        argmax = self.inputs["argmax"]
        self.run.check_allocation(argmax.shape, np.int64, copies=4)
        voxel, channel = np.nonzero(argmax >= 0)
        return voxel, channel, argmax[voxel, channel]

    def check_limits(self) -> Violations:
        point_to_voxel, sizes = self.inputs["point_to_voxel"], self.group_sizes[1:]
        yield from _check_feature_shape(
            "grad_voxel_feats", len(point_to_voxel), self.get_channel_count()
        )
        if not sizes.any():
            yield report_unsupported("there are no voxels with points; the SDK requires one")
        yield from _check_voxel_sizes(sizes, _INDEX_BUFFER_CAPACITY, "index buffer")
        if self.attrs["reduce_type"] == "max":
            voxel, _, point = self._list_argmax_entries()
            if (point_to_voxel[point] != voxel).any():
                yield report_unsupported(
                    "argmax has a point outside its voxel, which the device's mask cannot encode"
                )

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        grad, point_to_voxel = self.inputs["grad_voxel_feats"], self.inputs["point_to_voxel"]
        shape = (len(point_to_voxel), grad.shape[1])
        self.run.check_allocation(shape, grad.dtype)
        is_maximum = self.run.zeros(shape, bool)
        if self.attrs["reduce_type"] == "max":
            _, channel, point = self._list_argmax_entries()
            is_maximum[point, channel] = True
        is_occupied = self.group_sizes[1:] > 0  # The kernel expects a point in every voxel.
        tensors = {
            "grad": grad[is_occupied],
            "starts": np.cumsum(self.group_sizes[:-1], dtype=np.int32)[is_occupied],
            "order": np.argsort(point_to_voxel).astype(np.int32),
            "mask": np.packbits(is_maximum, axis=1, bitorder="little"),
        }
        return device(tensors, reduction=self.attrs["reduce_type"])

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        for reduction, channel_count in ("sum", 3), ("mean", 16), ("max", 11):
            # Point p is in voxel p % 101 - 1.
            ranks = rng.integers(0, 10, (100, channel_count))
            yield {
                "grad_voxel_feats": rng.normal(size=(100, channel_count)),
                "point_to_voxel": np.arange(1010) % 101 - 1,
                "argmax": ranks * 101 + np.arange(1, 101)[:, None],
                "reduce_type": reduction,
            }
