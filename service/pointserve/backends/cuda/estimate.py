"""The cost model with which `auto` chooses between a GPU and the CPU.

It reads only shapes, so equal requests get the same backend, and with it the same bits.
"""

from pointserve.core.arrays import DeviceArray, as_array
from pointserve.core.operator import Request
from pointserve.core.prepared import PreparedIndex

# Orders of magnitude of one CPU thread's time per input element, by family.
_CPU_NS_PER_ELEMENT = {
    "boxes": 5,
    "glue": 0.3,
    "heatmap": 50,
    "neighbors": 50,
    "roi_pool": 2,
    "scatter": 1,
    "sparse_conv": 3,
    "voxels": 3,
    "weighted_gather": 3,
}
# Per input row and weight. About a quarter of a convolution's taps are occupied.
_CPU_NS_PER_PRODUCT = 0.01
# n threads are n ** 0.7 times as fast as one.
_THREAD_SCALING_EXPONENT = 0.7
_GPU_SPEEDUP_OVER_ONE_THREAD = 40
_GPU_CALL_OVERHEAD_NS = 800_000
# Includes the copy to pinned memory, and the download of outputs of about the same size.
_TRANSFER_NS_PER_BYTE = 0.2


def explain_cpu_preference(request: Request, thread_count: int) -> str | None:
    """Return why the CPU is expected to finish `request` first, or None if the GPU is."""
    operator = request.operator
    arrays = {
        name: value.array if isinstance(value, PreparedIndex) else as_array(name, value)
        for name, value in request.inputs.items()
    }
    family = operator.family.rpartition(".")[2]
    work_ns = sum(array.size for array in arrays.values()) * _CPU_NS_PER_ELEMENT.get(family, 1)
    rows = arrays.get("features", arrays.get("x"))
    if "weight" in arrays and rows is not None and rows.ndim:
        work_ns += len(rows) * arrays["weight"].size * _CPU_NS_PER_PRODUCT
    cpu_ns = work_ns / thread_count**_THREAD_SCALING_EXPONENT
    gpu_ns = work_ns / _GPU_SPEEDUP_OVER_ONE_THREAD + _GPU_CALL_OVERHEAD_NS
    for array in arrays.values():
        if isinstance(array, DeviceArray):
            cpu_ns += array.nbytes * _TRANSFER_NS_PER_BYTE
        else:
            gpu_ns += array.nbytes * _TRANSFER_NS_PER_BYTE
    if gpu_ns < cpu_ns:
        return None
    return (
        f"its estimated time is {gpu_ns / 1e6:.2f} ms with transfers, "
        f"and the CPU's is {cpu_ns / 1e6:.2f} ms"
    )
