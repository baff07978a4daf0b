"""The models that the tests serve."""

import time

import torch

import pointserve
import pointserve.torch as pt
from tests.models import pipeline
from tests.models.pipeline import GRID

POINTS = {"points": ("float32", (-1, 4))}
VALUE = {"value": ("int64", (1,))}


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = pt.SparseSequential(pt.SubMConv3d(4, 8, 3), torch.nn.Dropout())

    def forward(self, points):
        coors = pt.dynamic_voxelize(points, batch=0, **GRID).coors
        means, sites = pt.DynamicScatter("mean")(points, coors)
        features = self.network(pt.SparseTensor(means, sites, (10, 200, 200))).features
        return {"features": features, "sites": sites}


class Stateful(torch.nn.Module):
    """Returns its own buffer, which an overlapping request would overwrite."""

    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(1, dtype=torch.int64))

    def forward(self, value):
        self.state.copy_(value)
        value.zero_()  # A model may modify its input.
        time.sleep(0.005)
        return {"value": self.state}


def fail_on_request(value):
    match FAULTS[value.item()]:
        case "exception":
            raise KeyError("no such anchor")
        case "exit":
            raise SystemExit(3)
        case "wrong shape":
            return {"value": value.repeat(2)}
        case "wrong type":
            return value
        case "invalid call":
            pointserve.ops.radius([[0.0, 0, 0]], [[0.0, 0, 0]], r=-1)
        case "large allocation":
            pointserve.ops.scatter_add([1.0], [0], dim_size=2**25)
        case "many allocations":
            for _ in range(8):
                pointserve.ops.scatter_add([1.0], [0], dim_size=2**21)
        case "infinite loop":
            while True:
                pointserve.ops.relu([1.0])
    return {"value": value}


def detect_extremes(points):
    """Return one box at the lowest coordinates, and one at the highest."""
    centers = torch.stack([points[:, :3].amin(0), points[:, :3].amax(0)]) / 4
    boxes = torch.cat([centers, torch.tensor([[4, 2, 1.5, 0]] * 2)], 1)
    scores = torch.tensor([0.9, 0.6])
    return {"boxes": boxes, "scores": scores}


FAULTS = [
    "none",
    "exception",
    "exit",
    "wrong shape",
    "wrong type",
    "invalid call",
    "large allocation",
    "many allocations",
    "infinite loop",
]

with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    encoder = pointserve.Model(
        Encoder(),
        inputs=POINTS,
        outputs={"features": ("float32", (-1, 8)), "sites": ("int32", (-1, 4))},
    )
stateful = pointserve.Model(Stateful(), inputs=VALUE, outputs=VALUE)
faulty = pointserve.Model(fail_on_request, inputs=VALUE, outputs=VALUE)
detector = pointserve.Model(
    detect_extremes,
    inputs=POINTS,
    outputs={"boxes": ("float32", (-1, 7)), "scores": ("float32", (-1,))},
)

voxels = pipeline.voxels
empty_pipeline = pointserve.Pipeline()
