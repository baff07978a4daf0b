"""PV-RCNN++'s vector pooling, against loops over the points."""

import pytest
import torch
from torch.testing import assert_close

from pointserve.compat.pcdet import pointnet2_stack_cuda as extension
from tests.compat.pcdet.tensors import allocate_floats, allocate_indices, to_int32

GENERATOR = torch.Generator().manual_seed(0)
# On a lattice, some points lie on the boundary of a neighborhood, and distances tie.
POINTS = torch.randint(8, (61, 3), generator=GENERATOR) / 2
QUERIES = torch.cat([POINTS[:3], POINTS[:1] + 50, POINTS[-2:]])
POINT_COUNTS, QUERY_COUNTS = to_int32([60, 1]), to_int32([4, 2])
RADIUS = 1.5


def list_neighbors(query, neighbor_type):
    rows = range(60) if query < 4 else [60]
    distances = (POINTS - QUERIES[query]).norm(2 if neighbor_type == 1 else torch.inf, dim=1)
    return [row for row in rows if distances[row] <= RADIUS]


@pytest.mark.parametrize(("max_count", "neighbor_type"), [(-1, 0), (-1, 1), (2, 0)])
def test_three_nearest_points_come_from_the_neighborhood(max_count, neighbor_type):
    neighbors, ranges, total = allocate_indices(600), allocate_indices(6, 2), to_int32([0])
    clouds = POINTS, POINT_COUNTS, QUERIES, QUERY_COUNTS
    extension.query_stacked_local_neighbor_idxs_wrapper_stack(
        *clouds, neighbors, ranges, total, 100, RADIUS, max_count, neighbor_type
    )
    centers = QUERIES[:, None] + torch.tensor([[0.5, 0, 0], [0, -1, 1]])
    rows, distances = allocate_indices(6, 2, 3), allocate_floats(6, 2, 3)
    extension.query_three_nn_by_stacked_local_idxs_wrapper_stack(
        POINTS, QUERIES, centers, rows, distances, neighbors[:total], ranges, 6, 2
    )
    for query in range(6):
        candidates = list_neighbors(query, neighbor_type)[: max_count if max_count > 0 else None]
        for cell in range(2):
            squares = (POINTS - centers[query, cell]).square().sum(1).tolist()
            nearest = sorted((squares[row], row) for row in candidates) or [(torch.inf, -1)]
            actual = zip(distances[query, cell].tolist(), rows[query, cell].tolist(), strict=True)
            assert list(actual) == (nearest + nearest[:1] * 2)[:3]


@pytest.mark.parametrize("pooling_type", [0, 1])
@pytest.mark.parametrize(("max_count", "neighbor_type"), [(-1, 0), (3, 1)])
def test_cells_pool_their_points_and_return_the_gradient(max_count, neighbor_type, pooling_type):
    features, grad_out = torch.randn(61, 4), torch.randn(6, 12, 2)
    sums, offsets, sizes = torch.zeros(6, 12, 2), torch.zeros(6, 12, 3), torch.zeros(6, 12).int()
    actual = [tensor.clone().flatten(1) for tensor in (sums, offsets, sizes)]
    members = []
    for query in range(6):
        for row in list_neighbors(query, neighbor_type):
            offset = POINTS[row] - QUERIES[query]
            x, y, z = ((offset + RADIUS) // torch.tensor([1.5, 1, 1.5])).int().tolist()
            cell = min(x * 6 + y * 2 + z, 11)
            if sizes[query].sum() == max_count or (pooling_type and sizes[query, cell]):
                continue
            sums[query, cell] += features[row, 2:] + (0 if pooling_type else features[row, :2])
            offsets[query, cell] += offset
            sizes[query, cell] += 1
            members.append([row, query, cell])

    def pool_features(table):
        return extension.vector_pool_wrapper(
            *(POINTS, POINT_COUNTS, features, QUERIES, QUERY_COUNTS, *actual, table),
            *(2, 3, 2, RADIUS, 1, len(table), max_count, neighbor_type, pooling_type),
        )

    table = allocate_indices(pool_features(allocate_indices(1, 3)), 3)
    assert pool_features(table) == len(members)
    assert table.tolist() == members
    assert_close(actual, [sums.flatten(1), offsets.flatten(1), sizes])
    gradient, expected_gradient = torch.zeros(61, 4), torch.zeros(61, 4)
    for row, query, cell in members:
        expected_gradient[row] += grad_out[query, cell].repeat(2) / sizes[query, cell]
    extension.vector_pool_grad_wrapper(grad_out.flatten(1), sizes, table, gradient)
    assert_close(gradient, expected_gradient)
