import numpy as np

from tests.operators.workloads.arrays import draw_uniform, ones, zeros

MAP_SHAPES = np.array([[30, 40], [15, 20], [7, 9]])
MAP_STARTS, ROW_COUNT = np.array([0, 1200, 1500]), 1563


def create_deformable_arguments(locations, draw_values, group_size):
    """Yield each operator's arguments and output shape, for `locations` [B,Q,2,3,P,2]."""
    batch_size, query_count, _, _, point_count, _ = locations.shape
    value = draw_values(batch_size, ROW_COUNT, 2, group_size)
    out_shape = batch_size, query_count, 2 * group_size
    yield (
        "multi_scale_deformable_attn",
        out_shape,
        {
            "value": value,
            "spatial_shapes": MAP_SHAPES,
            "level_start_index": MAP_STARTS,
            "sampling_locations": locations,
            "attention_weights": draw_values(*locations.shape[:-1]),
        },
    )
    yield (
        "deformable_aggregation",
        out_shape,
        {
            "feat": value.reshape(batch_size, ROW_COUNT, -1),
            "spatial_shapes": np.stack([MAP_SHAPES, MAP_SHAPES[::-1]]),
            "scale_start_index": np.stack([MAP_STARTS, MAP_STARTS[::-1]]),
            "sampling_locations": locations[:, :, :, 0].swapaxes(2, 3).copy(),
            "weights": draw_values(batch_size, query_count, point_count, 2, 3, 2),
        },
    )


def generate_family_calls(locations, cells, draw_values, channel_count):
    """Yield every operator's calls. `cells` has one cell index per term."""
    feat, cell_count = draw_values(len(cells) // 16, channel_count), int(cells.max()) + 1
    ranks = np.random.default_rng(0).permutation(len(cells))
    pooling = {
        "feat": feat,
        "depth": draw_values(len(cells)),
        "ranks_depth": ranks,
        "ranks_feat": ranks % len(feat),
        "num_cells": cell_count,
    }
    indices = cells[: len(cells) // 3 * 3].reshape(-1, 3)
    interpolation = {
        "features": draw_values(cell_count, channel_count),
        "indices": indices,
        "weights": draw_values(*indices.shape),
    }
    for name, out_shape, arguments in [
        *create_deformable_arguments(locations, draw_values, channel_count),
        ("bev_pool", (cell_count, channel_count), {**pooling, "ranks_bev": cells}),
        ("bev_pool", (cell_count, channel_count), {**pooling, "ranks_bev": np.sort(cells)}),
        ("three_interpolate", (len(indices), channel_count), interpolation),
    ]:
        yield name, arguments
        yield f"{name}_grad", {"grad_out": draw_values(*out_shape), **arguments}


def generate_calls(scene):
    locations = scene.rng.uniform(-0.1, 1.1, (2, 40, 2, 3, 7, 2)).astype(scene.dtype)
    cells = scene.pillars.point_to_voxel[:20_000]
    return generate_family_calls(locations, cells, scene.draw_values, scene.channels)


def create_attention(query_count, point_count, channel_count):
    return {
        "value": ones(1, 4, 1, channel_count),
        "spatial_shapes": [[2, 2]],
        "level_start_index": [0],
        "sampling_locations": draw_uniform(1, query_count, 1, 1, point_count, 2),
        "attention_weights": ones(1, query_count, 1, 1, point_count),
    }


def create_pooling(term_count, channel_count, cell_count):
    ranks = {"ranks_bev": zeros(term_count), "ranks_feat": zeros(term_count)}
    return {"feat": ones(1, channel_count), **ranks, "num_cells": cell_count}


OVERSIZED_CALLS = [
    ("multi_scale_deformable_attn", lambda: create_attention(10**5, 1, 10**5)),
    ("bev_pool", lambda: create_pooling(1, 4, 10**9)),
    (
        "three_interpolate",
        lambda: {"features": ones(1, 10**5), "indices": zeros(10**5, 1), "weights": ones(10**5, 1)},
    ),
]
LONG_CALLS = [
    ("multi_scale_deformable_attn", lambda: create_attention(1, 10**6, 10**5)),
    (
        "multi_scale_deformable_attn_grad",
        lambda: {"grad_out": ones(1, 1, 10**5), **create_attention(1, 10**6, 10**5)},
    ),
    ("bev_pool", lambda: create_pooling(10**6, 10**5, 1)),
]
