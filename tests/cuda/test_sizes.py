"""Every operator on point clouds of realistic size, on a GPU."""

import pytest

from pointserve.operators import OPERATORS
from tests.cuda.harness import assert_bfloat16_matches_numpy, assert_matches_numpy, requires_gpu
from tests.operators.workloads import get_calls
from tests.operators.workloads.scenes import SCENES

pytestmark = requires_gpu


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("scene_name", SCENES)
def test_large_calls_match_numpy(scene_name, name):
    for arguments in get_calls(scene_name, name):
        assert isinstance(assert_matches_numpy(name, arguments), dict)


@pytest.mark.parametrize("name", OPERATORS)
def test_large_bfloat16_calls_match_numpy(name):
    for arguments in get_calls("scan", name):
        assert_bfloat16_matches_numpy(name, arguments)
