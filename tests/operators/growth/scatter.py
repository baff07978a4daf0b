import numpy as np


def generate_calls(scene):
    features, voxels = scene.draw_values(scene.point_count, 5), scene.voxels
    index, argmax, grad = voxels.point_to_voxel, voxels.argmax, voxels.voxel_feats
    yield "dynamic_scatter", {"feats": features, "coors": scene.coors}
    yield (
        "dynamic_scatter_grad",
        {"grad_voxel_feats": grad, "point_to_voxel": index, "argmax": argmax},
    )
    for name in "scatter_mean", "scatter_add", "scatter_max", "scatter_min", "scatter_softmax":
        yield name, {"src": features, "index": index}
    yield "scatter_mean_grad", {"grad_out": grad, "index": index, "count": voxels.count}
    yield "scatter_max_grad", {"grad_out": grad, "argmax": argmax, "size": len(index)}
    yield "scatter_max_grad", {"grad_out": grad, "argmax": argmax // 9, "size": len(index)}
    yield "scatter_add_grad", {"grad_out": grad, "index": index}
    yield "scatter_out_grad", {"grad_out": grad, "count": voxels.count}
    yield "scatter_softmax_grad", {"grad_out": features, "out": features, "index": index}
    segments = {"src": features, "ptr": np.append(0, voxels.count.cumsum())}
    for reduce in "mean", "max":
        yield "segment_csr", {**segments, "reduce": reduce}
        yield "segment_csr_grad", {"grad_out": grad, **segments, "reduce": reduce}
    yield "unique_voxel", {"coors": scene.coors}
