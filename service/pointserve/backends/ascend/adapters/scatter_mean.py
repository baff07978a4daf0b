"""The adapters for `scatter_mean` and its gradient."""

import math
from typing import ClassVar

import numpy as np

from pointserve.backends.ascend.adapter import Adapter, DeviceFunction, TestCases
from pointserve.backends.ascend.chips import Chip, KernelTiling
from pointserve.backends.ascend.limits import (
    Violations,
    check_int32_offset,
    check_values,
    report_unsupported,
    report_wrong_result,
)
from pointserve.backends.ascend.tiling.scatter import (
    compute_scatter_mean_grad_tiling,
    count_lost_gradient_rows,
)
from pointserve.backends.extensions import is_index_broadcast
from pointserve.core.arrays import Array
from pointserve.core.operator import Call
from pointserve.core.run import Run

# With more terms, a sequential float32 sum can have a relative error above 1e-4.
_MAX_GROUP_SIZE = 4096


class _ScatterAdapter(Adapter):
    """Views values as [heads, rows, lanes, tail], and the index as [heads, rows, lanes].

    `rows` is the scattered axis. The SDK gets these shapes without the heads, lanes and tail
    that are 1, since it supports neither a shared 1-D index nor trailing axes of size 1.
    """

    group_count: int

    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        self.shape, index = self.inputs[self.channel_input].shape, self.inputs["index"]
        self.dim = dim = self.attrs["dim"] % len(self.shape)
        self.index_dim = min(dim, index.ndim - 1)
        self.row_count = index.shape[self.index_dim]
        self.head_count = math.prod(self.shape[:dim])
        lane_shape = list(index.shape[dim + 1 :])
        while lane_shape and lane_shape[-1] == 1:
            lane_shape.pop()
        self.lane_count = math.prod(lane_shape)
        self.tail_size = math.prod(self.shape[dim + 1 + len(lane_shape) :])
        self.sdk_dim = int(self.head_count > 1)

    @classmethod
    def check_signature(cls, call: Call) -> Violations:
        yield from super().check_signature(call)
        if is_index_broadcast(call):
            yield report_unsupported(
                f"index has shape {list(call.inputs['index'].shape)}; "
                "the Ascend adapter does not support broadcasting it"
            )

    def get_channel_count(self) -> int:
        return self.tail_size

    def get_value_shape(self, length: int) -> tuple[int, ...]:
        """Return the caller's shape of the values, with `length` along the scattered axis."""
        return (*self.shape[: self.dim], length, *self.shape[self.dim + 1 :])

    def convert_index(self, index: Array, length: int) -> Array:
        """Convert an index or a count to the SDK's layout."""
        shape = (self.head_count, length, self.lane_count)
        self.run.reserve(shape, index.dtype)
        expanded = np.broadcast_to(index.reshape(-1, length, self.lane_count), shape)
        return expanded.reshape(self._get_sdk_shape(length, self.lane_count))

    def convert_values(self, values: Array) -> Array:
        length = values.shape[self.dim]
        return values.reshape(self._get_sdk_shape(length, self.lane_count, self.tail_size))

    def _get_sdk_shape(self, length: int, *trailing_sizes: int) -> list[int]:
        return [self.head_count] * self.sdk_dim + [length, *(n for n in trailing_sizes if n > 1)]

    def check_limits(self) -> Violations:
        index = self.inputs["index"]
        largest_shape = self.get_value_shape(max(self.row_count, self.group_count))
        yield from check_int32_offset("the number of elements", math.prod(largest_shape))
        yield from check_values("index", index, index < 0, "the device does not skip it")


