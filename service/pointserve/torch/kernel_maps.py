"""Passes kernel maps between the sparse operators of a traced graph, as tensors.

A map connects fine sites to coarse ones, as a strided convolution does. Its tensors are the table,
the `SortedSites` of the fine sites, those of the coarse sites unless they are the same, and the
indices of the output sites if the call computes them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pointserve import ops
from pointserve.backends.cuda import CudaBackend
from pointserve.core.device import HOST
from pointserve.core.operator import Operator
from pointserve.core.primitive import NUMBA_KERNELS, NUMPY_KERNELS
from pointserve.core.run import Run
from pointserve.core.tensors import TensorBinder
from pointserve.operators.sparse_conv.declarations import sparse_inverse_conv3d
from pointserve.operators.sparse_conv.geometry import Geometry, expand_attribute
from pointserve.operators.sparse_conv.primitives import SortedSites
from pointserve.operators.sparse_conv.sites import Sites
from pointserve.torch.placement import find_gpu, use_gpu
from pointserve.torch.registry import define_operator, remove_aliases
from pointserve.torch.tensors import to_array, to_tensor


class _Connection(NamedTuple):
    """The inputs that a call's kernel map connects. `coarse` is None if the call computes them."""

    fine: str
    coarse: str | None
    geometry: Geometry
    out_shape: tuple[int, ...] = ()


@dataclass
class SharedKernelMap:
    """The caller sets `output_sites` to the indices that its call returned."""

    tensors: Sequence[Tensor]
    output_sites: Tensor | None = None


# The maps of each graph that is being traced, by its tracer. Each entry also holds the tensors of
# its key, so that their ids are not reused.
_GRAPH_CACHES: WeakKeyDictionary[object, dict[object, tuple[Sequence[Tensor], object]]]
_GRAPH_CACHES = WeakKeyDictionary()


def uses_kernel_map(operator: Operator) -> bool:
    """Return whether `operator` is a convolution or pooling, other than a transposed one."""
    takes_sites = any(spec.prepared is Sites for spec in operator.inputs)
    return (
        takes_sites
        and bool(operator.backwards)
        and "output_padding" not in operator.attribute_names
    )


@contextmanager
def get_shared_kernel_map(
    inputs: Mapping[str, Any], attrs: Mapping[str, Any], backend: str
) -> Iterator[SharedKernelMap]:
    """Yield the call's kernel map, which is built once per graph. It is empty outside a trace."""
    # Imported here because it loads SymPy.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    # The maps of repeated sites have a data-dependent structure, so each call builds its own.
    if (proxy_mode := get_proxy_mode()) is None or attrs.get("allow_duplicates"):
        yield SharedKernelMap(())
        return
    cache = _GRAPH_CACHES.setdefault(proxy_mode.tracer, {})
    connection = _describe_connection(inputs, attrs)
    fine = inputs[connection.fine]
    coarse = inputs[connection.coarse] if connection.coarse else None
    key = _build_cache_key(connection.geometry, fine, coarse), connection.out_shape
    if key not in cache:
        geometry = [size for triple in connection.geometry for size in triple]
        other = None if connection.coarse == connection.fine else coarse
        tensors = _build_operator(fine, other, geometry, list(connection.out_shape), backend)
        cache[key] = tensors, (fine, coarse)
    shared = SharedKernelMap(cache[key][0])
    yield shared
    if (coarse := shared.output_sites) is not None:
        # For the inverse convolution, which takes these sites as an input.
        key = _build_cache_key(connection.geometry, fine, coarse), ()
        cache[key] = shared.tensors[:-1], (fine, coarse)


@contextmanager
def restore_sites(
    inputs: Mapping[str, Any], attrs: Mapping[str, Any], kernel_map: Sequence[Tensor]
) -> Iterator[Mapping[str, Any]]:
    """Yield `inputs` with their sites replaced by prepared ones that cache `kernel_map`."""
    if not kernel_map:
        yield inputs
        return
    connection = _describe_connection(inputs, attrs)
    table, *arrays = (to_array("kernel_map", tensor.contiguous()) for tensor in kernel_map)

    def restore(name: str, sorted_sites: SortedSites) -> Sites:
        return Sites.from_sorted(to_array(name, inputs[name].int().contiguous()), sorted_sites)

    fine = coarse = restore(connection.fine, SortedSites(*arrays[:3]))
    restored = {connection.fine: fine}
    if connection.coarse is None:
        coarse = Sites.from_sorted(arrays[6], SortedSites(*arrays[3:6]), connection.out_shape)
    elif connection.coarse != connection.fine:
        coarse = restored[connection.coarse] = restore(connection.coarse, SortedSites(*arrays[3:6]))
    for sites in restored.values():
        sites.mark_distinct()  # `_build_kernel_map` has checked them.
    fine.set_kernel_map(connection.geometry, coarse, table, connection.out_shape)
    yield {**inputs, **restored}  # This frame keeps `coarse` alive, and with it the map.


