import numpy as np

from pointserve import ops
from tests.operators.workloads.arrays import create_cube_sites, ones

OUTPUT_CHANNELS = {4: 16, 16: 32, 33: 5}


def generate_calls(scene):
    (sites, shape), c_in = scene.sites, scene.channels
    c_out = OUTPUT_CHANNELS.get(c_in, c_in)
    kernel, geometry = (3, 3, 3), {"stride": 2, "padding": 1}
    if c_in % 2:
        kernel, geometry = (3, 1, 3), {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": 2}
    weight = scene.draw_values(*kernel, c_in, c_out) / 16
    yield from generate_layer_calls(scene, sites, shape, weight, geometry)
    # The bird's-eye view of the sites is 2-D, and repeats them.
    geometry = {"stride": 2, "padding": 1, "allow_duplicates": True}
    yield from generate_layer_calls(scene, sites[:, [0, 2, 3]], shape[1:], weight[0], geometry)


def generate_layer_calls(scene, sites, spatial_shape, weight, geometry):
    """Yield a call of every operator. `geometry` has the attributes of an inverse convolution."""
    *kernel, c_in, c_out = weight.shape
    fine_grid = {"spatial_shape": spatial_shape, **geometry}
    windows = {"indices": sites, "kernel_size": kernel, **fine_grid}
    yield "sparse_conv3d_rulebook", windows
    slots = dict(ops.sparse_conv3d_rulebook(**windows, backend="numpy").outputs)
    coarse = slots.pop("out_indices")
    features = scene.draw_values(len(coarse), c_in)
    yield "sparse_inverse_conv3d_img2col", {"features": features, **slots, "kernel_size": kernel}

    for mode in "max", "avg":
        pool = {"features": scene.draw_values(len(sites), c_in), **windows, "mode": mode}
        yield "sparse_pool3d", pool
        yield "sparse_pool3d_grad", {"grad_out": features, **pool}

    # A transposed convolution multiplies the number of sites, so it gets a subset.
    subset = coarse[: len(coarse) // 4 + 1]
    subset_shape = (subset[:, 1:].max(axis=0, initial=0) + 1).tolist()
    subset_grid = {"spatial_shape": subset_shape, **geometry, "output_padding": 1}
    subset_features = scene.draw_values(len(subset), c_in)
    expanded = ops.sparse_conv_transpose3d(subset_features, subset, weight, **subset_grid).indices
    duplicates = {"allow_duplicates": geometry.get("allow_duplicates", False)}
    for name, inputs, outputs, attributes in [
        ("sparse_conv3d", sites, coarse, fine_grid),
        ("subm_conv3d", sites, sites, duplicates),
        ("sparse_inverse_conv3d", coarse, sites, {"out_indices": sites, **geometry}),
        ("sparse_conv_transpose3d", subset, expanded, subset_grid),
    ]:
        features = scene.draw_values(len(inputs), c_in)
        layer = {"features": features, "indices": inputs, "weight": weight, **attributes}
        yield name, {**layer, "bias": scene.draw_values(c_out)}
        yield f"{name}_grad", {"grad_out": scene.draw_values(len(outputs), c_out), **layer}


def create_wide_layer(**attributes):
    sites, weight = create_cube_sites(30), ones(1, 1, 1, 1, 50_000)
    return {"features": ones(len(sites), 1), "indices": sites, "weight": weight, **attributes}


def create_deep_layer(**attributes):
    sites, weight = create_cube_sites(20), ones(7, 7, 7, 128, 128)
    return {"features": ones(len(sites), 128), "indices": sites, "weight": weight, **attributes}


def create_large_windows(**attributes):
    geometry = {"spatial_shape": 2000, "kernel_size": 20, "stride": 1, "padding": 19}
    return {"indices": create_cube_sites(10, 100), **geometry, **attributes}


OVERSIZED_CALLS = [
    (
        "sparse_conv3d_rulebook",
        lambda: {"indices": [[0, 999, 999, 999]], "spatial_shape": 2000, "kernel_size": 1000},
    ),
    ("sparse_conv3d_rulebook", create_large_windows),
    ("sparse_pool3d", lambda: create_large_windows(features=ones(1000, 1))),
    (
        "sparse_inverse_conv3d_img2col",
        lambda: {
            "features": ones(1, 10**5),
            "unique_indices_offset": [0, 10**5],
            "sorted_idx_to_former_indices": np.arange(10**5),
            "kernel_size": 1,
        },
    ),
    ("sparse_conv3d", lambda: create_wide_layer(spatial_shape=30)),
    ("sparse_conv_transpose3d", lambda: create_wide_layer(spatial_shape=30)),
    ("subm_conv3d", create_wide_layer),
    (
        "sparse_inverse_conv3d",
        lambda: create_wide_layer(out_indices=create_cube_sites(30), stride=1, padding=0),
    ),
]
LONG_CALLS = [
    ("subm_conv3d", create_deep_layer),
    ("subm_conv3d_grad", lambda: create_deep_layer(grad_out=ones(8000, 128))),
    (
        "subm_conv3d_grad",
        lambda: create_deep_layer(grad_out=ones(8000, 128), outputs=["grad_weight"]),
    ),
    ("sparse_conv3d", lambda: create_deep_layer(spatial_shape=20, padding=3)),
    ("sparse_conv_transpose3d", lambda: create_deep_layer(spatial_shape=20, padding=3)),
]
