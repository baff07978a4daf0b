from pointserve import ops
from tests.operators.workloads.arrays import create_equal_boxes, ones, zeros
from tests.operators.workloads.boxes import create_long_search


def generate_calls(scene):
    cloud = {"rois": scene.draw_boxes(max(6, 160 // scene.channels)), "pts": scene.points}
    pool = {**cloud, "pts_feature": scene.features, "out_size": (7, 6, 5)}
    yield "roiaware_pool3d", pool
    yield "roiaware_pool3d", {**pool, "mode": "avg", "max_pts_per_voxel": 4}
    # With this many boxes, shuffled points are sorted first.
    subset = {"pts": scene.points[:2000], "pts_feature": scene.features[:2000, :4]}
    attrs = {"out_size": 2, "max_pts_per_voxel": 6}
    yield "roiaware_pool3d", {"rois": scene.draw_boxes(300), **subset, **attrs}
    argmax = ops.roiaware_pool3d(**pool).argmax
    grad = {"grad_out": scene.draw_values(*argmax.shape)}
    yield "roiaware_maxpool3d_grad", {"argmax": argmax, **grad, "npoints": len(scene.points)}
    yield "roiaware_avgpool3d_grad", {**cloud, **grad}


OVERSIZED_CALLS = [
    (
        "roiaware_pool3d",
        lambda: {
            "rois": create_equal_boxes(1),
            "pts": ones(1, 3),
            "pts_feature": ones(1, 1),
            "out_size": 1000,
        },
    ),
    (
        "roiaware_maxpool3d_grad",
        lambda: {"argmax": zeros(1, 1, 1, 1, 4), "grad_out": ones(1, 1, 1, 1, 4), "npoints": 10**9},
    ),
    (
        "roiaware_avgpool3d_grad",
        lambda: {
            "rois": create_equal_boxes(1),
            "pts": ones(10**5, 3),
            "grad_out": ones(1, 1, 1, 1, 10**5),
        },
    ),
]


def create_long_pooling():
    points, rois = create_long_search().values()
    return {"rois": rois, "pts": points, "pts_feature": ones(len(points), 1), "out_size": 1}


LONG_CALLS = [("roiaware_pool3d", create_long_pooling)]
