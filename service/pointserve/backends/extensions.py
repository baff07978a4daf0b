"""The arguments and input forms that a plug-in must opt in to.

A plug-in receives a call that uses one only if it lists the name in `supported_extensions`.
"""

from pointserve.core.operator import Call
from pointserve.core.prepared import get_array

_BATCHING = "ptr_x ptr_y batch_x batch_y"
_GEOMETRY = "stride padding dilation"
# The optional arguments that every plug-in of these operators must handle. The table is frozen, so
# that any new optional argument is an extension.
_BASE_OPTIONS = {
    "ball_query": _BATCHING,
    "boxes_iou_bev": "",
    "cast": "",
    "concat": "x3 x4 axis",
    "dynamic_scatter": "reduce_type return_argmax",
    "dynamic_scatter_grad": "argmax reduce_type",
    "dynamic_voxelize": "batch",
    "furthest_point_sampling": "ptr batch num_points",
    "gather": "",
    "hard_voxelize": "batch max_points max_voxels",
    "knn": _BATCHING,
    "linear": "bias",
    "nms3d": "",
    "points_in_boxes": "",
    "radius": f"{_BATCHING} max_num_neighbors",
    "reduce": "op axis keepdims",
    "reshape": "",
    "roiaware_avgpool3d_grad": "max_pts_per_voxel",
    "roiaware_maxpool3d_grad": "",
    "roiaware_pool3d": "max_pts_per_voxel mode",
    "scatter_add": "out dim dim_size",
    "scatter_max": "dim dim_size",
    "scatter_max_grad": "dim",
    "scatter_mean": "out dim dim_size",
    "scatter_mean_grad": "dim",
    "slice": "start stop step axis",
    "sparse_conv3d": f"bias {_GEOMETRY}",
    "sparse_conv3d_grad": _GEOMETRY,
    "sparse_conv3d_rulebook": _GEOMETRY,
    "sparse_inverse_conv3d": "bias dilation",
    "sparse_inverse_conv3d_grad": "dilation",
    "sparse_inverse_conv3d_img2col": "",
    "subm_conv3d": "bias dilation",
    "subm_conv3d_grad": "dilation",
}


def find_extensions(call: Call) -> list[str]:
    """Return the names of the extensions that `call` uses."""
    name = call.operator.name
    if name not in _BASE_OPTIONS:
        return []
    shapes = {key: get_array(value).shape for key, value in call.inputs.items()}
    kernel_size = call.attrs.get("kernel_size")
    forms = {
        "broadcast_index": "index" in shapes and is_index_broadcast(call),
        "any_dimension": name == "furthest_point_sampling" and shapes["points"][1] != 3,
        "2d_sites": ("conv3d" in name and shapes.get("indices", ())[1:] == (3,))
        or (isinstance(kernel_size, tuple) and len(kernel_size) == 2),
    }
    base_options = _BASE_OPTIONS[name].split()
    options = [option for option in list_used_options(call) if option not in base_options]
    return options + [form for form, is_used in forms.items() if is_used]


def list_used_options(call: Call) -> list[str]:
    """Return the optional inputs that are present, and the attributes that are not the default."""
    operator = call.operator
    return [spec.name for spec in operator.inputs if spec.optional and spec.name in call.inputs] + [
        spec.name
        for spec in operator.attributes
        if not spec.required and call.attrs[spec.name] != spec.default
    ]


def is_index_broadcast(call: Call) -> bool:
    """Return whether a scatter's `index` is neither 1-D nor the shape of the leading axes."""
    index_shape = list(call.inputs["index"].shape)
    source_shape = list(call.inputs["src" if "src" in call.inputs else "grad_out"].shape)
    dim = call.attrs["dim"] % len(source_shape)
    if len(index_shape) == 1:
        return "src" in call.inputs and index_shape != [source_shape[dim]]
    if len(index_shape) <= dim:
        return True
    if "src" not in call.inputs:  # `grad_out` has the groups along `dim`.
        source_shape[dim] = index_shape[dim]
    while len(index_shape) > dim + 1 and index_shape[-1] == 1:
        index_shape.pop()
    return index_shape != source_shape[: len(index_shape)]
