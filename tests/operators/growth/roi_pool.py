from pointserve import ops
from tests.operators.growth.boxes import mirror_sentinels


def generate_calls(scene):
    rois = mirror_sentinels(scene.draw_boxes(scene.point_count // 16))
    clouds = {"rois": rois, "pts": scene.points}
    forward = {**clouds, "pts_feature": scene.draw_values(scene.point_count, 5), "out_size": 2}
    yield "roiaware_pool3d", forward
    argmax = ops.roiaware_pool3d(**forward).argmax
    grad = {"grad_out": scene.draw_values(*argmax.shape)}
    yield "roiaware_maxpool3d_grad", {"argmax": argmax, **grad, "npoints": scene.point_count}
    yield "roiaware_avgpool3d_grad", {**clouds, **grad}
