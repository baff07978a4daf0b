"""The NumPy specifications of sparse convolution."""

from pointserve.operators.sparse_conv.primitives.kernel_maps import (
    KernelMap,
    build_kernel_map,
    create_identity_map,
    expand_submanifold_map,
    transpose_table,
)
from pointserve.operators.sparse_conv.primitives.outputs import (
    Pairs,
    compute_output_coordinates,
    compute_tap_offsets,
    list_pairs,
)
from pointserve.operators.sparse_conv.primitives.products import (
    compute_bias_gradient,
    compute_weight_gradient,
    convolve,
)
from pointserve.operators.sparse_conv.primitives.slots import (
    list_slots,
    require_distinct_slots,
    scatter_to_slots,
)
from pointserve.operators.sparse_conv.primitives.sorting import (
    SortedSites,
    require_distinct_sites,
    require_sites_in_grid,
    sort_sites,
)

__all__ = [
    "KernelMap",
    "Pairs",
    "SortedSites",
    "build_kernel_map",
    "compute_bias_gradient",
    "compute_output_coordinates",
    "compute_tap_offsets",
    "compute_weight_gradient",
    "convolve",
    "create_identity_map",
    "expand_submanifold_map",
    "list_pairs",
    "list_slots",
    "require_distinct_sites",
    "require_distinct_slots",
    "require_sites_in_grid",
    "scatter_to_slots",
    "sort_sites",
    "transpose_table",
]
