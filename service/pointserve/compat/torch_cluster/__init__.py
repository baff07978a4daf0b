"""`torch_cluster`: neighbor search and sampling, with int64 results."""

from pointserve.compat.placeholders import create_placeholder
from pointserve.compat.shadowed_submodules import protect_exported_functions
from pointserve.compat.torch_cluster.fps import fps
from pointserve.compat.torch_cluster.graclus import graclus_cluster
from pointserve.compat.torch_cluster.grid import grid_cluster
from pointserve.compat.torch_cluster.knn import knn, knn_graph
from pointserve.compat.torch_cluster.nearest import nearest
from pointserve.compat.torch_cluster.radius import radius, radius_graph

__version__ = "1.6.3"

__all__ = [
    "fps",
    "graclus_cluster",
    "grid_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
]

KNOWN_DIFFERENCES = {
    "All functions": (
        "Half-precision coordinates are computed in float32. `num_workers` has no effect. "
        "`torch.ops.torch_cluster` does not exist."
    ),
    "radius, radius_graph": (
        "`max_num_neighbors` keeps the lowest indices on every device, as the original does on "
        "CUDA. Its CPU version keeps neighbors in k-d tree order."
    ),
    "knn, knn_graph, nearest": "Of equally distant points, the lowest index comes first.",
    "fps": "The random start comes from torch's generator, so `torch.manual_seed` determines it.",
    "graclus_cluster": "The matching is built in parallel rounds, as the original's is on CUDA.",
    "grid_cluster": (
        "A point outside the grid from `start` to `end` raises `ValueError`. The original returns "
        "the id of another cell."
    ),
}

neighbor_sampler = create_placeholder("torch_cluster.neighbor_sampler")
random_walk = create_placeholder("torch_cluster.random_walk")

protect_exported_functions(__name__)
