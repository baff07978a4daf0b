import numpy as np

from tests.operators.draw import INT32_MAX
from tests.operators.workloads.arrays import ones, zeros


def generate_calls(scene):
    index, argmax = scene.pillars.point_to_voxel, scene.pillars.argmax
    grad = scene.draw_values(*argmax.shape)
    for reduce_type in "sum", "mean", "max":
        cloud = {"feats": scene.features, "coors": scene.coors, "reduce_type": reduce_type}
        yield "dynamic_scatter", {**cloud, "return_argmax": True}
        voxels = {"grad_voxel_feats": grad, "point_to_voxel": index, "argmax": argmax}
        yield "dynamic_scatter_grad", {**voxels, "reduce_type": reduce_type}
    sparse = scene.coors * 1000 + scene.rng.integers(2, size=scene.coors.shape)
    yield "dynamic_scatter", {"feats": scene.features, "coors": sparse}

    by_row = {"src": scene.features, "index": index}
    by_element = {
        "src": scene.features[:, :3].T,
        "index": np.tile(index, (min(scene.channels, 3), 1)),
    }
    for name in "scatter_mean", "scatter_add", "scatter_max", "scatter_min", "scatter_softmax":
        yield name, by_row
        yield name, {**by_element, "dim": 1}
    for name in "scatter_mean", "scatter_max":
        yield name, {**by_row, "out": grad}
        yield name, {"src": scene.features, "index": np.where(index < 0, -1, index % 7)}
    yield "scatter_add_grad", {"grad_out": grad, "index": index}
    yield "scatter_out_grad", {"grad_out": grad, "count": scene.pillars.count}
    yield "scatter_out_grad", {"grad_out": grad, "argmax": argmax}
    softmax = scene.draw_values(*scene.features.shape)
    yield "scatter_softmax_grad", {"grad_out": softmax[::-1], "out": softmax, "index": index}
    yield "scatter_mean_grad", {"grad_out": grad, "index": index, "count": scene.pillars.count}
    yield (
        "scatter_mean_grad",
        {"grad_out": grad[:, 0], "index": index, "count": scene.pillars.count},
    )
    yield "scatter_max_grad", {"grad_out": grad, "argmax": argmax, "size": len(index)}
    transposed = {"grad_out": grad.T, "dim": 1}
    yield "scatter_mean_grad", {**transposed, "index": index, "count": scene.pillars.count}
    yield "scatter_max_grad", {**transposed, "argmax": argmax.T, "size": len(index)}
    yield "scatter_max_grad", {"grad_out": grad, "argmax": argmax // 9, "size": len(index)}

    segments = {"src": scene.features, "ptr": np.append(0, scene.pillars.count.cumsum())}
    for reduce in "mean", "min":
        yield "segment_csr", {**segments, "reduce": reduce}
        yield "segment_csr_grad", {"grad_out": grad, **segments, "reduce": reduce}
    for coors in scene.coors, scene.coors[:, -2:], sparse:
        yield "unique_voxel", {"coors": coors}


OVERSIZED_CALLS = [
    *[
        (name, lambda: {"src": ones(1, 4), "index": [INT32_MAX - 1]})
        for name in ("scatter_mean", "scatter_add", "scatter_max", "scatter_min", "scatter_softmax")
    ],
    ("scatter_mean", lambda: {"src": ones(1, 0), "index": [0], "dim_size": INT32_MAX}),
    (
        "scatter_mean_grad",
        lambda: {"grad_out": ones(1, 10**5), "index": zeros(10**5), "count": [1]},
    ),
    ("scatter_add_grad", lambda: {"grad_out": ones(1, 10**5), "index": zeros(10**5)}),
    ("segment_csr", lambda: {"src": ones(1, 10**5), "ptr": zeros(10**5)}),
    ("scatter_max_grad", lambda: {"grad_out": ones(1, 4), "argmax": zeros(1, 4), "size": 10**9}),
    (
        "dynamic_scatter_grad",
        lambda: {
            "grad_voxel_feats": ones(1, 10**5),
            "point_to_voxel": zeros(10**5),
            "reduce_type": "sum",
        },
    ),
]
LONG_CALLS = []
