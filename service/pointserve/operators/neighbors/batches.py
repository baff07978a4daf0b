"""Conversion of a batch description, given as offsets or as one id per row, to offsets."""

from pointserve.core.arrays import INT32_MAX, Array
from pointserve.core.constraints import require_ascending, require_range
from pointserve.core.errors import InputError
from pointserve.core.run import Run
from pointserve.core.shapes import check_shape
from pointserve.operators.neighbors.primitives.batches import (
    compute_compact_offsets,
    compute_offsets,
    require_offset_range,
)


class Batching:
    """The checked `ptr` or `batch` input of one tensor. Their names end in `suffix`."""

    def __init__(
        self, run: Run, row_count: int, ptr: Array | None, batch: Array | None, suffix: str = ""
    ) -> None:
        self.row_count, self.ptr, self.batch = row_count, ptr, batch
        self.ptr_name, self.batch_name = f"ptr{suffix}", f"batch{suffix}"
        self.is_batched = ptr is not None or batch is not None
        if ptr is not None and batch is not None:
            detail = f"{self.ptr_name} and {self.batch_name} are both given; expected one of them"
            raise InputError(detail, field=self.batch_name)
        if batch is not None:
            require_range(run, self.batch_name, batch, 0, INT32_MAX, "a batch id of 0 or more")
            require_ascending(run, self.batch_name, batch)
        if ptr is not None:
            require_ascending(run, self.ptr_name, ptr)
            require_offset_range(run, self.ptr_name, ptr, row_count)

    def require_sample_count(self, run: Run, sample_count: int, source_name: str) -> None:
        """Require batch ids below `sample_count`, which the input `source_name` determines."""
        if self.batch is not None:
            expected = f"an id below {sample_count}, the number of samples in {source_name}"
            require_range(run, self.batch_name, self.batch, 0, sample_count - 1, expected)

    def to_offsets(self, run: Run, sample_count: int) -> Array:
        """Return `ptr`, or else compute the offsets of the first `sample_count` samples."""
        if self.ptr is not None:
            return self.ptr
        return compute_offsets(run, self.batch, self.row_count, sample_count)


def pair_batches(run: Run, x: Batching, y: Batching) -> tuple[Array, Array]:
    """Return the int32 offsets [B+1] of corresponding samples in two tensors. Any may be empty."""
    if x.batch is not None and y.batch is not None:
        return compute_compact_offsets(run, x.batch, y.batch)
    sample_count = 1
    for side, other in (x, y), (y, x):
        if other.is_batched and not side.is_batched:
            detail = f"only one side has batches; expected {side.ptr_name} or {side.batch_name} too"
            raise InputError(detail, field=side.ptr_name, code="missing")
        if side.ptr is not None:
            sample_count = len(side.ptr) - 1
            other.require_sample_count(run, sample_count, side.ptr_name)
    if x.ptr is not None and y.ptr is not None:
        check_shape(y.ptr_name, y.ptr, x.ptr.shape, f"like {x.ptr_name}")
    return x.to_offsets(run, sample_count), y.to_offsets(run, sample_count)
