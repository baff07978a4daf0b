from pointserve.core.operator import Example
from pointserve.operators.sparse_conv.declarations import (
    sparse_conv3d,
    sparse_conv3d_grad,
    sparse_conv3d_rulebook,
    sparse_conv_transpose3d,
    sparse_conv_transpose3d_grad,
    sparse_inverse_conv3d,
    sparse_inverse_conv3d_grad,
    sparse_inverse_conv3d_img2col,
    sparse_pool3d,
    sparse_pool3d_grad,
    subm_conv3d,
    subm_conv3d_grad,
)

# Three sites on a line of five cells, convolved with three taps and a stride of 2.
_FINE = [[0, 0, 0, 3], [0, 0, 0, 0], [0, 0, 0, 2]]
_COARSE = [[0, 0, 0, 0], [0, 0, 0, 1]]
_SLOTS = {
    "unique_indices_offset": [5, 7, 9],
    "sorted_idx_to_former_indices": [0, 2, 4, 5, 7, 3, 8, 1, 6],
}
_WEIGHT = [[[[[1]], [[2]], [[3]]]]]
_FINE_OPERANDS = {"features": [[1], [2], [4]], "indices": _FINE, "weight": _WEIGHT}
_STRIDED = {**_FINE_OPERANDS, "spatial_shape": (1, 1, 5), "stride": (1, 1, 2)}
_INVERSE = {
    "features": [[10], [20]],
    "indices": _COARSE,
    "out_indices": _FINE,
    "weight": _WEIGHT,
    "stride": (1, 1, 2),
    "padding": 0,
}
_TRANSPOSED = {
    "features": [[10], [20]],
    "indices": _COARSE,
    "weight": _WEIGHT,
    "spatial_shape": (1, 1, 2),
    "stride": (1, 1, 2),
}
_POOL = {
    "features": [[5], [-2], [5]],
    "indices": _FINE,
    "spatial_shape": (1, 1, 4),
    "kernel_size": (1, 1, 2),
    "stride": (1, 1, 2),
}
_REPEATED = {
    "features": [[1], [2], [4]],
    "indices": [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]],
    "weight": [[[[[1]], [[10]], [[100]]]]],
    "allow_duplicates": True,
}
# Wide enough, and with enough zeros, for the kernels that skip zero features.
_MOSTLY_ZERO = {"features": [[2] + [0] * 63], "indices": [[0] * 3], "weight": [[[[3] * 64] * 64]]}


def _build_gradients(features: list[int], weight: list[int], bias: int) -> dict[str, object]:
    return {
        "grad_features": [[value] for value in features],
        "grad_weight": [[[[[value]] for value in weight]]],
        "grad_bias": [bias],
    }


EXAMPLES = [
    Example(
        sparse_conv3d_rulebook,
        {
            "indices": _FINE,
            "spatial_shape": (1, 1, 5),
            "kernel_size": (1, 1, 3),
            "stride": (1, 1, 2),
        },
        {"out_indices": _COARSE, **_SLOTS},
    ),
    Example(
        sparse_inverse_conv3d_img2col,
        {"features": [[10], [20]], **_SLOTS, "kernel_size": (1, 1, 3)},
        {"img2col": [[0, 20, 0], [10, 0, 0], [20, 0, 10]]},
    ),
    Example(sparse_conv3d, _STRIDED, {"features": [[14], [6]], "indices": _COARSE}),
    Example(
        sparse_conv3d_grad,
        {"grad_out": [[1], [10]], **_STRIDED},
        _build_gradients([20, 1, 13], [42, 10, 4], 11),
    ),
    Example(subm_conv3d, {**_FINE_OPERANDS, "bias": [0.5]}, {"features": [[6.5], [4.5], [11.5]]}),
    Example(
        subm_conv3d_grad,
        {"grad_out": [[1], [0], [10]], **_FINE_OPERANDS},
        _build_gradients([32, 0, 21], [4, 41, 10], 11),
    ),
    Example(sparse_inverse_conv3d, _INVERSE, {"features": [[40], [10], [50]]}),
    Example(
        sparse_inverse_conv3d_grad,
        {"grad_out": [[1], [2], [4]], **_INVERSE},
        _build_gradients([14, 6], [100, 20, 40], 7),
    ),
    Example(
        subm_conv3d,
        {"features": [[1], [2]], "indices": [[0, 0, 0], [0, 0, 1]], "weight": _WEIGHT[0]},
        {"features": [[8], [5]]},
    ),
    Example(subm_conv3d, _MOSTLY_ZERO, {"features": [[6] * 64]}),
    Example(
        subm_conv3d_grad,
        {"grad_out": [[5] * 64], **_MOSTLY_ZERO},
        {
            "grad_features": [[960] * 64],
            "grad_weight": [[[[10] * 64] + [[0] * 64] * 63]],
            "grad_bias": [5] * 64,
        },
    ),
    Example(subm_conv3d, _REPEATED, {"features": [[410], [420], [41]]}),
    Example(
        subm_conv3d_grad,
        {"grad_out": [[1], [2], [5]], **_REPEATED},
        _build_gradients([15, 20, 350], [5, 25, 12], 8),
    ),
    Example(
        sparse_conv_transpose3d,
        _TRANSPOSED,
        {"features": [[10], [20], [50], [40], [60]], "indices": [[0, 0, 0, x] for x in range(5)]},
    ),
    Example(
        sparse_conv_transpose3d_grad,
        {"grad_out": [[1], [0], [2], [0], [4]], **_TRANSPOSED},
        _build_gradients([7, 14], [50, 0, 100], 7),
    ),
    Example(sparse_pool3d, _POOL, {"features": [[-2], [5]], "indices": _COARSE}),
    Example(
        sparse_pool3d,
        {**_POOL, "features": [[5], [-2], [4]], "mode": "avg"},
        {"features": [[-2], [4.5]], "indices": _COARSE},
    ),
    Example(
        sparse_pool3d_grad, {"grad_out": [[1], [10]], **_POOL}, {"grad_features": [[10], [1], [0]]}
    ),
    Example(
        sparse_pool3d_grad,
        {"grad_out": [[1], [10]], **_POOL, "mode": "avg"},
        {"grad_features": [[5], [1], [5]]},
    ),
]
