"""The run: the context through which plans and kernels allocate, transfer and schedule work."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pointserve.core.arrays import Array, DeviceArray
from pointserve.core.buffer_pool import MIN_POOLED_BYTES, BufferPool
from pointserve.core.device import HOST, Device, DeviceTimer, ShapeLike, get_device
from pointserve.core.errors import DeadlineError, annotate_step_errors
from pointserve.core.memory import MIB, MemoryBudget
from pointserve.core.openmp_team import find_openmp_team
from pointserve.core.primitive import NUMPY_KERNELS, KernelTable
from pointserve.core.results import CoreShare, Stage, Tiling
from pointserve.core.thread_pool import ThreadPool
from pointserve.core.tiling import ceil_div, choose_tile_size, run_stage

# What a plan returns for an output that `Run.is_requested` says the caller does not need.
NOT_REQUESTED: Any = None
# Larger arrays of zeros are often sparse, and new pages that stay untouched cost nothing.
_MAX_POOLED_FILL_BYTES = 32 * MIB
# The input per additional thread, from which a call probably has a stage of several tiles.
MIN_PARALLEL_BYTES = 256 << 10


class _DeferredConstraint(NamedTuple):
    flag: Array
    check_on_host: Callable[..., object]
    arguments: Sequence[Any]
    step_name: str | None


class _StageRecorder:
    """The context of `Run.one_tile`. As a generator, it would take three times as long."""

    def __init__(self, run: "Run", name: str, task_count: int) -> None:
        self._run, self._name, self._task_count = run, name, task_count

    def __enter__(self) -> None:
        self._start_time = perf_counter()

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            busy_ms = (perf_counter() - self._start_time) * 1e3
            self._run.record_stage(self._name, self._task_count, busy_ms)


class Run:
    """The state of one request: its device and kernels, memory budget, deadline and stages."""

    # What the kernels of a device other than the host keep between calls.
    device_state: Any = None
    timer: DeviceTimer | None = None
    # Whether the caller passed tensors, and so runs torch's operators on this thread.
    is_torch_call = False

    def __init__(
        self,
        pool: ThreadPool,
        memory: MemoryBudget,
        timeout: float | None = None,
        buffer_pool: BufferPool | None = None,
    ) -> None:
        self.pool = pool
        self.thread_count = pool.get_thread_count()
        self.memory = memory
        self.device: Device = HOST
        self.kernels: KernelTable = NUMPY_KERNELS
        # The kernel set of the primitive that is running, which each stage records.
        self.kernel_set: str | None = None
        # Whether to skip constraints, because the inputs are outputs of a checked call.
        self.trusted = False
        self.step_name: str | None = None
        self.requested_outputs: Sequence[str] | None = None
        # Inputs that may be overwritten: a pipeline's intermediates, at their last use.
        self.donated_buffers: Sequence[Array] = ()
        self._buffer_pool = buffer_pool
        self._timeout = timeout
        self._deadline = math.inf if timeout is None else perf_counter() + timeout
        self._cancelled = False
        self._stages: list[Stage] = []
        self._deferred_constraints: list[_DeferredConstraint] = []
        self._success_callbacks: list[Callable[[], None]] = []
        # By the source's id. The source is kept so that its id is not reused.
        self._uploads: dict[tuple[int, Device], tuple[Array, Array]] = {}

    def is_requested(self, output: str) -> bool:
        return self.requested_outputs is None or output in self.requested_outputs

    def cancel(self) -> None:
        """Stop the work at its next checkpoint. Any thread may call this."""
        self._cancelled = True

    def checkpoint(self) -> None:
        """Raise DeadlineError if the run was cancelled or its deadline has passed."""
        if self._cancelled:
            raise DeadlineError("the call was cancelled", code="cancelled")
        if self._timeout is not None and perf_counter() > self._deadline:
            raise DeadlineError(f"the call did not finish within {self._timeout:g} s")

    def discard_attempt(self, memory_used: int = 0) -> None:
        """Drop the stages of an abandoned attempt, and reset the memory in use."""
        self.memory.set_used(memory_used)
        self._stages = []

    # Allocation

    def reserve(self, shape: ShapeLike, dtype: DTypeLike, copies: int = 1) -> int:
        """Charge the budget for arrays that a library is about to allocate. Return the size."""
        memory = self.memory
        size = memory.check_allocation(shape, dtype, copies)
        memory.set_used(memory.used + size)
        return size

    def check_allocation(self, shape: ShapeLike, dtype: DTypeLike, copies: int = 1) -> int:
        """Raise LimitError if these arrays would exceed the budget, without charging it."""
        return self.memory.check_allocation(shape, dtype, copies)

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> Array:
        size = self.reserve(shape, dtype)
        if (
            size >= MIN_POOLED_BYTES
            and (array := self._take_pooled(shape, dtype, size)) is not None
        ):
            return array
        return self.device.allocate(shape, dtype)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike) -> Array:
        return self.full(shape, 0, dtype)

    def full(self, shape: ShapeLike, value: float, dtype: DTypeLike) -> Array:
        size = self.reserve(shape, dtype)
        is_poolable = MIN_POOLED_BYTES <= size <= _MAX_POOLED_FILL_BYTES
        if is_poolable and (array := self._take_pooled(shape, dtype, size)) is not None:
            array.fill(value)
            return array
        return self.device.allocate_filled(shape, value, dtype)

    def _take_pooled(self, shape: ShapeLike, dtype: DTypeLike, size: int) -> Array | None:
        is_empty = isinstance(shape, (tuple, list)) and 0 in shape
        if self._buffer_pool and self.device is HOST and not is_empty:
            return np.ndarray(shape, dtype, self._buffer_pool.allocate(size))
        return None

    def reuse_or_allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return a donated buffer for an element-wise result, or else a new array."""
        for array in self.donated_buffers:
            if array.shape == shape and array.dtype == dtype and get_device(array) is self.device:
                return array
        return self.empty(shape, dtype)

    # Transfers

    def to_device(self, array: Array) -> Array:
        """Return `array` on this run's device. An array is uploaded once per run."""
        if get_device(array) is self.device:
            return array
        if self.device is HOST:
            return self.to_host(array)
        key = id(array), self.device
        if key not in self._uploads:
            self.reserve(array.shape, array.dtype)
            host_array = self.to_host(array)
            with self._time_transfer():
                self._uploads[key] = array, self.device.upload(host_array)
        return self._uploads[key][1]

    def to_host(self, array: Array) -> Array:
        """Return `array` on the host, after checking the deferred constraints."""
        if (device := get_device(array)) is HOST:
            return array
        self.check_deferred_constraints()
        self.reserve(array.shape, array.dtype)
        with self._time_transfer():
            return device.download(array)

    def _time_transfer(self) -> AbstractContextManager[None]:
        return self.timer.time_transfer() if self.timer else nullcontext()

    def read_sizes(self, *scalars: Array) -> list[int]:
        """Read data-dependent sizes and the deferred constraints' flags, in one transfer."""
        if self.device is HOST and not self._deferred_constraints:
            return HOST.read_scalars(scalars)
        deferred, self._deferred_constraints = self._deferred_constraints, []
        callbacks, self._success_callbacks = self._success_callbacks, []
        values = self.device.read_scalars([*scalars, *(item.flag for item in deferred)])
        for constraint, is_violated in zip(deferred, values[len(scalars) :], strict=True):
            if is_violated:
                self._raise_violation(constraint)
        for callback in callbacks:
            callback()
        return values[: len(scalars)]

    def defer_constraint(
        self, flag: Array, check_on_host: Callable[..., object], arguments: Sequence[Any]
    ) -> None:
        """Call `check_on_host(run, *arguments)` later, if `flag` is nonzero by then."""
        deferred = _DeferredConstraint(flag, check_on_host, arguments, self.step_name)
        self._deferred_constraints.append(deferred)

    def call_after_constraints(self, callback: Callable[[], None]) -> None:
        """Call `callback` once every constraint so far is known to hold, and otherwise never."""
        if self.trusted:
            return
        if self._deferred_constraints:
            self._success_callbacks.append(callback)
        else:
            callback()

    def check_deferred_constraints(self) -> None:
        if self._deferred_constraints:
            self.read_sizes()

    def discard_deferred_constraints(self) -> None:
        """Drop the current step's deferred constraints, before another backend checks them."""
        deferred, self._success_callbacks = self._deferred_constraints, []
        self._deferred_constraints = [item for item in deferred if item.step_name != self.step_name]

    def select_device(self, device: Device, kernels: KernelTable) -> None:
        if device is not self.device:
            self.check_deferred_constraints()
        self.device, self.kernels = device, kernels

    def _raise_violation(self, constraint: _DeferredConstraint) -> None:
        arguments = [
            self.to_host(value) if isinstance(value, DeviceArray) else value  # type: ignore[arg-type]
            for value in constraint.arguments
        ]
        self.select_device(HOST, NUMPY_KERNELS)
        with annotate_step_errors(constraint.step_name):
            constraint.check_on_host(self, *arguments)
        raise AssertionError("a device flagged a constraint that holds on the host")

    # Stages

    def tiles[T](
        self,
        name: str,
        tasks: int,
        size: int,
        work: Callable[..., T],
        *args: Any,
        serial: bool = False,
    ) -> list[T]:
        """Call `work(start, stop, *args)` on each tile of `range(tasks)`, and return the results.

        Tiles run concurrently, so they must write to disjoint memory. With `serial`, they run in
        order on this thread.
        """
        if 0 < tasks <= size:
            self.checkpoint()
            start_time = perf_counter()
            result = work(0, tasks, *args)
            self.record_stage(name, tasks, (perf_counter() - start_time) * 1e3)
            return [result]

        stage = Stage(name, tasks, min(size, tasks), ceil_div(tasks, size), [], self.kernel_set)
        self._stages.append(stage)
        thread_count = 1 if serial else min(stage.tiles, self.thread_count) or 1
        executor = None
        if thread_count > 1:
            executor = find_openmp_team(self.thread_count, self.is_torch_call) or self.pool
        return run_stage(stage, work, args, self.checkpoint, executor, thread_count)

    def wake_workers(self, input_bytes: int) -> None:
        """Wake the threads that an input of this size will probably use, ahead of its stages."""
        count = min(input_bytes // MIN_PARALLEL_BYTES, self.thread_count - 1)
        if count and not find_openmp_team(self.thread_count, self.is_torch_call):
            self.pool.wake_workers(count)

    def distribute_tasks[T](
        self, name: str, task_count: int, ns_per_task: float, work: Callable[..., T], *args: Any
    ) -> list[T]:
        """Call `tiles` with the size that `choose_tile_size` gives."""
        return self.tiles(name, task_count, choose_tile_size(task_count, ns_per_task), work, *args)

    def one_tile(self, name: str, tasks: int) -> AbstractContextManager[None]:
        """Record the body of the `with` block as a stage of one tile."""
        self.checkpoint()
        return _StageRecorder(self, name, tasks)

    def record_stage(self, name: str, task_count: int, busy_ms: float) -> None:
        """Record a completed stage of one tile."""
        shares = [CoreShare(task_count, busy_ms)] if task_count else []
        self._stages.append(
            Stage(name, task_count, task_count, len(shares), shares, self.kernel_set)
        )

    def add_stage(self, stage: Stage) -> None:
        self._stages.append(stage)

    def collect_tiling(self) -> Tiling:
        """Return the stages that ran since the last call of this method."""
        stages, self._stages = self._stages, []
        core_count = 1
        for stage in stages:
            if len(stage.per_core) > core_count:
                core_count = len(stage.per_core)
        return Tiling(core_count, stages)
