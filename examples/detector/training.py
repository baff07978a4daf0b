"""Training and evaluating the detector on simulated scans."""

import torch
from rich.progress import track
from torch.nn import functional

import pointserve
import pointserve.torch as pt
from examples.detector.network import Detector

MATCH_IOU = 0.5
# A cell within this many meters of a car's center predicts that car.
POSITIVE_RADIUS = 1.0


def simulate_scans(seeds):
    """Return (points [N,3], boxes [B,7]) per seed, from sensors with 32 and with 64 rings."""
    scans = [
        pointserve.simulate_scan(120_000 if seed % 4 == 0 else 35_000, seed=seed)
        for seed in track(seeds, "Simulating")
    ]
    return [(torch.tensor(points[:, :3]), torch.tensor(boxes)) for points, boxes in scans]


def augment_scan(points, boxes):
    """Mirror and shift a scan at random."""
    signs = torch.cat([torch.randint(2, (2,)) * 2 - 1, torch.ones(1)])
    shift = torch.randn(3) * torch.tensor([1, 0.5, 0])
    centers, yaws = boxes[:, :3] * signs + shift, boxes[:, 6:] * signs.prod()
    return points * signs + shift, torch.cat([centers, boxes[:, 3:6], yaws], dim=1)


def compute_loss(detector, points, labels):
    logits, boxes = detector.predict_cells(points)
    distances, nearest = torch.cdist(detector.anchors[:, :2], labels[:, :2]).min(dim=1)
    is_positive = distances < POSITIVE_RADIUS
    score_loss = functional.binary_cross_entropy_with_logits(
        logits, is_positive.float(), reduction="sum"
    )
    box_loss = (boxes[is_positive] - labels[nearest[is_positive]]).abs().sum()
    return (score_loss + box_loss) / is_positive.sum()


def train_detector(scans, step_count):
    torch.manual_seed(0)
    detector = Detector()
    optimizer = torch.optim.AdamW(detector.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=step_count)
    for step in track(range(step_count), "Training"):
        optimizer.zero_grad()
        compute_loss(detector, *augment_scan(*scans[step % len(scans)])).backward()
        optimizer.step()
        schedule.step()
    return detector.eval()


@torch.no_grad()
def evaluate_detector(detector, scans):
    """Return the recall and the precision. Every car counts, even if it is fully occluded."""
    match_count = car_count = box_count = 0
    for points, labels in scans:
        boxes = detector(points)["boxes"]
        match_count += (pt.boxes_iou3d(labels, boxes).iou > MATCH_IOU).any(dim=1).sum().item()
        car_count += len(labels)
        box_count += len(boxes)
    return match_count / car_count, match_count / max(box_count, 1)
