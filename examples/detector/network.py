"""A sparse 3-D encoder, followed by a dense bird's-eye-view head that predicts one box per cell."""

import torch
from torch import nn

import pointserve.torch as pt

VOXEL_SIZE = 0.4
EXTENT = (-35.2, -12.8, -2.0, 35.2, 12.8, 0.4)
GRID_SHAPE = (6, 64, 176)  # z, y, x
CELL_SIZE = 2 * VOXEL_SIZE
# The head predicts offsets from this box, placed at the center of each cell.
MEAN_CAR = (0, 0, -1.8, 4.45, 1.9, 1.65, 0)
SCORE_THRESHOLD = 0.4


def create_sparse_block(convolution, channel_count):
    return pt.SparseSequential(convolution, nn.BatchNorm1d(channel_count), nn.ReLU())


def create_dense_block(in_channels, out_channels, dilation):
    convolution = nn.Conv2d(in_channels, out_channels, 3, 1, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


def create_anchors():
    row_count, column_count = GRID_SHAPE[1] // 2, GRID_SHAPE[2] // 2
    cells = torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count)).flip(1)
    anchors = torch.tensor(MEAN_CAR).repeat(len(cells), 1)
    anchors[:, :2] = (cells + 0.5) * CELL_SIZE + torch.tensor(EXTENT[:2])
    return anchors


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = pt.SparseSequential(
            create_sparse_block(pt.SubMConv3d(4, 16, 3, bias=False), 16),
            create_sparse_block(pt.SparseConv3d(16, 16, 3, stride=2, padding=1, bias=False), 16),
            create_sparse_block(pt.SubMConv3d(16, 16, 3, bias=False), 16),
        )
        self.head = nn.Sequential(
            create_dense_block(16 * GRID_SHAPE[0] // 2, 32, dilation=1),
            create_dense_block(32, 32, dilation=2),
            create_dense_block(32, 32, dilation=1),
            nn.Conv2d(32, 8, 1),
        )
        nn.init.constant_(self.head[-1].bias[:1], -4)  # Almost every cell is background.
        self.register_buffer("anchors", create_anchors(), persistent=False)

    def predict_cells(self, points):
        """Return each cell's score logit [M] and box [M,7], for `points` [N,3]."""
        voxel_size = (VOXEL_SIZE,) * 3
        coors = pt.dynamic_voxelize(points, 0, voxel_size=voxel_size, coors_range=EXTENT).coors
        means, sites = pt.DynamicScatter("mean")(points, coors)
        centers = (sites[:, 1:].flip(1) + 0.5) * VOXEL_SIZE + points.new_tensor(EXTENT[:3])
        features = torch.cat([(means - centers) / VOXEL_SIZE, means[:, 2:]], dim=1)
        encoded = self.encoder(pt.SparseTensor(features, sites, GRID_SHAPE, batch_size=1))
        cells = self.head(encoded.dense().flatten(1, 2))[0].flatten(1).T
        return cells[:, 0], self.anchors + cells[:, 1:]

    def forward(self, points):
        logits, boxes = self.predict_cells(points)
        scores = logits.sigmoid()
        is_candidate = (scores > SCORE_THRESHOLD) & (boxes[:, 3:6] > 0).all(dim=1)
        boxes, scores = boxes[is_candidate], scores[is_candidate]
        [kept] = pt.nms3d(boxes, scores, iou_threshold=0.05)
        return {"boxes": boxes[kept], "scores": scores[kept]}
