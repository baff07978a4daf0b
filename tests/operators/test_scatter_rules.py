"""The comparison rules of the scatters tell a tie or a reordering from a wrong result."""

import pytest

from pointserve.testing import assert_outputs_close

AGREES, BORDERLINE, WRONG = "agrees", "borderline", "wrong"


def get_verdict(operator_name, actual, **arguments):
    for verdict in AGREES, BORDERLINE:
        options = {"allow_borderline": verdict == BORDERLINE, "backend": "numpy"}
        try:
            assert_outputs_close(operator_name, actual, **options, **arguments)
        except AssertionError:
            continue
        return verdict
    return WRONG


@pytest.mark.parametrize(
    ("row", "verdict"), [(1, AGREES), (2, BORDERLINE), (0, WRONG), (3, WRONG), (9, WRONG)]
)
def test_an_argmin_may_select_an_equal_value_of_the_same_group(row, verdict):
    src, rows = [3.0, 1.0, 1.0, 1.0], [row, 3]
    assert get_verdict("scatter_min", {"argmin": rows}, src=src, index=[0, 0, 0, 1]) == verdict
    segments = {"src": src, "ptr": [0, 3, 4], "reduce": "min"}
    assert get_verdict("segment_csr", {"argmax": rows}, **segments) == verdict


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, AGREES),
        ({"rank": [1, 0, 0, -1]}, BORDERLINE),
        ({"rank": [0, 0, 0, -1]}, WRONG),
        ({"rank": [0, 1, 1, -1]}, WRONG),
        ({"rank": [0, 0, 1, 0]}, WRONG),
        ({"count": [1, 2]}, WRONG),
        ({"point_to_voxel": [1, 0, 1, -1]}, WRONG),
    ],
)
def test_unique_voxel_may_reorder_voxels_and_their_rows(change, verdict):
    actual = {
        "voxel_coors": [[2, 0], [0, 5]],
        "point_to_voxel": [0, 1, 0, -1],
        "count": [2, 1],
        "rank": [0, 0, 1, -1],
    }
    coors = [[2, 0], [0, 5], [2, 0], [-1, 0]]
    assert get_verdict("unique_voxel", actual | change, coors=coors) == verdict
