import pytest

from tests.ascend.support import StandIn


@pytest.fixture
def standin(tmp_path):
    return StandIn(tmp_path)