class ScatterMeanAdapter(_ScatterAdapter):
    input_shapes: ClassVar = {"src": "...", "index": "...", "out": "..."}
    attribute_names = ("dim", "dim_size")
    channel_input = "src"

    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        size = (
            self.inputs["out"].shape[self.dim] if "out" in self.inputs else self.attrs["dim_size"]
        )
        self.group_count = int(self.inputs["index"].max(initial=-1)) + 1 if size is None else size

    def _count_groups(self) -> Array:
        """Return the `count` output. Without a tail, the device counts an empty group as 1."""
        index = np.moveaxis(self.inputs["index"], self.index_dim, -1)
        shape = (*index.shape[:-1], self.group_count)
        self.run.check_allocation(index.size + math.prod(shape), np.int64, copies=3)
        offsets = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1) * self.group_count
        counts = np.bincount((index + offsets)[index >= 0], minlength=math.prod(shape))
        return np.moveaxis(counts.reshape(shape), -1, self.index_dim)

    def check_limits(self) -> Violations:
        yield from super().check_limits()
        for name in "src", "out":
            if (values := self.inputs.get(name)) is not None and not np.isfinite(values).all():
                yield report_unsupported(
                    f"{name} has a NaN or an infinity; the device requires finite values"
                )
        if self.row_count > _MAX_GROUP_SIZE:
            max_size = self._count_groups().max(initial=0)
            if max_size > _MAX_GROUP_SIZE:
                yield report_wrong_result(
                    f"one group has {max_size} entries; the device adds them sequentially in "
                    f"float32, which is inexact above {_MAX_GROUP_SIZE}"
                )

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        shape = self.get_value_shape(self.group_count)
        self.run.check_allocation(shape, np.float32)
        tensors = {
            name: self.convert_index(array, self.row_count)
            if name == "index"
            else self.convert_values(array)
            for name, array in self.inputs.items()
        }
        means = device(tensors, dim=self.sdk_dim, group_count=self.group_count)["means"]
        return {"out": means.reshape(shape), "count": self._count_groups().astype(np.float32, "C")}

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        for shape, index_ndim, dim in ((900, 16), 1, 0), ((900,), 1, 0), ((3, 200, 5, 7), 3, 1):
            index = rng.integers(0, 90, shape[:index_ndim])
            yield {"src": rng.normal(size=shape), "index": index, "dim": dim, "dim_size": 100}


class ScatterMeanGradAdapter(_ScatterAdapter):
    input_shapes: ClassVar = {"grad_out": "...", "index": "...", "count": "..."}
    attribute_names = ("dim",)
    channel_input = "grad_out"

    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        self.group_count = self.shape[self.dim]

    def check_chip_limits(self, chip: Chip) -> Violations:
        if (tiling := self.compute_tiling(chip)) and (count := count_lost_gradient_rows(tiling)):
            yield report_wrong_result(
                f"the device leaves {count} of the {tiling.data['indexNum']} gradient rows at "
                "zero: at this size, the cores with one row fewer truncate their last task"
            )

    def compute_tiling(self, chip: Chip) -> KernelTiling | None:
        sizes = self.head_count, self.row_count, self.group_count, self.tail_size, self.lane_count
        return compute_scatter_mean_grad_tiling(chip, *sizes) if all(sizes) else None

    def compute_outputs(self, device: DeviceFunction) -> dict[str, Array]:
        shape = self.get_value_shape(self.row_count)
        self.run.check_allocation(shape, np.float32)
        tensors = {
            "grad": self.convert_values(self.inputs["grad_out"]),
            "index": self.convert_index(self.inputs["index"], self.row_count),
            "count": self.convert_index(np.maximum(self.inputs["count"], 1), self.group_count),
        }
        return {"grad_in": device(tensors, dim=self.sdk_dim)["grad_in"].reshape(shape)}

    @staticmethod
    def generate_test_cases(rng: np.random.Generator) -> TestCases:
        # One for each tiling key and mode.
        for head_count, row_count, group_count, tail_size in [
            (60, 50, 20, 1),
            (2, 25000, 100, 1),
            (2, 3000, 30000, 1),
            (1, 900, 50, 16),
            (2, 300, 50, 7),
        ]:
            yield {
                "grad_out": rng.normal(size=(head_count, group_count, tail_size)),
                "index": rng.integers(0, group_count, (head_count, row_count)),
                "count": rng.integers(0, 9, (head_count, group_count)).astype(float),
                "dim": 1,
            }