def _describe_connection(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> _Connection:
    axis_count = int(inputs["indices"].shape[1]) - 1
    sizes = attrs.get("kernel_size") or tuple(map(int, inputs["weight"].shape[:-2]))
    kernel_size = expand_attribute("kernel_size", sizes, axis_count)
    dilation = expand_attribute("dilation", attrs["dilation"], axis_count)
    centered = tuple(k // 2 * d for k, d in zip(kernel_size, dilation, strict=True))
    stride, padding = attrs.get("stride", 1), attrs.get("padding", centered)
    geometry = Geometry.from_attributes(kernel_size, stride, padding, dilation, axis_count)
    if "out_indices" in inputs:
        return _Connection("out_indices", "indices", geometry)
    if "spatial_shape" not in attrs:
        return _Connection("indices", "indices", geometry)
    spatial_shape = expand_attribute("spatial_shape", attrs["spatial_shape"], axis_count)
    return _Connection("indices", None, geometry, geometry.compute_output_shape(spatial_shape))


def _build_cache_key(geometry: Geometry, *sites: Tensor | None) -> object:
    # The version changes when the graph modifies the indices in place.
    present = [tensor for tensor in sites if tensor is not None]
    return geometry, *((id(t), 0 if t.is_inference() else t._version) for t in present)


@contextmanager
def _start_run(backend: str, tensors: Mapping[str, Tensor]) -> Iterator[Run]:
    """Yield a run whose kernels are on the device of `tensors`."""
    run = ops.engine.start_run()
    gpu = find_gpu(tensors)
    with use_gpu(run, gpu, backend) if gpu else nullcontext():
        if gpu:
            from pointserve.kernels.triton.device import DEVICE

            run.select_device(DEVICE, CudaBackend.kernels)
        else:
            run.select_device(HOST, NUMPY_KERNELS if backend == "numpy" else NUMBA_KERNELS)
        yield run


def _build_kernel_map(
    fine: Tensor, coarse: Tensor | None, sizes: list[int], out_shape: list[int], backend: str
) -> list[Tensor]:
    """Build the map from `fine` to `coarse`, else to its outputs in `out_shape`, else to itself."""
    geometry = Geometry(*zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True))
    tensors = {"indices": fine} if coarse is None else {"out_indices": fine, "indices": coarse}
    arrays = {name: to_array(name, tensor) for name, tensor in tensors.items()}
    with _start_run(backend, tensors) as run:
        prepared, _ = TensorBinder(sparse_inverse_conv3d.inputs).bind(run, arrays)
        sites = [prepared[name] for name in tensors]
        for name in tensors:
            prepared[name].require_distinct(run, name)
        if out_shape:
            sites.append(sites[0].get_outputs(run, geometry, tuple(out_shape)))
        results = [sites[0].get_kernel_map(run, geometry, sites[-1]).table]
        results += [
            array for each in sites for array in (each.columns, each.order, each.repeat_count)
        ]
        results += [sites[-1].array] if out_shape else []
        run.check_deferred_constraints()
    return remove_aliases(map(to_tensor, results), tensors.values())


def _build_fake_kernel_map(
    fine: Tensor, coarse: Tensor | None, sizes: list[int], out_shape: list[int], backend: str
) -> list[Tensor]:
    row_counts: list[Any] = [tensor.shape[0] for tensor in (fine, coarse) if tensor is not None]
    row_counts += [torch.library.get_ctx().new_dynamic_size()] if out_shape else []
    shapes = [[sizes[0] * sizes[1] * sizes[2], row_counts[-1]]]
    shapes += [shape for count in row_counts for shape in ([4, count], [count], [])]
    shapes += [[row_counts[-1], fine.shape[1]]] if out_shape else []
    return [fine.new_empty(shape, dtype=torch.int32) for shape in shapes]


_build_operator = define_operator(
    "build_kernel_map",
    "(Tensor fine, Tensor? coarse, int[] geometry, int[] out_shape, str backend) -> Tensor[]",
    _build_kernel_map,
    _build_fake_kernel_map,
)
