"""The replacements for `pointops` and `flash_attn`."""

from itertools import pairwise

import torch
from torch import tensor
from torch.testing import assert_close

from pointserve.compat.pointcept import pointops
from pointserve.compat.pointcept.flash_attn import flash_attn_varlen_qkvpacked_func
from tests.compat.pcdet.tensors import create_points

POINTS, OFFSET = create_points(0, 1, 4, 9, 7), tensor([3, 5])


def test_neighbors_are_global_rows_and_padding_groups_to_zero():
    rows, distances = pointops.knn_query(3, POINTS, OFFSET)
    assert rows[2:].tolist() == [[2, 1, 0], [3, 4, -1], [4, 3, -1]]
    assert distances[2:4].tolist() == [[0, 3, 4], [0, 2, 1e5]]
    features = POINTS[:, :1] + 10
    grouped, _ = pointops.knn_query_and_group(features, POINTS, OFFSET, nsample=3, with_xyz=True)
    assert grouped[3].tolist() == [[0, 0, 0, 19], [-2, 0, 0, 17], [0, 0, 0, 0]]


def test_sampling_and_interpolation_stay_within_each_sample():
    assert pointops.farthest_point_sampling(POINTS, OFFSET, tensor([2, 3])).tolist() == [0, 2, 3]
    queries, features = create_points(3, 6), tensor([[0.0], [0], [8], [4], [0]])
    actual = pointops.interpolation(POINTS, queries, features, OFFSET, tensor([1, 2]), 2)
    assert_close(actual, tensor([[16 / 3], [1]]))
    assert pointops.offset2batch(OFFSET).tolist() == [0, 0, 0, 1, 1]
    assert pointops.batch2offset(tensor([0, 0, 0, 1, 1])).tolist() == [3, 5]


def test_attention_is_computed_within_each_sequence():
    qkv, offsets = torch.randn(14, 3, 2, 4), [0, 4, 8, 8, 10, 14]
    expected = []
    for start, end in pairwise(offsets):
        query, key, value = qkv[start:end].permute(1, 2, 0, 3)
        expected.append(((query @ key.mT * 0.3).softmax(-1) @ value).transpose(0, 1))
    actual = flash_attn_varlen_qkvpacked_func(qkv, tensor(offsets), 4, softmax_scale=0.3)
    assert_close(actual, torch.cat(expected))


def test_grouped_features_can_be_modified_in_place_and_have_a_gradient():
    features = torch.ones(3, 2, requires_grad=True)
    pointops.grouping2(features, tensor([[2, -1], [2, 0]])).mul_(3).sum().backward()
    assert features.grad.tolist() == [[3, 3], [0, 0], [6, 6]]
